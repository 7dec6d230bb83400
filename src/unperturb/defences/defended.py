"""A model behind a purifier, or behind any other function from images to images."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unperturb.defences.adapter import Adapter, as_preprocessor, is_random, takes_key, try_on
from unperturb.defences.base import Defence, Timer, adapted_model
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify.preprocessor import Preprocessor, with_identity_gradient
from unperturb.tasks.base import Task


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
                isinstance(self.purifier, Adapter | Preprocessor) or takes_key(self.purifier)
            )
            return self.purifier(images, key=key) if keyed else self.purifier(images)
        with torch.no_grad():
            purified = self._with(_straight_through=False).model_input(images.detach(), key)
        if purified.shape != images.shape:
            raise UnperturbError("BPDA needs a defence that keeps the image's shape")
        return with_identity_gradient(purified, images)

    def adapted(self, image: Tensor, task: Task) -> Defence:
        if self._is_altered():
            return super().adapted(image, task)
        purifier, seen = self.purifier, image
        if self._preprocessor.runs_users_code or purifier is not self._preprocessor:
            purifier = Adapter(purifier, image)
        if self._preprocessor.random is None:  # only ours are known to keep the shape
            with torch.no_grad():
                seen = purifier(image, Key(0))
        return Defended(purifier, adapted_model(self.classifier, seen, task))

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

    def smoothing_sigma(self, shape: Sequence[int]) -> float:
        return self._preprocessor.smoothing_sigma(shape)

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
        recomputed = (calls - 1) * timed(once, False) if gradient and calls > 1 else 0
        return alone + calls * max(0, timed(once, gradient) - alone) + recomputed


def as_defence(
    module: Callable[..., Any] | None, model: Callable[..., Any] | None, image: Tensor | None
) -> Defence:
    """`module` before `model` if it gives images, and otherwise by itself. An unknown one is tried on `image`."""
    if isinstance(module, Defence):
        return module
    if module is not None and not isinstance(module, Preprocessor) and image is not None:
        returned = try_on(module, image)
        if not (isinstance(returned, Tensor) and returned.ndim == 4 and returned.shape[2:].numel() > 1):
            return Defence(module)
    if model is None:
        raise UnperturbError("the model must return logits: wrap a purifier in Defended(purifier, classifier)")
    return Defence(model) if module is None else Defended(module, model)
