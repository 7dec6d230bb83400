"""What purifiers and classifiers both do to the tensors they are given."""

import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from unperturb.errors import UnperturbError

# Attack libraries step a little outside [0, 1]; another scale goes much further.
_RANGE_SLACK = 0.25
# CUDA keeps an antialiasing filter in shared memory, and raises when a long one does not fit.
_LARGEST_CUDA_DOWNSCALE = 16
_LONGEST_JPEG = 65_500  # libjpeg's


def check_images(images: Tensor) -> None:
    """Refuse anything but a float NCHW batch in about [0, 1], saying what to pass."""
    if not isinstance(images, Tensor):
        raise UnperturbError(f"images must be a float NCHW torch.Tensor, not {type(images).__name__}")
    if not images.is_floating_point():
        raise UnperturbError(f"images must be floats in [0, 1], not {images.dtype}: pass images / 255")
    if torch.compiler.is_exporting():  # a trace has no values, and comparing its sizes would fix them
        return
    shape = tuple(images.shape)
    if images.ndim != 4 or 0 in shape[1:]:
        hint = "; for one image pass image[None]" if images.ndim == 3 else ""
        raise UnperturbError(f"images must have shape (batch, channels, height, width), not {shape}{hint}")
    if shape[1] > 4 and shape[3] in (1, 3):
        raise UnperturbError(f"images of shape {shape} look like NHWC: pass images.permute(0, 3, 1, 2)")
    if len(images) == 0:
        return
    low, high = (bound.item() for bound in images.detach().aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise UnperturbError("images hold NaN or infinity")
    if low < -_RANGE_SLACK or high > 1 + _RANGE_SLACK:
        if low >= 0 and high > 4:
            advice = "pass images / 255"
        elif low >= -1 and high <= 1:
            advice = "pass (images + 1) / 2"
        else:
            advice = "pass them before normalisation, and normalise inside the classifier"
        raise UnperturbError(f"images must be in [0, 1], but these span [{low:.3g}, {high:.3g}]: {advice}")


def refuse_batch_statistics(model: object) -> None:
    layers = model.modules() if isinstance(model, nn.Module) else ()
    if any(isinstance(layer, _BatchNorm) and layer.training for layer in layers):
        raise UnperturbError("the model's batch normalisation is in training mode: call .eval() on it first")


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def queued(constant: Tensor, device: torch.device) -> Tensor:
    """A small tensor on `device`. A plain copy to CUDA would first wait for all the work under way there."""
    return constant.to(device, non_blocking=device.type == "cuda")


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def antialiased(images: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """The images resized, differentiably. The CPU does it for a GPU that may refuse."""
    if images.is_mps or (images.is_cuda and _shrinks_a_lot(images.shape[2:], size)):
        return antialiased(at_least_float32(images).cpu(), size, mode).to(images)
    return functional.interpolate(images, tuple(size), mode=mode, antialias=True)


def _shrinks_a_lot(sides: Sequence[int], size: Sequence[int]) -> bool:
    return any(side > _LARGEST_CUDA_DOWNSCALE * wanted for side, wanted in zip(sides, size, strict=True))


def through_jpeg(images: Tensor, quality: int) -> Tensor:
    """Each image saved by Pillow, which halves the resolution of its colour, and read again."""
    if images.shape[1] not in (1, 3) or max(images.shape[2:]) > _LONGEST_JPEG:
        raise UnperturbError(f"jpeg takes images of 1 or 3 channels, and sides of up to {_LONGEST_JPEG:,}")
    decoded = []
    for levels in (255 * images.detach()).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy():
        Image.fromarray(levels).save(file := io.BytesIO(), "JPEG", quality=quality)
        file.seek(0)
        decoded.append(np.atleast_3d(np.asarray(JpegImageFile(file))))
    return (torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).contiguous() / 255).to(images)


def device_of(module: nn.Module) -> torch.device | None:
    """Where the module's weights are, if it has any."""
    weights = itertools.chain(module.parameters(), module.buffers())
    return next((weight.device for weight in weights), None)


def sent_to(like: Tensor, values: Tensor | Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    """`values` on the device of `like`, and by default in its dtype."""
    dtype = dtype or like.dtype
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    return queued(tensor.to(dtype), like.device)


def dtype_name(dtype: torch.dtype) -> str:
    """As a `precision` is spelt: "float32"."""
    return str(dtype).removeprefix("torch.")
