"""The networks in a training: the one that learns, and the frozen teacher and classifiers that it learns from.

Each frozen one is tried on a few crops as it is loaded, or one that does not fit might fail hours later.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from unperturb._util.choices import is_function, is_ours
from unperturb._util.tensors import dtype_name
from unperturb.attacks.ascent import ProjectedUpdate, ascend, gradient_of
from unperturb.attacks.threat import Threat
from unperturb.defences.adapter import Adapter, as_module, try_on
from unperturb.defences.base import Defence
from unperturb.errors import UnperturbError, explained, foreign_code, warn
from unperturb.identity import Probe, fingerprint, probe
from unperturb.keys import Key, global_noise
from unperturb.models.architectures.unet import WithRemover
from unperturb.models.classifier import Classifier
from unperturb.models.loading import load_classifier, load_denoiser
from unperturb.models.trained import WEIGHTS, Config, read_config, read_network
from unperturb.tasks.outputs import choose_task
from unperturb.training.inputs import Inputs, locate_trained, trained_config
from unperturb.training.options import REMOVER

_MAY_DIFFER = ("sigma", "copies", "by_exposure", "blocks", *REMOVER)
_TRIAL_SIGMA = 0.2
_PROBED_IN = torch.float32  # whatever the run's precision, which may differ when it resumes


def image_channels(inputs: Inputs[Any], shapes: Iterable[torch.Size]) -> Literal[1, 3]:
    """Three if any image is in colour, or the model to start from is: grey images are then widened."""
    colour_model = inputs.start and trained_config(inputs.start, inputs.config.kind).get("channels") == 3
    return 3 if colour_model or any(shape[0] == 3 for shape in shapes) else 1


def initial_network(config: Config, init: str | None, seed: int, device: torch.device) -> nn.Module:
    """Seeded random weights, or those of the trained model `init`."""
    with global_noise(Key(seed).fold("weights"), torch.device("cpu")):
        network = config.network()
    if init is not None:
        with explained(f"start from {init}"):
            found = locate_trained(init)
            theirs = read_config(found.folder, type(config))
            for name, value in config:
                if name not in _MAY_DIFFER and value != getattr(theirs, name):
                    raise UnperturbError(f"it has {name} {getattr(theirs, name)}, and this run has {value}")
            _take_weights(network, read_network(found.folder_with(WEIGHTS), theirs))
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _take_weights(network: nn.Module, source: nn.Module) -> None:
    """A denoiser may drop some of its source's residual blocks, and may gain or drop a remover."""
    if isinstance(network, WithRemover) and isinstance(source, WithRemover):
        _take_weights(network.remover, source.remover)
    ours, theirs = (each.denoising if isinstance(each, WithRemover) else each for each in (network, source))
    wanted, stored = ours.state_dict(), theirs.state_dict()
    if any(name not in stored or stored[name].shape != weight.shape for name, weight in wanted.items()):
        raise UnperturbError("it has fewer blocks than this run, or a remover of other widths")
    ours.load_state_dict({name: stored[name] for name in wanted})


class MixedPrecision(nn.Module):
    """The fast path for training: float32 weights, multiplied in `dtype` and channels-last."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self._dtype = network, dtype

    def forward(self, x: Tensor, *conditions: Any) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16) if self._dtype == torch.bfloat16 else nullcontext():
            return self.network(x.to(self._dtype, memory_format=torch.channels_last), *conditions).float()


def training_attack(
    loss: Callable[[Tensor], Tensor], images: Tensor, threat: Threat, steps: int, key: Key
) -> Tensor:
    """A few long steps from a random start. One step is the attack of Wong et al. 2020."""
    update = ProjectedUpdate(threat, images, threat.per_pixel(images[0].numel()) * min(1.25, 2.5 / steps))
    return ascend(threat.random_point(images, key), gradient_of(lambda x, _key: loss(x)), update, steps, key)


class ModelIdentity(NamedTuple):
    fingerprint: str
    probe: Probe


def _identify(given: Any, model: nn.Module, probed: Callable[[], Probe]) -> ModelIdentity:
    """The user's own code is probed too, since its weights say too little. `given` is the spec or the object."""
    is_users = callable(given) or is_function(given) or not is_ours(inspect.unwrap(model))
    return ModelIdentity(fingerprint(model), probed() if is_users else Probe(None, None))


def load_teacher(given: Any, dtype: torch.dtype, trials: Iterable[Tensor]) -> tuple[nn.Module, ModelIdentity]:
    """`trials` has a few crops of each data set."""
    first, *others = trials

    def load(dtype: torch.dtype) -> Any:
        return given if callable(given) else load_denoiser(given, precision=dtype_name(dtype), device=first.device)

    def run(teacher: Callable[..., Tensor], x: Tensor) -> Tensor:
        sigma = torch.full((len(x),), _TRIAL_SIGMA, dtype=torch.float64)
        with foreign_code():
            return teacher(x, sigma)

    def probed() -> Probe:
        exact = teacher if dtype == _PROBED_IN else load(_PROBED_IN)
        return probe(Defence(lambda x: run(exact, x)), first[:1], backward=False)

    teacher = load(dtype)
    for trial in (first, *others):
        with torch.no_grad(), explained(f"run the teacher on {trial.shape[2]}-pixel crops"):
            if (shape := tuple(getattr(run(teacher, trial), "shape", ()))) != trial.shape:
                raise UnperturbError(f"it turns the shape {tuple(trial.shape)} into {shape}")
    return teacher, _identify(given, as_module(teacher), probed)


class Activations(NamedTuple):
    logits: Tensor
    features: list[Tensor]


def activations(model: nn.Module, logits: Callable[..., Tensor], images: Tensor, *arguments: Any) -> Activations:
    """Calls `logits`, and keeps `model`'s last activation at each resolution: in a ResNet, each stage's output."""
    last: dict[tuple[int, ...], Tensor] = {}

    def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images):
            last[tuple(output.shape[2:] if output.ndim == 4 else output.shape[1:2])] = output

    with ExitStack() as hooks:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks, and so gives no features
                hooks.enter_context(layer.register_forward_hook(keep))
        return Activations(logits(images, *arguments), list(last.values()))


def _see_at_own_size(model: Any, arguments: tuple[Tensor, ...]) -> None:
    height, width = arguments[0].shape[2:]
    model.preprocessing = dataclasses.replace(model.preprocessing, size=(height, width))


class FrozenClassifier:
    """A classifier in whatever form its outputs take, as a function from crops to logits and features.

    Attributes:
        logits: `(images, key) -> logits`. One logit becomes a pair.
        classes: How many logits it gives.
    """

    def __init__(self, inputs: Inputs[Any], name: str, dtype: torch.dtype, trial: Tensor, *, resize: bool) -> None:
        given, trust_code = inputs.model(name), inputs.flags.trust_code

        def load(dtype: torch.dtype) -> nn.Module:
            if callable(given):
                return as_module(given)
            precision = dtype_name(dtype)
            model: Any = load_classifier(given, precision=precision, device=trial.device, trust_code=trust_code)
            if not resize and isinstance(model, Classifier):
                _see_at_own_size(model, (trial,))
                model.register_forward_pre_hook(_see_at_own_size)
            with explained(f"run {name}"):  # a converted model is compared with its original
                return model.checked_on(trial) if hasattr(model, "checked_on") else model

        def probed() -> Probe:
            exact = self.logits if dtype == _PROBED_IN else _logits_of(load(_PROBED_IN), name, trial[:1])
            return probe(Defence(exact), trial[:1], backward=True)

        self.model = load(dtype)
        with explained(f"run {name} on {trial.shape[2]}-pixel crops"):
            self.logits = _logits_of(self.model, name, trial[:1])
            logits = self.logits(trial.clone().requires_grad_(), Key(0))
            self.classes, self.has_gradient = logits.shape[1], logits.requires_grad
            self.identity = _identify(given, self.model, probed)

    def activations(self, images: Tensor, key: Key) -> Activations:
        return activations(self.model, self.logits, images, key)


def _logits_of(model: nn.Module, name: str, image: Tensor) -> Adapter:
    task = choose_task(None, model, try_on(model, image))
    if task.name == "labels":
        raise UnperturbError("it returns only labels, and a guide needs logits: remove any argmax")
    if task.name == "detect":
        raise UnperturbError("it is a detector, and only a model with one row of outputs an image can guide")
    if not task.takes_labels:
        warn(f"{name} is for the task {task.name}, and guides as if its outputs were logits of classes")
    return Adapter(model, image, task.read)
