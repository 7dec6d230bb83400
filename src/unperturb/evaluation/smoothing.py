"""ℓ2 certificates by randomised smoothing (Cohen et al. 2019), with a denoiser (Carlini et al. 2023)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from unperturb._util.checked import checked
from unperturb.attacks.target import Count, batched_draws
from unperturb.defences.base import Defence
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify import solvers
from unperturb.purify.noise import WhiteNoise
from unperturb.purify.purifier import Purifier
from unperturb.tasks.base import Task

ABSTAIN = -1
# Any other could read `step.image`.
_BLIND_SOLVERS = (
    solvers.AdaptiveAscent,
    solvers.EulerMaruyama,
    solvers.Exponential,
    solvers.ExponentialHeun,
    solvers.Heun,
    solvers.VPEulerMaruyama,
)


def pixel_sigma(defence: Defence, shape: Sequence[int]) -> float:
    """The white noise through which alone the defence sees an image of this shape, for pixels in [0, 1]."""
    if defence.unprotected_part:
        raise _not_certifiable(f"its {defence.unprotected_part} sees the image without noise")
    if type(purifier := defence.preprocessor) is not Purifier:  # a subclass may do more than its rounds say
        raise _not_certifiable("it is not a purifier of unperturb's, whose noise is known")
    first, *_ = rounds = purifier.for_size(*shape[1:]).rounds
    leaks = {
        "its noise may depend on the image": type(first.noise) is not WhiteNoise or first.by_exposure,
        "it resizes the image before the noise": first.resize,
        "its remover sees the image without noise": first.remover,
        "its noisy copies together give the image away": any(each.copies > 1 for each in rounds),
        "its guides see the image without noise": any(each.guides for each in rounds),
        "a solver of your own may see the image without noise": any(
            type(each.solver) not in _BLIND_SOLVERS for each in rounds
        ),
    }
    if cause := next(filter(leaks.get, leaks), None):
        raise _not_certifiable(cause)
    # A grey image gets independent noise in each of the denoiser's channels, which averages out.
    return first.sigmas[0] / 2 / math.sqrt(purifier.abilities.channels if shape[0] == 1 else 1)


def _not_certifiable(cause: str) -> UnperturbError:
    return UnperturbError(
        f"this method cannot be certified: {cause}, and the proof holds only if the image is seen through "
        "white noise alone. Use one-shot, ddpm, diffpure or purify++"
    )


class Certificates(NamedTuple):
    """Each image's smoothed class, or -1 for an abstention, and the ℓ2 radius within which it holds."""

    classes: Tensor
    radii: Tensor


@checked
class Smoothing:
    """Guess each image's class on `guess_draws`, then bound its probability on `draws` others.

    A certificate is wrong with probability `alpha` at most.
    """

    draws: Count = 1000
    guess_draws: Count = 100
    alpha: float = 0.001

    def __post_init__(self) -> None:
        if not 0 < self.alpha < 0.5:
            raise UnperturbError(f"alpha is the chance of a wrong certificate, such as 0.001, not {self.alpha}")
        if self.largest_radius(1) == 0:
            fewest = math.floor(-math.log2(self.alpha)) + 1
            raise UnperturbError(f"no image can be certified at alpha {self.alpha} with fewer than {fewest} draws")

    def radius(self, votes: int, sigma: float) -> float:
        """sigma·Φ⁻¹ of the Clopper–Pearson lower bound, or 0 if that is not above a half."""
        bound = stats.beta.ppf(self.alpha, votes, self.draws - votes + 1) if votes else 0
        return sigma * float(stats.norm.ppf(bound)) if bound > 0.5 else 0.0

    def largest_radius(self, sigma: float) -> float:
        return self.radius(self.draws, sigma)

    @torch.no_grad()
    def __call__(self, defence: Defence, task: Task, images: Tensor, key: Key, batch: int) -> Certificates:
        sigma = pixel_sigma(defence, images.shape[1:])

        def predictions(label: str, draws: int) -> Tensor:
            parts = batched_draws(key.fold(label), len(images), draws, batch)
            return torch.cat([task.answers(defence(images[rows], k)).cpu() for rows, k in parts]).reshape(-1, draws)

        guesses = predictions("guess", self.guess_draws).mode(1).values
        votes = (predictions("count", self.draws) == guesses[:, None]).sum(1)
        radii = torch.tensor([self.radius(count, sigma) for count in votes.tolist()], dtype=torch.float64)
        return Certificates(torch.where(radii > 0, guesses, ABSTAIN), radii)
