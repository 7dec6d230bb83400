"""Several experiments from one command, each on its own data set, with one store between them."""

from dataclasses import replace
from typing import NamedTuple

from unperturb._util.choices import parse_choice
from unperturb._util.files import expand_home
from unperturb.errors import UnperturbError
from unperturb.evaluation.experiments.catalogue import read_experiment
from unperturb.evaluation.experiments.experiment import Experiment
from unperturb.evaluation.experiments.names import GROUPS, experiment_names
from unperturb.evaluation.options import ReproduceConfig

# By the words that the bundled experiments use for them.
_DATA_SETS = {
    "CIFAR-10's test set": "cifar10",
    "MNIST's test set": "mnist",
    "ImageNet's validation set": "imagenet",
}


class Member(NamedTuple):
    name: str
    experiment: Experiment
    config: ReproduceConfig


def plan_group(group: str, config: ReproduceConfig) -> tuple[list[Member], list[str]]:
    """The experiments whose data was given, each with the options that apply to it, and the names of the rest."""
    data = _data_by_set(group, config.data)
    if config.specs and len(data) > 1:
        raise UnperturbError("a model suits one data set: give --data only that one, or leave the model out")
    members, left_out = [], []
    for name in (name for name in experiment_names() if name.partition("/")[0] in GROUPS[group]):
        experiment = read_experiment(name)
        if (spec := data.get(_DATA_SETS[str(experiment.data)])) is None:
            left_out.append(name)
        else:
            members.append(Member(name, experiment, _own_config(name, experiment, replace(config, data=spec))))
    if not members:
        raise UnperturbError(f"no experiment of {group} is on {' or '.join(data)}")
    for role in config.specs:
        if not any(role in member.config.specs for member in members):
            raise UnperturbError(f"none of these experiments has the model {role!r}")
    for text in config.skip:
        if not any(text in member.config.skip for member in members):
            raise UnperturbError(f"no label of these experiments has {text!r} in it, to skip")
    return members, left_out


def _data_by_set(group: str, text: str) -> dict[str, str]:
    before, data = parse_choice(f",{text}")
    if before or not data.keys() <= set(_DATA_SETS.values()) or not all(data.values()):
        raise UnperturbError(
            f"{group} is several experiments, so --data names each set, as in cifar10=SPEC,mnist=SPEC,imagenet=SPEC"
        )
    return {name: str(spec) for name, spec in data.items()}


def _own_config(name: str, experiment: Experiment, config: ReproduceConfig) -> ReproduceConfig:
    out = expand_home(config.out or "")
    labels = [row.label for row in experiment.rows] + [column.label for column in experiment.columns]
    return replace(
        config,
        out=out / name,
        store=config.store or out / "store",
        model=tuple(text for text in config.model if text.partition("=")[0].strip() in experiment.models),
        skip=tuple(text for text in config.skip if any(text.casefold() in label.casefold() for label in labels)),
    )
