"""Finds and reads experiment files: ours by name, and users' by path."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic

from unperturb._util.choices import parse_choice
from unperturb._util.files import expand_home, read_table
from unperturb._util.user_code import refuse_code
from unperturb.defences.settings_files import is_settings_file
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.experiments.experiment import SUITED, Experiment
from unperturb.evaluation.experiments.names import experiment_names, experiment_path
from unperturb.evaluation.options import ReproduceConfig
from unperturb.models.formats.specs import beside

FORMAT_VERSION = 1
_DEEPEST = 10
_PLACE = re.compile(r"\.(\d+)")


def read_experiment(name: str, *, trust_code: bool = False) -> Experiment:
    path = _find(name)
    with explained(f"read the experiment {name}"):
        table = _read(path, _DEEPEST)
        table["models"] = {"classifier": {"kind": "classifier"}} | table["models"]
        table["models"].setdefault("denoiser", {"kind": "denoiser", "default": SUITED, "first_default": "default"})
        try:
            experiment = Experiment.model_validate(table)
        except pydantic.ValidationError as error:
            raise UnperturbError(_explain(error)) from None
        refuse_code(_specs(experiment), trusted=trust_code)
    return experiment


def with_papers_models(experiment: Experiment, config: ReproduceConfig) -> ReproduceConfig:
    """Spells out --papers-models, so that the report's command names each model."""
    if not config.papers_models:
        return config
    roles = (each for each in experiment.models.items() if each[0] not in config.specs)
    downloads = [f"{name}={role.download}" for name, role in roles if role.download]
    return replace(config, papers_models=False, model=(*config.model, *downloads))


def check_given_models(experiment: Experiment, config: ReproduceConfig) -> None:
    """Refuses a wrong path before torch loads, and says where the paper's model can be had."""
    for name, spec in config.specs.items():
        if (role := experiment.models.get(name)) and role.kind != "method":
            try:
                config.check_model(spec, role.kind)
            except UnperturbError as error:
                raise UnperturbError(f"{error}. {role.how_to_fill(name)}") from error


def _find(name: str) -> Path:
    if is_settings_file(name):
        return expand_home(name)
    if name.lower() not in experiment_names():
        raise UnperturbError(f"there is no experiment {name!r}: give a .toml file, or a name from --list")
    return experiment_path(name.lower())


def _read(path: Path, depth: int) -> dict[str, Any]:
    """A file's own values replace those of the one that it is `based_on`, but its models and remarks join."""
    if not depth:
        raise UnperturbError("its based_on lines go in a circle")
    table, _ = read_table(path, FORMAT_VERSION)
    models, base_name = table.get("models", {}), table.pop("based_on", None)
    if not isinstance(models, dict) or not all(isinstance(role, dict) for role in models.values()):
        raise UnperturbError("each model is a table, such as [models.classifier]")
    for role in models.values():
        if isinstance(role.get("default"), str):
            role["default"] = beside(path, role["default"])
    lines = [lines for key in ("rows", "columns") if isinstance(lines := table.get(key), list)]
    for each in itertools.chain([table.get("defaults")], *lines):
        if isinstance(each, dict) and is_settings_file(each.get("method")):
            each["method"] = beside(path, each["method"])
    if base_name is None:
        return table | {"models": models}
    if not isinstance(base_name, str):
        raise UnperturbError("based_on takes a name or a path, in quotes")
    is_path = is_settings_file(base_name)
    base = _read(path.parent / os.path.expanduser(base_name) if is_path else _find(base_name), depth - 1)
    if table.keys() & {"rows", "columns"}:
        base.pop("claims", None)  # which name the old ones
    joined = {key: [*base[key], *table[key]] for key in ("notes", "departures") if _are_lists(key, base, table)}
    return base | table | joined | {"models": base["models"] | models}


def _are_lists(key: str, *tables: dict[str, Any]) -> bool:
    return all(isinstance(table.get(key), list) for table in tables)


def _specs(experiment: Experiment) -> list[object]:
    """Everything that could name code, among them the settings that follow a method or a model."""
    texts = [
        spec for role in experiment.models.values() for spec in (role.default, role.first_default, role.download)
    ]
    for each in experiment.conditions:
        texts += [each.method, each.attack, each.attack_on, *each.set.values()]
    return [part for text in texts if isinstance(text, str) for part in (text, *_values(text))]


def _values(choice: str) -> list[str]:
    return [value for value in parse_choice(choice)[1].values() if isinstance(value, str)]


def _explain(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    place = _PLACE.sub(lambda match: f" {int(match[1]) + 1}", ".".join(map(str, problem["loc"])))
    message = "there is no such key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{place}: {message}" if place else message.removeprefix("Value error, ")
