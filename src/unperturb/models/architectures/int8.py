"""The precision int8, for the denoisers and removers that `train` makes. It needs no data and stores nothing."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from unperturb._util.errors import UnperturbError
from unperturb._util.notices import warn
from unperturb.diffusion.denoisers import Preconditioned, per_image
from unperturb.models.architectures.int8_unet import can_quantise, quantised
from unperturb.models.architectures.precision import Frozen, has_int8
from unperturb.models.architectures.remover import Remover
from unperturb.models.architectures.replacing import with_attributes, with_parts

_USUAL_SIGMA = 0.25
_SIGMA_FACTORS = (1, 1, 1, 1, 1 / 3, 3)
_SIDE = 48
_ATTACK = 2 * 8 / 255


class Int8(Frozen):
    """Runs in int8, except where a gradient is wanted: rounding has none, so those calls run in float32.

    It keeps the float weights, and quantises them on first use and again if they change. After a cast, or a move
    to a GPU, it is an ordinary `Frozen`.
    """

    def __init__(self, network: nn.Module, example: Sequence[Tensor]) -> None:
        """`example` holds arguments for the network, which set the range of each of its activations."""
        super().__init__(network, torch.float32, torch.device("cpu"), channels_last=True)
        self._example, self._is_twin = example, False
        self._made: dict[tuple[Any, ...], nn.Module] = {}

    @property
    def precision(self) -> str:
        possible = self._like.is_cpu and self.dtype == torch.float32 and has_int8()
        return "int8" if possible and not self._is_twin else super().precision

    def float_twin(self) -> Frozen:
        return with_attributes(self, _is_twin=True) if self.precision == "int8" else self

    def quantised(self) -> nn.Module:
        state = tuple((each.data_ptr(), each.is_inference() or each._version) for each in self.network.parameters())
        if (network := self._made.get(state)) is None:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                network = quantised(self.network, self._example)
            self._made = {state: network}
        return network

    def forward(self, x: Tensor, *conditions: Any) -> Any:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if traced or self._needs_floats(x):
            return super().forward(x, *conditions)
        network, images = self.quantised(), x.to(self._like)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if not conditions:
                return network(images).to(x)
            # One time a call. A matrix product's last bits depend on its rows, and rounding would magnify that.
            times, counts = conditions[0].to(self._like).unique_consecutive(return_counts=True)
            parts = [*map(network, images.split(counts.tolist()), times.split(1))]
            return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(x)

    def _needs_floats(self, x: Tensor) -> bool:
        if self.precision != "int8" or len(x) == 0 or forward_ad.unpack_dual(x).tangent is not None:
            return True
        return torch.is_grad_enabled() and any(each.requires_grad for each in (x, *self.network.parameters()))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_made": {}}  # oneDNN's weights can be neither copied nor pickled


def in_int8(model: nn.Module) -> nn.Module:
    """`model` with its trained denoisers and removers in int8. It shares their weights."""
    sigma = getattr(model, "suited_settings", {}).get("sigma", _USUAL_SIGMA)

    def substitute(part: nn.Module) -> nn.Module | None:
        if _is_float(part) and isinstance(part.network, Remover):
            return Int8(_in_float32(part), [_attacked(_scenes(part.network.unet.head.out_channels // 4))])
        if isinstance(part, Preconditioned) and _is_float(part.network) and can_quantise(part.network):
            return with_attributes(part, network=Int8(_in_float32(part.network), _noisy(part, sigma)))
        return None

    changed = with_parts(model, substitute)
    if not any(isinstance(part, Int8) for part in changed.modules()):
        warn("int8 is for the bundled denoisers and those from `unperturb train`, so this model runs in float32")
    return changed


def with_rounding_laid_out(model: Any) -> Any:
    """For a trace, which otherwise sees float32: each int8 network as the layers that it runs."""

    def substitute(part: nn.Module) -> nn.Module | None:
        return part.quantised() if isinstance(part, Int8) and part.precision == "int8" else None

    return with_parts(model, substitute) if isinstance(model, nn.Module) else model


def _is_float(part: nn.Module) -> TypeGuard[Frozen]:
    return isinstance(part, Frozen) and part.precision != "int8"


def _in_float32(frozen: Frozen) -> nn.Module:
    if frozen.dtype != torch.float32 or not frozen._like.is_cpu:
        raise UnperturbError("int8 is made from float32 on a CPU: load the denoiser so, or give its spec")
    return frozen.network


def _noisy(denoiser: Preconditioned, sigma: float) -> list[Tensor]:
    """What the denoiser's network is given around this noise level."""
    *_, head = (part for part in denoiser.modules() if isinstance(part, nn.Conv2d))
    clean, levels = _scenes(head.out_channels // 4), sigma * torch.tensor(_SIGMA_FACTORS, dtype=torch.float64)
    _, _, c_in, time = denoiser.scalings(levels)
    return [per_image(c_in, clean) * (clean + per_image(levels, clean) * _normal(1, *clean.shape)), time.float()]


def _attacked(images: Tensor) -> Tensor:
    """Every other image gets signs as large as a strong attack, in blocks of two pixels or in single ones."""
    signs = _normal(2, *images.shape).sign()
    signs[::4] = functional.interpolate(signs[::4, :, ::2, ::2], scale_factor=2.0)
    signs[1::2] = 0
    return (images + _ATTACK * signs).clamp(-1, 1)


def _scenes(channels: int) -> Tensor:
    """Images in [-1, 1] of discs that hide one another: edges of every direction, contrast and scale."""
    count, discs = len(_SIGMA_FACTORS), 96
    draws = _normal(0, count, discs, 4 + channels)
    centres = _SIDE * torch.special.ndtr(draws[..., :2, None, None])
    radii = _SIDE / 2 * torch.arange(1, discs + 1)[:, None, None] ** -0.75  # the small ones come last, on top
    colours = (0.6 * draws[..., 3:4] + 0.3 * draws[..., 4:]).clamp(-1, 1)
    places = torch.arange(_SIDE)
    inside = (places[:, None] - centres[:, :, 0]) ** 2 + (places - centres[:, :, 1]) ** 2 < radii**2
    topmost = (inside * torch.arange(discs)[:, None, None]).amax(1)
    return colours[torch.arange(count)[:, None, None], topmost].permute(0, 3, 1, 2).contiguous()


def _normal(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
