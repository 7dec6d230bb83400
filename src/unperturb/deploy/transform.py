"""A purifier as a torchvision transform."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from unperturb.data.decoding import Picture, to_srgb
from unperturb.defences.adapter import as_preprocessor
from unperturb.deploy.models import alpha_to_purify, for_alpha, with_purified_alpha
from unperturb.errors import UnperturbError
from unperturb.keys import Key

_WHITES = {torch.uint8: 255, torch.uint16: 65535}


class PurifyTransform(v2.Transform):  # type: ignore[misc]
    """Purifies PIL images and (..., channels, height, width) tensors, and returns the kind that it was given.

    Put it after resizing and before `Normalize`.

    Masks, boxes and labels pass through. Noise comes from the operating system at each call, so DataLoader
    workers never share it, however they were started or seeded.

    Args:
        purifier: From `load_purifier`, or any module from images to images. For forked workers, load it
            with `device="cpu"`.
    """

    def __init__(self, purifier: nn.Module) -> None:
        super().__init__()
        if not isinstance(purifier, nn.Module):
            raise UnperturbError(f"purifier must be a module, such as load_purifier(), not {purifier!r}")
        self.purifier = purifier

    def check_inputs(self, flat_inputs: list[Any]) -> None:
        # torchvision passes on what it does not know, which would leave an array undefended without a word.
        if not any(map(_is_image, flat_inputs)):
            found = ", ".join(dict.fromkeys(type(each).__name__ for each in flat_inputs)) or "nothing"
            raise UnperturbError(f"expected a PIL image or a tensor, not {found}: put v2.ToImage() first")

    def _needs_transform_list(self, flat_inputs: list[Any]) -> list[bool]:
        """torchvision takes the first plain tensor, even a label, and passes on the others, even images."""
        plain = [at for at, each in enumerate(flat_inputs) if _is_plain(each)]
        marked = [at for at, each in enumerate(flat_inputs) if _is_image(each) and not _is_plain(each)]
        chosen = marked or [at for at in plain if flat_inputs[at].ndim >= 3][:1] or plain[:1]
        if any(_could_be_image(flat_inputs[at]) for at in plain if at not in chosen):
            raise UnperturbError(
                "a plain tensor beside an image may be another image or a mask: "
                "make it a tv_tensors.Image or a tv_tensors.Mask"
            )
        return [at in chosen for at in range(len(flat_inputs))]

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if isinstance(inpt, Image.Image):
            return self._picture(inpt)
        purified = self._tensor(inpt.as_subclass(Tensor))
        return tv_tensors.wrap(purified, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else purified

    def _picture(self, picture: Image.Image) -> Image.Image:
        if picture.mode == "I":
            raise UnperturbError("a picture of mode I must be converted to I;16, F or L first")
        if picture.mode == "F" or picture.mode.startswith("I;16"):  # Pillow's conversion would clip them
            return self._pixels(picture)
        if picture.mode == "CMYK":
            picture = to_srgb(picture, picture.info.get("icc_profile"))
            picture.info.pop("icc_profile", None)
        mode = "L" if Image.getmodebase(picture.mode) == "L" else "RGB"
        if not picture.has_transparency_data:
            return self._pixels(picture.convert(mode))
        picture = picture.convert(mode + "A")
        purified = self._pixels(picture.convert(mode))
        layers = Picture(np.atleast_3d(np.asarray(purified)), np.asarray(picture.getchannel("A")))
        if (ink := alpha_to_purify(layers)) is not None:
            levels = self._tensor(torch.from_numpy(ink.copy()).movedim(2, 0), is_alpha=True)
            layers = with_purified_alpha(layers, levels.movedim(0, 2).numpy())
        purified.putalpha(Image.fromarray(np.asarray(layers.alpha)))
        return purified

    def _pixels(self, picture: Image.Image) -> Image.Image:
        levels = np.atleast_3d(np.asarray(picture))
        pixels = self._tensor(torch.from_numpy(levels.astype(levels.dtype.newbyteorder("="))).movedim(2, 0))
        purified = Image.fromarray(pixels.movedim(0, 2).squeeze(2).numpy())
        purified.info = picture.info.copy()  # a later step may need its colour profile or orientation
        return purified

    def _tensor(self, x: Tensor, *, is_alpha: bool = False) -> Tensor:
        if x.ndim < 3:
            raise UnperturbError(f"an image must have shape (..., channels, height, width), not {tuple(x.shape)}")
        if not (x.is_floating_point() or x.dtype in _WHITES):
            raise UnperturbError(f"an image must be uint8, uint16 or floats in [0, 1], not {x.dtype}")
        batch, method = x[None].flatten(0, -4), as_preprocessor(self.purifier)
        method = for_alpha(method) if is_alpha else method
        # A graph through a denoiser's own trainable weights could not be sent back from a worker.
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            if x.is_floating_point():
                return method(batch, key=Key()).to(batch).reshape(x.shape)
            white = _WHITES[x.dtype]
            purified = method(batch.float() / white, key=Key()).float()
            return (white * purified.clamp(0, 1)).round().to(x.dtype).reshape(x.shape)


def _is_plain(item: object) -> bool:
    return isinstance(item, Tensor) and not isinstance(item, tv_tensors.TVTensor)


def _could_be_image(x: Tensor) -> bool:
    return x.ndim >= 3 and x.shape[-3] in (1, 3) and (x.is_floating_point() or x.dtype in _WHITES)


def _is_image(item: object) -> bool:
    if isinstance(item, tv_tensors.TVTensor):
        return isinstance(item, tv_tensors.Image | tv_tensors.Video)
    return isinstance(item, Tensor | Image.Image)
