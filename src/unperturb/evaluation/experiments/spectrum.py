"""Where in the spectrum an attack puts its energy, in MANI's bands."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unperturb.evaluation.experiments.claims import judge_shares
from unperturb.purify.noise import Rings

BANDS = 8


def measure_spectrum(
    label: str, pairs: Iterable[tuple[Tensor, Tensor]]
) -> tuple[dict[str, Any], list[dict[str, Any]]] | None:
    """Each band's means, and verdicts on whether the attack favours high and faint bands. None if it did nothing.

    Attacks are compared with white noise. Any noise would look high in frequency beside a natural image.
    """
    parts = [_by_band(clean.cpu(), (attacked - clean).cpu()) for clean, attacked in pairs]
    arrays = [torch.cat(own).numpy() for own in zip(*parts, strict=True)]
    if not (changed := np.isfinite(arrays[2]).all(1)).any():
        return None
    image, perturbation, share, white = (values[changed] for values in arrays)
    halves = {"highest": np.arange(BANDS) >= BANDS // 2, "faintest": image.argsort(1).argsort(1) < BANDS // 2}
    claims = [
        judge_shares(
            f"{label}: the image's {name} four bands hold more of the attack's energy than of white noise's",
            (share * half).sum(1),
            (white * half).sum(1),
        )
        for name, half in halves.items()
    ]
    measured = {"image_modulus": image, "perturbation_modulus": perturbation, "share": share, "white_share": white}
    return {"label": label} | {name: values.mean(0).tolist() for name, values in measured.items()}, claims


def _by_band(clean: Tensor, perturbation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rings = Rings(clean.shape[2], clean.shape[3], BANDS, clean.device)
    image, change = (torch.fft.rfft2(x.double(), norm="ortho").abs() for x in (clean, perturbation))
    energy = rings.mean(change.square().mean(1)) * rings.sizes
    white = (rings.sizes / rings.sizes.sum()).expand_as(energy)
    return rings.mean(image.mean(1)), rings.mean(change.mean(1)), energy / energy.sum(1, keepdim=True), white
