"""A network made ready to train, and the quick attack that training uses."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unperturb.attacks.ascent import ProjectedUpdate, ascend, gradient_of
from unperturb.attacks.threat import Threat
from unperturb.errors import UnperturbError, explained
from unperturb.keys import Key, global_noise
from unperturb.models.architectures.unet import WithRemover
from unperturb.models.formats.trained import WEIGHTS, Config, read_config, read_network
from unperturb.training.inputs import TrainingInputs, locate_trained, stored_config
from unperturb.training.settings import REMOVER_CONFIG
from unperturb.training.winograd import Winograd

_MAY_DIFFER = ("sigma", "copies", "blocks", *REMOVER_CONFIG)


def image_channels(inputs: TrainingInputs, shapes: Iterable[torch.Size]) -> Literal[1, 3]:
    """Three if any image is in colour, or the model to start from is: grey images are then widened."""
    colour_model = inputs.start and stored_config(inputs.start, inputs.config.kind).get("channels") == 3
    return 3 if colour_model or any(shape[0] == 3 for shape in shapes) else 1


def initial_network(config: Config, init: str | None, seed: int, device: torch.device) -> nn.Module:
    """Seeded random weights, or those of the trained model `init`."""
    with global_noise(Key(seed).fold("weights"), torch.device("cpu")):
        network = config.network()
    if init is not None:
        with explained(f"start from {init}"):
            found = locate_trained(init)
            theirs = read_config(found.folder, type(config))
            for name, value in config:
                if name not in _MAY_DIFFER and value != getattr(theirs, name):
                    raise UnperturbError(f"it has {name} {getattr(theirs, name)}, and this run has {value}")
            _take_weights(network, read_network(found.folder_with(WEIGHTS), theirs))
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _take_weights(network: nn.Module, source: nn.Module) -> None:
    """A denoiser may drop some of its source's residual blocks, and may gain or drop a remover."""
    if isinstance(network, WithRemover) and isinstance(source, WithRemover):
        _take_weights(network.remover, source.remover)
    ours, theirs = (each.denoising if isinstance(each, WithRemover) else each for each in (network, source))
    wanted, stored = ours.state_dict(), theirs.state_dict()
    if any(name not in stored or stored[name].shape != weight.shape for name, weight in wanted.items()):
        raise UnperturbError("it has fewer blocks than this run, or a remover of other widths")
    ours.load_state_dict({name: stored[name] for name in wanted})


class MixedPrecision(nn.Module):
    """The fast path for training: float32 weights, multiplied in `dtype` and channels-last."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self._dtype = network, dtype

    def forward(self, x: Tensor, *conditions: Any) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16) if self._dtype == torch.bfloat16 else Winograd():
            return self.network(x.to(self._dtype, memory_format=torch.channels_last), *conditions).float()


def training_attack(
    loss: Callable[[Tensor], Tensor], images: Tensor, threat: Threat, steps: int, key: Key
) -> Tensor:
    """A few long steps from a random start. One step is the attack of Wong et al. 2020."""
    update = ProjectedUpdate(threat, images, threat.per_pixel(images[0].numel()) * min(1.25, 2.5 / steps))
    return ascend(threat.random_point(images, key), gradient_of(lambda x, _key: loss(x)), update, steps, key)
