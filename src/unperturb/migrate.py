"""What the files of earlier formats left unsaid. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Of run folders and settings files.
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Defaults:
    """The defaults that have changed since a file was stored. It keeps them, and so gives what it gave.

    Attributes:
        bundled: The version that a bundled model's name meant.
        settings: Each method's own.
        version: The format in which to write settings that come from it, so that they keep these too.
    """

    bundled: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    version: int = FORMAT_VERSION

    @property
    def narrow_int8(self) -> bool:
        """Whether int8 was only for our own networks, and the default only for those of one step."""
        return self.version < 3


TODAY = Defaults()
FIRST_NAMES = ("default", "robust", "mnist-vp", "mnist-ve", "mnist-edm", "mnist-lenet", "mnist-wrn", "cifar10-wrn")
# In the first release, `default` also served the methods of several steps.
_FIRST_MODELS = {name: f"{name}@1" for name in FIRST_NAMES} | {"diffusion": "default@1"}
_PAPERS_SETTINGS: dict[str, dict[str, Any]] = {
    "purify++": {"solver": "heun", "steps": 8, "sigma": 0.28772857816582437},  # the eighth of EDM's 25 levels
    "mani-pure": {"t": 100, "process": "ddpm", "amplitude_radius": 3, "phase_radius": 2},
}


def defaults_of(version: int, bundled: Mapping[str, str] = {}) -> Defaults:
    """Those of a file of this format. A run folder has recorded its `bundled` models since format 2."""
    if version >= FORMAT_VERSION:
        return Defaults(bundled)
    return Defaults(_FIRST_MODELS if version == 1 else bundled, _PAPERS_SETTINGS, version=2)
