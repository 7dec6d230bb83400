"""The contract between a defence and everything that attacks, scores, prices or stores it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import widest_float
from unperturb.defences.adapter import Adapter, is_random
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.models.architectures.classifier import Classifier
from unperturb.purify.preprocessor import Preprocessor, not_certifiable
from unperturb.runtime.modules import with_attributes
from unperturb.runtime.precision import input_dtype
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify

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
    """

    screens: ClassVar[bool] = False
    tailored_attacks: ClassVar[tuple[str, ...]] = ()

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

    @torch.no_grad()
    def vote(self, images: Tensor, draws: int = 10, key: Key | None = None) -> Tensor:
        """Each image's most frequent class over `draws` calls. A tie goes to the higher mean probability."""
        if type(draws) is not int or draws < 1:
            raise UnperturbError(f"draws must be a whole number from 1 up, not {draws!r}")
        if len(images) == 0:
            return images.new_empty(0, dtype=torch.long)
        outputs = (self(images, key and key.fold("vote").fold(draw)) for draw in range(draws))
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
        return 1 if isinstance(inspect.unwrap(self.classifier), Classifier) and not self.random else wanted

    def smoothing_sigma(self, shape: Sequence[int]) -> float:
        """The white noise through which alone it sees the image, for pixels in [0, 1]."""
        raise not_certifiable("it is not a purifier of unperturb's, whose noise is known")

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
    adapter = Adapter(model, image, partial(_finite_outputs, task))
    with torch.no_grad():
        adapter(image, Key(0))  # to refuse now what gives no outputs for the task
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
