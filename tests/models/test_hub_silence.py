"""A hub that accepts connections and never answers."""

import os
import socket
import subprocess
import sys

import pytest
from model_kinds import CLASSIFIERS, DENOISERS

PROGRAM = """
import pytest, torch, unperturb
from unperturb.models import downloads

downloads._PATIENCE = downloads._PATIENCE_WITH_COPY = 0.2
for kind in ("timm-resnet", "transformers"):
    assert unperturb.load_classifier(f"someone/{kind}")(torch.rand(1, 3, 8, 8)).isfinite().all()
assert unperturb.load_denoiser("someone/diffusers-ddpm")(torch.rand(1, 3, 8, 8), 0.5).isfinite().all()
with pytest.raises(unperturb.UnperturbError, match="the hub did not answer"):
    unperturb.load_classifier("someone/uncached")
"""


@pytest.mark.filterwarnings("ignore")
def test_cached_models_load_and_others_are_refused(tmp_path):
    commit = "a" * 40
    for kind in ("timm-resnet", "transformers", "diffusers-ddpm"):
        home = tmp_path / f"models--someone--{kind}"
        (folder := home / "snapshots" / commit).mkdir(parents=True)
        (CLASSIFIERS | DENOISERS)[kind](folder)
        (home / "refs").mkdir()
        (home / "refs" / "main").write_text(commit)
    with socket.create_server(("127.0.0.1", 0)) as server:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        direct = {"HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | hub | direct, check=True, timeout=300)
