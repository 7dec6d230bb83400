"""A round: what a diffusion method is made of."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify.guides import Guide
from unperturb.purify.noise import Noise, WhiteNoise
from unperturb.purify.solvers import Exponential, LamSolver, Solver
from unperturb.purify.tiling import is_photo

MOST_COPIES = 1000
_LARGEST_RESIZE = 4096


@dataclass(frozen=True)
class Round:
    """Add noise of size `sigmas[0]`, then step down through `sigmas` to 0.

    Args:
        sigmas: Falling noise levels that end at 0, for pixels in [-1, 1].
        noise: `(image, key) -> noise` of unit power.
        solver: `(step) -> next state`.
        guides: Each `(step) -> displacement`, added to the next state. One that needs to remember something
            returns `(displacement, memory)`.
        copies: The result is the mean over this many noisy copies. They come in pairs with opposite noise,
            which cancels most of its effect. That also takes away randomness that an attacker would face.
        surrogate_steps: The steps that a surrogate attack takes through this round, if the method prescribes
            them. 0 leaves the round out.
        remover: Before the noise, this multiple of the attack that the denoiser's remover finds is subtracted,
            up to the denoiser's `remover_limit`. Once leaves the part of the attack that looks like the image.
        resize: The side that images are scaled to before the first round. They are scaled back after the last.
        adaptive: The noise is scaled by one of the denoiser's two `sigma_factors`: the first for an image in
            which the remover finds nothing, and else the second. It is for one step, and needs `remover` or
            `by_exposure`.
        photo_factor: Multiplies the sigmas for an image with a side above 64 pixels. An object in a photo spans
            many pixels, and so outlasts more noise than one in a thumbnail.
        by_exposure: The image is brightened to a full exposure for the round, and darkened again after it. The
            noise is then in proportion to its light, and does not drown a dark picture.
    """

    sigmas: Sequence[float]
    noise: Noise = field(default_factory=WhiteNoise)
    solver: Solver = field(default_factory=Exponential)
    guides: Sequence[Guide] = ()
    copies: int = 1
    surrogate_steps: int | None = None
    remover: float = 0
    resize: int | None = None
    adaptive: bool = False
    photo_factor: float = 1
    by_exposure: bool = False

    def __post_init__(self) -> None:
        sigmas = tuple(float(sigma) for sigma in self.sigmas)
        falling = all(math.inf > high > low for high, low in itertools.pairwise(sigmas))
        if len(sigmas) < 2 or sigmas[-1] != 0 or not falling:
            raise UnperturbError(f"a round's sigmas must fall strictly and end at 0, not {list(sigmas)}")
        if type(self.copies) is not int or not 1 <= self.copies <= MOST_COPIES:
            raise UnperturbError(f"copies must be a whole number from 1 to {MOST_COPIES}, not {self.copies!r}")
        if self.resize is not None and (type(self.resize) is not int or not 1 <= self.resize <= _LARGEST_RESIZE):
            raise UnperturbError(f"resize must be a side from 1 to {_LARGEST_RESIZE} pixels, not {self.resize!r}")
        if not 0 < self.photo_factor < math.inf:
            raise UnperturbError(f"photo_factor must be a positive number, not {self.photo_factor!r}")
        if self.adaptive and len(sigmas) > 2:
            raise UnperturbError("an adaptive round takes one step")
        for part in (self.noise, self.solver, *self.guides):
            if isinstance(part, type):
                raise UnperturbError(f"a round takes an instance, {part.__name__}(), not the class")
        object.__setattr__(self, "sigmas", sigmas)
        object.__setattr__(self, "adaptive", bool(self.adaptive and (self.remover or self.by_exposure)))
        object.__setattr__(self, "guides", tuple(self.guides))

    def for_size(self, height: int, width: int) -> "Round":
        """With the sigmas that it takes on such an image."""
        if self.photo_factor == 1:
            return self
        factor = self.photo_factor if is_photo(self.resize or height, self.resize or width) else 1
        return replace(self, sigmas=[factor * sigma for sigma in self.sigmas], photo_factor=1)


# A method's rounds in a few calls each, for an attacker to differentiate (Lee and Kim 2023).


@dataclass(frozen=True)
class ConstantNoise:
    """The gradient through a noise that adapts to the image, as MANI's does, varies so much that it misleads."""

    noise: Noise

    def __call__(self, image: Tensor, key: Key) -> Tensor:
        return self.noise(image.detach(), key)


def shortened(rounds: Sequence[Round], steps: int, *, own: bool) -> list[Round]:
    """The same noise and guides in `steps` steps a round or, with `own`, in those that a round prescribes."""
    counts = (steps if each.surrogate_steps is None or not own else each.surrogate_steps for each in rounds)
    return [_shortened(round_, count) for round_, count in zip(rounds, counts, strict=True) if count]


def _shortened(round_: Round, steps: int) -> Round:
    """Levels spread evenly in sigma, since a list's own often crowd near zero, where little happens."""
    count = min(steps, len(round_.sigmas) - 1)
    sigmas = [round_.sigmas[0] * (1 - index / count) for index in range(count + 1)]
    # The one built-in solver that is stable at any stride.
    solver = Exponential(round_.solver.lam) if isinstance(round_.solver, LamSolver) else round_.solver
    noise = round_.noise if type(round_.noise) is WhiteNoise else ConstantNoise(round_.noise)
    return replace(round_, sigmas=sigmas, solver=solver, noise=noise)
