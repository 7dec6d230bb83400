"""Matching a data set's labels to a classifier's classes."""

import unicodedata

import numpy as np
import pytest
from data.public import Model, evaluated
from timm.data import ImageNetInfo
from torchvision.models import ResNet50_Weights

from unperturb import UnperturbError

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("error::UserWarning")]

WORDNET_IDS = ImageNetInfo().label_names()
TIMM = ImageNetInfo().label_descriptions()
TORCHVISION = ResNet50_Weights.DEFAULT.meta["categories"]
PETS = ["cat", "dog", "guinea pig, cavy"]
imagenet = pytest.mark.parametrize("names", [TIMM, TORCHVISION], ids=["timm", "torchvision"])


class KnowingRows(Model):
    """Right on a whole ImageNet in order, where `evaluate` would refuse a model that only guesses."""

    def forward(self, images):
        rows = (255 * images[:, 0, 0]).round() @ images.new_tensor([256, 1])
        return -(images.new_tensor(range(self.count)) - (rows[:, None] + self.count - 1000)).abs()


def match(labels, names, count=None, class_names=None, mapping=None, first=0):
    """The model's class for each label. Where there is none, that is its own answer, the last class."""
    stored = {"classes": class_names} if class_names else {}
    images, kind = np.zeros((len(labels), 2, 2), np.uint8), KnowingRows if len(labels) == 1000 else Model
    images[:, 0] = np.stack(divmod(np.arange(len(labels)), 256), 1) * (kind is KnowingRows)
    np.savez("a.npz", images=images, labels=labels, **stored)
    options = {"count": len(labels), "batch_size": len(labels), "classes": mapping, "first_label": first}
    return evaluated("a.npz", kind(names, count or len(names)), with_ids=False, **options).labels


def test_names_in_any_spelling():
    assert match(["Guinea_Pig", "DOG", "cavy", "guinea-pig", "cat", "DOG"], PETS) == [2, 1, 2, 2, 0, 1]
    assert match([unicodedata.normalize("NFD", "Café")], ["tea", "café"]) == [1]


@pytest.mark.parametrize("names", [None, [f"LABEL_{index}" for index in range(12)], list("abcdefghijkl")])
def test_numbers_are_indices_and_not_ranks(names):
    assert match(["0", "10", "2", "007"], names, 12) == match([0, 10, 2, 7], names, 12) == [0, 10, 2, 7]
    as_text = sorted(map(str, range(12)))
    assert match([2, 4], names, 12, class_names=as_text) == [10, 2]


def test_a_classifier_that_names_its_classes_with_numbers():
    names = sorted(map(str, range(12)))
    assert match(["2", "10"], names) == [4, 2]
    assert match(["1", "7"], ["a", "7", "1"]) == [2, 1]
    with pytest.warns(UserWarning, match="taken for class indices"):
        assert match([2, 10], names) == [2, 10]


def test_counting_from_one(tmp_path):
    with pytest.raises(UnperturbError, match=r"1 to 3, and the classifier 0 to 2.*--classes"):
        match(["1", "2", "3"], PETS)
    with pytest.warns(UserWarning, match="no 0"):
        assert match(["1", "2", "3"], None, 5) == [1, 2, 3]
    (path := tmp_path / "classes.txt").write_text("1\n2\n3\n")
    assert match(["1", "3"], PETS, mapping=path) == match([1, 3], PETS, mapping=path) == [0, 2]


def test_named_numbers_go_by_name():
    assert match([0, 1, 2], PETS, class_names=["dog", "cavy", "cat"]) == [1, 2, 0]
    assert match([1], PETS, class_names=["unused", "cat"]) == [0]
    with pytest.warns(UserWarning, match=r"\('hound', 'dog'\)"):
        assert match([1, 0], PETS, class_names=["cat", "hound", "cavy"]) == [1, 0]
    with pytest.raises(UnperturbError, match="no class 'hound'"):
        match([0, 1], PETS, class_names=["hound", "cat", "cavy"])
    with pytest.warns(UserWarning, match="in the data's order"):
        assert match([2, 0], None, 3, class_names=PETS) == [2, 0]


@imagenet
def test_imagenet_by_id_and_by_list(names):
    everything = list(range(1000))
    assert match(WORDNET_IDS, names) == everything
    assert match(WORDNET_IDS, ["background", *names]) == [index + 1 for index in everything]
    for class_names in (TIMM, TORCHVISION, WORDNET_IDS, [*TIMM[:517], "crane2", *TIMM[518:]]):
        assert match(everything, names, class_names=class_names) == everything
    assert match(["Tinca_tinca", "missile", "maillot, tank suit", "n03126707_crane"], names) == [0, 657, 639, 517]


@imagenet
@pytest.mark.parametrize(("name", "classes"), [("crane", "134 or 517"), ("maillot", "638 or 639")])
def test_imagenet_namesakes_are_refused(names, name, classes):
    with pytest.raises(UnperturbError, match=f"could be class {classes}"):
        match([name], names)


@imagenet
def test_wordnet_ids_follow_a_classifier_in_another_order(names):
    assert match(WORDNET_IDS[:3], [names[1], names[0], *names[2:]]) == [1, 0, 2]
    assert match(["n01440764"], ["church", "tench"]) == [1]
    with pytest.raises(UnperturbError, match="n02012849"):
        match(["n02012849"], names[::-1])


def test_wordnet_ids_and_a_classifier_without_names():
    with pytest.warns(UserWarning, match="ImageNet's order"):
        assert match(["n01530575"], None, 1000) == [10]
    with pytest.raises(UnperturbError, match="--classes"):
        match(["n01530575"], None, 10)


def test_exact_spelling_decides_between_rivals_that_the_data_has_too():
    assert match(["a", "A"], ["A", "a", "b"]) == [1, 0]
    with pytest.raises(UnperturbError, match="class 0 or 1"):
        match(["a"], ["A", "a", "b"])


def test_a_file_of_classes_replaces_the_names(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes("\ufeffHund\r\nKatze \r\nn01440764 Schleie\r\n\r\n".encode())
    assert match(["katze", "Hund", "n01440764"], PETS, mapping=path) == [1, 0, 2]
    with pytest.raises(UnperturbError, match="names 3 classes, but the classifier has 4"):
        match(["katze"], None, 4, mapping=path)
    path.write_text("\n".join(TORCHVISION))
    assert match(["crane"], TIMM, mapping=path) == [517]
    with pytest.raises(UnperturbError, match=r"gone\.txt"):
        match(["katze"], PETS, mapping=tmp_path / "gone.txt")


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ([0, 3], PETS, "the class 3, but the classifier's are 0 to 2"),
        (["cat", "cow"], PETS, "no class 'cow'.*--classes"),
        (["a", "b", "c"], None, "does not name its own.*--classes"),
        (["a", "b", "c"], ["LABEL_0", "LABEL_1", "LABEL_2"], "does not name its own"),
    ],
)
def test_refusals(labels, names, message):
    with pytest.raises(UnperturbError, match=message):
        match(labels, names, 3)


@pytest.mark.parametrize(
    ("labels", "first", "expected"),
    [([-1, -1], 0, None), (["dog", -1], 0, [1, 3]), ([3, 1], 1, [2, 0]), (["0", -1], -1, [1, 3])],
)
def test_missing_labels_stay_missing_and_numbers_may_start_elsewhere(labels, first, expected):
    assert match(labels, ["cat", "dog", "eel", "fox"], first=first) == expected


def test_labels_of_thousands_of_digits():
    with pytest.raises(UnperturbError):
        match(["0", "9" * 5000], None, 2)
