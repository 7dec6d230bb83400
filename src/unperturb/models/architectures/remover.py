"""The remover: a network that sees an image with no noise added, and estimates the attack in it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import at_least_float32, sent_to
from unperturb.models.architectures.light_unet import LightUNet

# Brightness and two colour differences. Photos have little fine detail in colour, and attacks have much.
_COLOUR_GAINS = ((5.0, 5.0, 5.0), (16.0, 0.0, -16.0), (9.0, -18.0, 9.0))
_GREY_GAIN = ((12.0,),)
_MOST_DETAIL = 4.0
_USUAL_ATTACK = 0.05


class Remover(nn.Module):
    """Images in [-1, 1] to the attack that is thought to be in them, in the same units.

    An attack is a few grey levels, so the network is also given the image's fine detail, amplified. That makes it
    learn faster, and keeps the attack above the rounding of int8.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.unet = LightUNet(2 * channels, channels, widths, [1] * len(widths))

    def forward(self, x: Tensor) -> Tensor:
        return _USUAL_ATTACK * self.unet(torch.cat([x, fine_detail(x)], 1))


def fine_detail(x: Tensor) -> Tensor:
    """Each pixel less the mean of the 3 × 3 around it, in opponent colours, amplified and clipped."""
    # Sums, since a convolution's last bits depend on the batch, and rounding to int8 would magnify that.
    padded = functional.pad(at_least_float32(x), (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    fine = x - (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
    gains = sent_to(fine, _GREY_GAIN if x.shape[1] == 1 else _COLOUR_GAINS)[:, :, None, None]
    first, *rest = (gains[:, plane] * fine[:, plane : plane + 1] for plane in range(x.shape[1]))
    return sum(rest, first).clamp(-_MOST_DETAIL, _MOST_DETAIL).to(x)


class WithRemover(nn.Module):
    """A denoising network and its remover, which are trained and stored together. A call goes to the first."""

    def __init__(self, denoising: nn.Module, remover: Remover) -> None:
        super().__init__()
        self.denoising, self.remover = denoising, remover

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.denoising(x, time)
