"""Tiny trainings, and the models that guide them. The functions serve as `small_runs:name` factories."""

import json
import os
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import nn
from toys import Dying, Function, Linear

import unperturb
from unperturb.cli.app import run
from unperturb.parts import GaussianDenoiser
from unperturb.training.loop import Trainer

ON_CPU = "--precision float32 --device cpu"
SMALL = f"--widths 16 --blocks 1 --batch 16 {ON_CPU}"
SPREAD = 0.25


def command(options, out="model", usual=SMALL):
    """`options` replace the usual ones."""
    words = usual.split()
    kept = [
        word
        for pair in zip(words[::2], words[1::2], strict=True)
        if pair[0] not in options.split()
        for word in pair
    ]
    return [*f"train denoiser --data data.npz --out {out}".split(), *kept, *options.split()]


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def train(options, out="model", usual=SMALL):
    assert run(command(options, out, usual)) == 0
    return weights(out)


def stop_after(steps, arguments):
    """Leaves a checkpoint after this many more steps, as Ctrl-C would."""
    real, left = Trainer._step, iter(range(steps))

    def step_or_stop(trainer):
        if next(left, None) is None:
            raise KeyboardInterrupt
        real(trainer)

    with mock.patch.object(Trainer, "_step", step_or_stop):
        assert run([*arguments, "--checkpoint-seconds", "0"]) == 130


def recipe_on_card(folder):
    return tomllib.loads(card(folder).split("## Settings")[1])


def settings_for(sides, **options):
    """What training for a classifier would run with. It is stopped before its first step."""
    options = {"data": torch.zeros(2, 3, *sides)} | options
    options = {"classifier": lambda x: x.mean((2, 3)), "precision": "float32", "device": "cpu"} | options
    with mock.patch.object(Trainer, "__init__", side_effect=KeyboardInterrupt) as made, suppress(KeyboardInterrupt):
        unperturb.train("denoiser", out="unwritten", **options)
    return made.call_args.args[0].config


def refusal(arguments, capsys):
    capsys.readouterr()
    assert run(arguments) == 2
    return " ".join(capsys.readouterr().err.split())


def stored(folder, name="training.json"):
    return json.loads(Path(folder, name).read_bytes())


def card(folder):
    return Path(folder, "README.md").read_text(encoding="utf-8")


def largest_difference(one, other):
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def exit_codes(context, arguments, environments):
    """Runs the command in a process for each environment. A plain fork fails once autograd has started threads."""
    processes = [context.Process(target=_run_in, args=(arguments, each), daemon=True) for each in environments]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def _run_in(arguments, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.exit(run(arguments))


def narrow_teacher():
    return GaussianDenoiser(0.3, 0.1)


def bright_teacher():
    return GaussianDenoiser(0.4, 0.01)


def grey_teacher():
    teacher = narrow_teacher()
    teacher.register_forward_hook(lambda _, __, estimate: estimate[:, :1])
    return teacher


def doubling_teacher():
    """With the fingerprint of `narrow_teacher`."""
    teacher = narrow_teacher()
    teacher.register_forward_hook(lambda _, __, estimate: 2 * estimate)
    return teacher


def light_meter():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), Function(lambda x: 10 * x), Function(_opposed))


def _opposed(level):
    return torch.stack([level.mean((1, 2, 3)) - 5, 5 - level.mean((1, 2, 3))], dim=1)


def dying():
    fuse = Dying()
    return nn.Sequential(Function(lambda images: images + 0 * fuse(images)), Linear())


def renamed_linear():
    return Linear()


def linear_with_half_the_gradient():
    return nn.Sequential(Function(lambda images: (images + images.detach()) / 2), Linear())


def detached_linear():
    return nn.Sequential(Function(torch.Tensor.detach), Linear())
