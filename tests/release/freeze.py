"""Stores what the installed release writes, for test_release.py: `python tests/release/freeze.py NAME`."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import commands  # noqa: E402
import numpy as np  # noqa: E402
import toys  # noqa: E402

import unperturb  # noqa: E402
from unperturb.cli.app import run  # noqa: E402

EXPERIMENT = """format_version = 1
title = "Frozen"
count = 8
draws = 2
columns = [{ label = "Clean" }, { label = "PGD", attack = "pgd-transfer,steps=3" }]
rows = [{ label = "Bare", method = "none" }, { label = "DDPM", method = "ddpm,steps=2" }]
"""


def finish(command, out):
    assert run([*command.split(), "--out", out]) == 0


def interrupt_run(name, command):
    """Leaves every second unit, and keeps the whole run's tables beside the folder."""
    finish(command, name)
    Path(name, "report.json").rename(f"{name}.json")
    if name == "tune":
        Path(name, "settings.toml").rename("tuned.toml")
    for unit in sorted(Path(name).rglob("shards/*.npz"))[1::2]:
        unit.unlink()
    for path in Path(name).iterdir():
        if path.name not in ("run.json", "shards", "store"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def interrupt_training(command, whole, stopped):
    finish(command, whole)
    Path(whole, "samples.png").unlink(missing_ok=True)
    clip = "torch.nn.utils.clip_grad_norm_"
    real, steps = sys.modules["torch"].nn.utils.clip_grad_norm_, iter(range(5))

    def clip_or_stop(*arguments):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch(clip, clip_or_stop):
        assert run([*command.split(), "--checkpoint-seconds", "0", "--out", stopped]) == 130
    Path(stopped, "samples.png").unlink(missing_ok=True)


def freeze():
    toys.save_data(count=8)
    Path("experiment.toml").write_text(EXPERIMENT)
    Path("settings.toml").write_text('method = "purify++"\nsteps = 2\n')
    interrupt_training(commands.TRAIN, "denoiser", "denoiser-stopped")
    interrupt_training(commands.TRAIN_GUIDED, "guided", "guided-stopped")
    finish(commands.TRAIN_CLASSIFIER, "resnet")
    Path("resnet/run.json").unlink()
    for name, command in commands.RUNS.items():
        interrupt_run(name, command)
    finish(commands.EXPORT, "export.onnx")
    images, key = toys.at_distances([0.1, 1])[0], unperturb.Key(0)
    outputs = {
        name: unperturb.load_purifier(name, precision="float32")(images, key=key)
        for name in ("auto", "settings.toml", "tuned.toml")
    }
    outputs["./resnet"] = unperturb.load_classifier("./resnet")(images)
    np.savez("outputs.npz", **{name.strip("./"): values.numpy() for name, values in outputs.items()})
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        freeze()
        shutil.make_archive(str(HERE / sys.argv[1]), "zip")
        os.chdir(HERE)
    surface = {"names": commands.public_names(), "flags": commands.flags()}
    lines = (",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) for part in surface.values())
    (HERE / f"{sys.argv[1]}.json").write_text('{{"names": {{\n{}\n}}, "flags": {{\n{}\n}}}}\n'.format(*lines))
