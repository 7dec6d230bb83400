"""The precision int8, for our own networks and diffusers' UNets. It needs no data and stores nothing."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from unperturb.errors import UnperturbError, warn
from unperturb.models.architectures.int8_layers import Int8Levels, Int8UNet, Ranges, kernels_work
from unperturb.models.architectures.unet import LightDenoiser, Remover, UNet
from unperturb.purify.denoisers import Preconditioned, per_image
from unperturb.purify.tiling import Tiled, Windowed
from unperturb.runtime.modules import with_attributes, with_parts
from unperturb.runtime.precision import Frozen, has_int8

# The noise in the examples: multiples of a denoiser's own sigma or, without one, the levels of several steps.
# Activations grow as the noise falls, and would be clipped in the last steps without the low levels.
_SIGMA_FACTORS = (1, 1, 1, 1, 1 / 3, 3)
_SIGMAS = (0.25, 0.125, 0.05, 0.02, 0.05, 0.5)
_SIDE = 48
_ATTACK = 2 * 8 / 255


class Int8(Frozen):
    """Runs in int8, except where a gradient is wanted: rounding has none, so those calls go to its float twin.

    It keeps the float32 weights, and quantises them on first use and again if they change. After a cast, or a move
    to a GPU, it is an ordinary `Frozen`.

    Args:
        network: In float32.
        example: Arguments for the network, which set the range of each of its activations.
        twin_dtype: The precision of its float twin.
    """

    def __init__(self, network: nn.Module, example: Sequence[Tensor], twin_dtype: torch.dtype) -> None:
        super().__init__(network, torch.float32, torch.device("cpu"), channels_last=True)
        self._example, self._twin_dtype, self._is_twin = example, twin_dtype, False
        self._made: dict[str, tuple[Any, Any]] = {}

    @property
    def precision(self) -> str:
        possible = self._like.is_cpu and self.dtype == torch.float32 and has_int8()
        return "int8" if possible and not self._is_twin else super().precision

    def float_twin(self) -> Frozen:
        if self.precision != "int8":
            return self
        if self._twin_dtype == torch.float32 or self._is_trained() or _is_transformed():
            return with_attributes(self, _is_twin=True)
        return self._copy_as("twin", lambda network: Frozen(network, self._twin_dtype, self._like.device))

    def quantised(self) -> nn.Module:
        return self._copy_as("int8", lambda network: _quantised(network, self._example))

    def _copy_as(self, name: str, make: Callable[[nn.Module], nn.Module]) -> Any:
        state = [(each.data_ptr(), each.is_inference() or each._version) for each in self.network.parameters()]
        made_from, made = self._made.get(name, (None, None))
        if made_from != state:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                made = make(copy.deepcopy(self.network))
            self._made[name] = state, made
        return made

    def forward(self, x: Tensor, *conditions: Any) -> Any:
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed()  # type: ignore[attr-defined]
        if traced or self.precision != "int8" or len(x) == 0 or forward_ad.unpack_dual(x).tangent is not None:
            return super().forward(x, *conditions)
        if torch.is_grad_enabled() and (x.requires_grad or self._is_trained()):
            return self.float_twin()(x, *conditions)
        network, images = self.quantised(), x.to(self._like)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if not conditions:
                return network(images).to(x)
            # One time a call. A matrix product's last bits depend on its rows, and rounding would magnify that.
            times, which = conditions[0].to(self._like).unique(return_inverse=True)
            if len(times) == 1:
                return network(images, times).to(x)
            parts = [network(images[which == number], time) for number, time in enumerate(times.split(1))]
            return torch.cat(parts)[which.argsort(stable=True).argsort()].to(x)

    def _is_trained(self) -> bool:
        return any(each.requires_grad for each in self.network.parameters())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_made": {}}  # oneDNN's weights can be neither copied nor pickled


def _is_transformed() -> bool:
    """Inside a transform of `torch.func`, no module can be made."""
    return torch._C._are_functorch_transforms_active()


def _quantised(network: nn.Module, example: Sequence[Tensor]) -> nn.Module:
    """With its U-Nets on grids that hold what the arguments in `example` bring about."""
    ranges = Ranges(network, example)

    def substitute(part: Any) -> nn.Module | None:
        if isinstance(part, LightDenoiser | Remover):
            levels = Int8Levels(part.unet, ranges, shifted=isinstance(part, LightDenoiser))
            return with_attributes(part, unet=levels)
        if isinstance(part, UNet):
            return Int8UNet(part, ranges)
        if not _has_int8_form(part):
            return None
        from unperturb.models.architectures.diffusers_unet import int8_diffusers_unet

        return int8_diffusers_unet(part, ranges)

    return with_parts(network, substitute)


def _has_int8_form(network: nn.Module) -> bool:
    # diffusers' class is told by its name, since that library takes seconds to import.
    return isinstance(network, LightDenoiser | Remover | UNet) or type(network).__name__ == "UNet2DModel"


def in_int8(model: nn.Module, twin_dtype: torch.dtype = torch.float32, sigma: float | None = None) -> nn.Module:
    """`model` with its denoisers and removers in int8. It shares their weights. `sigma` replaces its own."""
    sigma = sigma or getattr(model, "suited_settings", {}).get("sigma")
    sigmas = _SIGMAS if sigma is None else [sigma * factor for factor in _SIGMA_FACTORS]
    shapes = {
        part.denoiser: (part.channels, *((_SIDE, _SIDE) if isinstance(part, Windowed) else part.size))
        for part in model.modules()
        if isinstance(part, Tiled)
    }

    def substitute(part: Any) -> nn.Module | None:
        frozen = getattr(part, "network", None) if part in shapes else None
        if not isinstance(frozen, Frozen) or frozen.precision == "int8":
            return None
        if not any(map(_has_int8_form, frozen.modules())):
            return None
        if frozen.dtype != torch.float32 or not frozen._like.is_cpu:
            raise UnperturbError("int8 is made from float32 on a CPU: load the denoiser so, or give its spec")
        if not kernels_work():
            raise UnperturbError(f"int8 does not work with torch {torch.__version__}: choose another precision")
        clean = _scenes(*shapes[part])
        example = [_attacked(clean)] if isinstance(frozen.network, Remover) else _noisy(clean, part, sigmas)
        return with_attributes(part, network=Int8(frozen.network, example, twin_dtype))

    changed = with_parts(model, substitute)
    if not any(isinstance(part, Int8) for part in changed.modules()):
        warn("int8 is for diffusers' UNets and for our own denoisers, so this model runs in float32")
    return changed


def with_rounding_laid_out(model: Any) -> Any:
    """For a trace, which otherwise sees float32: each int8 network as the layers that it runs."""

    def substitute(part: nn.Module) -> nn.Module | None:
        return part.quantised() if isinstance(part, Int8) and part.precision == "int8" else None

    return with_parts(model, substitute) if isinstance(model, nn.Module) else model


def _noisy(clean: Tensor, denoiser: Preconditioned, sigmas: Sequence[float]) -> list[Tensor]:
    """What the denoiser's network is given at these noise levels."""
    levels, given = torch.tensor(sigmas, dtype=torch.float64), []

    def note(x: Tensor, time: Tensor) -> Tensor:
        given.extend([x, time])
        return x

    noisy = clean + per_image(levels, clean) * _normal(1, *clean.shape)
    with_attributes(denoiser, _modules={}, network=note)(noisy, levels)
    return given


def _attacked(images: Tensor) -> Tensor:
    """Every other image gets signs as large as a strong attack, in blocks of two pixels or in single ones."""
    signs = _normal(2, *images.shape).sign()
    signs[::4] = functional.interpolate(signs[::4, :, ::2, ::2], scale_factor=2.0)
    signs[1::2] = 0
    return (images + _ATTACK * signs).clamp(-1, 1)


def _scenes(channels: int, height: int, width: int) -> Tensor:
    """Images in [-1, 1] of discs that hide one another: edges of every direction, contrast and scale."""
    count, discs, side = len(_SIGMA_FACTORS), 96, max(height, width)
    draws = _normal(0, count, discs, 4 + channels)
    centres = side * torch.special.ndtr(draws[..., :2, None, None])
    radii = side / 2 * torch.arange(1, discs + 1)[:, None, None] ** -0.75  # the small ones come last, on top
    colours = (0.6 * draws[..., 3:4] + 0.3 * draws[..., 4:]).clamp(-1, 1)
    places = torch.arange(side)
    inside = (places[:, None] - centres[:, :, 0]) ** 2 + (places - centres[:, :, 1]) ** 2 < radii**2
    topmost = (inside * torch.arange(discs)[:, None, None]).amax(1)[:, :height, :width]
    return colours[torch.arange(count)[:, None, None], topmost].permute(0, 3, 1, 2).contiguous()


def _normal(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
