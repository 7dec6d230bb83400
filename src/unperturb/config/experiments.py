"""The config of `reproduce`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from unperturb.config.options import DEFENCE, Flag, Repeated, group
from unperturb.config.runs import DATA, RUN, DataOptions, check_count
from unperturb.errors import UnperturbError

_LIMITS = group("Cheaper than the paper", 4)


@dataclass(frozen=True, kw_only=True)
class ReproduceConfig(DataOptions):
    command = "reproduce"

    classifier: Annotated[str | None, DATA] = None
    "The experiment's main classifier."

    denoiser: Annotated[str | None, DEFENCE] = None
    "The experiment's main denoiser."

    model: Annotated[Repeated, DATA] = ()
    "Any other of its models, as NAME=SPEC. This also fills a row that the paper only quotes. May be repeated."

    papers_models: Annotated[Flag, DATA] = False
    "Download and use each of the paper's own models that has a public address, unless you give another."

    store: Annotated[Path | None, RUN] = None
    "Keep finished work here. Experiments with the same store share attacks and scores."

    draws: Annotated[int | None, _LIMITS] = None
    "How many fresh draws of the defence's noise each image is scored on."

    max_attack_steps: Annotated[int | None, _LIMITS] = None
    "The most steps or queries in an attack."

    max_eot: Annotated[int | None, _LIMITS] = None
    "The most draws, or SPSA directions, in an attack's step."

    max_method_steps: Annotated[int | None, _LIMITS] = None
    "The most steps in a method's round. It still starts from the same noise."

    skip: Annotated[Repeated, _LIMITS] = ()
    "Leave out the rows and columns with this text in their label. May be repeated."

    @property
    def specs(self) -> dict[str, str]:
        """The model that the user gives for each role."""
        specs = {name: spec for name in ("classifier", "denoiser") if (spec := getattr(self, name)) is not None}
        for text in self.model:
            name, equals, spec = (part.strip() for part in text.partition("="))
            if not (name and equals and spec):
                raise UnperturbError(f"--model takes NAME=SPEC, not {text!r}")
            if name in specs:
                raise UnperturbError(f"the model {name} is given twice")
            specs[name] = spec
        return specs

    def check(self) -> None:
        check_count("draws", self.draws)
        for name in ("max_attack_steps", "max_eot", "max_method_steps"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UnperturbError(f"--{name.replace('_', '-')} must be at least 1, not {value}")
        super().check()
