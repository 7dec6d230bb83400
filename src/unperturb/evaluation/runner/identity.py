"""What tells one run's models from another's, so that a result is reused only if it would be the same."""

import functools
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unperturb.defences.adapter import as_preprocessor
from unperturb.defences.base import Defence
from unperturb.errors import UnperturbError, foreign_code, is_out_of_memory
from unperturb.evaluation.runner.folder import same_answer, same_gradient
from unperturb.evaluation.runner.models import LoadedModels, ModelSpecs
from unperturb.keys import Key

_NUMBERS = 16
_NOISE = 0.1


class Probe(NamedTuple):
    """A few numbers from a pass forward and a pass backward. None where unseeded noise changes them."""

    answer: list[float] | None
    gradient: list[float] | None


def describe_methods(
    specs: ModelSpecs, models: LoadedModels, fingerprint: Callable[[nn.Module], str], size: Sequence[int]
) -> dict[str, dict[str, Any]]:
    """Each method's settings and fingerprints, for the report and for the run folder. `size` is the images'."""
    described, fingerprint = {}, functools.cache(fingerprint)
    for name, method in specs.methods.items():
        entry: dict[str, Any] = {"settings": dict(method.settings), "method": name_of(method.source)}
        if (module := models.modules[name]) is not None:
            preprocessor = as_preprocessor(module)
            purifier = (module.preprocessor if isinstance(module, Defence) else None) or preprocessor
            entry |= purifier.for_size(*size).describe()
            if purifier.rounds and not isinstance(method.source, nn.Module):
                entry["denoiser"] = name_of(method.denoiser_for(purifier.rounds))
            entry |= {key: fingerprint(part) for key, part in preprocessor.weighted_parts().items()}
        described[name] = entry
    return described


def name_of(given: Any) -> str:
    """A spec as it was given, or else the name of a function or of an object's class."""
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        return str(given)
    inner = inspect.unwrap(given)
    return getattr(inner, "__qualname__", type(inner).__qualname__)


def probe(defence: Defence, image: Tensor, *, backward: bool) -> Probe:
    """For the user's own code, of which weights and settings say too little. It also sees a noisy copy."""
    images = torch.cat([image, (image + _NOISE * Key(0).normal(image)).clamp(0, 1)])
    for seeded in (nullcontext, _other_generators_seeded):
        passes = []
        for _ in range(2):
            with seeded():
                passes.append(_one_pass(defence, images, backward))
        (answer, gradient), again = passes
        if same_answer(answer, again[0]):
            return Probe(answer, gradient if backward and same_gradient(gradient, again[1]) else None)
    return Probe(None, None)


def _one_pass(defence: Defence, images: Tensor, backward: bool) -> tuple[list[float], list[float]]:
    """A model without a gradient gives an empty list for it."""
    try:
        with torch.set_grad_enabled(backward):
            x = images.clone().requires_grad_(backward)
            outputs = defence(x, Key(0))
            if not outputs.requires_grad or not backward:
                return _sketch(outputs), []
            with foreign_code():
                (gradient,) = torch.autograd.grad(outputs, x, Key(0).normal(outputs))
    except UnperturbError as error:
        if not backward or is_out_of_memory(error):
            raise
        return _one_pass(defence, images, backward=False)
    return _sketch(outputs), _sketch(gradient.nan_to_num(1, 1, -1))


def _sketch(values: Tensor) -> list[float]:
    """A few random projections, which keep the distance between two tensors of any size."""
    values = values.detach().cpu().double()
    return [float((values * Key(number).fold("sketch").normal(values)).sum()) for number in range(_NUMBERS)]


@contextmanager
def _other_generators_seeded() -> Iterator[None]:
    """Python's and NumPy's, for code that was seen to draw from outside torch. They are put back as they were."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
