"""Calling a module that may know nothing of keys or of batched draws, and finding out how it uses noise."""

import inspect

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.keys import Key, global_noise


def call(module: nn.Module, images: Tensor, key: Key) -> Tensor:
    try:
        with global_noise(key, images.device):
            output = module(images, key=key) if _takes_key(module) else module(images)
    except RuntimeError as error:
        if images.requires_grad and "numpy()" in str(error):
            raise UnperturbError(
                f"{type(module).__name__} leaves torch, so it has no gradient. Use the attacks bpda-eot, "
                "pgd-transfer, square and spsa"
            ) from error
        raise
    if not isinstance(output, Tensor):
        raise UnperturbError(f"{type(module).__name__} must return a tensor, not {type(output).__name__}")
    return output.to(images.device)


def is_random(module: nn.Module, image: Tensor) -> bool:
    """Noise that seldom changes the output still shows as a key taken, or as the generator's state moving."""
    if _takes_key(module) or not torch.equal(call(module, image, Key(0)), call(module, image, Key(1))):
        return True
    return _state_after(module, image) != _state_after(nn.Identity(), image)


def with_independent_rows(module: nn.Module, image: Tensor) -> nn.Module:
    """torchvision's transforms, for one, draw once for a whole batch, which would make all its draws the same."""
    if _takes_key(module) or not is_random(module, image):
        return module
    pair = image.repeat(2, 1, 1, 1)
    alike = all(torch.equal(*call(module, pair, Key(seed))) for seed in range(3))
    untouched = _state_after(nn.Identity(), image)
    # Rows can be alike by chance, but a module that draws for each row uses more numbers on two.
    shared = alike and _state_after(module, pair) in (untouched, _state_after(module, image))
    return _RowByRow(module) if shared else module


class _RowByRow(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor, key: Key) -> Tensor:
        rows = zip(images.split(1), key.ids or range(len(images)), strict=True)
        return torch.cat([call(self.module, row, Key(key.seed, [row_id], key.path)) for row, row_id in rows])


def _state_after(module: nn.Module, images: Tensor) -> list[list[int]]:
    with global_noise(Key(0), images.device) as generators:
        module(images)
        return [generator.get_state().tolist() for generator in generators]


def _takes_key(module: nn.Module) -> bool:
    inner = getattr(module, "__wrapped__", module)
    return not isinstance(inner, torch.jit.ScriptModule) and "key" in inspect.signature(inner.forward).parameters
