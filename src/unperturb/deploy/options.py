"""The configs of `purify`, `demo`, `serve` and `export`.

The modules for pictures load NumPy, so they are imported where they are used: `--help` does not wait for them.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from cyclopts import Parameter

from unperturb._util.files import check_writable, expand_home
from unperturb.defences.methods import Method
from unperturb.defences.registry import AUTO, BARE
from unperturb.errors import UnperturbError, foreign_code, require_extra
from unperturb.evaluation.options import LARGEST_SIDE
from unperturb.models.formats.specs import local_path
from unperturb.options import CLASSIFIER_HELP, Flag, PurifierOptions, completing, group
from unperturb.tasks.registry import TASKS

if TYPE_CHECKING:
    from unperturb.data.pictures.plan import FolderPlan

KEY_VARIABLE = "UNPERTURB_API_KEY"
PRODUCER = "unperturb"  # the name by which an ONNX file is known to be ours

_MODEL, _OUTPUT, _SERVER = group("Model", 1), group("Output", 0), group("Server", 0)


@dataclass(frozen=True, kw_only=True)
class DeployOptions(PurifierOptions):
    """One method from images to images, and perhaps a classifier behind it."""

    classifier: str | None = None

    @property
    def method_name(self) -> str:
        return self.method or AUTO

    @property
    def classifier_spec(self) -> str | None:
        return self.classifier

    def check(self) -> None:
        self.check_usable(self.resolve(self.method))
        super().check()
        self.check_model(self.classifier_spec, "classifier")

    def check_usable(self, method: Method) -> None:
        if method.source == BARE or (method.wraps_model and method.purifier is None):
            raise UnperturbError(
                f"{self.command} needs a method that turns images into images, which {method.source} does not"
            )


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

    classifier: Annotated[
        str | None, _MODEL, Parameter(help=f"Print this model's answer before and after. {CLASSIFIER_HELP}")
    ] = None

    task: Annotated[str | None, _MODEL, completing(TASKS)] = None
    "What the model's output means: classify, binary, multilabel or detect. By default it is guessed."

    @property
    def folder(self) -> Path:
        return expand_home(self.out)

    def check(self) -> None:
        from unperturb.data.pictures.picture import check_shrunk_size

        check_shrunk_size(self.size)
        if self.task is not None:
            TASKS.find(self.task)
            if self.classifier is None:
                raise UnperturbError("--task says what a model's output means, so it needs a --classifier")
        super().check()

    def check_paths(self, paths: Sequence[Path]) -> None:
        from unperturb.data.pictures.plan import check_paths

        check_paths([*map(expand_home, paths)], self.folder)
        check_writable(self.folder)

    def plan(self, paths: Sequence[Path]) -> "FolderPlan":
        from unperturb.data.pictures.plan import make_plan

        inputs = [*map(expand_home, paths)]
        return make_plan(inputs, self.folder, overwrite=self.overwrite, format=self.format, size=self.size)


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
        str | None,
        _MODEL,
        Parameter(help=f"The classifier to attack, which by default is timm/resnet50.a1_in1k. {CLASSIFIER_HELP}"),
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
        from unperturb.data.pictures.plan import check_replaceable

        if self.file.suffix.lower() != ".png":
            raise UnperturbError(f"--out must be a .png file or a folder, not {self.file}")
        check_replaceable(self.file, overwrite=self.overwrite)
        check_writable(self.file.parent)
        super().check()


@dataclass(frozen=True, kw_only=True)
class ServeConfig(DeployOptions):
    """What a server's operator chooses. A client chooses nothing but the picture."""

    command = "serve"
    upload_seconds: ClassVar[float] = 30

    classifier: Annotated[
        str | None,
        _MODEL,
        Parameter(help=f"The classifier behind /classify. Without one, there is no such route. {CLASSIFIER_HELP}"),
    ] = None

    draws: Annotated[int, _MODEL] = 1
    "Purify and classify each picture this many times, and answer with the most frequent class."

    host: Annotated[str, _SERVER] = "127.0.0.1"
    "The address to listen on. 0.0.0.0 means every interface."

    port: Annotated[int, _SERVER] = 8000
    "The port to listen on. 0 takes any free one."

    batch_size: Annotated[int, _SERVER] = 8
    "The most pictures that go through the models together."

    queue: Annotated[int, _SERVER] = 64
    "The most requests that may be under way. Any more are answered with the status 503."

    max_bytes: Annotated[int, _SERVER] = 20_000_000
    "The most bytes that a request may have."

    max_pixels: Annotated[int, _SERVER] = 25_000_000
    "The most pixels that a picture may have."

    max_purified_pixels: Annotated[int, _SERVER] = 2_100_000
    "The most pixels that a picture may have when it is purified at its own size, as by /purify."

    def check(self) -> None:
        require_extra("serve", "fastapi", "prometheus_client", "python_multipart", "uvicorn", feature="serve")
        if not 0 <= self.port <= 65535:
            raise UnperturbError(f"--port must be from 0 to 65535, not {self.port}")
        for name in ("draws", "batch_size", "queue", "max_bytes", "max_pixels", "max_purified_pixels"):
            if (value := getattr(self, name)) < 1:
                raise UnperturbError(f"--{name.replace('_', '-')} must be 1 or more, not {value}")
        if self.draws > 1 and self.classifier is None:
            raise UnperturbError("--draws needs a --classifier to vote")
        read_api_key()
        super().check()

    def check_usable(self, method: Method) -> None:
        if not method.wraps_model:
            super().check_usable(method)
        elif self.classifier is None:
            raise UnperturbError(f"{method.source} gives a model's answers, so it needs a --classifier")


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
        str | None,
        _MODEL,
        Parameter(help=f"Resize for this classifier, purify, and then run it. {CLASSIFIER_HELP}"),
    ] = None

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
        self._check_file(self.file)
        super().check()

    def check_usable(self, method: Method) -> None:
        if method.entry is None or method.entry.purifier is None:
            super().check_usable(method)
        elif self.classifier is None:
            raise UnperturbError(f"{method.source} gives a model's answers, so it needs a --classifier")

    def _check_file(self, out: Path) -> None:
        # The suffix also keeps it off the configs and weights in a model's folder, and off a factory's source.
        if out.suffix.lower() != ".onnx" or out.is_dir():
            raise UnperturbError(f"--out must name a file that ends in .onnx, not {out}")
        if out.exists():
            method = self.resolve(self.method)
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
