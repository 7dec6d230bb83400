"""Finds the softmax or sigmoid that a model ends in, and gets the logits from before it.

A confident model's probabilities round to 0 and 1, where their gradient vanishes and their logarithm says nothing.
So the logits are taken from inside the call wherever torch makes it, and by the inverse function only elsewhere.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from unperturb._util.tensors import at_least_float32
from unperturb.keys import Key
from unperturb.tasks.base import Task
from unperturb.tasks.outputs import LOGIT_KEYS, pick_rows, with_picked

Call = Callable[[Tensor], Any]
_TINY, _NEARLY_ONE = 1e-37, 1 - 2**-24
_SAME = 1e-2  # between two probabilities, which may be in half precision
_SUMS_TO_ONE = 0.03  # a quantised softmax rounds each class


class Activation(NamedTuple):
    """What turns a model's logits into its outputs. Without a `name`, they are logits already.

    Attributes:
        name: "softmax" or "sigmoid".
        scale: 100 for percentages.
        is_log: Whether their logarithm follows.
    """

    name: str | None = None
    scale: float = 1
    is_log: bool = False

    def logits(self, call: Call, images: Tensor) -> Any:
        """What `call` returns for the images, with logits in place of its probabilities."""
        if self.name is None:
            return call(images)
        returned, logits = self._watched(call, images)
        if logits is None:
            rows = self._probabilities(pick_rows(returned, LOGIT_KEYS, images.shape[0])).clamp_min(_TINY)
            logits = rows.log() if self.name == "softmax" else rows.clamp_max(_NEARLY_ONE).logit()
        return with_picked(returned, LOGIT_KEYS, logits)

    def restored(self, returned: Any, count: int) -> Any:
        """The reverse of `logits`."""
        if self.name is None:
            return returned
        rows = self._applied(pick_rows(returned, LOGIT_KEYS, count))
        return with_picked(returned, LOGIT_KEYS, rows.log() if self.is_log else self.scale * rows)

    def _applied(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.name == "softmax" else logits.sigmoid()

    def _probabilities(self, rows: Tensor) -> Tensor:
        return at_least_float32(rows).exp() if self.is_log else at_least_float32(rows) / self.scale

    def _watched(self, call: Call, images: Tensor) -> tuple[Any, Tensor | None]:
        """What it returns, and the logits behind that if they were seen."""
        if torch.compiler.is_exporting() or len(images) == 0:
            return call(images), None
        with _Arguments(str(self.name)) as arguments:
            returned = call(images)
        rows = self._probabilities(pick_rows(returned, LOGIT_KEYS, len(images)))
        seen = [each.reshape(-1, rows.shape[1]) for each in arguments.seen if each.numel() % rows.shape[1] == 0]
        # A model for batches of one size is called several times, and its last batch is padded.
        alike = [each for each in seen if each.shape == seen[-1].shape]
        for parts in (seen[-1:], alike) if seen else ():
            logits = torch.cat(parts)[: len(rows)].to(rows)
            if logits.shape == rows.shape and torch.allclose(self._applied(logits), rows, rtol=0, atol=_SAME):
                return returned, logits
        return returned, None


class _Arguments(TorchDispatchMode):
    """Keeps what each call of one function was given. It also sees inside TorchScript, unlike a hook."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._names = {name, f"_{name}", f"log_{name}_forward"}
        self.seen: list[Tensor] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A row an image. Attention and activations inside the network have longer axes.
        if function.overloadpacket.__name__ in self._names and args[0].shape[2:].numel() == 1:
            self.seen.append(args[0])
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def find_activation(call: Call, images: Tensor, task: Task, returned: Any) -> Activation:
    """`returned` is the model's for the images. Most logits show there that they are no probabilities."""
    if not task.has_logits or len(images) == 0:
        return Activation()
    row, image = at_least_float32(pick_rows(returned, LOGIT_KEYS, len(images))), images[:1].detach()
    scale = 100 if (row.detach().sum(1) / 100 - 1).abs().max() < _SUMS_TO_ONE else 1
    if not ((row <= 0).all() or ((row >= 0) & (row <= scale)).all()):
        return Activation()
    is_log = bool((row < 0).any())
    for name in ("softmax", "sigmoid"):
        if (activation := Activation(name, scale, is_log))._watched(call, image)[1] is not None:
            return activation
    # It runs outside torch, or works its probabilities out in another way. No logits stay in range on all of these.
    rows = torch.cat([row, *(pick_rows(call(each), LOGIT_KEYS, 1).to(row) for each in unlike(image))]) / scale
    if not ((rows >= 0) & (rows <= 1)).all():
        return Activation()
    if rows.shape[1] == 1 or not task.has_classes:
        return Activation("sigmoid")
    return Activation("softmax", scale) if (rows.sum(1) - 1).abs().max() < _SUMS_TO_ONE else Activation()


def unlike(image: Tensor) -> list[Tensor]:
    """Pictures as far from this one, and from each other, as pictures are: its negative, noise, white and black."""
    return [1 - image, (Key(0).normal(image) > 0).to(image), torch.ones_like(image), torch.zeros_like(image)]
