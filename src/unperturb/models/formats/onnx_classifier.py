"""A classifier from an ONNX file, and the checks that decide whether its gradients can be trusted."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, foreign_code, is_out_of_memory
from unperturb.keys import Key
from unperturb.models.architectures.classifier import AnySizeClassifier, Classifier
from unperturb.models.formats.onnx_network import OnnxNetwork

# Of an output's largest value. Rounding alone stays well below it, and a wrongly converted layer does not.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_CHECKED_AT_ONCE = 8


class _CheckedConversion(nn.Module):
    network: Any  # an OnnxNetwork, where the other base class takes any module
    network_input: Callable[[Tensor], Tensor]

    @property
    def differentiable(self) -> bool:
        return self.network.converted is not None

    @property
    def gradients(self) -> str:
        """One sentence for a report, which says whether the model has gradients."""
        if self.differentiable:
            return "Gradients are exact: the ONNX model was converted to torch, and agrees with ONNX Runtime."
        return f"The ONNX model runs under ONNX Runtime, which gives no gradients, because {self.network.obstacle}."

    def checked_on(self, images: Tensor) -> nn.Module:
        """Itself if torch and ONNX Runtime agree on these images, and otherwise a copy that uses ONNX Runtime."""
        for batch in images.detach().split(_CHECKED_AT_ONCE) if self.differentiable and len(images) else ():
            if obstacle := mismatch(self.network, self.network_input(batch)):
                return copy.deepcopy(self, {id(self.network): self.network.under_runtime(obstacle)})
        return self


class OnnxClassifier(Classifier, _CheckedConversion):
    """An ONNX model that takes one size."""


class AnySizeOnnxClassifier(AnySizeClassifier, _CheckedConversion):
    """An ONNX model that takes images at their own size."""


@torch.no_grad()
def mismatch(network: OnnxNetwork, x: Tensor) -> str | None:
    """How the conversion departs from ONNX Runtime on `x`, if it does."""
    expected = network.in_runtime(x, Key(0))
    try:
        found = network.in_torch(x, Key(0))
    except UnperturbError as error:
        if is_out_of_memory(error):
            raise
        return f"its conversion to torch fails ({error})"
    tolerance = _HALF_TOLERANCE if network.dtype == torch.float16 else _TOLERANCE
    for name, right in expected.items():
        if found[name].shape != right.shape:
            return f"its conversion to torch gives the output {name} another shape"
        ours, right = found[name].cpu().double(), right.cpu().double()
        largest = right.nan_to_num(0, 0, 0).abs().max().item() if right.numel() else 0
        if not torch.allclose(ours, right, rtol=0, atol=tolerance * largest + 1e-6, equal_nan=True):
            return f"its conversion to torch changes the output {name} by {(ours - right).abs().max().item():.2g}"
    return None


@torch.enable_grad()
def missing_gradient(network: OnnxNetwork, x: Tensor) -> str | None:
    """Why no useful gradient reaches `x`, if none does. A quantised model's is zero everywhere."""
    x = x.detach().requires_grad_()
    outputs = [output for output in network.in_torch(x, Key(0)).values() if output.requires_grad]
    if not outputs:
        return "its outputs are not differentiable"
    # Unequal weights, since probabilities have a constant sum.
    weights = [torch.arange(1, output.numel() + 1).to(output).sin().reshape(output.shape) for output in outputs]
    try:
        with foreign_code():
            (gradient,) = torch.autograd.grad(outputs, x, weights)
    except UnperturbError as error:
        return f"its conversion to torch cannot be differentiated ({error})"
    return None if gradient.any() and gradient.isfinite().all() else "its gradient is zero or not finite"
