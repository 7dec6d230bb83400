"""A bundled name that stands for two denoisers, one for small images and one for photos. It imports no torch."""

from typing import Any, NamedTuple

from unperturb.models.formats.bundled import FOLDER
from unperturb.models.formats.specs import Repository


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
    if repository.folder.parent != FOLDER or not (
        stored := (repository.config("config.json") or {}).get("by_size")
    ):
        return None
    small, large = (Repository(str(FOLDER / name), FOLDER / name, is_local=True) for name in stored["models"])
    return Pair(small, large, stored["largest_small"], stored["settings"])
