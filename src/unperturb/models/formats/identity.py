"""A model's fingerprint: what must be unchanged for a stored result to be reused.

A module can take part through two optional methods. `fingerprint_settings()` returns the plain data, beside its
weights, that decides its output. `fingerprint_weights()` returns a hash that stands for every tensor inside it.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from unperturb.models.architectures.digests import digest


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
    return hashlib.sha256(json.dumps([settings, hashes], sort_keys=True).encode()).hexdigest()[:16]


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
