"""Every reader of a spec must find the same file in it."""

from pathlib import Path

import pytest

from unperturb import UnperturbError, load_classifier
from unperturb.models.specs import beside, from_anywhere, local_path

pytestmark = pytest.mark.usefixtures("scratch_folder")


@pytest.mark.parametrize("name", ["model.pt", "run#2/model.pt", "lr,wd=0.1", "~draft.pt"])
@pytest.mark.parametrize("after", ["", "#train"])
def test_a_name_may_hold_the_marks_that_start_a_split_or_a_setting(name, after):
    file = Path("project", name)
    file.parent.mkdir(parents=True)
    file.touch()
    spec = beside(Path("project/settings.toml"), name + after)
    assert spec == f"project/{name}{after}"
    assert local_path(spec) == file.absolute()
    assert from_anywhere(spec) == f"{file.absolute()}{after}"


def test_settings_stay_after_the_path():
    Path("model.pt").touch()
    assert from_anywhere("model.pt,size=32,mean=0.5") == f"{Path('model.pt').absolute()},size=32,mean=0.5"


def test_only_a_model_hides_a_bundled_name():
    Path("cifar10-airbench").mkdir()
    Path("cifar10-airbench/holiday.png").touch()
    assert load_classifier("cifar10-airbench").labels[0] == "airplane"
    assert from_anywhere("cifar10-airbench,channels=bgr") == "cifar10-airbench@1,channels=bgr"
    Path("cifar10-airbench/config.json").write_text("{}")
    with pytest.raises(UnperturbError, match=r"expected the config\.json"):
        load_classifier("cifar10-airbench")


def test_a_bundled_name_is_no_path_even_beside_a_folder_of_that_name():
    for name in ("default@1", "robust"):
        Path(name).mkdir()
        assert local_path(name) is None
        assert beside(Path("settings.toml").absolute(), name) == name
    assert [from_anywhere("default@1"), from_anywhere("robust")] == ["default@1", "robust@1"]
