"""What the commands' configs are made of, and the options that choose a defence."""

import dataclasses
import functools
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, cast, get_type_hints

import pydantic
from cyclopts import Group, Parameter
from pydantic_core import PydanticKnownError

from unperturb._util.choices import parse_assignments
from unperturb.defences.methods import Method, MethodChoice, parse_method
from unperturb.defences.registry import AUTO, METHODS
from unperturb.errors import UnperturbError
from unperturb.migrate import TODAY, Defaults
from unperturb.models.specs import CLASSIFIER_FORMATS, DENOISER_FORMATS, Role, check_spec
from unperturb.runtime.hardware import PRECISIONS, check_device, check_precision

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Repeated = Annotated[tuple[str, ...], pydantic.SkipValidation, Parameter(negative=(), show_default=False)]
CLASSIFIER_HELP = f"It may be {CLASSIFIER_FORMATS.summaries()}."
METHOD_HELP = (
    f"{METHODS.names()}. Settings may follow a name, as in ddpm,steps=3. "
    "The method auto takes the settings that suit the denoiser."
)


def group(title: str, place: int) -> Parameter:
    """A section of the help."""
    return Parameter(group=Group(title, sort_key=place))


DEFENCE = group("Defence", 2)
LARGEST_SIDE = 4096
_NOISES = ("white", "mani")


def completing(names: Iterable[str]) -> Parameter:
    """Offers the names on a press of Tab, and still takes other values."""
    return Parameter(completer=lambda _context: list(names))


_REQUIREMENTS = {
    "greater_than_equal": "at least {ge:,}",
    "greater_than": "above {gt:,}",
    "less_than_equal": "at most {le:,}",
    "less_than": "below {lt:,}",
    "literal_error": "{expected}",
    "finite_number": "a finite number",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
}


def _refusal(error: pydantic.ValidationError) -> UnperturbError:
    problem = error.errors()[0]
    name = str(problem["loc"][0]).replace("_", " ")
    if requirement := _REQUIREMENTS.get(problem["type"]):
        wanted = requirement.format(**problem.get("ctx", {}))
        return UnperturbError(f"{name} must be {wanted}, not {problem['input']!r}")
    return UnperturbError(f"{name}: {problem['msg'].removeprefix('Value error, ')}")


class Range:
    """A number's limits, as pydantic's ge, gt, le and lt. cyclopts would check pydantic's own markers first, and
    print messages that do not name the flag."""

    def __init__(self, **limits: Any) -> None:
        self.limits = limits


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read it as 0 or 1
        raise PydanticKnownError("float_type")
    return value


@functools.cache
def _model(config: type) -> type[pydantic.BaseModel]:
    """Made on first use, so that --help does not wait for it."""
    hints = get_type_hints(config, include_extras=True)
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        hint = hints[field.name]
        for each in getattr(hint, "__metadata__", ()):
            if isinstance(each, Range):
                hint = Annotated[hint, pydantic.Field(**each.limits), pydantic.BeforeValidator(_not_boolean)]
        fields[field.name] = hint, ...
    rules = pydantic.ConfigDict(allow_inf_nan=False, protected_namespaces=())
    return pydantic.create_model(config.__name__, __config__=rules, **fields)


COUNT = Range(ge=1)
# For a flag of text whose keyword in Python also takes an object, such as a module.
OR_OBJECT: Any = pydantic.SkipValidation


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Config:
    """A field's type states its range, and its docstring is its help. `check` sees to the rest."""

    command: ClassVar[str]
    # A field's flag, where that is not its name, or None if the field changes no result.
    flags: ClassVar[Mapping[str, str | None]] = {
        "tries": "try",
        **dict.fromkeys(("out", "workers", "scheduler", "dry_run", "store")),
    }

    def __post_init__(self) -> None:
        try:
            vars(self).update(_model(cast(Any, type(self))).model_validate(vars(self)))
        except pydantic.ValidationError as error:
            raise _refusal(error) from None

    def check(self) -> None:
        """Raises for any mistake that shows without loading a model."""

    def command_line(self, *arguments: str) -> str:
        """A command that repeats the run, from the options that are not at their defaults."""
        words = ["unperturb", self.command, *arguments]
        for field in sorted(dataclasses.fields(self), key=lambda field: field.default is not dataclasses.MISSING):
            name, value = self.flags.get(field.name, field.name), getattr(self, field.name)
            if name is None or value == field.default:
                continue
            flag = f"--{name.replace('_', '-')}"
            for item in value if isinstance(value, tuple | list) else [value]:
                words += (
                    [flag] if item is True else [f"{flag}={item}"] if str(item)[:1] == "-" else [flag, str(item)]
                )
        return shlex.join([*words, "--out", "DIR"])


def check_size(size: object) -> None:
    is_side = str(size).isdecimal() and 0 < float(str(size)) <= LARGEST_SIDE  # int raises on long numerals
    if not is_side and size not in (None, "auto", "native"):
        raise UnperturbError(f"size must be auto, native or a side of up to {LARGEST_SIDE}, not {size!r}")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Config):
    precision: Annotated[str, DEFENCE, completing(PRECISIONS)] = "auto"
    "The denoiser's precision: auto, int8, float32, bfloat16, float16 or float64."

    device: Annotated[str | None, OR_OBJECT, DEFENCE] = None
    "auto, cpu, cuda, cuda:N or mps. By default, a GPU is used if there is one."

    trust_code: Annotated[Flag, DEFENCE] = False
    "Allow files to run code: a TorchScript or .pt2 model, or a TOML file that names a package.module:function."

    def check(self) -> None:
        super().check()
        check_precision(self.precision)
        check_device(self.device)

    def check_model(self, spec: str | os.PathLike[str] | Callable[..., Any] | None, role: Role) -> None:
        if isinstance(spec, str | os.PathLike):
            check_spec(spec, role, self.trust_code)
        elif spec is not None and not callable(spec):
            raise UnperturbError(f"the {role} must be a spec, a module or a function, not {type(spec).__name__}")


@dataclass(frozen=True, kw_only=True)
class MethodOptions(ModelOptions):
    denoiser: Annotated[
        str | None,
        OR_OBJECT,
        DEFENCE,
        Parameter(
            help=f"It may be {DENOISER_FORMATS.summaries()}. By default, the bundled one that suits the method."
        ),
    ] = None

    sigma: Annotated[float | None, Range(gt=0, le=1000), DEFENCE] = None
    "The noise to add, for pixels that span -1 to 1. Usual values are 0.1 to 0.5."

    t: Annotated[int | None, Range(ge=1, le=1000), DEFENCE] = None
    "The noise to add, as a DDPM step from 1 to 1000. Step 100 is sigma 0.339."

    lam: Annotated[float | None, Range(ge=0), DEFENCE] = None
    "The randomness of each step, from 0 for the ODE to 1 for the SDE. It is for a --method of several steps."

    noise: Annotated[str | None, OR_OBJECT, DEFENCE, completing(_NOISES)] = None
    "white, or mani for MANI-Pure's adaptive noise in any method."

    set: Annotated[Repeated, DEFENCE] = ()
    "Any other setting of the method, as NAME=VALUE, such as solver=euler. May be repeated."

    # The fields that are settings of the method.
    setting_flags: ClassVar[tuple[str, ...]] = ("sigma", "t", "lam", "noise")

    def settings(self) -> dict[str, Any]:
        flags = {name: value for name in self.setting_flags if (value := getattr(self, name)) is not None}
        settings = parse_assignments(self.set)
        for name in settings:
            if name in ("method", "denoiser", "precision", "device", "trust_code"):
                raise UnperturbError(f"give {name} as --{name.replace('_', '-')}, not through --set")
            if name in flags:
                raise UnperturbError(f"{name} is given twice")
        return flags | settings

    def resolve(self, choice: MethodChoice | None, defaults: Defaults = TODAY) -> Method:
        return parse_method(choice, self.settings(), self.denoiser, trust_code=self.trust_code, defaults=defaults)

    def check_method(self, choice: MethodChoice | None) -> None:
        """The method's own function checks its settings against its annotations, once torch has loaded."""
        if isinstance(self.noise, str) and self.noise not in _NOISES:
            raise UnperturbError(f"noise must be {' or '.join(_NOISES)}, not {self.noise!r}")
        self.check_model(self.resolve(choice).denoiser, "denoiser")


@dataclass(frozen=True, kw_only=True)
class PurifierOptions(MethodOptions):
    """For the commands that run one method and no attack, so that --steps is the method's."""

    method: Annotated[
        str | None,
        OR_OBJECT,
        DEFENCE,
        completing([AUTO, *METHODS]),
        Parameter(alias="--settings", help=METHOD_HELP),
    ] = None

    steps: Annotated[int | None, Range(ge=1, le=10_000), DEFENCE] = None
    "The steps back to zero noise. It is for a --method of several steps, such as purify++."

    setting_flags = ("sigma", "t", "steps", "lam", "noise")

    def check(self) -> None:
        super().check()
        self.check_method(self.method)
