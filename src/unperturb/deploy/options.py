"""The options of `purify`, `demo`, `screen`, `serve` and `export`.

The modules for pictures load NumPy, so they are imported where they are used: `--help` does not wait for them.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from cyclopts import Parameter

from unperturb._util.choices import choice_name
from unperturb._util.files import check_writable, expand_home, real_path
from unperturb.data.specs import MAX_PIXELS, check_data_spec
from unperturb.defences.methods import Method
from unperturb.defences.registry import AUTO, BARE, METHODS
from unperturb.errors import UnperturbError, foreign_code, require_extra
from unperturb.models.specs import local_path
from unperturb.options import (
    CLASSIFIER_HELP,
    COUNT,
    DEFENCE,
    LARGEST_SIDE,
    OR_OBJECT,
    Flag,
    MethodOptions,
    PurifierOptions,
    Range,
    check_size,
    completing,
    group,
)
from unperturb.tasks.registry import TASKS

if TYPE_CHECKING:
    from unperturb.data.folders import FolderPlan

GATED = "gated"
TABLE_NAME, PAGE_NAME, SETTINGS_NAME = SCREEN_OUTPUTS = ("screen.csv", "screen.html", "settings.toml")
TABLE_COLUMNS = ("path", "score", "flagged", "answer")
LOG_START = b'{"time": '
KEY_VARIABLE = "UNPERTURB_API_KEY"
PRODUCER = "unperturb"  # the name by which an ONNX file is known to be ours

_OUTPUT, _SERVER, _MODEL = group("Output", 0), group("Server", 0), group("Model", 1)
_DATA, _GATE, _RUN = group("Model and data", 1), group("Thresholds", 3), group("Run", 5)


def _classifier(purpose: str) -> Parameter:
    return Parameter(help=f"{purpose} {CLASSIFIER_HELP}")


_CLASSES = Parameter(help="A text file of class names, one a line in the model's order, in place of its own.")


def _has_thresholds(gate: Method) -> bool:
    return any(gate.settings.get(name) is not None for name in ("max_collapse", "max_correction"))


def _check_classes(classes: Path | None, classifier: str | None) -> None:
    if classes is not None and classifier is None:
        raise UnperturbError("--classes names a model's classes, so it needs a --classifier")


@dataclass(frozen=True, kw_only=True)
class DeployOptions(PurifierOptions):
    """One method, and perhaps a classifier behind it."""

    classifier: str | None = None

    @property
    def chosen(self) -> Method:
        return self.resolve(self.method)

    @property
    def method_name(self) -> str:
        return self.method or AUTO

    @property
    def classifier_spec(self) -> str | None:
        return self.classifier

    def runs_around_model(self, method: Method) -> bool:
        """Whether the command runs the method for the model's answers, and not for its images."""
        return False

    def check(self) -> None:
        if self.runs_around_model(method := self.chosen):
            if self.classifier is None:
                raise UnperturbError(f"{method.source} gives a model's answers, so it needs a --classifier")
            if method.entry is METHODS[GATED] and not _has_thresholds(method):
                raise UnperturbError(
                    "gated has no thresholds from your clean images: run `unperturb screen` with --clean, "
                    "and give the settings.toml that it writes as --method"
                )
        elif method.source == BARE or (method.wraps_model and method.purifier is None):
            raise UnperturbError(
                f"{self.command} needs a method that turns images into images, which {method.source} does not"
            )
        super().check()
        self.check_model(self.classifier_spec, "classifier")


@dataclass(frozen=True, kw_only=True)
class PurifyConfig(DeployOptions):
    command = "purify"

    out: Annotated[Path, _OUTPUT]
    "The folder for the results, which keep the inputs' folder structure."

    size: Annotated[int | None, _OUTPUT] = None
    "First shrink each picture until its shorter side has at most this many pixels. No picture is enlarged."

    format: Annotated[Literal["png", "jpeg", "webp", "keep"], _OUTPUT] = "png"
    "The results' format. With keep, a JPEG stays a JPEG, a WebP stays a WebP, and any other becomes a PNG."

    overwrite: Annotated[Flag, _OUTPUT] = False
    "Replace files in the output folder that unperturb did not write. An input is never replaced."

    seed: Annotated[int | None, _OUTPUT] = None
    "Make the noise repeatable. Leave it out when defending, since an attacker could use it."

    classifier: Annotated[str | None, _MODEL, _classifier("Print this model's answer before and after.")] = None

    task: Annotated[str | None, _MODEL, completing(TASKS)] = None
    "What the model's output means: classify, binary, multilabel or detect. By default it is guessed."

    @property
    def folder(self) -> Path:
        return expand_home(self.out)

    def check(self) -> None:
        if self.task is not None:
            TASKS.find(self.task)
            if self.classifier is None:
                raise UnperturbError("--task says what a model's output means, so it needs a --classifier")
        super().check()

    def plan(self, paths: Sequence[Path]) -> "FolderPlan":
        from unperturb.data.folders import make_plan

        inputs = [*map(expand_home, paths)]
        plan = make_plan(inputs, self.folder, overwrite=self.overwrite, format=self.format, size=self.size)
        check_writable(self.folder)
        return plan


@dataclass(frozen=True, kw_only=True)
class DemoConfig(DeployOptions):
    command = "demo"

    out: Annotated[Path, _OUTPUT] = Path("demo.png")
    "The PNG to write, or a folder for demo.png."

    overwrite: Annotated[Flag, _OUTPUT] = False
    "Replace the output even if unperturb did not write it."

    seed: Annotated[int, _OUTPUT] = 0
    "Seeds the attack and the purifier."

    classifier: Annotated[
        str | None, _MODEL, _classifier("The classifier to attack, which by default is timm/resnet50.a1_in1k.")
    ] = None

    offline: Annotated[Flag, _MODEL] = False
    "Download nothing, and attack the bundled CIFAR-10 classifier on pictures of 32 pixels."

    @property
    def classifier_spec(self) -> str:
        return self.classifier or ("cifar10-airbench" if self.offline else "timm/resnet50.a1_in1k")

    @property
    def methods(self) -> tuple[str | None, ...]:
        """Settings are for one method, so only a demo without any compares several."""
        return (self.method,) if self.method or self.settings() else ("purify++", "mani-pure", AUTO)

    @property
    def file(self) -> Path:
        out = expand_home(self.out)
        return out / "demo.png" if out.is_dir() or not out.suffix else out

    def check(self) -> None:
        from unperturb.data.folders import check_replaceable

        if self.file.suffix.lower() != ".png":
            raise UnperturbError(f"--out must be a .png file or a folder, not {self.file}")
        check_replaceable(self.file, overwrite=self.overwrite)
        check_writable(self.file.parent)
        super().check()


@dataclass(frozen=True, kw_only=True)
class ScreenConfig(MethodOptions):
    command = "screen"

    classifier: Annotated[str, OR_OBJECT, _DATA, _classifier("The model that may be under attack.")]

    out: Annotated[Path | None, _RUN]
    "The folder for screen.csv, a page of the flagged images, and settings.toml."

    clean: Annotated[str | None, OR_OBJECT, _GATE] = None
    """Images like the honest traffic that are known not to be attacked, as a folder or any --data of evaluate. They
    set the thresholds, and are required unless --method is a settings.toml from an earlier screen."""

    false_alarms: Annotated[float, Range(ge=1e-6, le=0.5), _GATE] = 0.02
    "The most that the chance of flagging an honest image may be. 0.02 needs 49 clean images."

    sensor_noise: Annotated[float, Range(ge=0, le=255), _GATE] = 0
    """The noise, in grey levels of 255, that honest images may have beyond that of the clean ones. It raises
    the threshold, which lets more recompressed attacks through."""

    shortcut: Annotated[float, Range(ge=0, le=1), _GATE] = 0
    """The share of honest images, from 0 to 1, to clear by the remover alone, with no purifying and no second pass
    of the model. It saves time, and misses weak attacks."""

    count: Annotated[int | None, COUNT, _GATE] = None
    "How many of the clean images to sample. By default 1,000, or more if the rate needs more."

    method: Annotated[
        str | None, OR_OBJECT, DEFENCE, completing([AUTO, *METHODS]), Parameter(alias="--settings")
    ] = None
    "The purifier, with any settings as in ddpm,steps=3, or a .toml file. By default auto."

    task: Annotated[
        str | None, _DATA, completing(TASKS), Parameter(help=f"{TASKS.names()}. By default, a guess.")
    ] = None

    size: Annotated[str | None, OR_OBJECT, _DATA] = None
    """The size at which images are screened: auto for the model's own, native for each image's, or a side in
    pixels. By default it is that of the screen which wrote the settings file, or else auto."""

    seed: Annotated[int | None, _RUN] = None
    "Make the scores repeatable. An attacker who knows it can look for a lucky draw, so by default it is secret."

    batch_size: Annotated[int | None, COUNT, _RUN] = None
    "The images in one network call. By default 64 on a CPU and 512 on a GPU, or fewer if they are large."

    @property
    def gate(self) -> Method:
        """The method `gated`, as it was given or around the purifier that was."""
        method = self.resolve(self.method)
        if method.entry is METHODS[GATED]:
            return method
        if method.wraps_model or method.source == BARE:
            raise UnperturbError(
                f"screen needs a purifier or the settings of gated, and {method.source} is neither"
            )
        return replace(method, source=GATED, settings={"purifier": method.source, **method.settings})

    @property
    def screening_size(self) -> str:
        if self.size is not None:
            return str(self.size)
        return screened.size if (screened := self.gate.screened) else "auto"

    def check(self) -> None:
        super().check()
        if self.task is not None:
            TASKS.find(self.task)
        self.check_model(self.classifier, "classifier")
        self.check_method(self.method)
        check_size(self.screening_size)
        if isinstance(self.clean, str | os.PathLike):
            check_data_spec(self.clean)
        if self.clean is not None:
            return
        if not _has_thresholds(self.gate):
            raise UnperturbError("screen needs --clean: images known not to be attacked, which set its thresholds")
        if self.false_alarms != ScreenConfig.false_alarms or self.sensor_noise or self.shortcut:
            raise UnperturbError(
                "--false-alarms, --sensor-noise and --shortcut set thresholds, so they need --clean"
            )

    def check_paths(self, paths: Sequence[Any]) -> None:
        """Those of the images to screen, and the folder to write."""
        for path in paths:
            check_data_spec(path)
        if self.out is None:
            return
        if (out := expand_home(self.out)).exists() and not out.is_dir():
            raise UnperturbError(f"--out must be a folder, and {out} is a file")
        for name, mark in _SCREEN_MARKS.items():
            # `tune` writes a gate's settings too, but no table.
            is_ours = _starts_with(out / name, mark) and (name != SETTINGS_NAME or (out / TABLE_NAME).exists())
            if os.path.lexists(out / name) and not is_ours:
                raise UnperturbError(f"{out} holds a {name} that screen did not write: choose another --out")
        written = {real_path(out / name) for name in SCREEN_OUTPUTS}
        method = choice_name(self.method) if isinstance(self.method, str) else self.method
        for given in (*paths, self.clean, method):
            if isinstance(given, str | os.PathLike) and real_path(expand_home(given)) in written:
                raise UnperturbError(f"{given} is an input, and would be overwritten: choose another --out")
        check_writable(out)


_SCREEN_MARKS = {
    TABLE_NAME: ",".join(TABLE_COLUMNS).encode() + rb"\r?\n",
    PAGE_NAME: rb"(?s)<!doctype html>.*<title>Which of these images were attacked\?",
    SETTINGS_NAME: rb'format_version = \d+\s+method = "gated"',
}


def _starts_with(path: Path, pattern: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(1000)) is not None


@dataclass(frozen=True, kw_only=True)
class ServeConfig(DeployOptions):
    """What a server's operator chooses. A client chooses nothing but the picture."""

    command = "serve"
    upload_seconds: ClassVar[float] = 30
    stop_seconds: ClassVar[int] = 25  # Kubernetes kills a process 30 seconds after SIGTERM

    classifier: Annotated[
        str | None, _MODEL, _classifier("The classifier behind /classify. Without one, there is no such route.")
    ] = None

    classes: Annotated[Path | None, _MODEL, _CLASSES] = None

    draws: Annotated[int, Range(ge=1, le=10_000), _MODEL] = 1
    "Purify and classify each picture this many times, and answer with the most frequent class."

    reply: Annotated[Literal["label", "full"], _SERVER] = "label"
    "What /classify tells a client. With full, it adds the confidence and a gate's score, which guide an attacker."

    observe: Annotated[Flag, _SERVER] = False
    "Answer /classify as the bare model does, and only count and log what the defence would have done."

    log: Annotated[Path | None, _SERVER] = None
    "A file to which a JSON line is added for each upload, with its id, hash, score and answers, but no picture."

    host: Annotated[str, _SERVER] = "127.0.0.1"
    "The address to listen on. 0.0.0.0 means every interface. Any but loopback needs UNPERTURB_API_KEY."

    no_api_key: Annotated[Flag, _SERVER] = False
    "Listen beyond loopback without a key, as behind a proxy that checks its clients."

    port: Annotated[int, _SERVER] = 8000
    "The port to listen on. 0 takes any free one."

    batch_size: Annotated[int | None, COUNT, _SERVER] = None
    "The most pictures that go through the models together. By default it is as for screen."

    queue: Annotated[int, COUNT, _SERVER] = 64
    "The most requests that may be under way. Any more are answered with the status 503."

    max_bytes: Annotated[int, COUNT, _SERVER] = 40_000_000
    "The most bytes that a request may have."

    max_pixels: Annotated[int, COUNT, _SERVER] = MAX_PIXELS
    "The most pixels that a picture may have."

    max_purified_pixels: Annotated[int, COUNT, _SERVER] = 2_100_000
    "The most pixels that a picture may have when it is purified at its own size, as by /purify."

    def check(self) -> None:
        require_extra("serve", "fastapi", "prometheus_client", "python_multipart", "uvicorn", feature="serve")
        if not 0 <= self.port <= 65535:
            raise UnperturbError(f"--port must be from 0 to 65535, not {self.port}")
        if self.draws > 1 and self.classifier is None:
            raise UnperturbError("--draws needs a --classifier to vote")
        if self.observe and self.classifier is None:
            raise UnperturbError("--observe answers as the bare model does, so it needs a --classifier")
        _check_classes(self.classes, self.classifier)
        if self.log is not None and os.path.isfile(log := expand_home(self.log)):
            is_stream = os.path.abspath(log).startswith(("/dev/std", "/dev/fd/"))  # which may lead to any file
            if not (is_stream or _starts_with(log, rb"\n*(\Z|%b)" % re.escape(LOG_START))):
                raise UnperturbError(f"{log} exists, and is no log of serve's: choose another --log")
        super().check()

    def runs_around_model(self, method: Method) -> bool:
        return method.wraps_model


def read_api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    # An empty one is usually a secret that failed to arrive, which must not leave the server open.
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise UnperturbError(f"{KEY_VARIABLE} must be ASCII, with no spaces, and not empty; unset it for no key")
    return key


@dataclass(frozen=True, kw_only=True)
class ExportConfig(DeployOptions):
    command = "export"

    out: Annotated[Path, _OUTPUT]
    "The .onnx file to write."

    size: Annotated[str | None, _OUTPUT] = None
    "Fix the images' size, as 224 or HEIGHTxWIDTH. By default it is free where the denoiser and the method allow."

    noise_input: Annotated[Flag, _OUTPUT] = False
    'Take the noise as a second input, "noise", so that results can be checked. By default each call draws its own.'

    overwrite: Annotated[Flag, _OUTPUT] = False
    "Replace a file that unperturb did not write. An input is never replaced."

    classifier: Annotated[
        str | None, _MODEL, _classifier("Resize for this classifier, purify, and then run it.")
    ] = None

    classes: Annotated[Path | None, _MODEL, _CLASSES] = None

    @property
    def file(self) -> Path:
        return expand_home(self.out)

    @property
    def sides(self) -> tuple[int, int] | None:
        return None if self.size is None else parse_sides(self.size)

    def check(self) -> None:
        if self.precision not in ("auto", "float32", "int8"):
            raise UnperturbError(f"export writes float32 or int8, not {self.precision}")
        if self.device not in (None, "auto", "cpu"):
            raise UnperturbError("export runs on the CPU, and its file names no device: leave out --device")
        if self.size is not None:
            parse_sides(self.size)
        require_extra("onnx", "onnx", "onnxruntime", "onnxscript", feature="export")
        _check_classes(self.classes, self.classifier)
        self._check_file(self.file)
        super().check()

    def runs_around_model(self, method: Method) -> bool:
        return method.entry is not None and method.entry.purifier is not None

    def _check_file(self, out: Path) -> None:
        # The suffix also keeps it off the configs and weights in a model's folder, and off a factory's source.
        if out.suffix.lower() != ".onnx" or out.is_dir():
            raise UnperturbError(f"--out must name a file that ends in .onnx, not {out}")
        if out.exists():
            method = self.chosen
            specs = (self.method, method.denoiser, self.classifier, *method.settings.values())
            if any(
                _holds(path, out) for spec in specs if spec and isinstance(spec, str) and (path := local_path(spec))
            ):
                raise UnperturbError(f"{out} is one of the inputs: choose another --out")
            if not (self.overwrite or _is_our_export(out)):
                raise UnperturbError(f"{out} exists, and unperturb did not write it: add --overwrite to replace it")
        check_writable(out.parent)


def parse_sides(text: str) -> tuple[int, int]:
    """The height and width in "224" or "480x640"."""
    found = re.fullmatch(r"([0-9]{1,9})(?:[x×]([0-9]{1,9}))?", text.lower())
    height, width = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= min(height, width) <= max(height, width) <= LARGEST_SIDE:
        raise UnperturbError(f"--size is a side or HEIGHTxWIDTH, each from 1 to {LARGEST_SIDE}, not {text!r}")
    return height, width


def _holds(source: Path, file: Path) -> bool:
    """A folder's weights may be links to `file`. An earlier export kept beside them is no input."""
    inputs = [path for path in source.rglob("*") if path.suffix.lower() != ".onnx"] if source.is_dir() else [source]
    return any(path.is_file() and path.samefile(file) for path in inputs)


def _is_our_export(path: Path) -> bool:
    import onnx

    try:
        with foreign_code():
            return path.is_file() and onnx.ModelProto.FromString(path.read_bytes()).producer_name == PRODUCER
    except UnperturbError:
        return False
