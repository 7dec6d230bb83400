"""A command's options in a TOML file, for `--config`."""

from pathlib import Path
from typing import Any

from unperturb._util.choices import parse_choice
from unperturb._util.files import expand_home, read_table
from unperturb._util.user_code import refuse_code
from unperturb.errors import UnperturbError, explained

FORMAT_VERSION = 1


def read_options(path: Path, *, trust_code: bool) -> dict[str, Any]:
    """Each key is a flag without its dashes, and means what that flag means."""
    with explained(f"read the options in {path}"):
        table, _ = read_table(expand_home(path), FORMAT_VERSION)
        if "trust_code" in table:
            raise UnperturbError("a file cannot trust itself: pass --trust-code on the command line")
        values = [each for value in table.values() for each in (value if isinstance(value, list) else [value])]
        if any(isinstance(value, dict | list) for value in values):
            raise UnperturbError("it takes one flag a line, such as count = 64, and no tables")
        for text in (value for value in values if isinstance(value, str)):
            after_equals = [part.strip() for piece in text.split("=")[1:] for part in piece.split(",")]
            refuse_code([text, *after_equals, *parse_choice(text)[1].values()], trusted=trust_code)
    return {name.replace("_", "-"): value for name, value in table.items()}
