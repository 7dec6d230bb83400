"""From an experiment's rows and columns to what each cell measures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from unperturb._util.choices import names_code, parse_choice
from unperturb.attacks.attack import Attack, make_attack
from unperturb.attacks.registry import CLEAN
from unperturb.attacks.threat import Threat
from unperturb.defences.building import Builder
from unperturb.defences.methods import Method, parse_method, with_auto_resolved
from unperturb.defences.registry import AUTO, BARE, METHODS
from unperturb.defences.settings_files import is_settings_file, overridden
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.experiments.files import SUITED, Column, Conditions, Experiment, Role, Row
from unperturb.evaluation.options import ReproduceConfig
from unperturb.migrate import Defaults
from unperturb.models.clip import ZeroShotClassifier
from unperturb.models.loading import load_classifier, load_denoiser

Place = tuple[str, str]  # a row's label and a column's


@dataclass(frozen=True)
class Cell:
    """One accuracy. `attack` is None for the clean images, and is made on `attack_on` if that is not None."""

    classifier: str
    method: Method
    attack: Attack | None
    threat: Threat
    attack_on: Method | None = None


def spelled(method: Method) -> str:
    """As `evaluate --method` takes it."""
    return ",".join([str(method.source), *(f"{name}={value}" for name, value in method.settings.items())])


_SIZE_TOLERANCE = 0.02  # loaders drop unused tensors, and keep running statistics


class Roles:
    """The models that fill an experiment's roles. `specs` has each, and lacks a role that nobody fills."""

    def __init__(self, declared: Mapping[str, Role], given: Mapping[str, str], *, trust_code: bool = False) -> None:
        if unknown := sorted(given.keys() - declared.keys()):
            raise UnperturbError(f"this experiment has no model {unknown[0]!r}; it has {', '.join(declared)}")
        self.declared, self.given, self._trust_code = declared, given, trust_code
        own = {name: given.get(name, role.default) for name, role in declared.items()}
        self.specs = {
            name: spec for name, role in declared.items() if (spec := own[name] or own.get(role.like or ""))
        }
        self.clip: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._image_sizes: dict[str, object] = {}

    def check(self, names: Iterable[str]) -> None:
        """Loads each model once, so that a missing one is named before anything is computed."""
        for name in names:
            role, spec = self.declared[name], self.specs[name]
            if role.kind == "method" or spec == SUITED or spec in self._sizes:
                continue
            trusting = partial(load_classifier, trust_code=self._trust_code)
            load = trusting if role.kind == "classifier" else load_denoiser
            try:
                model = load(spec, precision="float32", device="cpu")
            except UnperturbError as error:
                raise UnperturbError(f"{error}. {self.how_to_fill(name)}") from error
            self._sizes[spec], self._image_sizes[spec] = _size(model), getattr(model, "size", None)
            if isinstance(model, ZeroShotClassifier):
                self.clip.add(spec)

    def denoiser(self, name: str | None) -> str | None:
        """None leaves the choice to each method."""
        return None if name is None or self.specs[name] == SUITED else self.specs[name]

    def resizing(self, name: str) -> dict[str, int]:
        """The setting that scales images up for the paper's denoiser, or for another that takes only its size."""
        side = self.declared[name].resize
        return {"resize": side} if side and self._image_sizes.get(self.specs[name]) == (side, side) else {}

    def how_to_fill(self, name: str) -> str:
        return self.declared[name].how_to_fill(name)

    def departure(self, name: str) -> str | None:
        """A model of the paper's size is taken for the paper's: no published checksum could say more."""
        role, spec = self.declared[name], self.specs[name]
        if role.paper is None or spec == role.download or (spec == role.default and role.default_is_papers):
            return None
        sized = spec != role.default and role.parameters and spec in self._sizes
        if sized and role.parameters and abs(self._sizes[spec] / role.parameters - 1) < _SIZE_TOLERANCE:
            return None
        if role.parameters or spec == role.default or role.default_is_papers:
            return f"{spec} stands in for {role.paper}."
        return f"{spec} stands for {role.paper}; nothing checks that it is that model."


def _size(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.state_dict().values() if isinstance(weight, Tensor))


class Cells(dict[Place, Cell]):
    """Those that can run with these models.

    Attributes:
        roles: The names of the models that they use.
        departures: How they differ from the file's protocol.
        notes: Why any others are left empty.
    """

    def __init__(self, experiment: Experiment, roles: Roles, config: ReproduceConfig, defaults: Defaults) -> None:
        self._experiment, self._roles, self._config, self._defaults = experiment, roles, config, defaults
        self.roles: list[str] = []
        self.departures: list[str] = []
        self.notes: list[str] = []
        self._missing: list[str] = []
        self._whole: dict[Place, Cell] = {}  # before any cap
        for row in self._kept(experiment.rows):
            for column in self._kept([column for column in experiment.columns if not column.quoted]):
                self._add(row, column)
        if not self:
            reason = roles.how_to_fill(self._missing[0]) if self._missing else "Every cell is skipped or quoted"
            raise UnperturbError(f"there is nothing to run. {reason}")
        self.departures += [f"{label} was not run." for label in self._skipped()]

    def can_compare(self, first: Place, second: Place) -> bool:
        """Both must run, and no cap may have narrowed the difference that they are there to show."""
        if first not in self or second not in self:
            return False
        (a, b), (cut_a, cut_b) = ((cells[first], cells[second]) for cells in (self._whole, self))
        steps = a.method.source == b.method.source and a.method.settings.get("steps") != b.method.settings.get(
            "steps"
        )
        return _contrast(a.attack, b.attack) == _contrast(cut_a.attack, cut_b.attack) and not (
            steps and (a.method, b.method) != (cut_a.method, cut_b.method)
        )

    def _skipped(self) -> list[str]:
        labels = [row.label for row in self._experiment.rows] + [each.label for each in self._experiment.columns]
        for text in self._config.skip:
            if not any(text.casefold() in label.casefold() for label in labels):
                raise UnperturbError(f"no label has {text!r} in it, to skip; they are {'; '.join(labels)}")
        return [label for label in labels if self._is_skipped(label)]

    def _is_skipped(self, label: str) -> bool:
        return any(text.casefold() in label.casefold() for text in self._config.skip)

    def _kept(self, lines: Sequence[Any]) -> list[Any]:
        return [line for line in lines if not self._is_skipped(line.label)]

    def _add(self, row: Row, column: Column) -> None:
        given = _merged(self._experiment.defaults, row, column)
        roles = {"classifier": "classifier", "denoiser": "denoiser"}
        for name in (each.model for each in (self._experiment.defaults, row, column) if each.model):
            roles[self._roles.declared[name].kind] = name
        choice = given.method or AUTO
        if "method" in roles:  # the file's settings are for its own methods
            choice, given = self._roles.specs.get(roles["method"], BARE), given.model_copy(update={"set": {}})
        entry = METHODS.get(named := parse_choice(choice)[0].lower())
        if (named == BARE or (entry and not (entry.denoises or entry.purifier))) and not given.attack_on:
            del roles["denoiser"]
        if missing := next((name for name in roles.values() if name not in self._roles.specs), None):
            self._missing.append(missing)
            if self._roles.declared[missing].where or not row.paper:
                _once(self.notes, f"{row.label} was not run. {self._roles.how_to_fill(missing)}.")
            return
        self._roles.check(roles.values())
        specs = {kind: self._roles.specs[name] for kind, name in roles.items()}
        if named == "clipure" and specs["classifier"] not in self._roles.clip:
            _once(self.notes, f"{row.label} was not run, since it needs a CLIP classifier.")
            return
        with explained(f"set up {row.label}, {column.label}"):
            method = self._method(choice, roles.get("denoiser"))
            if method.source != BARE:
                method = method.with_settings(given.set)
            attack = None if given.attack in (None, CLEAN) else _attack(str(given.attack))
            whole = Cell(specs["classifier"], method, attack, Threat.parse(given.norm or "linf", given.eps))
            place = (row.label, column.label)
            self._whole[place] = whole
            other = self._method(given.attack_on, roles.get("denoiser")) if attack and given.attack_on else None
            self[place] = replace(
                whole,
                method=self._shortened(method),
                attack=attack and self._cut(attack),
                attack_on=other and self._shortened(other),
            )
        for name in roles.values():
            _once(self.roles, name)

    def _method(self, choice: str, role: str | None) -> Method:
        """A settings file keeps the denoiser that it was tuned with, unless the user names another."""
        parse = partial(parse_method, choice, {}, trust_code=self._config.trust_code, defaults=self._defaults)
        keeps_own = is_settings_file(parse_choice(choice)[0]) and role not in self._roles.given
        if keeps_own and (own := parse(None)).denoiser is not None:
            return with_auto_resolved(own)
        method = with_auto_resolved(parse(self._roles.denoiser(role)))
        if role and method.entry and method.entry.denoises:
            return replace(method, settings={**self._roles.resizing(role), **method.settings})
        return method

    def _shortened(self, method: Method) -> Method:
        """Fewer steps from the same noise."""
        most = self._config.max_method_steps
        if most is None or not (method.entry and method.entry.denoises):
            return method
        rounds = Builder(device="cpu").parts(method)
        assert isinstance(rounds, list)
        if (steps := max(len(round_.sigmas) - 1 for round_ in rounds)) <= most:
            return method
        _once(self.departures, f"{method.source} takes {most} steps a round, not {steps}.")
        level = {"sigma": rounds[0].sigmas[0]} if "total_steps" in method.settings else {}
        return method.with_settings({**level, "steps": most})

    def _cut(self, full: Attack) -> Attack:
        caps = {"steps": self._config.max_attack_steps}
        if full.view != "transfer":
            caps |= {"eot": self._config.max_eot, "samples": self._config.max_eot}
        cut = {
            setting: most
            for setting, most in caps.items()
            if most is not None and full.settings.get(setting, 0) > most
        }
        if cut:
            changes = "; ".join(f"{setting} {most}, not {full.settings[setting]}" for setting, most in cut.items())
            _once(self.departures, f"{full.name} is weaker, which flatters the defences: {changes}.")
        return make_attack(full.name, full.settings | cut)


def _attack(choice: str) -> Attack:
    """A store knows an attack by its name and settings, which say too little of code or of a second model."""
    runs_code = any(map(names_code, [choice, *parse_choice(choice)[1].values()]))
    if runs_code or (attack := make_attack(choice)).entry.on_other_model:
        raise UnperturbError(
            "an attack with code of your own, or one made on a second model, runs in evaluate only"
        )
    return attack


def _contrast(first: Attack | None, second: Attack | None) -> dict[str, tuple[Any, Any]]:
    """The settings in which two runs of one attack differ."""
    if first is None or second is None or first.name != second.name:
        return {}
    pairs = {name: (value, second.settings.get(name)) for name, value in first.settings.items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _merged(*layers: Conditions) -> Conditions:
    values: dict[str, Any] = {}
    settings: Mapping[str, Any] = {}
    for layer in layers:
        if layer.norm is not None and layer.norm != values.get("norm", "linf"):
            values.pop("eps", None)  # which was in another norm
        values |= layer.model_dump(include=set(Conditions.model_fields), exclude_none=True)
        inline = parse_choice(layer.method)[1] if layer.method else {}
        earlier = {name: value for name, value in overridden(settings, inline).items() if name not in inline}
        settings = overridden(earlier, layer.set)
    return Conditions.model_validate(values | {"set": settings})


def _once(items: list[str], item: str) -> None:
    if item not in items:
        items.append(item)
