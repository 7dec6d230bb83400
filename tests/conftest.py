import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import settings
from small_models import tiny_unet

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def unet_folder(tmp_path_factory):
    """A diffusers model with random weights, for 8-pixel colour tiles."""
    folder = tmp_path_factory.mktemp("unet")
    tiny_unet().save_pretrained(folder)
    DDPMScheduler().save_pretrained(folder)
    return folder


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
