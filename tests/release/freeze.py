"""Stores what the installed release writes, and its manual's programs, for test_release.py.

python tests/release/freeze.py COMMIT
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import commands  # noqa: E402
import gate_toys  # noqa: E402
import manual  # noqa: E402
import numpy as np  # noqa: E402
import toys  # noqa: E402

from unperturb.cli.app import run  # noqa: E402

EXPERIMENT = """format_version = 1
title = "Frozen"
count = 8
draws = 2
columns = [{ label = "Clean" }, { label = "PGD", attack = "pgd-transfer,steps=3" }]
rows = [
    { label = "Bare", method = "none" },
    { label = "Purify++", method = "purify++" },
    { label = "MANI-Pure", method = "mani-pure" },
]
"""
# The members that the API reference leaves out.
HIDDEN = re.compile(r"unperturb\.(Defended|Purifier|parts\.\w+CLIPure)\.(?!(decide|vote|forward|calls|sigma)$)")
SETTINGS = {
    "settings.toml": 'method = "purify++"\nsteps = 2\n',
    "purify.toml": 'format_version = 2\nmethod = "purify++"\n',
    "mani.toml": 'format_version = 2\nmethod = "mani-pure"\n',
}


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


def keep_programs(release):
    """Each page of the release's manual, with nothing but its examples."""

    def git(*words):
        return subprocess.run(["git", *words], cwd=HERE.parents[1], check=True, capture_output=True).stdout.decode()

    Path("manual").mkdir()
    for page in git("ls-tree", "--name-only", release, "README.md", "docs/").split():
        if page.endswith(".md"):
            examples = (found[0] for found in manual.FENCED.finditer(git("show", f"{release}:{page}")))
            Path("manual", Path(page).name).write_text("\n".join(examples), encoding="utf-8")


def freeze(release):
    toys.save_data(count=8)
    np.savez("honest.npz", images=(255 * gate_toys.honest(24)[0]).round().byte().numpy())
    for name, text in {"experiment.toml": EXPERIMENT, **SETTINGS}.items():
        Path(name).write_text(text)
    for name, command in commands.TRAININGS[release].items():
        interrupt_training(command, name, f"{name}-stopped")
    finish(commands.TRAIN_CLASSIFIER, "resnet")
    Path("resnet/run.json").unlink()
    finish(f"{commands.SCREEN} --method purify++", "screened")
    Path("screened/settings.toml").rename("gate.toml")
    shutil.rmtree("screened")
    for name, command in commands.RUNS[release].items():
        interrupt_run(name, command)
    finish(commands.EXPORT, "export.onnx")
    np.savez("outputs.npz", **commands.outputs())
    keep_programs(release)
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, commands.without_bfloat16():
        os.chdir(folder)
        freeze(sys.argv[1])
        shutil.make_archive(str(HERE / sys.argv[1]), "zip")
        os.chdir(HERE)
    shown = {name: parameters for name, parameters in commands.public_names().items() if not HIDDEN.match(name)}
    surface = {"names": shown, "flags": commands.flags()}
    lines = (",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) for part in surface.values())
    (HERE / f"{sys.argv[1]}.json").write_text('{{"names": {{\n{}\n}}, "flags": {{\n{}\n}}}}\n'.format(*lines))
