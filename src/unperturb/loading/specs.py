"""What a spec names: a bundled model, a local file or folder, a `package.module:function`, or a hub model."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from unperturb.errors import UnperturbError, explained, summary
from unperturb.files import expand_home
from unperturb.notices import warn

Spec = str | os.PathLike[str]

BUNDLED = ("default", "robust", "mnist-vp", "mnist-ve", "mnist-edm", "mnist-lenet", "mnist-wrn", "cifar10-wrn")
_BUNDLE = Path(__file__).parents[1] / "models"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Repository:
    """A model's files. `name` is the hub id or path to give other libraries; `folder` holds its configs."""

    name: str
    folder: Path
    is_local: bool

    def config(self, *candidates: str) -> dict[str, Any] | None:
        """The first of these JSON files that exists."""
        path = next((self.folder / name for name in candidates if (self.folder / name).is_file()), None)
        if path is None:
            return None
        with explained(f"read its {path.name}"):
            return dict(json.loads(path.read_bytes()))

    def folder_with(self, file: str) -> Path:
        """For a hub model, fetches `file` from the same commit as the configs, which names their folder."""
        if not self.is_local:
            snapshot_download(self.name, revision=self.folder.name, allow_patterns=[file])
        return self.folder


class _Silent(tqdm):
    """A few small files, usually cached, need no progress bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def locate(spec: Spec) -> Path | Repository:
    """A lone file, or a folder of configs and weights. Of a hub model, only the configs are fetched."""
    if spec in BUNDLED:  # whatever the working folder holds
        if Path(spec, "config.json").exists():
            warn(f"{spec} is the bundled model: for the folder here, write ./{spec}")
        spec = _BUNDLE / spec
    path = expand_home(spec)
    if path.is_file():
        return path
    if path.is_dir():
        return Repository(str(path), path, is_local=True)
    if not isinstance(spec, str) or not _HUB_ID.fullmatch(spec) or spec.endswith(_WEIGHT_SUFFIXES):
        raise UnperturbError(
            "there is no such file or folder, and it is not a hub id (owner/name), "
            f"a factory (package.module:function) or a bundled model ({', '.join(BUNDLED)})"
        )
    try:
        folder = snapshot_download(spec, allow_patterns=["*config.json", "model_index.json"], tqdm_class=_Silent)
    except Exception as error:
        raise UnperturbError(f"there is no such folder here, and the hub says: {summary(error)}") from error
    return Repository(spec, Path(folder), is_local=False)


def beside(file: Path, spec: str) -> str:
    """A spec that `file` names: what lies beside it under that name, or else the spec as a flag would give it."""
    if spec in BUNDLED or not (file.parent / spec.partition("#")[0]).exists():
        return spec
    return os.path.join(file.parent, spec)  # which keeps a leading ./


def require_all_weights(loading_info: dict[str, Any]) -> None:
    """diffusers and transformers fill a missing tensor with random numbers, and only log it."""
    if missing := sorted(loading_info["missing_keys"]):
        raise UnperturbError(f"its weights lack {len(missing)} tensors, such as {missing[0]}")
