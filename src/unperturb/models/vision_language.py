"""Vision-language models from transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from unperturb.errors import UnperturbError
from unperturb.models.specs import CONFIG, Repository


def is_generative(repository: Repository) -> bool:
    architectures = (repository.config(CONFIG) or {}).get("architectures") or ()
    return any(str(name).endswith("ForConditionalGeneration") for name in architectures)


def load(repository: Repository, options: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> nn.Module:
    raise UnperturbError("it generates text, which is not supported")
