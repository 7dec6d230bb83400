"""A method's rounds in a few calls each, for an attacker to differentiate (Lee and Kim 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from unperturb.defences.diffusion.noises import Noise, WhiteNoise
from unperturb.defences.diffusion.rounds import Round
from unperturb.diffusion.solvers import Exponential, LamSolver
from unperturb.keys import Key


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
