"""Rebuilds the bundled models from their recipes: `python recipes/rebuild.py [NAME ...] [FLAG ...]`.

Run it in a folder that has the data sets under data/. Each model goes to out/NAME, after any in out/ that its
recipe names. A recipe that names a bundled model, as NAME@N, takes the one in the package. A finished model is
kept, and a stopped one resumes, unless it was begun with other settings. It uses a GPU where there is one. Flags
after the names go to `unperturb train`, as in `--device cuda:1`.

The recipes read data/cifar10, data/mnist, the NIPS 2017 photos as data/photos/train/images, and the ResNet-20 of
akamaster/pytorch_resnet_cifar10 as data/classifiers/resnet20.safetensors. `photo` downloads its classifiers, and
only `default@1` and `robust` need data/imagenet. The times on some cards were taken with convolutions that were
written for one CPU, so expect a rebuild to take longer.
"""

import itertools
import sys
import tomllib
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from unperturb.cli.app import run
from unperturb.models.architectures.by_name import DENOISER_ARCHITECTURES, USUAL_DENOISER

Recipe = Mapping[str, Any]
INTERRUPTED = 130
PAIRS = {"default": ("small", "photo")}


def needs(recipe: Recipe) -> list[str]:
    """The names of the models in out/ that it starts from or learns from."""
    classifiers = (spec for data in recipe["data"] for spec in data.get("classifiers", ()))
    specs = [recipe.get("init", ""), recipe.get("teacher", ""), *classifiers]
    return [spec.removeprefix("out/") for spec in specs if spec.startswith("out/")]


def kind(recipe: Recipe) -> str:
    architecture = recipe.get("architecture", USUAL_DENOISER)
    return (
        "denoiser"
        if architecture in DENOISER_ARCHITECTURES
        else "guard"
        if architecture == "guard"
        else "classifier"
    )


def in_order(recipes: Mapping[str, Recipe], names: Sequence[str]) -> list[str]:
    """These models and all that they need, each after what it needs."""
    graph, waiting = {}, [each for name in names for each in PAIRS.get(name, (name,))]
    while waiting:
        if (name := waiting.pop(0)) not in recipes:
            sys.exit(f"There is no recipe {name}. The recipes are {', '.join(recipes)}.")
        if name not in graph:
            graph[name] = needs(recipes[name])
            waiting += graph[name]
    return list(TopologicalSorter(graph).static_order())


def main(arguments: Sequence[str], folder: Path = Path(__file__).parent) -> int:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    recipes = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in sorted(folder.glob("*.toml"))}
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    failed = []
    for name in in_order(recipes, names or list(recipes)):
        command = ["train", kind(recipes[name]), "--recipe", str(folder / f"{name}.toml")]
        print(f"Building {name}.", flush=True)
        if (status := run([*command, "--out", f"out/{name}", *arguments[len(names) :]])) == INTERRUPTED:
            return status
        if status:  # one missing data set must not hold up the models that do without it
            failed.append(name)
    if failed:
        print(f"These models were not built: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
