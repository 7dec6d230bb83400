"""What a spec names, and which format that model is in. It imports no torch, so that help and typos need not wait.

To add a format, give it a row in a table here, recognise it in `resolve`, and call its reader in `loading.py`.
There is one file of readers for each source of models.
"""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors import SafetensorError

from unperturb._util.choices import choice_name, is_function, parse_choice
from unperturb._util.files import expand_home
from unperturb.errors import UnperturbError, explained, foreign_code, warn
from unperturb.migrate import FIRST_NAMES

Spec = str | os.PathLike[str]
Role = Literal["classifier", "denoiser"]

# The bundled models. `NAME@N` never changes, and `NAME` means its latest version.

FOLDER = Path(__file__).parent / "weights"
ONE_STEP, SEVERAL_STEPS = "default", "diffusion"

# The version that each name meant at some time. Stored files keep theirs, and so give what they gave.
Versions = Mapping[str, str]

_FOLDERS = sorted((path.name for path in FOLDER.glob("*@*")), key=lambda name: (len(name), name))
LATEST: Versions = dict(sorted({name.partition("@")[0]: name for name in _FOLDERS}.items()))


def is_reserved(spec: object) -> bool:
    """Whether it means a bundled model even beside a folder of that name, as the first names always did."""
    return isinstance(spec, str) and spec in (*_FOLDERS, *FIRST_NAMES)


def _may_be_model(name: str) -> bool:
    """A folder of anything else, such as pictures, does not hide a model's name."""
    marks = (CONFIG, CHECKPOINT, CLIP_CONFIG, f"unet/{CONFIG}")
    return os.path.isfile(name) or any(os.path.exists(os.path.join(name, mark)) for mark in marks)


def is_bundled(spec: object) -> bool:
    return is_reserved(spec) or (isinstance(spec, str) and spec in LATEST and not _may_be_model(spec))


def pinned(spec: Any, versions: Versions = LATEST) -> Any:
    """A bundled model's name with its version. Any other spec stays as it is."""
    name = spec if not isinstance(spec, str) or os.path.exists(spec) else choice_name(spec)
    if not is_bundled(name) or "@" in name:
        return spec
    own = versions.get(name, "")
    return spec.replace(name, own if own.startswith(f"{name}@") else LATEST[name], 1)


# The papers' checkpoints that have names.


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A file that its authors publish.

    Attributes:
        summary: What it is.
        role: What it serves as.
        url: Where it is.
        sha256: Its hash, if one is known.
        licence: Its terms, as the end of a sentence that starts "Its licence is".
        non_commercial: Whether those terms are repeated as a warning whenever it is loaded.
    """

    summary: str
    role: Role = "denoiser"
    url: str
    sha256: str | None
    licence: str
    non_commercial: bool = False

    @property
    def path(self) -> Path:
        """Beside the weights that torchvision downloads."""
        import torch.hub

        return Path(torch.hub.get_dir(), "checkpoints", self.url.rpartition("/")[2])


_OPENAI = "https://openaipublic.blob.core.windows.net/diffusion"
CHECKPOINTS = {
    "edm-cifar10": Checkpoint(
        summary="EDM's CIFAR-10 model",
        url="https://nvlabs-fi-cdn.nvidia.com/edm/pretrained/edm-cifar10-32x32-uncond-vp.pkl",
        sha256="4d5dcc1f1d0d41c8934ad21626eeddbdc0460182becf9fc059a0631b1eedb4da",
        licence="CC BY-NC-SA 4.0, which allows no commercial use",
        non_commercial=True,
    ),
    "guided-diffusion-imagenet": Checkpoint(
        summary="guided-diffusion's ImageNet model for 256 pixels",
        url=f"{_OPENAI}/jul-2021/256x256_diffusion_uncond.pt",
        sha256="a37c32fffd316cd494cf3f35b339936debdc1576dad13fe57c42399a5dbc78b1",
        licence="MIT for the code; for the weights, see openai/guided-diffusion on GitHub",
    ),
    "improved-ddpm-cifar10": Checkpoint(
        summary="Improved DDPM's CIFAR-10 model",
        url=f"{_OPENAI}/march-2021/cifar10_uncond_50M_500K.pt",
        sha256=None,
        licence="MIT for the code; for the weights, see openai/improved-diffusion on GitHub",
    ),
    "wang2023-wrn-28-10": Checkpoint(
        summary="the robust CIFAR-10 classifier of Wang et al. 2023",
        role="classifier",
        url="https://huggingface.co/wzekai99/DM-Improves-AT/resolve/main/checkpoint/cifar10_linf_wrn28-10.pt",
        sha256=None,
        licence="MIT",
    ),
}
# The robust CLIP of Schlarmann et al. 2024, under the MIT licence.
HUB_NAMES = {"fare4-vit-b-32": "chs20/FARE4-ViT-B-32-laion2B-s34B-b79K"}


def _published(role: Role) -> str:
    names = [name for name, each in CHECKPOINTS.items() if each.role == role]
    return ", ".join([*names, *HUB_NAMES] if role == "classifier" else names)


def is_published(spec: object) -> bool:
    """A model here of the same name comes first."""
    return isinstance(spec, str) and spec in CHECKPOINTS and not _may_be_model(spec)


# Where a spec's files are.

CONFIG, CHECKPOINT, CLIP_CONFIG = "config.json", "checkpoint.pt", "open_clip_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl")
_GRAPH_SUFFIXES = (".onnx", ".pt2", ".torchscript")


@dataclass(frozen=True)
class Repository:
    """A model's files. `folder` holds its configs, and for a model on the hub it is named after their commit."""

    folder: Path
    hub_id: str | None = None

    @property
    def name(self) -> str:
        """As transformers and diffusers take it."""
        return self.hub_id or str(self.folder)

    @property
    def prefixed_name(self) -> str:
        """As timm and open_clip take it."""
        return f"hf-hub:{self.hub_id}" if self.hub_id else f"local-dir:{self.folder}"

    def config(self, *candidates: str) -> dict[str, Any] | None:
        """The first of these JSON files that exists."""
        path = next((self.folder / name for name in candidates if (self.folder / name).is_file()), None)
        if path is None:
            return None
        with explained(f"read its {path.name}"), foreign_code():
            return dict(json.loads(path.read_bytes()))

    def folder_with(self, file: str) -> Path:
        """For a hub model, fetches `file` from the same commit as the configs."""
        if self.hub_id:
            from unperturb.models.downloads import fetch_file

            fetch_file(self.hub_id, self.folder.name, file)
        return self.folder


def is_trained(repository: Repository) -> bool:
    """Whether `train` made it, as it did the bundled models."""
    if (repository.folder / CHECKPOINT).exists() and not (repository.folder / CONFIG).exists():
        raise UnperturbError("its training has not finished: run the same train command again")
    return (repository.config(CONFIG) or {}).get("library") == "unperturb"


class Pair(NamedTuple):
    """`small` takes the images with no side above `largest_small`. `settings` are those of `one-shot` for both."""

    small: Repository
    large: Repository
    largest_small: int
    settings: dict[str, Any]

    def name_for(self, side: int | None) -> str:
        """An unknown side is taken to be a photo's."""
        return (self.small if side and side <= self.largest_small else self.large).folder.name


def by_size(repository: Repository) -> Pair | None:
    """The two denoisers that a bundled name stands for, if it does: one for small images and one for photos."""
    stored = (repository.config(CONFIG) or {}).get("by_size") if repository.folder.parent == FOLDER else None
    if not stored:
        return None
    small, large = (Repository(FOLDER / name) for name in stored["models"])
    return Pair(small, large, stored["largest_small"], stored["settings"])


def locate(spec: Spec) -> Path | Repository:
    """A lone file, or a folder of configs and weights. Of a hub model, only the configs are fetched.

    A paper's checkpoint is located in the cache, where it may not have arrived yet.
    """
    if is_published(spec):
        return CHECKPOINTS[str(spec)].path
    if isinstance(spec, str) and spec in HUB_NAMES and not _may_be_model(spec):
        spec = HUB_NAMES[spec]
    if is_bundled(spec):
        if Path(spec, CONFIG).exists():
            warn(f"{spec} is the bundled model: for the folder here, write ./{spec}")
        spec = FOLDER / pinned(spec)
    path = expand_home(spec)
    if path.is_file():
        return path
    if path.is_dir():
        return Repository(path)
    is_hub_id = isinstance(spec, str) and _HUB_ID.fullmatch(spec)
    if not is_hub_id or str(spec).endswith(_WEIGHT_SUFFIXES) or str(spec).lower().endswith(_GRAPH_SUFFIXES):
        raise UnperturbError(
            "there is no such file or folder, and it is not a hub id (owner/name), "
            f"a factory (package.module:function), a bundled model ({', '.join(LATEST)}), "
            f"a paper's denoiser ({_published('denoiser')}) or a robust classifier ({_published('classifier')})"
        )
    from unperturb.models.downloads import fetch_configs  # whose library takes a third of a second to load

    return fetch_configs(str(spec))


def _path_in(spec: str, folder: str | Path = "") -> str | None:
    """The start of a spec that names something in `folder`, less any `,settings` or `#split` after it."""
    names = spec, choice_name(spec), spec.rpartition("#")[0]
    return next((name for name in names if name and os.path.exists(Path(folder, expand_home(name)))), None)


def local_path(spec: str) -> Path | None:
    """The file or folder that a spec names, if it names one."""
    name = _path_in(spec)
    return None if name is None or is_bundled(name) else Path(os.path.abspath(expand_home(name)))


def from_anywhere(spec: Any) -> Any:
    """The spec that means the same in any working folder, and in any later release."""
    if not isinstance(spec, str) or (name := _path_in(spec)) is None or is_bundled(name):
        return pinned(spec)
    return os.path.abspath(expand_home(name)) + spec.partition(name)[2]


def beside(file: Path, spec: str, *, may_be_data: bool = False) -> str:
    """A spec that `file` names: what lies beside it under that name, or else the spec as a flag would give it."""
    if is_reserved(name := choice_name(spec)) or _path_in(spec, file.parent) is None:
        return spec
    is_name = name in (*LATEST, *CHECKPOINTS, *HUB_NAMES)
    if not may_be_data and is_name and not _may_be_model(os.path.join(file.parent, name)):
        return spec
    return os.path.join(file.parent, os.path.expanduser(spec))  # which keeps a leading ./


# The formats.

TORCHVISION_PREFIX, CLIP_PREFIX, ZIP_START = "torchvision/", "open_clip/", b"PK\x03\x04"
_COLOURS, _PROMPTS = ("mean", "std", "channels"), ("classes", "templates")
_PREPROCESSING = ("size", *_COLOURS)
# A protobuf message whose first field is a small version number, followed by another field of an ONNX model.
_ONNX_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")


class Format(NamedTuple):
    """`options` may follow the spec, as in `weights.pt,arch=resnet18`. One that `runs_code` needs trust."""

    summary: str
    options: tuple[str, ...] = ()
    runs_code: bool = False


class Formats(dict[str, Format]):
    def summaries(self) -> str:
        return "; ".join(each.summary for each in self.values())


CLASSIFIER_FORMATS = Formats(
    open_clip=Format("a CLIP model, as open_clip/NAME", (*_PROMPTS, *_COLOURS)),
    trained=Format("a bundled model or a folder from train", _COLOURS),
    timm=Format("a timm hub id or folder", _PREPROCESSING),
    transformers=Format("a transformers hub id or folder", (*_PREPROCESSING, "prompt", "max_tokens", "tiles")),
    torchvision=Format("torchvision/NAME", _PREPROCESSING),
    onnx=Format("an ONNX file", _PREPROCESSING),
    torchscript=Format("a TorchScript file", _PREPROCESSING, runs_code=True),
    pt2=Format("a .pt2 file from torch.export", _PREPROCESSING, runs_code=True),
    weights=Format("a file of weights, as FILE,arch=NAME", ("arch", *_PREPROCESSING)),
    published=Format(f"a paper's robust model to download ({_published('classifier')})", _PREPROCESSING),
    factory=Format("package.module:function for your own code", _PREPROCESSING),
)
DENOISER_FORMATS = Formats(
    trained=Format(CLASSIFIER_FORMATS["trained"].summary),
    diffusers=Format("a diffusers hub id or folder"),
    checkpoint=Format("an EDM, score-SDE, guided-diffusion or Improved DDPM checkpoint"),
    published=Format(f"a paper's checkpoint to download ({_published('denoiser')})"),
    factory=Format(CLASSIFIER_FORMATS["factory"].summary),
)

# A format's name, and what its reader takes: a name, the `Path` of a lone file, or a `Repository`.
_Found = tuple[str, Any]


def check_spec(spec: Spec, role: Role, trust_code: bool = False) -> None:
    """Raises the error that loading would for a missing path, an unknown option, or a file that is not trusted.

    It reads no weights. For a hub id, it fetches the configs.
    """
    with loading_errors(spec, role):
        resolve(spec, role, trust_code)


def needs_classes(spec: object, trust_code: bool) -> bool:
    """Whether it is the spec of a CLIP, and does not say which classes that is to tell apart."""
    if not isinstance(spec, str | os.PathLike):
        return False
    with loading_errors(spec, "classifier"):
        kind, _, options = resolve(spec, "classifier", trust_code)
    return kind == "open_clip" and "classes" not in options


def loading_errors(spec: Spec, role: Role) -> AbstractContextManager[None]:
    """Names the model in a user's mistake, and in the errors that only a damaged file causes."""
    return explained(f"load the {role} {spec}", json.JSONDecodeError, UnicodeDecodeError, SafetensorError)


def resolve(
    spec: Spec, role: Role, trust_code: bool = False, keywords: Mapping[str, Any] = {}
) -> tuple[str, Any, dict[str, Any]]:
    """The name of the format, where the model is, and its options, whose values are not checked yet.

    `keywords` override the options in the spec.
    """
    if role == "denoiser":  # which has no options, and runs no code from a file
        return *_find_denoiser(spec), {}
    options: dict[str, Any] = {}
    if isinstance(spec, str) and not os.path.exists(spec):
        spec, options = parse_choice(spec)
    options |= keywords
    name, source = _find_classifier(spec)
    found = CLASSIFIER_FORMATS[name]
    if found.runs_code and not trust_code:
        raise UnperturbError(
            f"it is {found.summary}, which can run code when it is loaded. "
            "If you trust its source, allow that with --trust-code or trust_code=True"
        )
    unknown = [option for option in options if option not in found.options]
    if prompts := [option for option in unknown if option in _PROMPTS]:
        raise UnperturbError(f"only a CLIP model from open_clip takes {' and '.join(prompts)}")
    if unknown:
        known = ", ".join(found.options) or "none"
        raise UnperturbError(f"it has no setting {unknown[0]!r}; this kind of model takes {known}")
    return name, source, options


def _find_published(name: str, role: Role) -> _Found:
    if CHECKPOINTS[name].role != role:
        raise UnperturbError(f"it is a {CHECKPOINTS[name].role}, not a {role}")
    return "published", name


def _find_denoiser(spec: Spec) -> _Found:
    if is_function(spec):
        return "factory", spec
    if is_published(spec):
        return _find_published(str(spec), "denoiser")
    if isinstance(source := locate(spec), Path):
        return "checkpoint", source
    return "trained" if is_trained(source) else "diffusers", source


def _find_classifier(spec: Spec) -> _Found:
    if is_published(spec):
        return _find_published(str(spec), "classifier")
    if isinstance(spec, str) and not os.path.exists(spec):
        if spec.startswith("torchvision.models:"):
            raise UnperturbError(f"it would have random weights; use torchvision/{spec.split(':')[1]}")
        if is_function(spec):
            return "factory", spec
        if spec.startswith((TORCHVISION_PREFIX, CLIP_PREFIX)):
            library, _, name = spec.partition("/")
            return library, name
    if isinstance(source := locate(spec), Path):
        return file_format(source), source
    if source.config(CLIP_CONFIG):
        return "open_clip", source
    if is_trained(source):
        return "trained", source
    config = source.config(CONFIG) or {}
    if not config.keys() & {"architecture", "model_type"}:
        raise UnperturbError("expected the config.json of a timm or transformers model, or open_clip's")
    return "timm" if "architecture" in config else "transformers", source


def file_format(path: Path) -> Literal["onnx", "torchscript", "pt2", "weights"]:
    """Told from the file's first bytes or its list of members, without loading it."""
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(ZIP_START):
        members = set()  # a damaged archive has none
        with suppress(UnperturbError), foreign_code(), zipfile.ZipFile(path) as archive:
            members = {name.split("/", 1)[-1] for name in archive.namelist()}
        if "constants.pkl" in members:
            return "torchscript"
        return "pt2" if members & {"archive_format", "serialized_exported_program.json"} else "weights"
    if start.startswith(b"\x80") or start[8:] == b"{":  # a pickle, or safetensors
        return "weights"
    return "onnx" if _ONNX_START.match(start) or path.suffix.lower() == ".onnx" else "weights"
