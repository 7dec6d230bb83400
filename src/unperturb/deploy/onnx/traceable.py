"""The parts of a model as the trace sees them. One that runs at every step is traced once, as a function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from unperturb.defences.adapter import as_preprocessor
from unperturb.defences.defended import Defended
from unperturb.deploy.onnx.fourier import RealArithmetic
from unperturb.deploy.onnx.resizing import resizing
from unperturb.deploy.onnx.tracing import Applied, Shape, define, open_call, open_calls, trace
from unperturb.models.architectures.classifier import Classifier
from unperturb.models.architectures.int8 import with_rounding_laid_out
from unperturb.purify.denoisers import Preconditioned, Scalings
from unperturb.purify.guides import Guide, Recombination
from unperturb.purify.noise import ManiNoise, Noise, Rings
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.tiling import Tiled, Windowed
from unperturb.runtime.modules import with_attributes

_CPU = torch.device("cpu")


class TraceableParts:
    """Makes traceable copies that purify images of `shape`. After the trace, `link` defines their open calls."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._bodies: dict[str, onnx.ModelProto] = {}
        self._guides: list[Recombination] = []
        self._scalings: Callable[[Tensor], Scalings] | None = None

    def preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        """One without rounds is traced as it is."""
        if not preprocessor.rounds:
            return preprocessor
        rounds = [
            replace(each, noise=self._noise(each.noise), guides=[*map(self._guide, each.guides)])
            for each in preprocessor.rounds
        ]
        adapted = next((each.sigmas[0] for each in rounds if each.adaptive), None)
        return Purifier(self._with_remover(with_rounding_laid_out(preprocessor.denoiser), adapted), rounds)

    def defence(self, defence: Defended) -> Defended:
        """Its classifiers are given images of `shape`, and one that takes another size resizes them."""
        parts: dict[str, nn.Module] = {
            name: with_attributes(part, resize=self.resizer(part, self._shape))
            for name, part in defence.named_children()
            if isinstance(part, Classifier)
        }
        return with_attributes(defence, **parts, purifier=self.preprocessor(as_preprocessor(defence.purifier)))

    def resizer(self, classifier: Classifier, given: Shape) -> Callable[[Tensor], Tensor]:
        """`classifier.resize`, for images of the shape `given`."""
        if given[2:] == (size := classifier.preprocessing.size):
            return lambda x: x
        self._bodies[name := f"ResizeAndCrop{len(self._bodies)}"] = resizing(classifier.preprocessing)
        return lambda x: open_call(name, x, shape=(*x.shape[:2], *size))

    def link(self, model: onnx.ModelProto) -> None:
        for number, node in enumerate(open_calls(model, "Denoise")):
            assert self._scalings is not None
            sigma = torch.tensor([node.attribute.pop().f], dtype=torch.float64).clamp_min(1e-8)
            values, name = torch.cat(self._scalings(sigma)).float().numpy(), f"scalings.{number}"
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
            node.input.append(name)
        for name, body in self._bodies.items():
            if open_calls(model, name):
                define(model, name, body)

    @property
    def _size(self) -> tuple[int, int]:
        return int(self._shape[2]), int(self._shape[3])

    def _with_remover(self, denoiser: Any, adapted: float | None) -> Any:
        stand_in: Any = self._denoiser(denoiser) if adapted is None else self._at_two_levels(denoiser, adapted)
        if (remover := getattr(denoiser, "remover", None)) is None:
            return stand_in
        self._bodies["Remove"] = trace(Applied(self._remover(remover), remover), {"x": self._shape}, "attack")
        whole: Any = Applied(stand_in, denoiser)
        whole.remover = lambda x: open_call("Remove", x)
        whole.sigma_factors = getattr(denoiser, "sigma_factors", None)
        whole.remover_limit = getattr(denoiser, "remover_limit", None)
        return whole

    def _at_two_levels(self, denoiser: Any, sigma: float) -> Any:
        """For an adaptive round, whose one call gives each image its own sigma."""
        inner = denoiser.denoiser if isinstance(denoiser, Tiled) else denoiser
        if isinstance(inner, Preconditioned):
            levels = sigma * torch.tensor(sorted(denoiser.sigma_factors(torch.empty(0))), dtype=torch.float64)
            (low, high), middle = torch.stack(inner.scalings(levels)).float().split(1, 1), float(levels.mean())
            inner = with_attributes(inner, scalings=lambda each: Scalings(*torch.where(each > middle, high, low)))
        return self._tiled_like(denoiser, inner)

    def _remover(self, remover: Any) -> Callable[[Tensor], Tensor]:
        if not isinstance(remover, Tiled):
            return remover
        whole = self._tiled_like(remover, remover.denoiser)
        return lambda x: whole(x, 0.0)

    def _denoiser(self, denoiser: Any) -> Any:
        inner = denoiser.denoiser if isinstance(denoiser, Tiled) else denoiser
        if not isinstance(inner, Preconditioned):  # a user's own may do anything with sigma: each call is traced
            return self._tiled_like(denoiser, inner)
        # Sigma reaches the function as its scalings, because some conventions look those up in NumPy.
        given: list[Tensor] = []
        scaled = with_attributes(
            inner, scalings=lambda sigma: Scalings(*given.pop()[:, None].expand(-1, sigma.shape[0]))
        )
        whole = self._tiled_like(denoiser, scaled)

        def denoise(x: Tensor, scalings: Tensor) -> Tensor:
            given.append(scalings)
            return whole(x, 1.0)

        inputs = {"x": self._shape, "scalings": [len(Scalings._fields)]}
        self._bodies["Denoise"], self._scalings = trace(Applied(denoise, whole), inputs, "estimate"), inner.scalings
        return lambda x, sigma: open_call("Denoise", x, sigma=float(sigma))

    def _tiled_like(self, denoiser: Any, inner: Any) -> Any:
        """With a free size, a denoiser that tiles only to bound its memory sees the image whole."""
        if not isinstance(denoiser, Tiled) or (isinstance(denoiser, Windowed) and isinstance(self._shape[2], str)):
            return inner
        covers = denoiser.covers(torch.empty(0, 0, *self._size))
        return with_attributes(denoiser, denoiser=inner, covers=lambda x: covers)

    def _noise(self, noise: Noise) -> Noise:
        if type(noise) is not ManiNoise:
            return noise
        rings = Rings(*self._size, noise.bands, _CPU)
        adapt = _in_real_arithmetic(lambda white, image: noise.adapt(white, image, rings))
        return lambda image, key: adapt(key.normal(image), image)

    def _guide(self, guide: Guide) -> Guide:
        if type(guide) is not Recombination:
            return guide
        if guide not in self._guides:
            self._guides.append(guide)
        if (name := f"Recombine{self._guides.index(guide)}") not in self._bodies:
            disc = guide.disc(*self._size, _CPU)
            body = Applied(_in_real_arithmetic(lambda estimate, image: guide.displacement(estimate, image, disc)))
            self._bodies[name] = trace(body, {"estimate": self._shape, "image": self._shape}, "displacement")
        return lambda step: open_call(name, step.estimate, step.image)


def _in_real_arithmetic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def real(first: Tensor, second: Tensor) -> Tensor:
        with RealArithmetic():
            return function(first, second)

    return real
