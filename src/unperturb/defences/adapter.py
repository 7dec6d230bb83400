"""Calls a model that may know nothing of keys, of batched draws, or of what attacks expect of it."""

import inspect
import pickle
import random
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unperturb._util.tensors import device_of, refuse_batch_statistics
from unperturb.errors import UnperturbError, foreign_code
from unperturb.keys import Key, global_noise
from unperturb.purify.preprocessor import Preprocessor
from unperturb.runtime.precision import gradient_possible, input_dtype, is_recurrent
from unperturb.tasks.activations import Activation

Reader = Callable[[Any, int], Tensor]


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], dtype: torch.dtype | None) -> None:
        super().__init__()
        self.__wrapped__, self._dtype, self.training = function, dtype, False
        for name in ("labels", "task", "differentiable"):
            if hasattr(function, name):
                setattr(self, name, getattr(function, name))

    def forward(self, images: Tensor, **key: Key) -> Any:
        return self.__wrapped__(images.to(dtype=self._dtype), **key)


def as_module(model: Callable[..., Any], dtype: torch.dtype | None = None) -> nn.Module:
    """A function has no weights to show its precision, so it is given the `dtype` of the caller's own images."""
    return model if isinstance(model, nn.Module) else _Function(model, dtype)


def takes(model: Callable[..., Any], parameter: str) -> bool:
    """No parameter is known of a compiled function."""
    inner = inspect.unwrap(model)
    if isinstance(inner, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return False
    try:
        return parameter in inspect.signature(inner.forward if isinstance(inner, nn.Module) else inner).parameters
    except ValueError:
        return False


def try_on(model: Callable[..., Any], images: Tensor) -> Any:
    """Whatever the model returns."""
    refuse_batch_statistics(model)
    with torch.no_grad(), global_noise(Key(0), images.device):
        return call(model, images, Key(0))


def call(model: Callable[..., Any], images: Tensor, key: Key) -> Any:
    """A copy goes in, on the model's device and in its precision, since some models change their input."""
    is_module = isinstance(model, nn.Module)
    x = images.to(device_of(model) if is_module else None, input_dtype(model), copy=True)  # type: ignore[arg-type]
    try:
        with (
            foreign_code(),
            gradient_possible(x, x.is_cuda and isinstance(model, nn.Module) and is_recurrent(model)),
        ):
            return model(x, key=key) if takes(model, "key") else model(x)
    except UnperturbError as error:
        if not images.requires_grad:
            raise
        call(model, images.detach(), key)  # which fails too, unless it was the gradient that it could not take
        raise UnperturbError(
            f"it leaves torch, so it has no gradient. Use the attacks bpda-eot and pgd-transfer if only the "
            f"defence does, and otherwise square-transfer, square and spsa. It raised: {error}"
        ) from error


def read_images(returned: Any, _count: int = 0) -> Tensor:
    if not isinstance(returned, Tensor):
        raise UnperturbError(f"a defence must return a tensor, not {type(returned).__name__}")
    return returned


class Adapter(nn.Module):
    """`(images, key) -> tensor` for any module or function. Its noise follows the key, and differs between rows.

    Args:
        model: What is called.
        image: One image, on which to find out how the model uses noise.
        read: Takes the tensor from what the model returns for so many images.
        activation: Any that the model ends in, which is taken off.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        image: Tensor,
        read: Reader = read_images,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        refuse_batch_statistics(model)
        self.model, self._read, self._activation = model, read, activation or Activation()
        self._row_by_row = False
        self._draws_globally: bool | None = None  # from torch's generator, as the first call will show
        self.random = takes(model, "key") or self._probe(image)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.model

    def forward(self, images: Tensor, key: Key) -> Tensor:
        if not self._row_by_row:
            return self._run(images, key)[0]
        rows = zip(images.split(1), key.ids or range(len(images)), strict=True)
        return torch.cat([self._run(row, key.with_ids([row_id]))[0] for row, row_id in rows])

    def _run(self, images: Tensor, key: Key) -> tuple[Tensor, list[Tensor]]:
        """The output, and where it left torch's generators. A model that does not use them is never lent them."""
        with ExitStack() as stack:
            generators = (
                [] if self._draws_globally is False else stack.enter_context(global_noise(key, images.device))
            )
            before = [generator.get_state() for generator in generators]
            returned = self._activation.logits(partial(call, self.model, key=key), images)
            after = [generator.get_state() for generator in generators]
        if self._draws_globally is None:
            self._draws_globally = not _same(before, after)
        return self._read(returned, len(images)).to(images), after

    @torch.no_grad()
    def _probe(self, image: Tensor) -> bool:
        """Whether it is random. Noise that seldom changes the output still moves the generator."""
        before = _other_generators()
        (first, state), (second, _) = self._run(image, Key(0)), self._run(image, Key(1))
        if (
            not self._draws_globally
            and _other_generators() == before
            and torch.allclose(first, second, 0, 0, equal_nan=True)
        ):
            return False
        # torchvision's transforms, for one, draw once for a whole batch, which would make all its draws the same.
        pairs = [self._run(image.repeat(2, 1, 1, 1), Key(seed)) for seed in range(3)]
        # Rows can be alike by chance, but a model that draws for each row uses more numbers on two.
        uses_no_more = not self._draws_globally or _same(pairs[0][1], state)
        self._row_by_row = uses_no_more and all(torch.equal(*output) for output, _ in pairs)
        return True


def _other_generators() -> bytes:
    """The state of Python's and NumPy's global generators."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(map(torch.equal, first, second))


def is_random(part: Callable[..., Any]) -> bool:
    """What has not been tried counts as random."""
    return part.random if isinstance(part, Adapter) else True


class UsersPreprocessor(Preprocessor):
    """A module or function of the user's, of which nothing is known."""

    random = None

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    @property
    def network(self) -> Any:
        return self if not isinstance(self.function, nn.Module) else self.function

    @property
    def runs_users_code(self) -> bool:
        return True

    def weighted_parts(self) -> dict[str, Any]:
        return {"weights": self.network}

    @property
    def __wrapped__(self) -> Callable[..., Tensor]:
        return self.function

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        """Its noise follows the key, even if it draws from torch's generator, and `images` stay as they are."""
        with nullcontext() if key is None else global_noise(key, device_of(self) or images.device):
            return read_images(call(self.function, images, key or Key())).to(images.device)


def as_preprocessor(module: Callable[..., Tensor]) -> Preprocessor:
    inner = inspect.unwrap(module)
    return inner if isinstance(inner, Preprocessor) else UsersPreprocessor(module)
