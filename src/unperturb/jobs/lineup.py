"""The classifier and the defences of a run: as the user names them, and loaded."""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from unperturb.choices import parse_choice
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.defence import Defence, make_defence
from unperturb.evaluation.plan import BARE
from unperturb.loading.classifiers import load_classifier
from unperturb.loading.denoisers import DEFAULT_DENOISER, load_denoiser
from unperturb.loading.methods import CLIPURE, find_recipe, load_clipure, load_rounds, suit
from unperturb.loading.settings_files import is_settings_file, overridden, read_settings
from unperturb.loading.specs import Spec
from unperturb.loading.user_modules import placed
from unperturb.networks.precision import Frozen, choose_device
from unperturb.purification.purifier import Purifier
from unperturb.tensors import device_of
from unperturb.user_code import is_function, names_code


@dataclass(frozen=True)
class Method:
    """`source` is "none", a recipe's name, a `package.module:function`, or the defence itself."""

    source: str | nn.Module
    settings: Mapping[str, Any] = field(default_factory=dict)
    denoiser: str | None = None
    tuned_on: frozenset[str] = frozenset()

    @property
    def is_users_code(self) -> bool:
        specs = (self.source, self.denoiser, *self.settings.values())
        return isinstance(self.source, nn.Module) or any(map(names_code, specs))


def choose_method(
    choice: str | nn.Module, shared: Mapping[str, Any], denoiser: str | None, *, trust_code: bool
) -> Method:
    """A settings file's values give way to the `shared` ones, and those to any in `choice` itself."""
    if isinstance(choice, nn.Module):
        return Method(choice)
    name, own = parse_choice(str(choice))
    if name.lower() == BARE and not own:
        return Method(BARE)
    method = Method(name, {}, denoiser)
    if is_settings_file(name):
        file = read_settings(name, denoiser_given=denoiser is not None, trust_code=trust_code)
        method = Method(file.method, file.settings, denoiser or file.denoiser, file.tuned_on)
    source, settings = suit(method.source, overridden(overridden(method.settings, shared), own), method.denoiser)
    return replace(method, source=source, settings=settings)


@dataclass(frozen=True)
class Lineup:
    """Small enough to send to a worker, which loads its own copy of the models."""

    classifier: Spec | nn.Module
    methods: Mapping[str, Method]
    precision: str = "auto"
    device: str | None = None

    def load(self, worker: int | None = None) -> "Models":
        device = choose_device(self.device)
        if worker is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", worker % torch.cuda.device_count())
        classifier = self.classifier
        if not isinstance(classifier, nn.Module):
            classifier = load_classifier(classifier, device=device)
        elif self.device is None:
            device = device_of(classifier) or torch.device("cpu")
        denoisers: dict[str | None, nn.Module] = {}
        modules = {
            name: self._module(method, classifier, denoisers, device) for name, method in self.methods.items()
        }
        return Models(classifier.to(device), modules, torch.empty(0, device=device).device)

    def _module(
        self, method: Method, classifier: nn.Module, denoisers: dict[str | None, nn.Module], device: torch.device
    ) -> Any:
        if isinstance(method.source, nn.Module):
            return method.source if self.device is None else method.source.to(device)
        if method.source == BARE:
            return None
        if method.source.lower() == CLIPURE:
            return load_clipure(classifier, method.settings, device)
        function = find_recipe(method.source)
        if is_function(method.source):
            with explained(f"build {method.source}"):
                parameters = inspect.signature(function).parameters
                made: Any = function(
                    **{name: value for name, value in method.settings.items() if name in parameters}
                )
                if isinstance(made, nn.Module):
                    if unknown := sorted(method.settings.keys() - parameters.keys()):
                        raise UnperturbError(f"it has no setting {unknown[0]!r}")
                    return placed(made.eval().requires_grad_(False), self.precision, device)
        rounds = load_rounds(function, method.settings, self.precision, device)
        if method.denoiser not in denoisers:
            denoisers[method.denoiser] = load_denoiser(method.denoiser, precision=self.precision, device=device)
        return Purifier(denoisers[method.denoiser], rounds).eval()


@dataclass(frozen=True)
class Models:
    classifier: nn.Module
    modules: Mapping[str, nn.Module | None]
    device: torch.device

    def defences(self, images: Tensor) -> dict[str, Defence]:
        """Each method's, and always the bare classifier's. `images` are to try the modules on."""
        defences = {}
        for name, module in ({BARE: None} | dict(self.modules)).items():
            with explained("run the classifier" if name == BARE else f"run {name}"):
                defences[name] = make_defence(module, self.classifier, images.to(self.device))
        return defences


def describe_methods(lineup: Lineup, models: Models) -> dict[str, dict[str, Any]]:
    """For the report, and to tell one run's methods from another's."""
    described, fingerprints = {}, {}
    for name, method in lineup.methods.items():
        module = models.modules[name]
        entry: dict[str, Any] = {"settings": dict(method.settings)}
        entry["method"] = method.source if isinstance(method.source, str) else type(method.source).__qualname__
        if isinstance(module, Purifier):
            entry |= {"sigma": round(module.sigma, 9), "calls": module.calls}
            if isinstance(method.source, str):
                entry["denoiser"] = method.denoiser or DEFAULT_DENOISER
            if module.guide_models:
                entry["guide_weights"] = fingerprint(module.guide_models)
            if frozen := next((part for part in module.modules() if isinstance(part, Frozen)), None):
                entry["precision"] = str(frozen.dtype).removeprefix("torch.")
        if module is not None:
            network: Any = module.denoiser if isinstance(module, Purifier) else module
            if id(network) not in fingerprints:
                fingerprints[id(network)] = fingerprint(network if isinstance(network, nn.Module) else module)
            entry["weights"] = fingerprints[id(network)]
        described[name] = entry
    return described


def fingerprint(module: nn.Module) -> str:
    """Of its class and weights, so that a file replaced under the same name counts as another model."""
    digest = hashlib.sha256(type(module).__qualname__.encode())
    for weight in module.state_dict().values():
        if isinstance(weight, Tensor) and not weight.is_quantized:
            digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
