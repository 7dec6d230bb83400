"""The models that fill an experiment's roles, and how they differ from the paper's."""

from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.evaluation.experiments.experiment import SUITED, Role
from unperturb.models.architectures.zero_shot import ZeroShotClassifier
from unperturb.models.formats.classifiers import load_classifier
from unperturb.models.formats.denoisers import load_denoiser

_SIZE_TOLERANCE = 0.02  # loaders drop unused tensors, and keep running statistics


class Roles:
    """`specs` has each role's model. A role that nobody fills is absent."""

    def __init__(self, declared: Mapping[str, Role], given: Mapping[str, str], *, trust_code: bool = False) -> None:
        if unknown := sorted(given.keys() - declared.keys()):
            raise UnperturbError(f"this experiment has no model {unknown[0]!r}; it has {', '.join(declared)}")
        self.declared, self.given, self._trust_code = declared, given, trust_code
        own = {name: given.get(name, role.default) for name, role in declared.items()}
        self.specs = {
            name: spec for name, role in declared.items() if (spec := own[name] or own.get(role.like or ""))
        }
        self.clip: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._image_sizes: dict[str, object] = {}

    def check(self, names: Iterable[str]) -> None:
        """Loads each model once, so that a missing one is named before anything is computed."""
        for name in names:
            role, spec = self.declared[name], self.specs[name]
            if role.kind == "method" or spec == SUITED or spec in self._sizes:
                continue
            trusting = partial(load_classifier, trust_code=self._trust_code)
            load = trusting if role.kind == "classifier" else load_denoiser
            try:
                model = load(spec, precision="float32", device="cpu")
            except UnperturbError as error:
                raise UnperturbError(f"{error}. {self.how_to_fill(name)}") from error
            self._sizes[spec], self._image_sizes[spec] = _size(model), getattr(model, "size", None)
            if isinstance(model, ZeroShotClassifier):
                self.clip.add(spec)

    def denoiser(self, name: str | None) -> str | None:
        """None leaves the choice to each method."""
        return None if name is None or self.specs[name] == SUITED else self.specs[name]

    def resizing(self, name: str) -> dict[str, int]:
        """The setting that scales images up for the paper's denoiser, or for another that takes only its size."""
        side = self.declared[name].resize
        return {"resize": side} if side and self._image_sizes.get(self.specs[name]) == (side, side) else {}

    def how_to_fill(self, name: str) -> str:
        return self.declared[name].how_to_fill(name)

    def departure(self, name: str) -> str | None:
        """A model of the paper's size is taken for the paper's: no published checksum could say more."""
        role, spec = self.declared[name], self.specs[name]
        if role.paper is None or spec == role.download or (spec == role.default and role.default_is_papers):
            return None
        sized = spec != role.default and role.parameters and spec in self._sizes
        if sized and role.parameters and abs(self._sizes[spec] / role.parameters - 1) < _SIZE_TOLERANCE:
            return None
        if role.parameters or spec == role.default or role.default_is_papers:
            return f"{spec} stands in for {role.paper}."
        return f"{spec} stands for {role.paper}; nothing checks that it is that model."


def _size(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.state_dict().values() if isinstance(weight, Tensor))
