"""The options that choose a purifier, shared by the commands."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from unperturb.errors import UnperturbError

if TYPE_CHECKING:
    from unperturb.purification.purifier import Purifier

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]


@Parameter(name="*", group="Purifier")
@dataclass(frozen=True, kw_only=True)
class PurifierOptions:
    method: str | None = None
    "purify++ (the default), mani-pure, freqpure, diffpure, ddpm, one-shot, or package.module:function."

    denoiser: str | None = None
    "A diffusers UNet's hub id or folder, or package.module:function. By default google/ddpm-cifar10-32."

    sigma: float | None = None
    "The noise to add, for pixels that span -1 to 1. Usual values are 0.1 to 0.5."

    t: int | None = None
    "The noise to add, as a DDPM step from 1 to 1000. Step 100 is sigma 0.339."

    steps: int | None = None
    "The steps back to zero noise."

    lam: float | None = None
    "The randomness of each step: 0 for the ODE, 1 for the SDE."

    noise: str | None = None
    "white, or mani for MANI-Pure's adaptive noise in any method."

    extra: Annotated[tuple[str, ...], Parameter(name="--set", negative=(), show_default=False)] = ()
    "Any other setting of the method, as NAME=VALUE, such as solver=euler. May be repeated."

    precision: str = "auto"
    "The denoiser's precision: auto, float32, bfloat16, float16 or float64."

    device: str = "auto"
    "auto, cpu, cuda or cuda:N."

    def load(self) -> "Purifier":
        settings = self._settings()
        from unperturb.loading.purifiers import load_purifier

        return load_purifier(self.method, self.denoiser, precision=self.precision, device=self.device, **settings)

    def describe(self, purifier: "Purifier") -> str:
        from unperturb.loading.purifiers import DEFAULT_METHOD

        return f"{self.method or DEFAULT_METHOD} at sigma {purifier.sigma:.3g}"

    def _settings(self) -> dict[str, Any]:
        flags = {name: getattr(self, name) for name in ("sigma", "t", "steps", "lam", "noise")}
        settings = {name: value for name, value in flags.items() if value is not None}
        for assignment in self.extra:
            name, equals, text = (part.strip() for part in assignment.partition("="))
            name = name.replace("-", "_")
            if not (name and equals):
                raise UnperturbError(f"--set takes NAME=VALUE, not {assignment!r}")
            if name in ("method", "denoiser", "precision", "device"):
                raise UnperturbError(f"give {name} as --{name}, not through --set")
            if name in settings:
                raise UnperturbError(f"{name} is given twice")
            try:
                settings[name] = json.loads(text)
            except json.JSONDecodeError:
                settings[name] = text
        return settings
