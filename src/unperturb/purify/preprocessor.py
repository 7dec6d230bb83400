"""The contract of anything that stands in front of a model, from images to images."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from unperturb._util.tensors import at_least_float32, check_images
from unperturb.keys import Key


class Preprocessor(nn.Module):
    """`(images, key) -> images`. The defaults here suit one that has no noise and no network.

    Attributes:
        random: Whether it uses noise, or None if that must be found by trying.
        gradient: What its gradient is: "exact", or "bpda" where the identity stands in for it.
        rounds: The diffusion rounds that it runs, if any.
    """

    random: ClassVar[bool | None] = False
    gradient: ClassVar[str] = "exact"
    rounds: Sequence[Any] = ()

    @property
    def calls(self) -> int:
        """How many times it runs its network on one image."""
        return 1

    @property
    def network(self) -> Any:
        """The part that those calls go to, one image or tile to a row."""
        return self

    @property
    def runs_users_code(self) -> bool:
        return False

    def correction(self, images: Tensor) -> Tensor | None:
        """Its estimate of the attack in each image, for pixels in [0, 1], if it makes one."""
        return None

    def for_size(self, height: int, width: int) -> "Preprocessor":
        """A version whose noise is that which it adds to an image of this size, whatever image it is given."""
        return self

    def tile_calls(self, shape: Sequence[int]) -> int:
        """The calls for one image of this shape, counting each tile as one."""
        return self.calls

    def one_call(self) -> "Preprocessor":
        """A version that makes a single call, so that a long method can be timed without being run."""
        return self

    def surrogate(self, steps: int, *, own: bool) -> "Preprocessor":
        """A cheaper version for an attacker to differentiate, or itself if there is none."""
        return self

    def unmasked(self) -> "Preprocessor | None":
        """A version whose gradient hides less, if there is one."""
        return None

    def describe(self) -> dict[str, Any]:
        """What a report says of it, beside its settings."""
        return {}

    def weighted_parts(self) -> dict[str, Any]:
        """The modules whose fingerprints a report gives, by their keys there."""
        return {"weights": self}

    def check_exportable(self) -> None:
        """Raises if it is known not to fit an ONNX graph."""


class StraightThrough(Preprocessor):
    """A preprocessor with no useful gradient, which therefore passes on the identity's (BPDA)."""

    gradient = "bpda"

    def transform(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        check_images(images)
        if not torch.compiler.is_exporting() and len(images) == 0:
            return images.clone()
        changed = self.transform(at_least_float32(images.detach()).clamp(0, 1))
        return with_identity_gradient(changed.to(images), images)


def with_identity_gradient(result: Tensor, source: Tensor) -> Tensor:
    return result.detach() + (source - source.detach())
