"""What ONNX, TorchScript and .pt2 files share: an input whose shape may be fixed, and no stated preprocessing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from unperturb.errors import UnperturbError, warn
from unperturb.models.formats.preprocessing_options import chosen_normalisation, chosen_size
from unperturb.models.formats.request import ModelRequest


class GraphInput(NamedTuple):
    """The images that a graph takes. `batch` and `size` are None where it takes any."""

    batch: int | None = None
    channels: int = 3
    size: tuple[int, int] | None = None
    channels_last: bool = False

    def arranged(self, x: Tensor) -> Tensor:
        """NCHW images in the graph's order of axes."""
        return (x.permute(0, 2, 3, 1) if self.channels_last else x).contiguous()


def read_input(shape: Sequence[Any]) -> GraphInput:
    """From a declared shape, in which anything but a positive whole number is a free length."""
    lengths = [length if type(length) is int and length > 0 else None for length in shape]
    if len(lengths) != 4:
        raise UnperturbError(f"its input must be a batch of images, with 4 axes, but has shape {tuple(shape)}")
    channels_last = lengths[3] in (1, 3) and lengths[1] not in (1, 3)
    batch, channels, height, width = (lengths[axis] for axis in ((0, 3, 1, 2) if channels_last else range(4)))
    if channels not in (None, 1, 3):
        raise UnperturbError(f"its input must have 1 or 3 channels, but has shape {tuple(shape)}")
    return GraphInput(batch, channels or 3, (height, width) if height and width else None, channels_last)


def graph_preprocessing(
    graph: GraphInput, request: ModelRequest[Any]
) -> tuple[tuple[int, int] | None, Sequence[float], Sequence[float]]:
    """The size, if any is known, and the mean and deviation. By default the graph is given pixels in [0, 1]."""
    size = chosen_size(request.options) or graph.size
    if graph.size not in (None, size) and graph.size:
        raise UnperturbError(f"it takes only images of {graph.size[0]} × {graph.size[1]} pixels: leave out size")
    if request.precision not in ("auto", "float32"):
        warn(f"{request.source.name} runs in the precision that it was saved in, not in {request.precision}")
    return size, *chosen_normalisation(request.options, [0.0] * graph.channels, [1.0] * graph.channels)
