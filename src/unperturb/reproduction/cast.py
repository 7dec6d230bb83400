"""The models that fill an experiment's roles, and how they differ from the paper's."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.loading.classifiers import load_classifier
from unperturb.loading.denoisers import load_denoiser
from unperturb.networks.zero_shot import ZeroShotClassifier
from unperturb.reproduction.experiment import Role

_SIZE_TOLERANCE = 0.02  # loaders drop unused tensors, and keep running statistics


class Cast:
    """`specs` has each role's model. A role that nobody fills is absent."""

    def __init__(self, roles: Mapping[str, Role], given: Mapping[str, str]) -> None:
        if unknown := sorted(given.keys() - roles.keys()):
            raise UnperturbError(f"this experiment has no model {unknown[0]!r}; it has {', '.join(roles)}")
        self.roles, self.given = roles, given
        own = {name: given.get(name, role.default) for name, role in roles.items()}
        self.specs = {name: spec for name, role in roles.items() if (spec := own[name] or own.get(role.like or ""))}
        self.clip: set[str] = set()
        self._sizes: dict[str, int] = {}

    def check(self, names: Iterable[str]) -> None:
        """Loads each model once, so that a missing one is named before anything is computed."""
        for name in names:
            role, spec = self.roles[name], self.specs[name]
            if role.kind == "method" or spec in self._sizes:
                continue
            load = load_classifier if role.kind == "classifier" else load_denoiser
            try:
                model = load(spec, precision="float32", device="cpu")
            except UnperturbError as error:
                raise UnperturbError(f"{error}. {self.how_to_fill(name)}") from error
            self._sizes[spec] = _size(model)
            if isinstance(model, ZeroShotClassifier):
                self.clip.add(spec)

    def how_to_fill(self, name: str) -> str:
        role = self.roles[name]
        flag = f"--{name} SPEC" if name == role.kind else f"--model {name}=SPEC"
        where = f" ({role.where})" if role.where else ""
        return f"Give {role.paper or f'a {role.kind}'}{where} as {flag}"

    def departure(self, name: str) -> str | None:
        """A model of the paper's size is taken for the paper's: no published checksum could say more."""
        role, spec = self.roles[name], self.specs[name]
        if role.paper is None or (spec == role.default and role.default_is_papers):
            return None
        sized = spec != role.default and role.parameters and spec in self._sizes
        if sized and role.parameters and abs(self._sizes[spec] / role.parameters - 1) < _SIZE_TOLERANCE:
            return None
        if role.parameters or spec == role.default or role.default_is_papers:
            return f"{spec} stands in for {role.paper}."
        return f"{spec} stands for {role.paper}; nothing checks that it is that model."


def _size(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.state_dict().values() if isinstance(weight, Tensor))
