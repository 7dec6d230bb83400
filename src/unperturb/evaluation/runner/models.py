"""The model and the defences of a run: as the user names them, and loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unperturb._util.errors import explained
from unperturb._util.tensors import device_of
from unperturb.defences.adapter import as_module, try_on
from unperturb.defences.base import Defence
from unperturb.defences.building import Builder
from unperturb.defences.defended import as_defence
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.models.architectures.precision import choose_device
from unperturb.models.formats.classifiers import load_classifier
from unperturb.models.formats.modes import ordinary_modes
from unperturb.models.formats.specs import Spec
from unperturb.tasks.base import Task
from unperturb.tasks.outputs import choose_task


@dataclass(frozen=True)
class LoadedModels:
    """`modules` are the methods as built. `defences` has each around the model, and always the bare one."""

    classifier: nn.Module
    modules: Mapping[str, nn.Module | None]
    defences: Mapping[str, Defence]
    task: Task
    device: torch.device


@dataclass(frozen=True)
class ModelSpecs:
    """Small enough to send to a worker, which loads its own copy of the models."""

    classifier: Spec | Callable[..., Any]
    methods: Mapping[str, Method]
    precision: str = "auto"
    device: str | None = None
    trust_code: bool = False
    task: str | None = None

    @property
    def are_portable(self) -> bool:
        """Whether another process can load them."""
        parts = (
            self.classifier,
            *(part for each in self.methods.values() for part in (each.source, each.denoiser)),
        )
        return not any(map(callable, parts))

    def load_classifier(self, worker: int | None = None) -> tuple[nn.Module, torch.device]:
        """A module of the user's stays where it is, unless a device is named."""
        device = choose_device(self.device)
        if worker is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", worker % torch.cuda.device_count())
        if not callable(self.classifier):
            classifier = load_classifier(self.classifier, device=device, trust_code=self.trust_code)
        elif self.device is None:
            classifier = as_module(self.classifier)
            device = device_of(classifier) or torch.device("cpu")
        else:
            classifier = as_module(self.classifier).to(device)
        return classifier, torch.empty(0, device=device).device

    def defend(self, classifier: Any, device: torch.device, trial: Tensor) -> LoadedModels:
        """Builds each method around the classifier. `trial` is a few of the run's images, to try them on."""
        trial, builder = trial.to(device), Builder(self.precision, device)
        with explained("run the classifier"):
            if hasattr(classifier, "checked_on"):  # a converted model is compared with its original
                classifier = classifier.checked_on(trial)
            task = choose_task(self.task, classifier, try_on(classifier, trial[:1]))
            defences = {BARE: Defence(classifier).adapted(trial[:1], task)}
        modules: dict[str, nn.Module | None] = {}
        for name, method in self.methods.items():
            stays = isinstance(method.source, nn.Module) and self.device is None
            with ordinary_modes():
                modules[name] = (Builder() if stays else builder).build(method, classifier)
            if name != BARE:
                with explained(f"run {name}"):
                    defences[name] = as_defence(modules[name], classifier, trial[:1]).adapted(trial[:1], task)
        return LoadedModels(classifier, modules, defences, task, device)
