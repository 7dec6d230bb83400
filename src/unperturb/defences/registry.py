"""The methods by name.

Each entry's target is a function of typed settings. It returns the rounds of a diffusion purifier, a module from
images to images, or a whole `Defence`. A user's `package.module:function` is treated in the same way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unperturb._util.choices import Entry, Registry

AUTO, BARE = "auto", "none"
_RECIPE = "unperturb.purify.recipes:"


@dataclass(frozen=True)
class MethodEntry(Entry):
    """A method.

    Attributes:
        grid: The values that `tune` tries. Without any, they follow from the method's rounds.
        tuning_preset: The attacks by which `tune` chooses, if not its usual ones.
        models: The settings that name another classifier, each with its default if it has one.
        wraps_model: Whether it works inside the user's model, which its target then takes first.
        purifier: For a method that holds another, the default of its setting `purifier`. Its target takes that
            one second, and only the settings in `own`. The others are the purifier's.
    """

    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    tuning_preset: str | None = None
    models: Mapping[str, str | None] = field(default_factory=dict)
    wraps_model: bool = False
    purifier: str | None = None
    own: tuple[str, ...] = ()

    @property
    def denoises(self) -> bool:
        return self.target.startswith(_RECIPE)


METHODS = Registry(
    "method",
    {
        "one-shot": MethodEntry("noise, and one call of the denoiser", _RECIPE + "one_shot"),
        "purify++": MethodEntry("Purify++, with a second-order solver", _RECIPE + "purify_plus_plus"),
        "mani-pure": MethodEntry("MANI-Pure, with noise adapted to the spectrum", _RECIPE + "mani_pure"),
        "freqpure": MethodEntry("FreqPure, which keeps the low frequencies", _RECIPE + "freqpure"),
        "diffpure": MethodEntry("DiffPure, in about 100 steps", _RECIPE + "diffpure"),
        "ddpm": MethodEntry("a few DDPM steps", _RECIPE + "ddpm"),
        "reap": MethodEntry("eight rounds of rising noise", _RECIPE + "reap"),
        "gdmp": MethodEntry("DDPM guided towards the input", _RECIPE + "gdmp"),
        "cgdm": MethodEntry("DiffPure guided by contrast", _RECIPE + "cgdm", models={"features": "cifar10-wrn@1"}),
        "adp": MethodEntry("ascent on the score, with adaptive steps", _RECIPE + "adp"),
        "jpeg": MethodEntry("JPEG compression", "unperturb.defences.jpeg:jpeg", {"quality": [10, 20, 35, 50, 75]}),
        "bit-depth": MethodEntry("fewer grey levels", "unperturb.defences.jpeg:bit_depth", {"bits": [2, 3, 4, 5]}),
        "clipure": MethodEntry(
            "CLIPure, inside a CLIP classifier",
            "unperturb.defences.clipure:clipure",
            {"step_size": [0.01, 0.03, 0.1]},
            wraps_model=True,
        ),
        "gated": MethodEntry(
            "the bare model, unless an image looks attacked",
            "unperturb.defences.gated:gated",
            {"share": [0, 0.15, 0.3, 0.45, 0.6]},
            tuning_preset="unaware",  # PGD alone marks the true class by pushing it down, and favours any share
            wraps_model=True,
            purifier=AUTO,
            own=("max_collapse", "max_correction", "clear_below", "share", "faint_noise", "levels", "task"),
        ),
        "guarded": MethodEntry(
            "a robust network decides, with a bonus for the model's class",
            "unperturb.defences.guarded:guarded",
            {"bonus": [0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 5]},
            models={"guard": None},
            wraps_model=True,
            purifier=BARE,
            own=("guard", "bonus", "max_loss", "clean", "classes", "templates"),
        ),
    },
    others=f"{AUTO}, package.module:function or a .toml file",
)
