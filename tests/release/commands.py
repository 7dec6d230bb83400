"""The commands whose folders are frozen in tests/release, and how to list the public surface."""

import importlib
import inspect
from unittest import mock

import torch
import toys
from small_models import smooth_images

import unperturb

_MODELS = "--data data.npz --classifier toys:linear --precision float32 --batch-size 4"
_ATTACKS = "--attack pgd-transfer --attack pgd-eot --steps 3 --eot 2 --draws 3"
_TRANSFERRED = "--attack pgd-transfer,steps=3 --draws 2"
_FIRST_RUNS = {
    "evaluate": f"evaluate {_MODELS} {_ATTACKS} --method auto --method ddpm,steps=2 --method toys:noise "
    "--attack square --attack apgd-eot",
    "quick": f"evaluate {_MODELS} --preset quick --denoiser ./denoiser --method one-shot",
    "classifier": "evaluate --data data.npz --classifier cifar10-wrn --precision float32 --batch-size 4 "
    "--method settings.toml --attack none --draws 2",
    "attack": f"attack {_MODELS} --steps 3 --draws 1",
    "tune": f"tune {_MODELS} {_ATTACKS} --method purify++,steps=2 --try sigma=0.05,0.3",
    "certify": f"certify {_MODELS} --draws 20 --guess-draws 4 --count 4",
    "reproduce": f"reproduce experiment.toml {_MODELS}",
}
_SECOND_RUNS = _FIRST_RUNS | {
    "tune": f"tune {_MODELS} {_TRANSFERRED} --eps 2/255 --max-drop 1 --method purify++ --try sigma=0.05,0.1",
    "defaults": f"evaluate --data data.npz --classifier toys:linear --batch-size 4 {_TRANSFERRED} "
    "--method purify++ --method mani-pure --method freqpure,steps=2 --method purify++,total_steps=25,steps=3",
    "budgets": f"evaluate {_MODELS} {_TRANSFERRED} --eps 2/255,6/255 --method jpeg --method purify++,steps=3",
    "gate": f"evaluate {_MODELS} {_TRANSFERRED} --method gate.toml --attack gate-trip,steps=2",
    "guarded": f"evaluate {_MODELS} {_TRANSFERRED} --method guarded,guard=./guard,purifier=mani-pure",
    "certify-steps": f"certify {_MODELS} --draws 10 --guess-draws 4 --count 2 --method purify++,steps=2",
    "table": f"reproduce purify++/table-8 {_MODELS} --denoiser diffusion --count 8 --skip 00 --skip 50",
}
TRAIN = "train denoiser --data data.npz --images 48 --batch 4 --widths 4,4 --blocks 1,1 --precision float32"
_FIRST_TRAININGS = {
    "denoiser": TRAIN,
    "guided": f"{TRAIN} --init ./denoiser --sigma 0.2 --classifier toys:linear --attack transfer",
}
_SECOND_TRAININGS = _FIRST_TRAININGS | {
    "remover": f"{TRAIN} --architecture light --sigma 0.2 --classifier toys:linear --attack transfer --remover 16",
    "guard": "train guard --data data.npz --images 48 --batch 4 --architecture resnet-8 --precision float32 "
    "--classifier toys:linear",
}
# For each release, by the name of the folder that the command wrote.
RUNS = {"0e2c6e2": _FIRST_RUNS, "1025ef6": _SECOND_RUNS}
TRAININGS = {"0e2c6e2": _FIRST_TRAININGS, "1025ef6": _SECOND_TRAININGS}
TRAIN_CLASSIFIER = "train classifier --data data.npz --images 48 --batch 4 --architecture resnet-8"
EXPORT = "export --denoiser ./denoiser --method ddpm,steps=2 --size 8 --noise-input"
SCREEN = "screen data.npz --classifier toys:linear --clean honest.npz --false-alarms 0.1 --precision float32"


def without_bfloat16():
    """A run records what the precision "auto" chose, so the frozen ones are made and resumed as on one CPU."""
    features = {name: value for name, value in torch.cpu.get_capabilities().items() if "bf16" not in name}
    return mock.patch("torch.cpu.get_capabilities", return_value=features)


def outputs():
    """What the second release's settings files and trained models make of a few images."""
    torch.manual_seed(0)
    images, photo, key = toys.at_distances([0.1, 1])[0], smooth_images(1, 3, 72, 40), unperturb.Key(0)
    found = {"gate.toml": unperturb.load_defence("gate.toml", "toys:linear", precision="float32")(images, key)}
    for name in ("settings.toml", "tuned.toml", "purify.toml", "mani.toml"):
        purifier = unperturb.load_purifier(name, precision="float32")
        found |= {name: purifier(images, key), f"{name} on a photo": purifier(photo, key)}
    for name in ("denoiser", "guided", "remover"):
        found[name] = unperturb.load_purifier(denoiser=f"./{name}", precision="float32")(images, key)
    found |= {name: unperturb.load_classifier(f"./{name}")(images) for name in ("resnet", "guard")}
    return {name: values.numpy() for name, values in found.items()}


def public_names():
    """Each public name's parameters, as "name", "*name" if keyword-only, and "=" after one with a default."""
    found = {}
    for package in ("unperturb", "unperturb.parts", "unperturb.integrations"):
        module = importlib.import_module(package)
        for name in module.__all__:
            item = getattr(module, name)
            found[f"{package}.{name}"] = _parameters(item)
            own = [base for base in getattr(item, "__mro__", ()) if base.__module__.startswith("unperturb")]
            for member in {member for base in own for member in vars(base) if not member.startswith("_")}:
                found[f"{package}.{name}.{member}"] = _parameters(getattr(item, member, None))
    return dict(sorted(found.items()))


def _parameters(item):
    if not callable(item) or (inspect.isclass(item) and issubclass(item, Exception)):
        return []
    return [
        "*" * (each.kind is each.KEYWORD_ONLY) + name + "=" * (each.default is not each.empty)
        for name, each in inspect.signature(item).parameters.items()
    ]


def flags():
    from unperturb.cli.app import app

    commands = {name: app[name] for name in app if not name.startswith("-") and name != "train"}
    commands |= {f"train {name}": app["train"][name] for name in app["train"] if not name.startswith("-")}
    return {
        name: sorted(
            flag
            for argument in command.assemble_argument_collection()
            if argument.show
            for flag in argument.names
            if flag.startswith("--")
        )
        for name, command in commands.items()
    }
