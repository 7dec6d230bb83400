"""Where in the spectrum an attack puts its energy, in MANI's bands."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unperturb.errors import UnperturbError
from unperturb.purification.spectra import Rings
from unperturb.reproduction.claims import judge

BANDS = 8


def measure_spectrum(label: str, pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Means over the images for each band, and a verdict on the claim that the attack favours the upper half.

    Attacks are compared with white noise. Any noise would look high in frequency beside a natural image.
    """
    parts = [_by_band(clean, attacked - clean) for clean, attacked in pairs]
    image, perturbation, share, white = (torch.cat(own).numpy() for own in zip(*parts, strict=True))
    if not (changed := np.isfinite(share).all(1)).any():
        raise UnperturbError(f"{label}: the attack changed no image, so it has no spectrum")
    measured = {"image_modulus": image, "perturbation_modulus": perturbation, "share": share, "white_share": white}
    upper, expected = (each[changed, BANDS // 2 :].sum(1) for each in (share, white))
    text = f"{label}: the upper half of the bands holds more of the attack's energy than of white noise's"
    means = {name: values[changed].mean(0).tolist() for name, values in measured.items()}
    return {"label": label, **means}, judge(text, upper, expected)


def _by_band(clean: Tensor, perturbation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rings = Rings(clean.shape[2], clean.shape[3], BANDS, clean.device)
    image, change = (torch.fft.rfft2(x.double(), norm="ortho").abs() for x in (clean, perturbation))
    energy = rings.mean(change.square().mean(1)) * rings.sizes
    white = (rings.sizes / rings.sizes.sum()).expand_as(energy)
    return rings.mean(image.mean(1)), rings.mean(change.mean(1)), energy / energy.sum(1, keepdim=True), white
