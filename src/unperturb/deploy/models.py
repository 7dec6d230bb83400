"""What the commands share: loading a method and a model, running them on batches, and putting answers in words."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unperturb._util.files import expand_home, read_text
from unperturb._util.tensors import at_least_float32, device_of
from unperturb._util.words import plural
from unperturb.attacks.threat import whole_levels
from unperturb.data.decoding import Picture
from unperturb.defences.building import build_preprocessor
from unperturb.defences.methods import Method
from unperturb.deploy.options import DeployOptions
from unperturb.errors import UnperturbError, explained, foreign_code, is_out_of_memory, summary
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names, normalise
from unperturb.models.loading import load_classifier
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.tiling import LARGEST_THUMBNAIL
from unperturb.runtime.modules import with_attributes
from unperturb.runtime.precision import input_dtype
from unperturb.tasks.activations import Activation, find_activation
from unperturb.tasks.base import Names, Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.outputs import choose_task

Item = TypeVar("Item")
Result = TypeVar("Result")
_TRIAL_SHAPES = ((3, 32, 32), (3, 224, 224), (1, 28, 28))
_TRIAL_SIDES = (32, 224, 28, 64)
_FLAT_SIDE = 8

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
    """Such as "ddpm with noise at sigma 0.25: 3 network calls". A method without diffusion has only its name."""
    if preprocessor is None or (purifier := as_purifier(preprocessor)) is None:
        return name
    first, last = purifier.rounds[0], purifier.rounds[-1]
    text = (
        f"{name} with noise {'around' if first.adaptive or first.by_exposure else 'at'} sigma {purifier.sigma:.3g}"
    )
    if (on_photos := purifier.for_size(LARGEST_THUMBNAIL + 1, 1).sigma) != purifier.sigma:
        text += f" ({on_photos:.3g} for images with a side of over {LARGEST_THUMBNAIL} pixels)"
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


def load_model(config: DeployOptions, classes: Path | None = None) -> nn.Module | None:
    """`classes` is a file of names, which replace the model's own."""
    if (spec := config.classifier_spec) is None:
        return None
    model: Any = load_classifier(spec, device=config.device, trust_code=config.trust_code)
    if classes is not None:
        with explained(f"take the classes from {classes}"):
            names = [line.strip() for line in read_text(expand_home(classes)).split("\n") if line.strip()]
            if (returned := _trial_output(model, _TRIAL_SHAPES)) is not None:
                task = choose_task(None, model, returned)
                count = task.label_count(task.read(returned, 1))
                if count != len(names) and (task.name, len(names)) != ("binary", 1):
                    raise UnperturbError(f"it names {len(names)}, but the model has {count or 0}: write one a line")
            with foreign_code():
                model.labels = names
    return model


@torch.no_grad()
def _trial_output(model: nn.Module, shapes: Iterable[Sequence[int]]) -> Any:
    """For an image of the first of these shapes that the model takes, if it takes any."""
    for shape in shapes:
        with suppress(UnperturbError):
            return _call(model, torch.full((1, *shape), 0.5))
    return None


def channels_taken(model: nn.Module) -> int | None:
    """3 or 1, for a model of the user's that may take only one of them. Ours convert their images themselves."""
    if hasattr(model, "network_input"):
        return None
    for channels in (3, 1):
        if _trial_output(model, ((channels, side, side) for side in _TRIAL_SIDES)) is not None:
            return channels
    first = next((part for part in model.modules() if isinstance(part, nn.Conv2d)), None)
    return first.in_channels if first is not None and first.in_channels in (1, 3) else None


def with_channels(image: Tensor, channels: int | None) -> Tensor:
    if channels is None or channels == len(image):
        return image
    return (
        image.expand(3, -1, -1) if channels == 3 else whole_levels(normalise(image[None], [0], [1], bgr=False)[0])
    )


def wanted_side(size: str, model: Any) -> int | None:
    """The most pixels that a picture's shorter side needs under this `--size`. None if it is not resized."""
    if size.isdecimal():
        return int(size)
    if size != "auto" or not isinstance(model, Classifier) or (wants := model.preprocessing).fit == "unscaled":
        return None
    return int(max(*wants.size, np.max(wants.resize)))


@torch.no_grad()
def find_task(model: nn.Module, name: str | None = None, shapes: Sequence[Sequence[int]] = ()) -> Task:
    """The task of that name, or else the one that the model states, or that its output on a trial image suggests.

    A user's model may take only one shape, so the usual ones are tried and then `shapes`. If it takes none of
    them it counts as a classifier, since it may still take the real images.
    """
    returned = _trial_output(model, (*_TRIAL_SHAPES, *shapes))
    with explained("read the classifier's output"):
        return choose_task(name, model, torch.zeros(1, 2) if returned is None else returned)


def answers_by_gallery(task: Task) -> bool:
    """An embedding's classes are other images, so it has no answer for one image alone."""
    return task.has_classes and not task.takes_labels


def check_has_classes(task: Task, user: str, advice: str) -> None:
    if not task.has_classes or answers_by_gallery(task):
        raise UnperturbError(
            f"{user} needs a model that gives one class an image, and this one's task is {task.name}. {advice}"
        )


_ACTIVATIONS: WeakKeyDictionary[nn.Module, Activation] = WeakKeyDictionary()


def as_logits(model: nn.Module, images: Tensor, task: Task, returned: Any) -> Any:
    """What a defence around the model `returned` for the images, with the logarithm of any probabilities."""
    if model not in _ACTIVATIONS:
        _ACTIVATIONS[model] = find_activation(partial(_call, model), images, task, returned)
    return _ACTIVATIONS[model].logits(lambda _: returned, images)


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


def alpha_to_purify(picture: Picture) -> NDArray[Any] | None:
    """Its alpha as black ink on white, which is a picture like any other. One of only two levels is a mask."""
    if (alpha := picture.alpha) is None or not ((alpha > 0) & (alpha < np.iinfo(alpha.dtype).max)).any():
        return None
    return np.broadcast_to(~alpha[..., None], picture.pixels.shape)


def for_alpha(preprocessor: Preprocessor) -> Preprocessor:
    """An alpha has no exposure. A nearly solid one would pass for a dark picture, and get a tenth of the noise."""
    if (purifier := as_purifier(preprocessor)) is None:
        return preprocessor
    return with_attributes(purifier, exposure=lambda images: images.new_ones(len(images), 1, 1, 1))


def with_purified_alpha(picture: Picture, ink: NDArray[Any]) -> Picture:
    """Flat blocks keep their level, so that what was clear or solid does not turn hazy."""
    assert picture.alpha is not None
    low = high = alpha = picture.alpha
    for axis, length in enumerate(alpha.shape):
        starts = np.arange(0, length, _FLAT_SIDE)
        low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    flat = (low == high).repeat(_FLAT_SIDE, 0).repeat(_FLAT_SIDE, 1)[: alpha.shape[0], : alpha.shape[1]]
    purified = ~np.rint(ink.mean(2, dtype=np.float32)).astype(alpha.dtype)
    return replace(picture, alpha=np.where(flat, alpha, purified))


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
