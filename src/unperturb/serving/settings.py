"""What a server's operator chooses. A client chooses nothing but the picture."""

import os
from dataclasses import dataclass, fields

from unperturb.errors import UnperturbError

KEY_VARIABLE = "UNPERTURB_API_KEY"
KEY_HEADER = "X-API-Key"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each but the last is the option of `unperturb serve` with that name."""

    draws: int
    batch_size: int
    queue: int
    max_bytes: int
    max_pixels: int
    max_purified_pixels: int
    upload_seconds: float = 30

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) <= 0:
                raise UnperturbError(f"--{field.name.replace('_', '-')} must be 1 or more, not {value}")


def read_api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    # An empty one is usually a secret that failed to arrive, which must not leave the server open.
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise UnperturbError(f"{KEY_VARIABLE} must be ASCII, with no spaces, and not empty; unset it for no key")
    return key
