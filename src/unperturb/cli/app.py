"""The `unperturb` command."""

import argparse
import io
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from cyclopts import App, CycloptsError
from cyclopts.config import Dict
from PIL import Image

from unperturb._util.choices import parse_choice, refuse_code
from unperturb._util.files import expand_home, read_table
from unperturb.cli.deploy import demo, export, purify, screen, serve
from unperturb.cli.evaluation import attack, certify, evaluate, reproduce, tune
from unperturb.cli.terminal import note
from unperturb.cli.train import train
from unperturb.data.specs import MAX_PIXELS
from unperturb.errors import UnperturbError, causes, explained, is_out_of_memory, summary

# A command's options in a TOML file, for `--config`.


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


app = App(
    name="unperturb",
    help="Defend an image classifier by diffusion purification: add noise, denoise, then classify.",
    help_epilogue="Every command also takes --config FILE, a TOML file of its flags, and --debug, which shows the "
    "traceback of an error.",
    version=lambda: version("unperturb"),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: list[Callable[..., Any]] = [
    demo,
    purify,
    screen,
    evaluate,
    attack,
    tune,
    certify,
    reproduce,
    serve,
    export,
]
for place, command in enumerate(_COMMANDS):
    app.command(command, sort_key=place)
train.sort_key = len(_COMMANDS)
app.command(train)
app.register_install_completion_command(help="Set up tab completion in your shell's start-up file.")


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    debug = "--debug" in itertools.takewhile(lambda word: word != "--", arguments)
    try:
        _refuse_empty(arguments)
        arguments, app.config = _without_global_options(arguments)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # other libraries' are addressed to programmers
            warnings.filterwarnings("default", category=UserWarning, module=r"unperturb\.")
            warnings.showwarning = _show_warning
            return app(arguments, exit_on_error=False) or 0
    except CycloptsError:  # which has printed it
        return 2
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        # A library that is interrupted while it loads may raise an error of its own.
        if any(isinstance(cause, KeyboardInterrupt) for cause in causes(error)):
            note("Stopped. The files written so far are complete.")
            return 130
        if not (isinstance(error, UnperturbError | OSError) or is_out_of_memory(error)):
            raise
        place = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
        note(f"Error: {place}{error if isinstance(error, UnperturbError) else summary(error)}")
        if is_out_of_memory(error):
            note("Hint: a smaller batch, smaller images or a smaller model need less memory.")
        return 2


def _without_global_options(arguments: Sequence[str]) -> tuple[list[str], list[Dict]]:
    """The command's own arguments, and the values that any --config file gives to those that are missing."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--debug", action="store_true")
    parser.add_argument("--config", type=Path)
    end = [*arguments, "--"].index("--")
    try:
        found, rest = parser.parse_known_args(arguments[:end])
    except argparse.ArgumentError as error:
        raise UnperturbError(str(error)) from None
    if found.config is None:
        return [*rest, *arguments[end:]], []
    options = read_options(found.config, trust_code="--trust-code" in rest)
    return [*rest, *arguments[end:]], [Dict(options, use_commands_as_keys=False, source=str(found.config))]


def _refuse_empty(arguments: Sequence[str]) -> None:
    """An unset shell variable gives one, and as a path it would mean the working folder."""
    for before, argument in itertools.pairwise(["unperturb", *arguments]):
        if re.fullmatch(r"(--[\w-]+=)?", argument):
            raise UnperturbError(f"the argument after {argument or before} is empty")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    for library in ("DIFFUSERS", "TRANSFORMERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own is below what some phones save
    sys.exit(run(sys.argv[1:]))
