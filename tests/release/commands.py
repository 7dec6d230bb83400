"""The commands whose folders are frozen in tests/release, and how to list the public surface."""

import importlib
import inspect

_MODELS = "--data data.npz --classifier toys:linear --precision float32 --batch-size 4"
_ATTACKS = "--attack pgd-transfer --attack pgd-eot --steps 3 --eot 2 --draws 3"
RUNS = {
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
TRAIN = "train denoiser --data data.npz --images 48 --batch 4 --widths 4,4 --blocks 1,1 --precision float32"
TRAIN_GUIDED = f"{TRAIN} --init ./denoiser --sigma 0.2 --classifier toys:linear --attack transfer"
TRAIN_CLASSIFIER = "train classifier --data data.npz --images 48 --batch 4 --architecture resnet-8"
EXPORT = "export --denoiser ./denoiser --method ddpm,steps=2 --size 8 --noise-input"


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
    commands |= {f"train {name}": app["train"][name] for name in ("denoiser", "classifier")}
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
