"""What tells one model or function from another, so that a stored result is reused only if it would be the same."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import json
import random
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unperturb._util.folders import same_answer, same_gradient
from unperturb._util.tensors import at_least_float32
from unperturb.errors import UnperturbError, foreign_code, is_out_of_memory
from unperturb.keys import Key


def short_hash(data: Any, digits: int = 16) -> str:
    """Of a text, or of anything else as JSON."""
    text = data if isinstance(data, str) else json.dumps(data, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def image_fingerprint(image: Tensor) -> str:
    return hashlib.sha256(image.contiguous().numpy().tobytes()).hexdigest()[:16]


def digest(values: Iterable[Any], *, widened: bool = False) -> str:
    """Of tensors, on any device and in any layout. With `widened`, half precision counts as its float32."""
    total = hashlib.sha256()
    for tensor in _dense_tensors(values):
        tensor = at_least_float32(tensor) if widened and tensor.is_floating_point() else tensor
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel() and not tensor.is_meta:
            flat = tensor.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()


def _dense_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """A quantised layer keeps its weights in a tuple, and a module's extra state may be a dict."""
    for value in values:
        if isinstance(value, Tensor):
            yield value.dequantize() if value.is_quantized else value.detach().to_dense()
        elif isinstance(value, list | tuple | dict):
            yield from _dense_tensors(value.values() if isinstance(value, dict) else value)


# A model's fingerprint: what must be unchanged for a stored result to be reused.
#
# A module can take part through two optional methods. `fingerprint_settings()` returns the plain data, beside its
# weights, that decides its output. `fingerprint_weights()` returns a hash that stands for every tensor inside it.


def fingerprint(module: nn.Module) -> str:
    """16 hex digits that cover the module's weights, and the settings of each of our models inside it.

    They do not depend on the device, on the names of classes or attributes, or on the precision that one of our
    models was loaded in. A user's own weights are covered bit for bit.
    """
    settings, hashes = [], []
    covered: tuple[str, ...] = ()
    # Methods are looked up on the class, since wrappers such as torch.compile's forward attributes.
    for name, part in module.named_modules(remove_duplicate=False):
        if hasattr(type(part), "fingerprint_settings"):
            settings.append(_plain(part.fingerprint_settings()))
        prefix = f"{name}." if name else ""
        if hasattr(type(part), "fingerprint_weights") and not prefix.startswith(covered):
            hashes.append(part.fingerprint_weights())
            covered += (prefix,)
    # A state dict leaves out some buffers, and users often keep their normalisation in those.
    tensors = dict(module.state_dict()) | dict(module.named_buffers())
    hashes.append(digest(value for name, value in tensors.items() if not name.startswith(covered)))
    return short_hash([settings, hashes])


def _plain(value: Any) -> Any:
    """Settings as JSON. Numbers keep 10 digits, since the last bits of a power or a logarithm vary by machine."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return _plain(value.tolist())
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float):
        return f"{value:.10g}" if isinstance(value, float) else str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, Iterable):
        return [_plain(each) for each in value]
    raise TypeError(f"fingerprint_settings must return plain data, not {type(value).__name__}")


def as_data(part: Any) -> Any:
    """A method's rounds, with the names of their parts' classes. A guide's network has its own fingerprint."""
    if dataclasses.is_dataclass(part):
        # The first is in the sigmas, and stored results have no word for the second where it is off.
        unsaid = {"photo_factor"} if getattr(part, "by_exposure", False) else {"photo_factor", "by_exposure"}
        names = (field.name for field in dataclasses.fields(part) if field.name not in unsaid)
        return [type(part).__name__, {name: as_data(getattr(part, name)) for name in names}]
    if isinstance(part, list | tuple):
        return list(map(as_data, part))
    if isinstance(part, nn.Module):
        return None
    return f"{part:.10g}" if type(part) in (int, float) else part


# What tells one function of the user's from another without running it.


_DEEPEST = 6
_BOOKKEEPING = {"_abc_impl", "_is_protocol", *(name for name in vars(nn.Module()) if name.startswith("_"))}
_Plain = bool | int | float | str | bytes | np.generic | None


def code_digest(function: Any) -> str:
    """Covers its source, and the data and functions that it refers to. Another module's code counts by name."""
    inner = function.func if isinstance(function, functools.partial) else function
    parts = _parts(function, getattr(inner, "__module__", None), _DEEPEST)
    return short_hash(repr(list(parts)))


def _parts(value: Any, home: str | None, depth: int) -> Iterator[str]:
    if isinstance(value, _Plain):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist())
    elif isinstance(value, Tensor | nn.Module):
        yield digest([value] if isinstance(value, Tensor) else value.state_dict().values())
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
    for each in _contents(value, home) if depth else ():
        yield from _parts(each, home, depth - 1)


def _contents(value: Any, home: str | None) -> list[Any]:
    if isinstance(value, Mapping):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted((each for each in value if isinstance(each, _Plain)), key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    state = {name: each for name, each in getattr(value, "__dict__", {}).items() if _is_state(name)}
    if getattr(value, "__module__", None) != home:  # such as a library's attack, made with the user's settings
        is_code = inspect.ismodule(value) or inspect.isclass(value)
        return [] if is_code else [pair for pair in state.items() if isinstance(pair[1], _Plain)]
    if inspect.isfunction(value):
        named = {name: value.__globals__[name] for name in _names(value.__code__) & value.__globals__.keys()}
        referred = sorted({**named, **inspect.getclosurevars(value).nonlocals}.items())
        return [_source(value), value.__defaults__, value.__kwdefaults__, *referred]
    kind = value if inspect.isclass(value) else type(value)
    classes = [vars(each) for each in kind.__mro__ if each.__module__ == home]
    members = [(name, member) for each in classes for name, member in each.items()]
    state |= {name: getattr(value, name, None) for name, member in members if inspect.ismemberdescriptor(member)}
    return [state, *(member for _, member in members if inspect.isfunction(member))]


def _is_state(name: str) -> bool:
    """Private attributes count too, but not those that Python and torch keep for themselves."""
    return not name.startswith("__") and name not in _BOOKKEEPING


def _names(code: CodeType) -> set[str]:
    """The globals that it reads, also in the functions and comprehensions inside it."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*map(_names, filter(inspect.iscode, code.co_consts)))


def _source(function: Any) -> Any:
    """Bytecode differs between versions of Python, so it is only for a function that has no source of its own."""
    with suppress(OSError):
        if function.__name__ != "<lambda>":
            return textwrap.dedent(inspect.getsource(function))
    return function.__code__


# What a model answers, for code of which weights and settings say too little.


_NUMBERS = 16
_NOISE = 0.1


class Probe(NamedTuple):
    """A few numbers from a pass forward and a pass backward. None where unseeded noise changes them."""

    answer: list[float] | None
    gradient: list[float] | None


def name_of(given: Any) -> str:
    """A spec as it was given, or else the name of a function or of an object's class."""
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        return str(given)
    inner = inspect.unwrap(given)
    return getattr(inner, "__qualname__", type(inner).__qualname__)


def probe(model: Callable[[Tensor, Key], Tensor], image: Tensor, *, backward: bool) -> Probe:
    """On the image and on a noisy copy of it."""
    images = torch.cat([image, (image + _NOISE * Key(0).normal(image)).clamp(0, 1)])
    for seeded in (nullcontext, _other_generators_seeded):
        passes = []
        for _ in range(2):
            with seeded():
                passes.append(_one_pass(model, images, backward))
        (answer, gradient), again = passes
        if same_answer(answer, again[0]):
            return Probe(answer, gradient if backward and same_gradient(gradient, again[1]) else None)
    return Probe(None, None)


def _one_pass(
    model: Callable[[Tensor, Key], Tensor], images: Tensor, backward: bool
) -> tuple[list[float], list[float]]:
    """A model without a gradient gives an empty list for it."""
    try:
        with torch.set_grad_enabled(backward):
            x = images.clone().requires_grad_(backward)
            outputs = model(x, Key(0))
            if not outputs.requires_grad or not backward:
                return _sketch(outputs), []
            with foreign_code():
                (gradient,) = torch.autograd.grad(outputs, x, Key(0).normal(outputs))
    except UnperturbError as error:
        if not backward or is_out_of_memory(error):
            raise
        return _one_pass(model, images, backward=False)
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
