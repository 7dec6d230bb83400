"""The conditions under which `screen` set a gate's thresholds. Under any others, its false-alarm rate is void."""

from typing import Annotated

from pydantic import Field

from unperturb._util.checked import checked
from unperturb._util.notices import warn


@checked
class Screened:
    """Stands under `[tuning]` in a settings file.

    Attributes:
        size: `screen`'s `--size`.
        colour: Whether grey images were given three channels.
        precision: The denoiser's, if there is one.
        changed: The purifier's settings that have been replaced since.
    """

    size: Annotated[str, Field(pattern=r"^(auto|native|0*[1-9]\d{0,3})$", coerce_numbers_to_str=True)]
    colour: bool = False
    precision: str | None = None
    changed: tuple[str, ...] = ()

    def check_purifier(self, precision: str | None) -> None:
        if self.changed:
            _warn(f"with another {self.changed[0]}")
        elif self.precision and precision and precision != self.precision:
            _warn(f"at --precision {self.precision}, and this run has {precision}")

    def check_size(self, size: str) -> None:
        if size != self.size:
            _warn(f"at --size {self.size}, and this run has {size}")


def _warn(how: str) -> None:
    warn(
        f"the gate's thresholds were set {how}, so its false-alarm rate no longer holds: screen again with --clean"
    )
