"""The model and the defences of a run: as the user names them, and loaded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from unperturb._util.tensors import device_of
from unperturb.defences.adapter import as_module, as_preprocessor, try_on
from unperturb.defences.base import Defence, as_defence
from unperturb.defences.building import Builder
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, explained, warn
from unperturb.evaluation.examination import examine_inputs, gradient_fault, has_no_gradient, own_answers
from unperturb.evaluation.judge import OTHER_MODEL
from unperturb.evaluation.public_models import FEATURES, PUBLIC, Features, public_models
from unperturb.identity import fingerprint, name_of
from unperturb.keys import Key
from unperturb.models.loading import load_classifier
from unperturb.models.specs import Spec
from unperturb.runtime.devices import choose_device, precision_of
from unperturb.runtime.modules import ordinary_modes
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.labels import Labels
from unperturb.tasks.outputs import choose_task

_SAME_ANSWERS = 0.5  # the share of images on which a public model must agree, to be taken to have the same classes


@dataclass(frozen=True)
class LoadedModels:
    """`modules` are the methods as built. `defences` has each around the model, and always the bare one.

    `other` is a public model or that of --transfer-from, on which attacks are made and nothing is scored.
    `gradient_fault` says why the model's gradient is of no use, if it has one that is not.
    """

    classifier: nn.Module
    modules: Mapping[str, nn.Module | None]
    defences: Mapping[str, Defence]
    task: Task
    device: torch.device
    other: Defence | None = None
    other_name: str | None = None
    gradient_fault: str | None = None
    sees_images: bool = True

    @property
    def attackable(self) -> Mapping[str, Defence]:
        return {**self.defences, **({} if self.other is None else {OTHER_MODEL: self.other})}

    @property
    def networks(self) -> dict[str, nn.Module]:
        return {
            **{name: each for name, each in self.modules.items() if each is not None},
            "the model": self.classifier,
        }

    @property
    def hardware(self) -> dict[str, Any]:
        """Where they run, and the precisions of their networks."""
        precisions = set(filter(None, map(precision_of, self.networks.values())))
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        return {"device": self.device.type, "name": name, "precisions": sorted(precisions)}

    def fingerprints(self) -> dict[str, str | None]:
        parts = {
            f"method {name}": as_preprocessor(each).weighted_parts()["weights"]
            for name, each in self.modules.items()
            if each is not None
        }
        parts |= {"classifier": self.classifier, "model to transfer from": self.other}
        return {name: None if part is None else fingerprint(part) for name, part in parts.items()}


@dataclass(frozen=True)
class ModelSpecs:
    """Small enough to send to a worker, which loads its own copy of the models."""

    classifier: Spec | Callable[..., Any]
    methods: Mapping[str, Method]
    precision: str = "auto"
    device: str | None = None
    trust_code: bool = False
    task: str | None = None
    other: Spec | Callable[..., Any] | None = None
    prompt: str | None = None
    min_cosine: float | None = None

    @property
    def are_portable(self) -> bool:
        """Whether another process can load them."""
        parts = (
            self.classifier,
            self.other,
            *(part for each in self.methods.values() for part in (each.source, each.denoiser)),
        )
        return not any(map(callable, parts))

    def load_classifier(self, worker: int | None = None) -> tuple[nn.Module, torch.device]:
        """A module of the user's stays where it is, unless a device is named."""
        device = choose_device(self.device)
        if worker is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", worker % torch.cuda.device_count())
        if not callable(self.classifier):
            classifier = load_classifier(
                self.classifier, device=device, trust_code=self.trust_code, prompt=self.prompt
            )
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
            task = choose_task(self.task, classifier, try_on(classifier, trial[:1]), min_cosine=self.min_cosine)
            defences = {BARE: Defence(classifier).adapted(trial[:1], task)}
        with explained("use the classifier"), torch.no_grad():
            sees = examine_inputs(classifier, defences[BARE], task, trial)
            fitted, reference = own_answers(defences[BARE], task, trial)
            differentiable = getattr(classifier, "differentiable", True) and not isinstance(task, Labels)
            fault = gradient_fault(defences[BARE], fitted, trial, reference) if differentiable else None
        modules: dict[str, nn.Module | None] = {}
        for name, method in self.methods.items():
            stays = isinstance(method.source, nn.Module) and self.device is None
            with ordinary_modes():
                modules[name] = (Builder() if stays else builder).build(method, classifier)
            if name != BARE:
                with explained(f"run {name}"):
                    defence = as_defence(modules[name], classifier, trial[:1], segments=task.name == "segment")
                    defences[name] = defence.adapted(trial[:1], task)
                    is_doubtful = method.is_users_code and differentiable and not fault
                    if is_doubtful and has_no_gradient(defences[name], fitted, trial, reference):
                        defences[name] = defences[name].bpda()
        other_name, other = self._other(classifier, defences[BARE], task, trial)
        return LoadedModels(classifier, modules, defences, task, device, other, other_name, fault, sees)

    def _other(
        self, classifier: Any, bare: Defence, task: Task, trial: Tensor
    ) -> tuple[str | None, Defence | None]:
        """With its name. An audit goes on without a public model that cannot be downloaded."""
        if self.other is None:
            return None, None
        if self.other != PUBLIC:
            with explained("use the model of --transfer-from"):
                return name_of(self.other), _as_other(self._loaded(self.other, trial), bare, task, trial, 0)
        for spec in public_models(trial.shape[1:]):
            try:
                model = self._loaded(spec, trial)
            except UnperturbError as error:
                warn(f"{error}. Name a public model with --transfer-from")
                break
            if fingerprint(model) != fingerprint(classifier):
                return spec, _as_other(model, bare, task, trial, _SAME_ANSWERS)
        return None, None

    def _loaded(self, spec: Spec | Callable[..., Any], trial: Tensor) -> Any:
        device = self.device if callable(spec) else str(trial.device)
        model: Any = replace(self, classifier=spec, prompt=None, device=device).load_classifier()[0]
        model = model.checked_on(trial) if hasattr(model, "checked_on") else model
        if not getattr(model, "differentiable", True):
            raise UnperturbError("it gives no gradients")
        return model


@torch.no_grad()
def _as_other(model: nn.Module, bare: Defence, task: Task, trial: Tensor, least_agreement: float) -> Defence:
    """Its answers if it has the user's classes, and otherwise its features."""
    ours = bare(trial, Key(0))
    with suppress(UnperturbError):  # its outputs are not of this task
        are_indices = type(task) is Labels  # of unknown classes, so only the answers can show that they are shared
        other = Defence(model).adapted(trial[:1], Classify() if are_indices else task)
        theirs = other(trial, Key(0))
        if are_indices or (task.label_count(ours) is not None and theirs.shape == ours.shape):
            agreement = task.agrees(task.answers(theirs), task.answers(ours)).float().mean()
            if agreement >= (_SAME_ANSWERS if are_indices else least_agreement):
                return other
    return Defence(Features(model)).adapted(trial[:1], FEATURES)


@dataclass(frozen=True)
class WorkerModels:
    """Loads a run's models in another process, and refuses them if they are not the same."""

    specs: ModelSpecs
    trial: Tensor
    fingerprints: Mapping[str, str | None]

    def __call__(self, worker: int | None) -> LoadedModels:
        models = self.specs.defend(*self.specs.load_classifier(worker), self.trial)
        for name, found in models.fingerprints().items():
            if found != self.fingerprints[name]:
                raise UnperturbError(
                    f"a worker loaded another {name} than this process: its file or its factory differs"
                )
        return models
