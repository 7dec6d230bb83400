"""The contract between a defence and everything that attacks, scores, prices or stores it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import widest_float
from unperturb.defences.adapter import Adapter, as_preprocessor, is_random, takes, try_on
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.models.classifier import Classifier
from unperturb.models.vision_language import VisionLanguageModel
from unperturb.purify.preprocessor import Preprocessor, with_identity_gradient
from unperturb.purify.recompute import LONGEST_KEPT
from unperturb.runtime.modules import with_attributes, with_parts
from unperturb.runtime.precision import float_twin, input_dtype
from unperturb.tasks.activations import Activation, find_activation
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.labels import Labels
from unperturb.tasks.outputs import tensors_in

Timer = Callable[["Defence", bool], float]


class Decision(NamedTuple):
    """One pass of a defence over a batch.

    Attributes:
        outputs: The model's own kind of output.
        seen: The images that the answers come from.
        score: If the defence screens images, how suspect each is. Above 1 it is flagged.
        flagged: Likewise, whether each is taken for attacked.
    """

    outputs: Any
    seen: Tensor
    score: Tensor | None = None
    flagged: Tensor | None = None


class Defence(nn.Module):
    """A model with whatever protects it: `(images, key) -> outputs`.

    This base class protects nothing, so it is also the bare model. A defence overrides what differs.

    Attributes:
        screens: Whether its decisions have a score and a flag.
        tailored_attacks: The attacks made for its kind, without which an evaluation would flatter it.
        unprotected_part: Any part of it that sees the image as it was given, beside its preprocessor.
    """

    screens: ClassVar[bool] = False
    tailored_attacks: ClassVar[tuple[str, ...]] = ()
    unprotected_part: ClassVar[str | None] = None
    _activation: Activation | None = None  # until the model's first output shows it

    def __init__(self, classifier: Callable[..., Any]) -> None:
        super().__init__()
        self.classifier = classifier
        self.training = getattr(classifier, "training", False)

    def forward(self, images: Tensor, key: Key | None = None) -> Any:
        return self.decide(images, key).outputs

    def decide(self, images: Tensor, key: Key | None = None) -> Decision:
        """The outputs, with any score and flag, from one pass."""
        seen = self.model_input(images, key)
        return Decision(self.model_output(seen, key), seen)

    @property
    def preprocessor(self) -> Preprocessor | None:
        """Its part from images to images, if it has one."""
        return None

    def model_input(self, images: Tensor, key: Key | None) -> Tensor:
        """What the model is shown."""
        return images

    def model_output(self, seen: Tensor, key: Key | None) -> Any:
        if isinstance(self.classifier, Adapter):
            return self.classifier(seen, (key or Key()).fold("classifier"))
        return self.classifier(seen.to(dtype=input_dtype(self.classifier), copy=True))  # some change their input

    def model_logits(self, seen: Tensor, key: Key | None) -> Any:
        """`model_output` with logits in place of any probabilities, for a defence that computes with them."""
        if self._activation is None:
            returned = self.model_output(seen, key)
            task = self._task_of(returned, seen.shape[0])
            if torch.compiler.is_exporting():  # a trace has no values to look at
                return returned
            self._activation = find_activation(partial(self.model_output, key=Key(0)), seen, task, returned)
            if self._activation.name is None:
                return returned
        return self._activation.logits(partial(self.model_output, key=key), seen)

    def _task_of(self, returned: Any, count: int) -> Task:
        return Classify()

    @torch.no_grad()
    def vote(self, images: Tensor, draws: int = 10, key: Key | None = None) -> Tensor:
        """Each image's most frequent class over `draws` calls. A tie goes to the higher mean probability."""
        if type(draws) is not int or draws < 1:
            raise UnperturbError(f"draws must be a whole number from 1 up, not {draws!r}")
        if len(images) == 0:
            return images.new_empty(0, dtype=torch.long)
        calls = [partial(self, key=key and key.fold("vote").fold(draw)) for draw in range(draws)]
        outputs = [calls[0](images)]
        activation = find_activation(self, images, Classify(), outputs[0])
        outputs = outputs * (activation.name is None)
        outputs += [activation.logits(call, images) for call in calls[len(outputs) :]]
        return count_votes(torch.stack([Classify().read(each, len(images)) for each in outputs])).winners

    def adapted(self, image: Tensor, task: Task) -> "Defence":
        """The defence as attacks and the judge call it: its noise follows the key, and its outputs are checked."""
        whole = self.classifier if type(self) is Defence else self
        return Defence(adapted_model(whole, image, task))

    # The views that an attacker can take. Each is the defence itself where there is nothing to leave out.

    def bare(self) -> "Defence":
        return self

    def bpda(self) -> "Defence":
        """The same outputs, with the identity as the gradient of the protecting part."""
        return self

    def surrogate(self, steps: int, *, own: bool) -> "Defence":
        """A version with at most `steps` steps a round or, with `own`, those that its method prescribes."""
        return self

    def unmasked(self) -> "Defence":
        """With the gradients that rounding to int8, or a remover's limit, would hide."""
        return with_parts(
            float_twin(self), lambda part: part.unmasked() if isinstance(part, Preprocessor) else None
        )

    def around(self, model: "Defence", *, same_classes: bool) -> "Defence":
        """What an attacker builds from our published defence and another model, which is adapted and bare."""
        return model

    def judged_under(self, attack: str) -> "Defence":
        """What one of its tailored attacks works on, and is scored on."""
        return self

    @property
    def gradient(self) -> str:
        """Which view its own gradient gives: "exact" or "bpda"."""
        return "exact"

    # Its noise and its cost.

    @property
    def random(self) -> bool:
        return is_random(self.classifier)

    def draws(self, wanted: int) -> int:
        """How many draws to score. Only our own classifiers are known to have no noise: a probe can miss some."""
        is_ours = isinstance(inspect.unwrap(self.classifier), Classifier | VisionLanguageModel)
        return 1 if is_ours and not self.random else wanted

    def calls(self, shape: Sequence[int]) -> tuple[int, int]:
        """The network calls in a pass of one image, and how many of them a gradient goes through."""
        return 1, 1

    @property
    def networks(self) -> tuple[Any, ...]:
        """What takes its time. Two defences with the same networks are timed once."""
        return (inspect.unwrap(self.classifier),)

    def seconds(self, timed: Timer, gradient: bool) -> float:
        """The time for one image, from `timed`, which measures a pass of any defence."""
        return timed(self, gradient)

    def _with(self, **changes: Any) -> Self:
        return with_attributes(self, **changes)


def adapted_model(model: Callable[..., Any], image: Tensor, task: Task) -> Adapter:
    """`(images, key) -> outputs`, with logits in place of any probabilities. It refuses now what gives none."""
    activation = find_activation(partial(try_on, model), image, task, try_on(model, image))
    adapter = Adapter(model, image, partial(_finite_outputs, task), activation)
    with torch.no_grad():
        adapter(image, Key(0))
    if isinstance(task, Labels) and not adapter.random:
        adapter.random = task.may_be_random(partial(adapter, key=Key(0)), image)
    return adapter


def _finite_outputs(task: Task, returned: Any, count: int) -> Tensor:
    if not (outputs := task.read(returned, count)).isfinite().all():
        raise UnperturbError("the logits hold NaN or infinity")
    return outputs


class Votes(NamedTuple):
    """Each image's winning class, and for every class its votes and mean probability."""

    winners: Tensor
    votes: Tensor
    probabilities: Tensor


def count_votes(logits: Tensor) -> Votes:
    """`logits` is (draws, images, classes)."""
    votes = functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
    probabilities = logits.to(widest_float(logits.device)).softmax(2).mean(0)
    return Votes((votes + probabilities).argmax(1), votes, probabilities)


class Defended(Defence):
    """Images in [0, 1] to the classifier's outputs, through the purifier. It is differentiable.

    Args:
        purifier: From `load_purifier`, or any module or function from images to images.
        classifier: Any module or function that takes those images.
    """

    _straight_through = False

    def __init__(self, purifier: Callable[..., Tensor], classifier: Callable[..., Any]) -> None:
        super().__init__(classifier)
        self.purifier = purifier
        if "classifier" in self._modules:  # so that its weights come in the order in which they run
            self._modules["classifier"] = self._modules.pop("classifier")

    @property
    def _preprocessor(self) -> Preprocessor:
        return as_preprocessor(self.purifier)

    @property
    def preprocessor(self) -> Preprocessor | None:
        return self._preprocessor

    def model_input(self, images: Tensor, key: Key | None) -> Tensor:
        if not self._straight_through:
            keyed = key is not None and (
                isinstance(self.purifier, Adapter | Preprocessor) or takes(self.purifier, "key")
            )
            return self.purifier(images, key=key) if keyed else self.purifier(images)
        with torch.no_grad():
            purified = self._with(_straight_through=False).model_input(images.detach(), key)
        if purified.shape != images.shape:
            raise UnperturbError("BPDA needs a defence that keeps the image's shape")
        return with_identity_gradient(purified, images)

    def adapted(self, image: Tensor, task: Task) -> Defence:
        return (
            super().adapted(image, task) if self._is_altered() else self._plain()._with_adapted_parts(image, task)
        )

    def _with_adapted_parts(self, image: Tensor, task: Task) -> Self:
        purifier, seen = self.purifier, image
        if self._preprocessor.runs_users_code or purifier is not self._preprocessor:
            purifier = Adapter(purifier, image)
        if self._preprocessor.random is None:  # only ours are known to keep the shape
            with torch.no_grad():
                seen = purifier(image, Key(0))
        classifier = adapted_model(self.classifier, seen, task)
        return self._with(purifier=purifier, classifier=classifier, _activation=Activation())

    def _is_altered(self) -> bool:
        """Whether a subclass, an assignment or a hook may make its answer more than that of its two parts."""
        methods = ("forward", "decide", "model_input", "model_output")
        replaced = any(
            getattr(getattr(self, name), "__func__", None) is not getattr(Defended, name) for name in methods
        )
        return replaced or bool(self._forward_hooks or self._forward_pre_hooks)

    def bare(self) -> Defence:
        return Defence(self.classifier)

    def bpda(self) -> Defence:
        return self if self.gradient == "bpda" else self._with(_straight_through=True)

    def surrogate(self, steps: int, *, own: bool) -> Defence:
        return self._behind(self._preprocessor.surrogate(steps, own=own))

    def around(self, model: Defence, *, same_classes: bool) -> Defence:
        """Only the purifier is taken, so a gate, whose thresholds are for its own model, is left out."""
        return model if self.preprocessor is None else self._plain()._with(classifier=model.classifier)

    def _plain(self) -> "Defended":
        """The purifier before the model, without what a subclass adds to them."""
        return Defended(self.purifier, self.classifier)._with(_straight_through=self._straight_through)

    def _behind(self, preprocessor: Preprocessor) -> Defence:
        """The same with a version of its own preprocessor."""
        if not preprocessor.rounds or preprocessor is self._preprocessor:
            return self
        adapted = isinstance(self.purifier, Adapter)
        return self._with(purifier=Adapter(preprocessor, torch.empty(0)) if adapted else preprocessor)

    @property
    def gradient(self) -> str:
        return "bpda" if self._straight_through else self._preprocessor.gradient

    @property
    def random(self) -> bool:
        known = self._preprocessor.random
        return (is_random(self.purifier) if known is None else known) or super().random

    def draws(self, wanted: int) -> int:
        return super().draws(wanted) if self._preprocessor.random is False else wanted

    def calls(self, shape: Sequence[int]) -> tuple[int, int]:
        calls = self._preprocessor.tile_calls(shape)
        return calls, 0 if self._straight_through else calls

    @property
    def networks(self) -> tuple[Any, ...]:
        return (self._preprocessor.network, *super().networks)

    def seconds(self, timed: Timer, gradient: bool) -> float:
        alone, exact = timed(self.bare(), gradient), self._with(_straight_through=False)
        if self._straight_through and gradient:
            return alone + exact.seconds(timed, False)
        once, calls = exact._behind(self._preprocessor.one_call()), self._preprocessor.calls
        steps = sum(each.copies * (len(each.sigmas) - 1) for each in self._preprocessor.rounds)
        recomputed = (calls - 1) * timed(once, False) if gradient and steps > LONGEST_KEPT else 0
        return alone + calls * max(0, timed(once, gradient) - alone) + recomputed


def as_defence(
    module: Callable[..., Any] | None,
    model: Callable[..., Any] | None,
    image: Tensor,
    *,
    segments: bool = False,
) -> Defence:
    """`module` before `model` if it gives images, and otherwise by itself. An unknown one is tried on `image`.

    Where the model `segments`, an output with four axes may be its maps.
    """
    if isinstance(module, Defence):
        return module
    if module is not None and not isinstance(module, Preprocessor):
        returned = try_on(module, image)
        if not (isinstance(returned, Tensor) and returned.ndim == 4 and returned.shape[2:].numel() > 1):
            return Defence(module)
        if segments and (model is None or _is_a_map(returned, image, try_on(model, image))):
            return Defence(module)
    if model is None:
        raise UnperturbError(
            "the model must return logits: wrap a purifier in Defended(purifier, classifier), "
            "or name the task segment"
        )
    return Defence(model) if module is None else Defended(module, model)


def _is_a_map(returned: Tensor, image: Tensor, bare: Any) -> bool:
    """Whether it cannot be an image, or is more like the `bare` model's output than like the image."""
    if returned.shape[1] not in (1, 3) or returned.min() < -1 or returned.max() > 2:
        return True
    maps = [part for part in tensors_in(bare) if part.shape == returned.shape]
    if not maps or returned.shape != image.shape:
        return bool(maps)
    return bool(returned.dist(maps[0].to(returned)) < returned.dist(image.to(returned)))
