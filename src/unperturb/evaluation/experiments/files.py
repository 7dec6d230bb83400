"""Experiment files: what they say, and how they are found and read."""

import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    StrictInt,
    StrictStr,
    model_validator,
)

from unperturb._util.choices import parse_choice, refuse_code
from unperturb._util.files import expand_home, read_table
from unperturb.defences.settings_files import is_settings_file
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.options import GROUPS, ReproduceConfig, experiment_names, experiment_path
from unperturb.models.specs import beside

Text = Annotated[StrictStr, Field(min_length=1, max_length=2000)]
_MOST_LINES = 200
SUITED = "auto"  # as a denoiser: for each method, the bundled one that suits it


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Role(_Table):
    """A place for a model, as a table `[models.NAME]`.

    Attributes:
        kind: classifier, denoiser or method.
        default: Its spec. With neither this nor `like`, the rows that need it are only quoted until a user fills
            it.
        first_default: Its spec in a run folder that the first release began.
        like: Makes it follow the main model of its kind.
        paper: What the paper's model is.
        where: Where that can be had.
        download: The spec that `--papers-models` puts here.
        resize: For a denoiser, a side. If it takes images of that side, every diffusion method scales them to it.
        parameters: The size of the paper's model. A model within 2% of it is taken to be the paper's.
        default_is_papers: Whether the default is the paper's model.
    """

    kind: Literal["classifier", "denoiser", "method"]
    default: Text | None = None
    first_default: Text | None = None
    like: Text | None = None
    paper: Text | None = None
    where: Text | None = None
    download: Text | None = None
    resize: Annotated[StrictInt, Field(ge=1)] | None = None
    parameters: Annotated[FiniteFloat, Field(gt=0)] | None = None
    default_is_papers: bool = False

    def how_to_fill(self, name: str) -> str:
        flag = f"--{name} SPEC" if name == self.kind else f"--model {name}=SPEC"
        where = f" ({self.where})" if self.where else ""
        return f"Give {self.paper or f'a {self.kind}'}{where} as {flag}"


class Conditions(_Table):
    """What a cell measures. A column's replace a row's, and a row's the experiment's.

    Attributes:
        method: As `--method` takes it.
        set: Further settings of the method.
        attack: As `--attack` takes it. Attacks of your own, and those on another model, run in `evaluate` only.
        attack_on: Another method to make the attack on.
        norm: As `--norm` takes it.
        eps: As `--eps` takes it.
        model: One of the `models`, to replace the classifier, the denoiser or the method.
    """

    method: Text | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    attack: Text | None = None
    attack_on: Text | None = None
    norm: Text | None = None
    eps: Text | float | None = None
    model: Text | None = None


class Column(Conditions):
    """A column, which may also hold any condition.

    Attributes:
        label: Its name.
        quoted: Whether it shows the paper's figures alone.
        x: For curves, its place on each named axis. Each row is then a line.
    """

    label: Text
    quoted: bool = False
    x: dict[Text, FiniteFloat] = Field(default_factory=dict)


class Row(Conditions):
    """A row, which may also hold any condition.

    Attributes:
        label: Its name.
        paper: The paper's figure, or "-", for each column.
        line: For curves, the line that it belongs to.
        x: For curves, its place on each named axis. Each column is then a chart.
    """

    label: Text
    paper: list[StrictInt | FiniteFloat | Text] = Field(default_factory=list)
    line: Text | None = None
    x: dict[Text, FiniteFloat] = Field(default_factory=dict)


class Claim(_Table):
    """A claim holds if the 95% paired interval lies wholly on its side.

    Attributes:
        text: The claim in words.
        first: The row and the column of the cell that is said to be higher.
        second: Those of the other cell.
        within: Claims instead that the two are at most so many points apart.
    """

    text: Text
    first: tuple[Text, Text]
    second: tuple[Text, Text]
    within: Annotated[FiniteFloat, Field(gt=0, le=100)] | None = None


class Experiment(_Table):
    """A table of measurements, as a TOML file.

    `based_on` may name another experiment or file to start from. This one's keys replace that one's, but their
    models, notes and departures join, and new rows or columns drop its claims.

    Attributes:
        title: The report's heading.
        source: The paper's table. With one, a run with fewer images or draws counts as a departure.
        data: The name of the intended data.
        shape: Its channels, height and width. Another shape is a departure.
        size: As `--size` takes it.
        count: The images to sample.
        draws: The draws on which each is scored.
        figure: curves, cost, grid, noise-map or spectrum.
        departures: How the experiment differs from the paper.
        notes: Further text for the report.
        models: The models by name. Without a `denoiser`, each method takes the bundled one that suits it.
        defaults: The conditions of every cell.
        columns: The table's columns.
        rows: Its rows.
        claims: The claims to judge.
    """

    title: Text
    source: Text | None = None
    data: Text | None = None
    shape: tuple[int, int, int] | None = None
    size: Annotated[Text, BeforeValidator(str)] = "auto"
    count: Annotated[int, Field(ge=1)] = 512
    draws: Annotated[int, Field(ge=1)] = 1
    figure: Literal["curves", "cost", "grid", "noise-map", "spectrum"] | None = None
    departures: list[Text] = Field(default_factory=list)
    notes: list[Text] = Field(default_factory=list)
    models: dict[Text, Role] = Field(default_factory=dict)
    defaults: Conditions = Conditions()
    columns: Annotated[list[Column], Field(min_length=1, max_length=_MOST_LINES)]
    rows: Annotated[list[Row], Field(min_length=1, max_length=_MOST_LINES)]
    claims: list[Claim] = Field(default_factory=list)

    @property
    def conditions(self) -> list[Conditions]:
        return [self.defaults, *self.rows, *self.columns]

    @model_validator(mode="after")
    def _labels_agree(self) -> Self:
        rows, columns = [row.label for row in self.rows], [column.label for column in self.columns]
        for labels in (rows, columns):
            if twice := next((label for label in labels if labels.count(label) > 1), None):
                raise ValueError(f"the label {twice!r} is used twice")
        for row in self.rows:
            if row.paper and len(row.paper) != len(columns):
                raise ValueError(f'{row.label!r} needs a paper figure, or "-", for each of {len(columns)} columns')
        for place in (place for claim in self.claims for place in (claim.first, claim.second)):
            if place[0] not in rows or place[1] not in columns:
                raise ValueError(f"a claim names {list(place)}, which is not a row's label and a column's")
        if self.figure == "curves" and not (all(r.x for r in self.rows) or all(c.x for c in self.columns)):
            raise ValueError("curves need an x in every row, or in every column")
        return self

    @model_validator(mode="after")
    def _models_are_declared(self) -> Self:
        for name in (each.model for each in self.conditions):
            if name is not None and name not in self.models:
                raise ValueError(f"the model {name!r} is not under [models]")
        for name, role in self.models.items():
            if name in ("classifier", "denoiser") and role.kind != name:
                raise ValueError(f"the model {name!r} must be of that kind")
            if role.like is not None and (role.like != role.kind or role.like == name or role.kind == "method"):
                raise ValueError(f'{name!r} can only be like the "classifier" or the "denoiser", of its own kind')
        return self


# Finds and reads experiment files: ours by name, and users' by path.


FORMAT_VERSION = 1
_DEEPEST = 10
_PLACE = re.compile(r"\.(\d+)")


def read_experiment(name: str, *, trust_code: bool = False) -> Experiment:
    path = _find(name)
    with explained(f"read the experiment {name}"):
        table = _read(path, _DEEPEST)
        table["models"] = {"classifier": {"kind": "classifier"}} | table["models"]
        table["models"].setdefault("denoiser", {"kind": "denoiser", "default": SUITED})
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


# Several experiments from one command, each on its own data set, with one store between them.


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
