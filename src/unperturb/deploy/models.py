"""What the commands share: loading a method and a model, running them on batches, and putting answers in words."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unperturb._util.tensors import at_least_float32, device_of
from unperturb._util.words import plural
from unperturb.defences.building import build_preprocessor
from unperturb.defences.methods import Method
from unperturb.deploy.options import DeployOptions
from unperturb.errors import UnperturbError, explained, foreign_code, is_out_of_memory, summary
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.loading import load_classifier
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.tiling import LARGEST_THUMBNAIL
from unperturb.runtime.precision import input_dtype
from unperturb.tasks.activations import Activation, find_activation
from unperturb.tasks.base import Names, Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.outputs import choose_task

Item = TypeVar("Item")
Result = TypeVar("Result")
_TRIAL_SHAPES = ((3, 32, 32), (3, 224, 224), (1, 28, 28))

# The method.


def load_preprocessor(config: DeployOptions) -> Preprocessor:
    return build_preprocessor(config.chosen, config.precision, config.device)


def as_purifier(preprocessor: Preprocessor) -> Purifier | None:
    """The method, if it runs rounds of diffusion. No other function of this package tests for that."""
    return preprocessor if isinstance(preprocessor, Purifier) else None


def denoiser_spec(method: Method, preprocessor: Preprocessor) -> Any:
    purifier = as_purifier(preprocessor)
    return None if purifier is None else method.denoiser_for(purifier.rounds)


def caption(name: str, preprocessor: Preprocessor | None, calls: int | None = None) -> str:
    """Such as "ddpm at sigma 0.25: 3 network calls". A method without diffusion has only its name."""
    if preprocessor is None or (purifier := as_purifier(preprocessor)) is None:
        return name
    first, last = purifier.rounds[0], purifier.rounds[-1]
    text = f"{name} {'around' if first.adaptive else 'at'} sigma {purifier.sigma:.3g}"
    if (on_photos := purifier.for_size(LARGEST_THUMBNAIL + 1, 1).sigma) != purifier.sigma:
        text += f", or {on_photos:.3g} above {LARGEST_THUMBNAIL} pixels"
    if first.remover:
        text += " after the remover"
    if last.copies > 1:
        text += f", as the mean of {last.copies} copies"
    return text if calls is None else f"{text}: {plural(calls, 'network call')}"


def preprocess(preprocessor: Preprocessor, images: Tensor, key: Key | None = None) -> Tensor:
    """Images in [0, 1], with the shape, dtype and device of `images`. Without a key, the noise is fresh."""
    with foreign_code() if preprocessor.runs_users_code else nullcontext():
        result = preprocessor(images, key=key)
    if preprocessor.random is not None:  # one of ours, which checks itself
        return result
    if result.shape != images.shape:
        raise UnperturbError(
            f"the method must return images of the shape {tuple(images.shape)}, not {tuple(result.shape)}"
        )
    if not result.is_floating_point():
        raise UnperturbError(f"the method must return floats in [0, 1], not {result.dtype}")
    if not result.isfinite().all():
        raise UnperturbError("the method gave NaN or infinity")
    return result.to(images).clamp(0, 1)


def takes_hooks(part: object) -> bool:
    return isinstance(part, nn.Module) and not isinstance(part, torch.jit.ScriptModule)


@contextmanager
def before_calls(parts: Iterable[Any], hook: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `hook(part, inputs)` before each call of one of the parts."""
    with ExitStack() as hooks:
        for part in filter(takes_hooks, parts):
            hooks.enter_context(part.register_forward_pre_hook(hook))
        yield


# The model.


class Prediction(NamedTuple):
    """`confidence` is the class's probability, where the answer is one class."""

    label: str
    confidence: float | None = None

    def __str__(self) -> str:
        return self.label if self.confidence is None else f"{self.label} ({self.confidence:.0%})"


def load_model(config: DeployOptions) -> nn.Module | None:
    spec = config.classifier_spec
    return None if spec is None else load_classifier(spec, device=config.device, trust_code=config.trust_code)


@torch.no_grad()
def find_task(model: nn.Module, name: str | None = None, shapes: Sequence[Sequence[int]] = ()) -> Task:
    """The task of that name, or else the one that the model states, or that its output on a trial image suggests.

    A user's model may take only one shape, so the usual ones are tried and then `shapes`. If it takes none of
    them it counts as a classifier, since it may still take the real images.
    """
    returned: Any = torch.zeros(1, 2)
    for shape in (*_TRIAL_SHAPES, *shapes):
        with suppress(UnperturbError):
            returned = _call(model, torch.full((1, *shape), 0.5))
            break
    with explained("read the classifier's output"):
        return choose_task(name, model, returned)


def answers_by_gallery(task: Task) -> bool:
    """An embedding's classes are other images, so it has no answer for one image alone."""
    return task.has_classes and not task.takes_labels


def check_has_classes(task: Task, user: str, advice: str) -> None:
    if not task.has_classes or answers_by_gallery(task):
        raise UnperturbError(
            f"{user} needs a model that gives one class an image, and this one's task is {task.name}. {advice}"
        )


_ACTIVATIONS: WeakKeyDictionary[nn.Module, Activation] = WeakKeyDictionary()


def read_outputs(model: nn.Module, images: Tensor, task: Task) -> Tensor:
    """The model's outputs as the task reads them, in float32 or better. Gradients pass through."""
    call = partial(_call, model)
    if model not in _ACTIVATIONS:
        _ACTIVATIONS[model] = find_activation(call, images[:1], task, call(images[:1].detach()))
    return checked_outputs(_ACTIVATIONS[model].logits(call, images), len(images), task)


def checked_outputs(returned: Any, count: int, task: Task) -> Tensor:
    outputs = at_least_float32(task.read(returned, count))
    if outputs.isnan().any() or outputs.isposinf().any():
        raise UnperturbError("the classifier gave NaN or infinity")
    return outputs


def label_names(model: nn.Module, task: Task) -> Names:
    """A model with one logit may name only the class for which that logit is positive."""
    names = class_names(model)
    return [f"not {names[0]}", names[0]] if task.has_classes and names and len(names) == 1 else names


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, task: Task | None = None) -> list[Prediction]:
    """Each image's answer, by the model's `labels` or else by index. Without a task, the model is a classifier."""
    task = task or Classify()
    outputs, names = read_outputs(model, images, task), label_names(model, task)
    labels = [task.text(answer, names) for answer in task.answers(outputs)]
    if not task.has_classes:
        return [*map(Prediction, labels)]
    return [*map(Prediction, labels, task.logits(outputs).softmax(1).amax(1).tolist())]


def _call(model: nn.Module, images: Tensor) -> Any:
    """Ours shrinks a photo before moving it. Any other gets a copy, since some models change their input."""
    if not isinstance(model, Classifier):
        images = images.to(device_of(model), input_dtype(model), copy=True)
    with foreign_code():
        return model(images)


# Batches. NumPy converts their pixels, since torch would start threads that compete with the model's.


def to_images(pictures: Sequence[NDArray[Any]]) -> Tensor:
    """From (height, width, channels) levels to NCHW floats in [0, 1]."""
    height, width, channels = pictures[0].shape
    images = np.empty((len(pictures), channels, height, width), np.float32)
    for image, pixels in zip(images, pictures, strict=True):
        image[:] = pixels.transpose(2, 0, 1)
        image /= np.iinfo(pixels.dtype).max
    return torch.from_numpy(images)


def store_levels(image: Tensor, pixels: NDArray[Any]) -> None:
    """Rounds one image into (height, width, channels) levels."""
    for channel, plane in enumerate(image.numpy()):  # NumPy is slow along an axis of three
        pixels[..., channel] = np.rint(plane * np.iinfo(pixels.dtype).max)


def batches(
    items: Iterable[Item], shape_of: Callable[[Item], Sequence[int]], most: Callable[[Sequence[int]], int]
) -> Iterator[list[Item]]:
    """Neighbours of one shape, up to the `most` for that shape."""
    for shape, alike in itertools.groupby(items, shape_of):
        while batch := list(itertools.islice(alike, max(1, most(shape)))):
            yield batch


def together_or_alone(
    batch: list[Item], run: Callable[[list[Item]], Result], failed: Callable[[Item, str], None]
) -> list[tuple[list[Item], Result]]:
    """The batch with its result or, if it fails, each item that succeeds alone. `failed` is told of the others."""
    try:
        return [(batch, run(batch))]
    except Exception as error:
        if not (isinstance(error, UnperturbError | OSError) or is_out_of_memory(error)):
            raise
        reason = summary(error)
    # Outside the handler, whose traceback holds the failed batch's tensors.
    if len(batch) == 1:
        failed(batch[0], reason)
        return []
    return [pair for item in batch for pair in together_or_alone([item], run, failed)]
