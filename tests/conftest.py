import gc
import multiprocessing.forkserver
import os

import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import settings
from small_models import tiny_unet

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _no_waiting():
    """The collector would walk torch's objects again and again, and no test's file need survive a power cut."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _descriptor: None)
        yield


@pytest.fixture(scope="session")
def fork_server():
    """New processes, Dask's workers among them, share one import of torch. They still get their work pickled."""
    import dask  # here, so that the GPU's tests run without it

    ours = ("cli.app", "evaluation.evaluate", "integrations.transform")
    multiprocessing.set_forkserver_preload(["distributed", *(f"unperturb.{name}" for name in ours)])
    multiprocessing.forkserver.ensure_running()
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        yield multiprocessing.get_context("forkserver")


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
