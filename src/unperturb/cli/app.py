"""The `unperturb` command."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from cyclopts import App, CycloptsError

from unperturb.cli.attack import attack
from unperturb.cli.certify import certify
from unperturb.cli.demo import demo
from unperturb.cli.evaluate import evaluate
from unperturb.cli.export import export
from unperturb.cli.purify import purify
from unperturb.cli.reproduce import reproduce
from unperturb.cli.serve import serve
from unperturb.cli.terminal import note
from unperturb.cli.train import train
from unperturb.cli.tune import tune
from unperturb.errors import UnperturbError, summary

app = App(
    name="unperturb",
    help="Defend an image classifier by diffusion purification: add noise, denoise, then classify.",
    version=lambda: version("unperturb"),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: list[Callable[..., Any]] = [demo, purify, evaluate, attack, tune, certify, reproduce, serve, export]
for place, command in enumerate(_COMMANDS):
    app.command(command, sort_key=place)
train.sort_key = len(_COMMANDS)
app.command(train)
app.register_install_completion_command(help="Set up tab completion in your shell's start-up file.")


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # other libraries' are addressed to programmers
            warnings.filterwarnings("default", category=UserWarning, module=r"unperturb\.")
            warnings.showwarning = _show_warning
            return app(arguments, exit_on_error=False) or 0
    except CycloptsError:  # which has printed it
        return 2
    except UnperturbError as error:
        note(f"Error: {error}")
        return 2
    except OSError as error:
        note(f"Error: {f'{error.filename}: ' if error.filename else ''}{summary(error)}")
        return 2
    except KeyboardInterrupt:
        note("Stopped. The files written so far are complete.")
        return 130


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"Warning: {message}")


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    for library in ("DIFFUSERS", "TRANSFORMERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    sys.exit(run(sys.argv[1:]))
