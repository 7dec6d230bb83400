"""Runs a graph under ONNX Runtime, and torch on the same images and noise."""

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from unperturb._util.errors import UnperturbError, explained, foreign_code
from unperturb.deploy.onnx.graph import IMAGES, LOGITS, Graph
from unperturb.deploy.onnx.noise import NOISE, NumberedKey
from unperturb.keys import Key

TOLERANCE = 0.5 / 255  # of a pixel, half an 8-bit level; of a logit, that share of the largest
_FREE_SIZES = ((37, 53), (32, 32))


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    with foreign_code():
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def check(graph: Graph, reference: nn.Module) -> float:
    """The largest difference from `reference`, on batches of 1 and 2. Too large a one is an error."""
    sizes = _FREE_SIZES if isinstance(graph.shape[2], str) else [(int(graph.shape[2]), int(graph.shape[3]))] * 2
    with explained("check the graph under ONNX Runtime"):
        session = session_with_draws(graph)
        batches = (_images(batch, int(graph.shape[1]), *size) for batch, size in enumerate(sizes, start=1))
        pairs = [both_results(graph, session, reference, images) for images in batches]
    gives_logits, differences = graph.model.graph.output[0].name == LOGITS, []
    for found, expected in pairs:
        difference = (found - expected).abs().max().item() if found.shape == expected.shape else np.inf
        if not difference <= TOLERANCE * (max(1, expected.abs().max().item()) if gives_logits else 1):
            raise UnperturbError(
                f"under ONNX Runtime the graph differs from torch by {difference:.2g}, so it was not written. "
                "Parts of your own must draw their noise from the key, and keep no state"
            )
        differences.append(difference)
    return max(differences)


def session_with_draws(graph: Graph) -> onnxruntime.InferenceSession:
    """The graph itself, with its draws as further outputs: so one that makes its own noise can be checked too."""
    outputs = graph.model.graph.output
    outputs.extend(onnx.ValueInfoProto(name=name) for name in graph.draws.values())
    try:
        return open_session(graph.model.SerializeToString())
    finally:
        del outputs[1:]


@torch.no_grad()
def both_results(
    graph: Graph, session: onnxruntime.InferenceSession, reference: nn.Module, images: Tensor
) -> tuple[Tensor, Tensor]:
    """ONNX Runtime's, and then torch's."""
    inputs = {IMAGES: images.numpy()}
    for noise in session.get_inputs()[1:]:
        like = images[:, None].expand(-1, noise.shape[1], -1, -1, -1)
        inputs[NOISE] = Key(0).fold(NOISE).normal(like).numpy()
    with foreign_code():
        found, *drawn = map(torch.from_numpy, session.run(None, inputs))
    rows = [row.numpy().tobytes() for draw in drawn for row in draw if row.numel() > 1]
    if len(set(rows)) < len(rows):
        raise UnperturbError("it gave two images or two steps the same noise")
    draws = dict(zip(graph.draws, drawn, strict=True))
    # A draw that reaches no result is not in the graph.
    key = NumberedKey(lambda number, like: draws.get(number, torch.zeros_like(like)))
    with foreign_code():  # a user's part may refuse a size that the trace did not show
        return found, reference(images, key=key)


def _images(*shape: int) -> Tensor:
    """Their spectrum falls with frequency, as a photo's does."""
    field = Key(0).normal(torch.empty(shape)).cumsum(2).cumsum(3)
    return 0.5 + 0.5 * field / field.abs().amax((1, 2, 3), keepdim=True)
