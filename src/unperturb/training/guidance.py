"""The frozen models that a denoiser learns from: a teacher, and the classifiers that guide it.

Each is tried on a few crops as it is loaded, since one that does not fit them might otherwise fail hours later.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from unperturb.defences.adapter import Adapter, as_module, try_on
from unperturb.defences.base import Defence
from unperturb.errors import UnperturbError, explained, foreign_code, warn
from unperturb.evaluation.runner.identity import Probe, probe
from unperturb.keys import Key
from unperturb.models.architectures.classifier import Classifier
from unperturb.models.formats.classifiers import load_classifier
from unperturb.models.formats.denoisers import load_denoiser
from unperturb.tasks.outputs import choose_task
from unperturb.training.identity import ModelIdentity, identify
from unperturb.training.inputs import TrainingInputs
from unperturb.training.losses import FeatureExtractor

_TRIAL_SIGMA = 0.2
_PROBED_IN = "float32"  # whatever the run's precision, which may differ when it resumes


def load_teacher(
    inputs: TrainingInputs, name: str, precision: str, trial: Tensor
) -> tuple[nn.Module, ModelIdentity]:
    given = inputs.model(name)

    def load(precision: str) -> Any:
        return given if callable(given) else load_denoiser(given, precision=precision, device=trial.device)

    def probed() -> Probe:
        exact = teacher if precision == _PROBED_IN else load(_PROBED_IN)
        return probe(Defence(lambda x: _try_teacher(exact, x)), trial[:1], backward=False)

    teacher = load(precision)
    check_teacher(teacher, trial)
    return teacher, identify(given, as_module(teacher), probed)


def check_teacher(teacher: Callable[..., Tensor], trial: Tensor) -> None:
    with torch.no_grad(), explained(f"run the teacher on {trial.shape[2]}-pixel crops"):
        if (shape := tuple(getattr(_try_teacher(teacher, trial), "shape", ()))) != trial.shape:
            raise UnperturbError(f"it turns the shape {tuple(trial.shape)} into {shape}")


def _try_teacher(teacher: Callable[..., Tensor], x: Tensor) -> Tensor:
    sigma = torch.full((len(x),), _TRIAL_SIGMA, dtype=torch.float64)
    with foreign_code():
        return teacher(x, sigma)


def _see_at_own_size(model: Any, arguments: tuple[Tensor, ...]) -> None:
    height, width = arguments[0].shape[2:]
    model.preprocessing = dataclasses.replace(model.preprocessing, size=(height, width))


class GuidingClassifier:
    """A classifier in whatever form its outputs take, as a function from crops to logits and features.

    Attributes:
        logits: `(images, key) -> logits`. One logit becomes a pair.
        activations: `(images, key) -> Activations`.
        classes: How many logits it gives.
    """

    def __init__(
        self, inputs: TrainingInputs, name: str, precision: str, trial: Tensor, *, resize: bool, guides: bool = True
    ) -> None:
        """One that only gives labels, and does not guide, needs no gradient."""
        self._inputs, self._name, self._trial, self._resize = inputs, name, trial, resize
        self._precision, self._guides = precision, guides
        self.model = self._load(precision)
        with explained(f"run {name} on {trial.shape[2]}-pixel crops"):
            self.logits = self._adapted(self.model)
            self.classes = self._check()
            self.identity = identify(inputs.model(name), self.model, self._probe)
        self.activations = FeatureExtractor(self.model, self.logits)

    def _load(self, precision: str) -> nn.Module:
        if callable(given := self._inputs.model(self._name)):
            return as_module(given)
        trust_code = self._inputs.config.trust_code
        model: Any = load_classifier(given, precision=precision, device=self._trial.device, trust_code=trust_code)
        if not self._resize and isinstance(model, Classifier):
            _see_at_own_size(model, (self._trial,))
            model.register_forward_pre_hook(_see_at_own_size)
        if hasattr(model, "checked_on"):  # a converted model is compared with its original
            with explained(f"run {self._name}"):
                model = model.checked_on(self._trial)
        return model

    def _adapted(self, model: nn.Module) -> Adapter:
        task = choose_task(None, model, try_on(model, self._trial[:1]))
        if task.name == "detect":
            raise UnperturbError("it is a detector, and only a model with one row of outputs an image can guide")
        if not task.takes_labels:
            warn(f"{self._name} is for the task {task.name}, and guides as if its outputs were logits of classes")
        return Adapter(model, self._trial[:1], task.read)

    def _check(self) -> int:
        logits = self.logits(self._trial.clone().requires_grad_(), Key(0))
        if self._guides and not logits.requires_grad:
            if getattr(self._inputs.settings, "attack", None):
                raise UnperturbError("it has no gradient, which training on attacks needs")
            warn(f"{self._name} has no gradient, so it can guide training only through --class-weight")
        return logits.shape[1]

    def _probe(self) -> Probe:
        exact = self.logits if self._precision == _PROBED_IN else self._adapted(self._load(_PROBED_IN))
        return probe(Defence(exact), self._trial[:1], backward=True)
