"""Downloads from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from unperturb.errors import UnperturbError, foreign_code, summary


class _Silent(tqdm):
    """A few small files, usually cached, need no progress bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch_configs(name: str) -> Path:
    """The folder that holds a model's configs. Its name is their commit."""
    patterns = ["*config.json", "model_index.json"]
    try:
        with foreign_code():
            return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=_Silent))
    except UnperturbError as error:
        raise UnperturbError(f"there is no such folder here, and the hub says: {summary(error)}") from error


def fetch_file(name: str, commit: str, file: str) -> None:
    with foreign_code():
        snapshot_download(name, revision=commit, allow_patterns=[file])
