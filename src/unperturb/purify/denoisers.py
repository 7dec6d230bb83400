"""What a denoiser is, networks of each training convention as denoisers, and what a remover adds to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from unperturb._util.tensors import at_least_float32, sent_to
from unperturb.errors import UnperturbError
from unperturb.purify.schedules import VP

Prediction = Literal["epsilon", "v_prediction", "sample"]


class Denoiser(Protocol):
    """The estimate of a clean image in [-1, 1] from `x`, which is that image plus `sigma` times noise."""

    def __call__(self, x: Tensor, sigma: Any, /) -> Tensor: ...


class Abilities(NamedTuple):
    """The optional attributes of a `Denoiser`, each with what holds for one that lacks it.

    Attributes:
        channels: A grey image is widened to this many before noise is added, and averaged back at the end.
        remover: Estimates the attack in `x`.
        remover_limit: The most grey levels to subtract from `x`.
        sigma_factors: An adaptive round's factors: where the remover finds nothing, and where it finds an attack.
        tile_count: Its network's calls for an image of so many channels, and such a height and width.
    """

    channels: int = 1
    remover: Callable[[Tensor], Tensor] | None = None
    remover_limit: Callable[[Tensor], float | None] | None = None
    sigma_factors: Callable[[Tensor], tuple[float, float]] | None = None
    tile_count: Callable[[int, int, int], int] = lambda *_: 1

    @classmethod
    def of(cls, denoiser: Denoiser) -> "Abilities":
        return cls(**{name: getattr(denoiser, name) for name in cls._fields if hasattr(denoiser, name)})


def sigma_per_image(sigma: float | Tensor, x: Tensor) -> Tensor:
    """One float64 level for each image of `x`, on the CPU."""
    levels = torch.as_tensor(sigma, dtype=torch.float64, device="cpu").detach().flatten()
    if torch.compiler.is_exporting():  # a trace has no values, and `len` would fix its batch
        return levels.expand(x.shape[0])
    if len(levels) not in (1, len(x)):
        raise UnperturbError(f"sigma must be one number or one an image ({len(x)}), not {len(levels)}")
    if not (levels.isfinite() & (levels >= 0)).all():
        raise UnperturbError("sigma must be finite and not negative")
    return levels.expand(len(x))


def per_image(values: Tensor, x: Tensor) -> Tensor:
    """One value an image, ready to broadcast against `x`."""
    return sent_to(x, values).reshape(-1, *[1] * (x.ndim - 1))


class GaussianDenoiser(nn.Module):
    """The exact denoiser for pixels drawn independently from N(mean, std²): an oracle to test solvers with."""

    def __init__(self, mean: float = 0.0, std: float = 0.5) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std}

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        shrink = per_image(self.std**2 / (self.std**2 + sigma_per_image(sigma, x) ** 2), x)
        return torch.addcmul((1 - shrink) * self.mean, shrink, x)


class Scalings(NamedTuple):
    c_skip: Tensor
    c_out: Tensor
    c_in: Tensor
    time: Tensor


class Preconditioned(nn.Module, ABC):
    """D = c_skip·x + c_out·network(c_in·x, time). Only the network runs in reduced precision."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    @abstractmethod
    def fingerprint_settings(self) -> dict[str, Any]:
        """The convention and its constants, which the weights do not show."""

    @abstractmethod
    def scalings(self, sigma: Tensor) -> Scalings: ...

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        x = at_least_float32(x)
        # Some conventions take log sigma or divide by it.
        c_skip, c_out, c_in, time = self.scalings(sigma_per_image(sigma, x).clamp_min(1e-8))
        output = self.network(per_image(c_in, x) * x, sent_to(x, time))
        return torch.addcmul(per_image(c_skip, x) * x, per_image(c_out, x), output)


class DiscreteDenoiser(Preconditioned):
    """A variance-preserving network trained at the rising levels `sigmas`, and told a level's index.

    Between two levels the index is interpolated in log sigma; outside them it stays at the nearer end.
    `schedule` holds the settings that gave the levels. It identifies them, since their last bits vary by machine.
    """

    def __init__(
        self,
        network: nn.Module,
        sigmas: Sequence[float],
        prediction: Prediction,
        schedule: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(network)
        self.log_sigmas = np.log(sigmas)  # not a buffer, which `.half()` would round
        self.prediction, self.schedule = prediction, schedule

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"convention": "discrete", "prediction": self.prediction, "levels": self.schedule or self.log_sigmas}

    def scalings(self, sigma: Tensor) -> Scalings:
        c_in = (1 + sigma**2).rsqrt()
        index = np.interp(sigma.log().numpy(), self.log_sigmas, np.arange(len(self.log_sigmas)))
        c_skip, c_out = {
            "epsilon": (torch.ones_like(sigma), -sigma),
            "v_prediction": (c_in**2, -sigma * c_in),
            "sample": (torch.zeros_like(sigma), torch.ones_like(sigma)),
        }[self.prediction]
        return Scalings(c_skip, c_out, c_in, torch.from_numpy(index))


class EDMDenoiser(Preconditioned):
    """A network with the preconditioning of Karras et al. 2022. Predicting v flips its output's sign."""

    def __init__(self, network: nn.Module, sigma_data: float, prediction: Prediction) -> None:
        super().__init__(network)
        self.sigma_data = sigma_data
        self.sign = -1 if prediction == "v_prediction" else 1

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"convention": "edm", "sigma_data": self.sigma_data, "sign": self.sign}

    def scalings(self, sigma: Tensor) -> Scalings:
        c_in = (sigma**2 + self.sigma_data**2).rsqrt()
        c_out = self.sign * sigma * self.sigma_data * c_in
        return Scalings((self.sigma_data * c_in) ** 2, c_out, c_in, sigma.log() / 4)


class VPDenoiser(Preconditioned):
    """A variance-preserving network that predicts the noise, told a continuous time from 0 to 999."""

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"convention": "vp"}

    def scalings(self, sigma: Tensor) -> Scalings:
        time = sigma.new_tensor([999 * VP().time(level) for level in sigma.tolist()])
        return Scalings(torch.ones_like(sigma), -sigma, (1 + sigma**2).rsqrt(), time)


class VEDenoiser(Preconditioned):
    """A variance-exploding network, as Karras et al. 2022 write it in their Table 1."""

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"convention": "ve"}

    def scalings(self, sigma: Tensor) -> Scalings:
        return Scalings(torch.ones_like(sigma), sigma, torch.ones_like(sigma), (sigma / 2).log())


class ScoreDenoiser(Preconditioned):
    """A variance-exploding network that gives the score of images in [0, 1], where sigma is half of ours."""

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"convention": "score"}

    def scalings(self, sigma: Tensor) -> Scalings:
        return Scalings(torch.ones_like(sigma), (sigma / 2) ** 2, torch.ones_like(sigma), sigma / 2)

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        return 2 * super().forward((at_least_float32(x) + 1) / 2, sigma) - 1


# What a remover's estimate of the attack decides: the attack's size, what is subtracted, and the noise level.


# In grey levels. The bundled removers find less in most images without sensor noise, and far more in attacks.
ALARM = 0.4


def correction_size(estimate: Tensor) -> Tensor:
    """For each image in [0, 1], the root mean square in grey levels."""
    return 255 * at_least_float32(estimate).square().mean((1, 2, 3)).clamp_min(1e-20).sqrt()


def without_attack(x: Tensor, attack: Tensor, gain: float, limit: float | None, *, secant: bool) -> Tensor:
    """`x` less `gain` times the remover's estimate, within `limit` grey levels. Pixels are in [-1, 1].

    The remover is timid where an attack looks like the image. The gain makes up for that, and the limit keeps it
    from overshooting where the remover was sure. A limited pixel's slope is zero, which hides from an attacker how
    to escape the remover. With `secant`, the values are the same, and that slope is the one of the line from zero.
    """
    if limit is not None:
        bound = 2 * limit / 255 / gain
        if secant:
            attack = attack * (bound / attack.detach().abs().clamp_min(bound))
        else:
            attack = attack.clamp(-bound, bound)
    return x.sub(attack, alpha=gain)


def adapted_sigma(sigma: float, factors: tuple[float, float], attack: Tensor) -> Tensor:
    """One of the denoiser's two levels for each image, given the remover's estimate for pixels in [-1, 1].

    They are on the CPU, where our denoisers read sigma.
    """
    size, (honest, attacked) = correction_size(attack.detach()).cpu() / 2, factors
    return torch.full_like(size, sigma * attacked).masked_fill(size <= ALARM, sigma * honest)
