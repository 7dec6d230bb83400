"""`load_classifier`."""

import torch
from torch import nn

from unperturb.models.formats.prompts import Lines
from unperturb.models.formats.request import load_model
from unperturb.models.formats.specs import Spec


def load_classifier(
    spec: Spec,
    *,
    precision: str = "float32",
    device: str | torch.device | None = None,
    classes: Lines | None = None,
    templates: Lines | None = None,
    trust_code: bool = False,
) -> nn.Module:
    """Load a module from float NCHW images in [0, 1] to logits. It resizes and normalises them itself.

    A model for another task has the attribute `task`: "embed", "multilabel" or "detect".

    Args:
        spec: The hub id or folder of a timm, transformers or open_clip model; `torchvision/NAME` or
            `open_clip/NAME`, each with an optional `.WEIGHTS`; an ONNX, TorchScript or .pt2 file; a file of
            weights, as in `weights.pt,arch=resnet18`; or `package.module:function` for a factory whose module
            takes images in [0, 1]. `size=`, `mean=` and `std=` may follow it. docs/models.md has the details.
        precision: "float32" gives the labels that the model gives elsewhere; "auto" is faster.
        device: By default CUDA, then MPS, then the CPU: the first that works.
        classes: For CLIP, a list of names, a text file of them, "cifar10", or "imagenet" (the default).
        templates: For CLIP, a list or a text file of prompts with `{}` for the name, or "imagenet" for
            OpenAI's 80. Both can also follow the spec, as in `open_clip/RN50,classes=cifar10`.
        trust_code: Whether to load TorchScript and .pt2 files, which can run code.
    """
    prompts = {name: value for name, value in (("classes", classes), ("templates", templates)) if value is not None}
    return load_model(spec, "classifier", precision, device, trust_code, prompts)
