"""What a spec names: a bundled model, a local file or folder, a `package.module:function`, or a hub model."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unperturb._util.choices import choice_name
from unperturb._util.files import expand_home
from unperturb.errors import UnperturbError, explained, foreign_code, warn
from unperturb.models.formats.bundled import FOLDER, LATEST, is_bundled, is_reserved, pinned
from unperturb.models.formats.published import CHECKPOINTS, is_published

Spec = str | os.PathLike[str]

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
        with explained(f"read its {path.name}"), foreign_code():
            return dict(json.loads(path.read_bytes()))

    def folder_with(self, file: str) -> Path:
        """For a hub model, fetches `file` from the same commit as the configs, which names their folder."""
        if not self.is_local:
            from unperturb.models.formats.hub import fetch_file

            fetch_file(self.name, self.folder.name, file)
        return self.folder


def locate(spec: Spec) -> Path | Repository:
    """A lone file, or a folder of configs and weights. Of a hub model, only the configs are fetched.

    A paper's checkpoint is located in the cache, where it may not have arrived yet.
    """
    if is_published(spec):
        return CHECKPOINTS[str(spec)].path
    if is_bundled(spec):
        if Path(spec, "config.json").exists():
            warn(f"{spec} is the bundled model: for the folder here, write ./{spec}")
        spec = FOLDER / pinned(spec)
    path = expand_home(spec)
    if path.is_file():
        return path
    if path.is_dir():
        return Repository(str(path), path, is_local=True)
    if not isinstance(spec, str) or not _HUB_ID.fullmatch(spec) or spec.endswith(_WEIGHT_SUFFIXES):
        raise UnperturbError(
            "there is no such file or folder, and it is not a hub id (owner/name), "
            f"a factory (package.module:function), a bundled model ({', '.join(LATEST)}) "
            f"or a paper's denoiser ({', '.join(CHECKPOINTS)})"
        )
    from unperturb.models.formats.hub import fetch_configs  # whose library takes a third of a second to load

    return Repository(spec, fetch_configs(spec), is_local=False)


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


def beside(file: Path, spec: str) -> str:
    """A spec that `file` names: what lies beside it under that name, or else the spec as a flag would give it."""
    if is_reserved(choice_name(spec)) or _path_in(spec, file.parent) is None:
        return spec
    return os.path.join(file.parent, os.path.expanduser(spec))  # which keeps a leading ./


def require_all_weights(loading_info: dict[str, Any]) -> None:
    """diffusers and transformers fill a missing tensor with random numbers, and only log it."""
    if missing := sorted(loading_info["missing_keys"]):
        raise UnperturbError(f"its weights lack {len(missing)} tensors, such as {missing[0]}")
