"""A purifier as a preprocessing defence of the Adversarial Robustness Toolbox."""

import math
from typing import Any

import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch import Tensor, nn

from unperturb._util.tensors import at_least_float32
from unperturb.defences.adapter import as_preprocessor
from unperturb.errors import UnperturbError
from unperturb.keys import Key


class ARTPreprocessor(PreprocessorPyTorch):  # type: ignore[misc]
    """For an estimator's `preprocessing_defences`. Each call draws fresh noise.

    Gradients are exact, except that jpeg and bit-depth pass on the identity's (BPDA).

    Args:
        purifier: From `load_purifier`, or any module from images to images.
        clip_values: The values of black and white.
        channels_first: Whether images are NCHW, or else NHWC.
        batch_size: Images to purify at once. ART's `predict` hands over all that it was given.
        apply_fit: Whether to purify during training.
        apply_predict: Whether to purify for predictions and gradients.
    """

    params = ["clip_values", "channels_first", "batch_size"]  # noqa: RUF012

    def __init__(
        self,
        purifier: nn.Module,
        *,
        clip_values: tuple[float, float] = (0.0, 1.0),
        channels_first: bool = True,
        batch_size: int = 128,
        apply_fit: bool = False,
        apply_predict: bool = True,
    ) -> None:
        # The purifier moves each batch to its own device.
        super().__init__(device_type="cpu", is_fitted=True, apply_fit=apply_fit, apply_predict=apply_predict)
        if not isinstance(purifier, nn.Module):
            raise UnperturbError(f"purifier must be a module, such as load_purifier(), not {purifier!r}")
        self.purifier = purifier
        self.clip_values, self.channels_first, self.batch_size = clip_values, channels_first, batch_size
        self._last_key = Key()
        self._check_params()

    def _check_params(self) -> None:
        try:
            black, white = map(float, self.clip_values)
        except (TypeError, ValueError):
            black = white = math.nan
        if not -math.inf < black < white < math.inf:
            raise UnperturbError(f"clip_values must be two rising numbers, not {self.clip_values!r}")
        if type(self.batch_size) is not int or self.batch_size < 1:
            raise UnperturbError(f"batch_size must be a whole number from 1 up, not {self.batch_size!r}")

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        self._last_key = key = Key()
        return self._purify(x, key), y

    def estimate_forward(self, x: Tensor, y: Any = None) -> Tensor:
        """Outside torch, ART runs the defence a second time for its gradient: that needs the same noise."""
        return self._purify(x, self._last_key)

    def _purify(self, x: Tensor, key: Key) -> Tensor:
        if x.ndim != 4:
            raise UnperturbError(f"x must be a batch of images, with 4 axes, not of shape {tuple(x.shape)}")
        if self.channels_first and x.shape[1] > 4 and x.shape[3] in (1, 3):
            raise UnperturbError(f"images of shape {tuple(x.shape)} look like NHWC: set channels_first=False")
        black, white = map(float, self.clip_values)
        images = (at_least_float32(x if self.channels_first else x.movedim(3, 1)) - black) / (white - black)
        batches = enumerate(images.split(self.batch_size))
        preprocessor = as_preprocessor(self.purifier)
        purified = torch.cat([preprocessor(batch, key=key.fold(number)).to(batch) for number, batch in batches])
        purified = purified * (white - black) + black
        purified = (purified if self.channels_first else purified.movedim(1, 3)).contiguous()
        return purified.to(x.dtype) if x.is_floating_point() else purified
