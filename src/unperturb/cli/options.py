"""The options that choose a purifier, shared by the commands."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from unperturb.errors import UnperturbError

if TYPE_CHECKING:
    from unperturb.purification.purifier import Purifier

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Repeated = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]


@Parameter(name="*", group="Purifier")
@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    denoiser: str | None = None
    """default, robust, mnist-vp, mnist-ve or mnist-edm, which are bundled; a folder from train; a diffusers
    UNet's hub id or folder, such as google/ddpm-cifar10-32; a research checkpoint; or package.module:function."""

    sigma: float | None = None
    "The noise to add, for pixels that span -1 to 1. Usual values are 0.1 to 0.5."

    t: int | None = None
    "The noise to add, as a DDPM step from 1 to 1000. Step 100 is sigma 0.339."

    lam: float | None = None
    "The randomness of each step: 0 for the ODE, 1 for the SDE. For a --method of several steps."

    noise: str | None = None
    "white, or mani for MANI-Pure's adaptive noise in any method."

    set: Repeated = ()
    "Any other setting of the method, as NAME=VALUE, such as solver=euler. May be repeated."

    precision: str = "auto"
    "The denoiser's precision: auto, float32, bfloat16, float16 or float64."

    device: str = "auto"
    "auto, cpu, cuda or cuda:N."

    trust_code: Flag = False
    "Let a settings file name a package.module:function to run."

    def settings(self) -> dict[str, Any]:
        from unperturb.choices import parse_assignments

        flags = {name: getattr(self, name, None) for name in ("sigma", "t", "steps", "lam", "noise")}
        settings = parse_assignments(self.set)
        for name in settings:
            if name in ("method", "denoiser", "precision", "device", "trust_code"):
                raise UnperturbError(f"give {name} as --{name.replace('_', '-')}, not through --set")
            if flags.get(name) is not None:
                raise UnperturbError(f"{name} is given twice")
        return {name: value for name, value in flags.items() if value is not None} | settings


@Parameter(name="*", group="Purifier")
@dataclass(frozen=True, kw_only=True)
class PurifierOptions(MethodOptions):
    method: Annotated[str | None, Parameter(alias="--settings")] = None
    """auto (the default, which suits the denoiser), purify++, mani-pure, freqpure, diffpure, ddpm, one-shot,
    reap, gdmp, cgdm, adp, package.module:function, or a .toml file from tune."""

    steps: int | None = None
    "The steps back to zero noise. For a --method of several steps, such as purify++."

    def load(self) -> "Purifier":
        from unperturb.choices import parse_choice
        from unperturb.loading.settings_files import overridden

        name, own = (None, {}) if self.method is None else parse_choice(self.method)
        settings = overridden(self.settings(), own)
        from unperturb.loading.purifiers import load_purifier

        return load_purifier(
            name,
            self.denoiser,
            precision=self.precision,
            device=self.device,
            trust_code=self.trust_code,
            **settings,
        )

    def describe(self, purifier: "Purifier") -> str:
        copies = purifier.rounds[-1].copies
        averaged = f", as the mean of {copies} copies" if copies > 1 else ""
        return f"{self.method or 'auto'} at sigma {purifier.sigma:.3g}{averaged}"
