"""The one purification loop."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.choices import is_ours
from unperturb._util.tensors import at_least_float32, check_images, device_of
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify.denoisers import Abilities, Denoiser, adapted_sigma, per_image, without_attack
from unperturb.purify.noise import exposure
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.recompute import Chain, Tensors
from unperturb.purify.rounds import ConstantNoise, Round, shortened
from unperturb.purify.solvers import (
    Step,
)
from unperturb.purify.tiling import Tiled
from unperturb.runtime.modules import with_attributes
from unperturb.runtime.precision import Frozen, float_twin, input_dtype


class Purifier(Preprocessor):
    """Runs `rounds` one after another. Gradients are exact, in memory that is bounded but for one image a step.

    Args:
        denoiser: Any `(x, sigma) -> estimate`. If it has `channels`, grey images are widened to that
            many before noise is added, and averaged back at the end. If it has a `remover`, that is
            `x -> estimated attack`, and any `remover_limit` is `x -> the most grey levels to subtract`. An adaptive
            round also needs `sigma_factors`, which is `x -> two factors`.
        rounds: What a recipe returns.
    """

    random = True
    rounds: tuple[Round, ...]
    exposure = staticmethod(exposure)  # a part of a picture is given that of the whole
    _secant = False

    def __init__(self, denoiser: Denoiser, rounds: Sequence[Round]) -> None:
        super().__init__()
        if not (isinstance(rounds, Sequence) and rounds and all(isinstance(r, Round) for r in rounds)):
            raise UnperturbError(f"a purifier needs a list of one or more Rounds, not {rounds!r}")
        if any(each.remover or each.adaptive for each in rounds) and Abilities.of(denoiser).remover is None:
            raise UnperturbError("this denoiser has no remover: use one that has, such as default")
        if any(each.adaptive for each in rounds) and Abilities.of(denoiser).sigma_factors is None:
            raise UnperturbError("adaptive needs a denoiser with sigma_factors, such as default")
        self.denoiser = denoiser
        self.rounds = tuple(rounds)
        # So that `.to()` reaches a guide's own network.
        held = (
            value for each in rounds for guide in each.guides for value in getattr(guide, "__dict__", {}).values()
        )
        self.guide_models = nn.ModuleList(dict.fromkeys(value for value in held if isinstance(value, nn.Module)))

    @property
    def sigma(self) -> float:
        """The highest noise level added, for pixels in [-1, 1], before any adaptive or photo factor."""
        return max(round_.sigmas[0] for round_ in self.rounds)

    @property
    def calls(self) -> int:
        """Denoiser calls for one image. A solver states its calls a step as `calls`; the last step has one."""
        return sum(
            round_.copies * ((len(round_.sigmas) - 2) * getattr(round_.solver, "calls", 1) + 1)
            for round_ in self.rounds
        )

    @property
    def abilities(self) -> Abilities:
        return Abilities.of(self.denoiser)

    @property
    def network(self) -> Any:
        return self.denoiser.denoiser if isinstance(self.denoiser, Tiled) else self.denoiser

    @property
    def _has_users_denoiser(self) -> bool:
        """It is given copies and its results are copied, since it may work in place or reuse a buffer."""
        return not (is_ours(self.denoiser) and is_ours(inspect.unwrap(self.network)))

    @property
    def runs_users_code(self) -> bool:
        parts = [part for each in self.rounds for part in (each.noise, each.solver, *each.guides)]
        held = [value for part in parts for value in getattr(part, "__dict__", {}).values() if callable(value)]
        return not all(map(is_ours, [self, self.denoiser, self.network, *parts, *held]))

    def for_size(self, height: int, width: int) -> "Purifier":
        if all(each.photo_factor == 1 for each in self.rounds):
            return self
        return with_attributes(self, rounds=tuple(each.for_size(height, width) for each in self.rounds))

    def tile_calls(self, shape: Sequence[int]) -> int:
        if side := self.rounds[0].resize:
            shape = (shape[0], side, side)
        return self.calls * self.abilities.tile_count(*shape)

    def one_call(self) -> "Purifier":
        return Purifier(self.denoiser, [replace(self.rounds[0], sigmas=(0.3, 0), copies=1)])

    def surrogate(self, steps: int, *, own: bool) -> "Purifier":
        if type(self) is not Purifier:  # a subclass may do more than its rounds say
            return self
        short = Purifier(self.denoiser, shortened(self.rounds, steps, own=own))
        differs = short.calls < self.calls or any(isinstance(each.noise, ConstantNoise) for each in short.rounds)
        return short if differs else self

    def unmasked(self) -> "Purifier":
        """It gives the same images, and a gradient that the remover's limit does not cut off."""
        is_limited = any(each.remover for each in self.rounds) and self.abilities.remover_limit is not None
        return with_attributes(self, _secant=True) if is_limited else self

    def describe(self) -> dict[str, Any]:
        frozen = next((part for part in self.modules() if isinstance(part, Frozen)), None)
        precision = {"precision": frozen.precision} if frozen else {}
        return {"sigma": round(self.sigma, 9), "calls": self.calls, **precision}

    def weighted_parts(self) -> dict[str, Any]:
        guides = {"guide_weights": self.guide_models} if self.guide_models else {}
        return guides | {"weights": self.denoiser if isinstance(self.denoiser, nn.Module) else self}

    def extra_repr(self) -> str:
        return f"sigma={self.sigma:.4g}, calls={self.calls}"

    def correction(self, images: Tensor) -> Tensor | None:
        """The attack that the denoiser's remover finds in images in [0, 1], in those units. None without one."""
        if (remover := self.abilities.remover) is None:
            return None
        check_images(images)
        return (remover(2 * at_least_float32(images) - 1) / 2).to(images)

    def forward(self, images: Tensor, key: Key | None = None, *, correction: Tensor | None = None) -> Tensor:
        """Purify a float NCHW batch in [0, 1]. Without a key, each call draws fresh noise.

        A caller that already has `correction(images)` may pass it, which saves running the remover again.
        """
        check_images(images)
        if key is None:
            key = Key()
        elif not isinstance(key, Key):
            raise UnperturbError(f"key must be an unperturb.Key, such as Key(0), not {key!r}")
        if images.shape[0] == 0:
            return images.clone()
        grey = images.shape[1] == 1
        image = at_least_float32(images).to(device_of(self)).contiguous()
        if grey:
            image = image.expand(-1, self.abilities.channels, -1, -1)

        if side := self.rounds[0].resize:
            image, correction = functional.interpolate(image, (side, side), mode="bilinear"), None
        # A gradient is exact only if the steps that it recomputes in floats were also taken in floats.
        x, runner = None, float_twin(self) if image.requires_grad and torch.is_grad_enabled() else self
        steps = sum(each.copies * (len(each.sigmas) - 1) for each in self.rounds)
        chain = Chain(steps, global_noise=self.runs_users_code)
        for number, round_ in enumerate(each.for_size(*image.shape[2:]) for each in self.rounds):
            known = None if number else correction
            x = runner._round(
                chain, round_, key.fold(number), x, image, known, is_last=number == len(self.rounds) - 1
            )
        assert x is not None
        if side:
            x = functional.interpolate(x, images.shape[2:], mode="bilinear")

        if not torch.compiler.is_exporting() and not all(bound.isfinite() for bound in x.detach().aminmax()):
            raise UnperturbError("purification gave NaN or infinity: check the denoiser and its precision")
        if grey:
            x = x.mean(1, keepdim=True)
        return (x + 1).div_(2).clamp(0, 1).to(images)

    def _round(
        self,
        chain: Chain,
        round_: Round,
        key: Key,
        start: Tensor | None,
        image: Tensor,
        correction: Tensor | None,
        *,
        is_last: bool,
    ) -> Tensor:
        """The first round has no `start`: it is made from `image` as needed, which saves a photo's memory."""
        total, levels, light = None, None, None
        if round_.remover or self.adapts(round_, image):
            start, levels = self._removed(round_, (2 * image).sub_(1) if start is None else start, correction)
        if round_.by_exposure:  # after the remover, which looks for an attack of a size in grey levels
            light = self.exposure(image)
            image, start = image / light, None if start is None else (start + 1) / light - 1
        for copy in range(round_.copies):
            pair_key = key if copy < 2 else key.fold("pair").fold(copy // 2)
            add_noise = partial(self._add_noise, round_, levels, pair_key.fold("noise"), (-1) ** copy)
            (x,) = chain(add_noise, (2 * image).sub_(1) if start is None else start, cheap=True)
            if copy == round_.copies - 1:
                start = None
            steps_key = key.fold("copy").fold(copy) if copy else key
            memories = [x.new_empty(0) for _ in round_.guides]
            for index in range(len(round_.sigmas) - 1):
                step = partial(self._step, round_, levels, index, steps_key.fold(index))
                # The last step's activations are the first to be needed, so recomputing them saves nothing.
                keep = is_last and copy == round_.copies - 1 and round_.sigmas[index + 1] == 0
                x, *memories = step(x, image, *memories) if keep else chain(step, x, image, *memories)
            total = x if total is None else torch.lerp(total, x, 1 / (copy + 1))
            del x
        assert total is not None
        return total if light is None else torch.addcmul(light - 1, total, light)

    def adapts(self, round_: Round, images: Tensor) -> bool:
        """Whether the remover has a say in the noise of such images."""
        factors = self.abilities.sigma_factors
        return round_.adaptive and factors is not None and factors(images) != (1, 1)

    def _removed(self, round_: Round, x: Tensor, correction: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`x` less its attack and, if the round is adaptive, the sigma of each image."""
        _, remover, limit, factors, _ = self.abilities
        assert remover is not None
        attack = (
            remover(x.clone() if self._has_users_denoiser else x) if correction is None else 2 * correction.to(x)
        )
        levels = adapted_sigma(round_.sigmas[0], factors(attack), attack) if factors and round_.adaptive else None
        if round_.remover:
            x = without_attack(x, attack, round_.remover, limit(x) if limit else None, secant=self._secant)
        return x, levels

    def _add_noise(self, round_: Round, levels: Tensor | None, key: Key, sign: int, x: Tensor) -> Tensors:
        if levels is None:
            return (x.add(round_.noise(x, key), alpha=sign * round_.sigmas[0]),)
        return (x.addcmul(round_.noise(x, key), per_image(sign * levels, x)),)

    def _step(
        self,
        round_: Round,
        levels: Tensor | None,
        index: int,
        key: Key,
        x: Tensor,
        image: Tensor,
        *memories: Tensor,
    ) -> Tensors:
        """The next state, and each guide's next memory. An empty one stands for none."""
        sigma, sigma_next = round_.sigmas[index : index + 2]
        step = Step(
            x=x,
            estimate=self._denoise(x, sigma if levels is None else levels),
            sigma=sigma,
            sigma_next=sigma_next,
            image=image,
            denoiser=self._denoise,
            key=key.fold("solver"),
            index=index,
        )
        # In this order a step holds at most five copies of a photo.
        guided = [
            guide(replace(step, key=key.fold(number), memory=memory if memory.numel() else None))
            for number, (guide, memory) in enumerate(zip(round_.guides, memories, strict=True))
        ]
        x = round_.solver(step)
        del step
        pairs = [each if isinstance(each, tuple) else (each, x.new_empty(0)) for each in guided]
        return sum((displacement for displacement, _ in pairs), start=x), *(memory for _, memory in pairs)

    def _denoise(self, x: Tensor, sigma: Any) -> Tensor:
        copy = self._has_users_denoiser
        estimate = self.denoiser(x.to(input_dtype(self.denoiser) or x.dtype, copy=copy), sigma)
        if not isinstance(estimate, Tensor) or estimate.shape != x.shape:
            found = tuple(estimate.shape) if isinstance(estimate, Tensor) else type(estimate).__name__
            raise UnperturbError(f"the denoiser must return a tensor of shape {tuple(x.shape)}, not {found}")
        return estimate.to(x.dtype, copy=copy)
