"""An attack that the user gives as a function.

A function `attack(model, images, labels)` returns the attacked images, and also gets any of `eps`, `norm` and `key`
that it names. `model` draws new noise on each call, and `model.defence` is the defence inside it. For another view
than the exact one, give the function an attribute `view`, or add that setting. Its images are projected onto the
budget. Its calls are not in the stated cost, and `--steps` and `--eot` do not reach it.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from unperturb._util.choices import imported
from unperturb.attacks.target import Model, Passes, Target
from unperturb.attacks.threat import Threat
from unperturb.errors import UnperturbError, foreign_code
from unperturb.identity import code_digest
from unperturb.keys import Key, global_noise

_GIVEN = ("eps", "norm", "key")
_FORM = "attack(model, images, labels, eps)"


@dataclass(frozen=True)
class UsersAttack:
    """`function(model, images, labels)`, which also gets any of `eps`, `norm` and `key` that it names.

    Attributes:
        function: The function, or its `package.module:function`, which a worker can import for itself.
        options: Its other keyword arguments.
        code: The digest of the function, by which a run folder knows it.
    """

    function: str | Callable[..., Any] = field(compare=False)
    options: Mapping[str, Any] = field(hash=False)
    code: str
    steps = 1

    @classmethod
    def checked(cls, function: str | Callable[..., Any], options: Mapping[str, Any]) -> Self:
        """Refuses now a function that could not be called."""
        if taken := options.keys() & _GIVEN:
            raise UnperturbError(
                f"an attack is given its {min(taken)} by the run, so that is no setting of its own"
            )
        with opened(function) as loaded:
            _arguments(loaded, [None] * 3, dict.fromkeys(_GIVEN), options)
            return cls(function, options, code_digest(loaded))

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.options, "code": self.code}

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        leading = _FreshDraws(target.model, key), images.clone(), target.reference.clone()
        given = {"eps": threat.eps, "norm": threat.norm, "key": key.fold("own")}
        with opened(self.function) as function:
            bound = _arguments(function, leading, given, self.options)
            with global_noise(key, images.device), torch.enable_grad(), foreign_code():
                returned = function(*bound.args, **bound.kwargs)
        if not (isinstance(returned, Tensor) and returned.is_floating_point() and returned.shape == images.shape):
            found = f"{returned.dtype} {tuple(returned.shape)}" if isinstance(returned, Tensor) else None
            raise UnperturbError(
                f"the attack must return the attacked images, as a float tensor of shape {tuple(images.shape)}, "
                f"not {found or type(returned).__name__}"
            )
        x = returned.detach().to(images)
        distance = threat.distance(x, images)
        target.notes |= {"over_budget": distance > threat.eps * 1.0001 + 1e-6}
        target.notes |= {"unperturbed": (distance == 0) & (threat.eps > 0)}
        return x

    def passes(self, random: bool) -> Passes:
        """They are not known."""
        return Passes(0, 0)


def opened(function: str | Callable[..., Any]) -> AbstractContextManager[Callable[..., Any]]:
    return imported(function) if isinstance(function, str) else nullcontext(function)


def _arguments(
    function: Callable[..., Any], leading: Any, given: Mapping[str, Any], options: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        named = {name: value for name, value in given.items() if takes_all or name in signature.parameters}
        return signature.bind(*leading, **named, **options)
    except (TypeError, ValueError) as error:
        raise UnperturbError(
            f"an attack of your own is called as {_FORM}, and this one cannot be: {error}"
        ) from None


class _FreshDraws(nn.Module):
    """`images -> outputs`, as other libraries expect. Each call has new noise, unless it is given a key."""

    def __init__(self, defence: Model, key: Key) -> None:
        super().__init__()
        self.defence, self.training = defence, False
        # The function may drop or repeat images, so their ids are unknown.
        self._key, self._calls = key.with_ids(None).fold(repr(key.ids)), itertools.count()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        return self.defence(images, key or self._key.fold(next(self._calls)))
