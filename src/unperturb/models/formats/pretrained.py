"""A network with what its library knows about it, and the classifier that is made from that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from unperturb.errors import explained, foreign_code
from unperturb.models.architectures.classifier import Classifier, Preprocessing
from unperturb.models.formats.preprocessing_options import with_options
from unperturb.models.formats.request import ModelRequest
from unperturb.runtime.precision import Frozen


class Pretrained(NamedTuple):
    """`task` is None for a classifier. `config` is what decides the output beside the weights and preprocessing."""

    network: nn.Module
    preprocessing: Preprocessing
    labels: Sequence[str] | None
    task: str | None = None
    config: Mapping[str, Any] | None = None


def as_classifier(
    model: Pretrained,
    request: ModelRequest[Any],
    *,
    channels_last: bool = False,
    kind: Callable[..., Classifier] = Classifier,
) -> Classifier:
    """Freezes the network in the precision asked for, behind its preprocessing as the options amend it."""
    preprocessing = with_options(model.preprocessing, request.options)
    if preprocessing.size != model.preprocessing.size:
        require_size(model.network.eval(), len(preprocessing.mean), preprocessing.size)
    frozen = Frozen(model.network, request.dtype, request.device, channels_last=channels_last)
    return kind(frozen, preprocessing, model.labels, task=model.task, config=model.config)


def require_size(network: nn.Module, channels: int, size: tuple[int, int]) -> None:
    """Tries the network once, so that a size which it cannot take is refused before any work starts."""
    image = next(network.parameters(), torch.empty(0)).new_zeros(1, channels, *size)
    with explained(f"run it on images of {size[0]} × {size[1]} pixels"), foreign_code(), torch.no_grad():
        network(image)


def without_provenance(config: Mapping[str, Any]) -> dict[str, Any]:
    """A library's config without the notes on where, and by which version, it was saved."""
    return {
        name: without_provenance(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not name.startswith("_") and name != "transformers_version"
    }
