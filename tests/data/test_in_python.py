"""Data gives the same figures however a program holds it, and classes are told apart by their whole names."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset
from toys import Function, Linear, at_distances

from unperturb import UnperturbError, evaluate

pytestmark = pytest.mark.usefixtures("scratch_folder")
IMAGES, TRUE = at_distances([1, 2] * 6)
IMAGES, LABELS = (255 * IMAGES).round() / 255, torch.where(torch.arange(12) < 3, 1 - TRUE, TRUE)
BYTES = (255 * IMAGES).round().byte()


class Rows(Dataset):
    def __init__(self, row):
        self.row = row

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.row(index)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


def scored(data, **options):
    report = evaluate(data, Linear(), [], ["pgd-eot"], steps=2, eps="1/255", **options)
    return report["data"]["fingerprint"], [row["accuracy"] for row in report["results"]]


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES.numpy(), LABELS.numpy()),
        (BYTES.permute(0, 2, 3, 1).numpy(), LABELS.tolist()),
        (BYTES, one_hot(LABELS)),
        (IMAGES, one_hot(LABELS).float()),
        (IMAGES, LABELS[:, None].float()),
        TensorDataset(IMAGES, LABELS),
        DataLoader(TensorDataset(IMAGES, one_hot(LABELS)), 5, shuffle=True, drop_last=True),
        DataLoader(Rows(lambda row: {"pixel_values": IMAGES[row], "labels": int(LABELS[row])}), 5),
        DataLoader(Stream(), 5),
    ],
)
def test_each_form_gives_what_the_tensors_give(data):
    assert scored(data) == scored((IMAGES, LABELS))
    assert scored(data)[1][0] == 0.75


def test_a_loader_gives_only_the_images_of_its_sampler():
    loader = DataLoader(TensorDataset(IMAGES, LABELS), 2, sampler=SubsetRandomSampler([1, 7, 8, 9]))
    assert scored(loader)[1][0] == 0.75
    assert scored(DataLoader(loader.dataset, batch_sampler=[[1, 7], [8, 9]])) == scored(loader)


def test_masks_are_no_labels():
    assert scored(TensorDataset(IMAGES, torch.zeros(12, 8, 8))) == scored(IMAGES)


def test_a_random_transform_gives_each_image_one_form():
    flipping = Rows(lambda row: IMAGES[row] if torch.rand(()) < 0.5 else 1 - IMAGES[row])
    assert scored(flipping)[1] == [1, 1, 1]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DataLoader(TensorDataset(9 * IMAGES - 2, LABELS)), "before normalisation"),
        (DataLoader(Rows(lambda row: "a.png")), "each batch must be images"),
        ((IMAGES, torch.rand(12, 2)), "not one-hot"),
        ((BYTES.numpy(), [0, 1]), "one class index an image"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, cause):
    with pytest.raises(UnperturbError, match=cause):
        scored(data)


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["crane, machine", "heron"], ["crane, bird", "heron"]),
        (["crane, bird", "crane, machine"], ["crane", "heron"]),
    ],
)
def test_classes_that_differ_after_a_comma_are_not_one_class(folders, names):
    for folder in folders:
        Path("data", folder).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(Path("data", folder, "a.png"))
    model = Function(Linear())
    model.labels = names
    with pytest.raises(UnperturbError, match="crane, machine"):
        evaluate("data", model, [], [])
