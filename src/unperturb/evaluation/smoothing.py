"""ℓ2 certificates by randomised smoothing (Cohen et al. 2019), with a denoiser (Carlini et al. 2023)."""

import math
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from unperturb.attacks.target import Count, batched_draws
from unperturb.checked import checked
from unperturb.diffusion.solvers import AdaptiveAscent, EulerMaruyama, Exponential, Heun, VPEulerMaruyama
from unperturb.errors import UnperturbError
from unperturb.evaluation.defence import Defence
from unperturb.keys import Key
from unperturb.purification.noises import WhiteNoise
from unperturb.purification.purifier import Purifier

ABSTAIN = -1
# Any other could read `step.image`.
_BLIND_SOLVERS = (AdaptiveAscent, EulerMaruyama, Exponential, Heun, VPEulerMaruyama)


class Certificates(NamedTuple):
    """Each image's smoothed class, or -1 for an abstention, and the ℓ2 radius within which it holds."""

    classes: Tensor
    radii: Tensor


def pixel_sigma(defence: Defence, channels: int) -> float:
    """The smoothing noise for pixels in [0, 1]. Refuses a method that sees the input in any other way."""
    purifier = defence.purifier
    if type(purifier) is not Purifier:
        cause = "it is not a purifier of unperturb's, whose noise is known"
    elif type(purifier.rounds[0].noise) is not WhiteNoise:
        cause = "its noise may depend on the image"
    elif any(round_.copies > 1 for round_ in purifier.rounds):
        cause = "its noisy copies together give the image away"
    elif any(round_.guides for round_ in purifier.rounds):
        cause = "its guides see the image without noise"
    elif any(type(round_.solver) not in _BLIND_SOLVERS for round_ in purifier.rounds):
        cause = "a solver of your own may see the image without noise"
    else:
        # A grey image gets independent noise in each of the denoiser's channels, which averages out.
        copies = getattr(purifier.denoiser, "channels", 1) if channels == 1 else 1
        return purifier.rounds[0].sigmas[0] / 2 / math.sqrt(copies)
    raise UnperturbError(
        f"this method cannot be certified: {cause}, and the proof holds only if the image is seen through "
        "white noise alone. Use one-shot, ddpm, diffpure or purify++"
    )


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
    def __call__(self, defence: Defence, images: Tensor, key: Key, batch: int) -> Certificates:
        sigma = pixel_sigma(defence, images.shape[1])

        def predictions(label: str, draws: int) -> Tensor:
            parts = batched_draws(key.fold(label), len(images), draws, batch)
            return torch.cat([defence(images[rows], k).argmax(1).cpu() for rows, k in parts]).reshape(-1, draws)

        guesses = predictions("guess", self.guess_draws).mode(1).values
        votes = (predictions("count", self.draws) == guesses[:, None]).sum(1)
        radii = torch.tensor([self.radius(count, sigma) for count in votes.tolist()], dtype=torch.float64)
        return Certificates(torch.where(radii > 0, guesses, ABSTAIN), radii)
