"""The one purification loop."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from unperturb.diffusion.solvers import Exponential, Solver
from unperturb.diffusion.step import Denoiser, Step
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.networks.precision import input_dtype
from unperturb.purification.guides import Guide
from unperturb.purification.noises import Noise, WhiteNoise
from unperturb.purification.recompute import Tensors, recomputed
from unperturb.tensors import at_least_float32, check_images, device_of

MOST_COPIES = 1000


@dataclass(frozen=True)
class Round:
    """Add noise of size `sigmas[0]`, then step down through `sigmas` to 0.

    Args:
        sigmas: Falling noise levels that end at 0, for pixels in [-1, 1].
        noise: `(image, key) -> noise` of unit power.
        solver: `(step) -> next state`.
        guides: Each `(step) -> displacement`, added to the next state. One that needs to remember something
            returns `(displacement, memory)`.
        copies: The result is the mean over this many noisy copies. They come in pairs with opposite noise,
            which cancels most of its effect. That also takes away randomness that an attacker would face.
        surrogate_steps: The steps that a surrogate attack takes through this round, if the method prescribes
            them. 0 leaves the round out.
    """

    sigmas: Sequence[float]
    noise: Noise = field(default_factory=WhiteNoise)
    solver: Solver = field(default_factory=Exponential)
    guides: Sequence[Guide] = ()
    copies: int = 1
    surrogate_steps: int | None = None

    def __post_init__(self) -> None:
        sigmas = tuple(float(sigma) for sigma in self.sigmas)
        falling = all(math.inf > high > low for high, low in itertools.pairwise(sigmas))
        if len(sigmas) < 2 or sigmas[-1] != 0 or not falling:
            raise UnperturbError(f"a round's sigmas must fall strictly and end at 0, not {list(sigmas)}")
        if type(self.copies) is not int or not 1 <= self.copies <= MOST_COPIES:
            raise UnperturbError(f"copies must be a whole number from 1 to {MOST_COPIES}, not {self.copies!r}")
        for part in (self.noise, self.solver, *self.guides):
            if isinstance(part, type):
                raise UnperturbError(f"a round takes an instance, {part.__name__}(), not the class")
        object.__setattr__(self, "sigmas", sigmas)
        object.__setattr__(self, "guides", tuple(self.guides))


class Purifier(nn.Module):
    """Runs `rounds` one after another. Gradients are exact, and hold one image for each step.

    Args:
        denoiser: Any `(x, sigma) -> estimate`. If it has `channels`, grey images are widened to that
            many before noise is added, and averaged back at the end.
        rounds: What a recipe returns.
    """

    def __init__(self, denoiser: Denoiser, rounds: Sequence[Round]) -> None:
        super().__init__()
        if not (isinstance(rounds, Sequence) and rounds and all(isinstance(r, Round) for r in rounds)):
            raise UnperturbError(f"a purifier needs a list of one or more Rounds, not {rounds!r}")
        self.denoiser = denoiser
        self.rounds = tuple(rounds)
        # So that `.to()` reaches a guide's own network.
        held = (
            value for each in rounds for guide in each.guides for value in getattr(guide, "__dict__", {}).values()
        )
        self.guide_models = nn.ModuleList(dict.fromkeys(value for value in held if isinstance(value, nn.Module)))

    @property
    def sigma(self) -> float:
        """The highest noise level added, for pixels in [-1, 1]."""
        return max(round_.sigmas[0] for round_ in self.rounds)

    @property
    def calls(self) -> int:
        """Denoiser calls for one image. A solver states its calls a step as `calls`; the last step has one."""
        return sum(
            round_.copies * ((len(round_.sigmas) - 2) * getattr(round_.solver, "calls", 1) + 1)
            for round_ in self.rounds
        )

    def extra_repr(self) -> str:
        return f"sigma={self.sigma:.4g}, calls={self.calls}"

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        """Purify a float NCHW batch in [0, 1]. Without a key, each call draws fresh noise."""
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
            image = image.expand(-1, getattr(self.denoiser, "channels", 1), -1, -1)

        x = None
        for number, round_ in enumerate(self.rounds):
            x = self._round(round_, key.fold(number), x, image, is_last=number == len(self.rounds) - 1)
        assert x is not None

        if not torch.compiler.is_exporting() and not all(bound.isfinite() for bound in x.detach().aminmax()):
            raise UnperturbError("purification gave NaN or infinity: check the denoiser and its precision")
        if grey:
            x = x.mean(1, keepdim=True)
        return (x + 1).div_(2).clamp(0, 1).to(images)

    def _round(self, round_: Round, key: Key, start: Tensor | None, image: Tensor, *, is_last: bool) -> Tensor:
        """The first round has no `start`: it is made from `image` as needed, which saves a photo's memory."""
        total = None
        for copy in range(round_.copies):
            pair_key = key if copy < 2 else key.fold("pair").fold(copy // 2)
            add_noise = partial(self._add_noise, round_, pair_key.fold("noise"), (-1) ** copy)
            (x,) = recomputed(add_noise, (2 * image).sub_(1) if start is None else start)
            steps_key = key.fold("copy").fold(copy) if copy else key
            memories = [x.new_empty(0) for _ in round_.guides]
            for index in range(len(round_.sigmas) - 1):
                step = partial(self._step, round_, index, steps_key.fold(index))
                # The last step's activations are the first to be needed, so recomputing them saves nothing.
                keep = is_last and copy == round_.copies - 1 and round_.sigmas[index + 1] == 0
                x, *memories = step(x, image, *memories) if keep else recomputed(step, x, image, *memories)
            total = x if total is None else torch.lerp(total, x, 1 / (copy + 1))
            del x
        assert total is not None
        return total

    def _add_noise(self, round_: Round, key: Key, sign: int, x: Tensor) -> Tensors:
        return (x.add(round_.noise(x, key), alpha=sign * round_.sigmas[0]),)

    def _step(self, round_: Round, index: int, key: Key, x: Tensor, image: Tensor, *memories: Tensor) -> Tensors:
        """The next state, and each guide's next memory. An empty one stands for none."""
        sigma, sigma_next = round_.sigmas[index : index + 2]
        step = Step(
            x=x,
            estimate=self._denoise(x, sigma),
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

    def _denoise(self, x: Tensor, sigma: float) -> Tensor:
        estimate = self.denoiser(x.to(input_dtype(self.denoiser) or x.dtype), sigma)
        if not isinstance(estimate, Tensor) or estimate.shape != x.shape:
            found = tuple(estimate.shape) if isinstance(estimate, Tensor) else type(estimate).__name__
            raise UnperturbError(f"the denoiser must return a tensor of shape {tuple(x.shape)}, not {found}")
        return estimate.to(x.dtype)
