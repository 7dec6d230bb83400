"""Runs a graph under ONNX Runtime, and torch on the same images and noise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from unperturb.deploy.onnx.graph import IMAGES, LOGITS, PURIFIED, SCORE, Graph
from unperturb.deploy.onnx.noise import NOISE, NumberedKey
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.keys import Key

# Of a pixel, half an 8-bit level. Of a logit or a score, that share of the largest.
_TOLERANCES = dict.fromkeys((PURIFIED, LOGITS, SCORE), 0.5 / 255)
# One value that rounds the other way changes all that follow, and a score is a small difference of logits.
_INT8_TOLERANCES = {PURIFIED: 12 / 255, LOGITS: 0.1, SCORE: 0.5}
_FREE_SIZES = ((37, 53), (32, 32))


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    with foreign_code():
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def check(graph: Graph, *, in_int8: bool = False) -> float:
    """The largest difference from torch in the first output, on batches of 1 and 2. Too large a one is an error."""
    sizes = _FREE_SIZES if isinstance(graph.shape[2], str) else [(int(graph.shape[2]), int(graph.shape[3]))] * 2
    with explained("check the graph under ONNX Runtime"):
        session = session_with_draws(graph)
        batches = (_images(batch, int(graph.shape[1]), *size) for batch, size in enumerate(sizes, start=1))
        results = [both_results(graph, session, images) for images in batches]
    name, tolerances = graph.model.graph.output[0].name, _INT8_TOLERANCES if in_int8 else _TOLERANCES
    differences = []
    for (found, *found_screening), (expected, *screening) in results:
        if screening:
            _difference(found_screening[0], screening[0], tolerances[SCORE])
            # A score at its threshold may fall on either side, and then the other branch answers.
            alike = found_screening[1] == screening[1]
            found, expected = found[alike], expected[alike]
        differences.append(_difference(found, expected, tolerances[name]))
    return max(differences)


def _difference(found: Tensor, expected: Tensor, tolerance: float) -> float:
    if found.numel() == expected.numel() == 0:
        return 0
    difference = (found - expected).abs().max().item() if found.shape == expected.shape else np.inf
    if not difference <= tolerance * max(1, expected.abs().max().item()):
        raise UnperturbError(
            f"under ONNX Runtime the graph differs from torch by {difference:.2g}, so it was not written. "
            "Parts of your own must draw their noise from the key, and keep no state"
        )
    return difference


def session_with_draws(graph: Graph) -> onnxruntime.InferenceSession:
    """The graph itself, with its draws as further outputs: so one that makes its own noise can be checked too."""
    outputs, own = graph.model.graph.output, len(graph.model.graph.output)
    outputs.extend(onnx.ValueInfoProto(name=name) for name in graph.draws.values())
    try:
        return open_session(graph.model.SerializeToString())
    finally:
        del outputs[own:]


@torch.no_grad()
def both_results(
    graph: Graph, session: onnxruntime.InferenceSession, images: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """ONNX Runtime's outputs, and then torch's."""
    inputs = {IMAGES: images.numpy()}
    for noise in session.get_inputs()[1:]:
        sides = images.shape[2:] if isinstance(graph.purified_shape[2], str) else map(int, graph.purified_shape[2:])
        inputs[NOISE] = Key(0).fold(NOISE).normal(torch.empty(len(images), *noise.shape[1:3], *sides)).numpy()
    with foreign_code():
        results = [*map(torch.from_numpy, session.run(None, inputs))]
    found, drawn = results[: len(graph.model.graph.output)], results[len(graph.model.graph.output) :]
    rows = [row.numpy().tobytes() for draw in drawn for row in draw if row.numel() > 1]
    if len(set(rows)) < len(rows):
        raise UnperturbError("it gave two images or two steps the same noise")
    with foreign_code():  # a user's part may refuse a size that the trace did not show
        return found, [*graph.reference(images, ReplayedKey(dict(zip(graph.draws, drawn, strict=True))))]


class ReplayedKey(NumberedKey):
    """Gives torch the noise that a graph had, by the number of each draw."""

    _draws: Mapping[int, Tensor]

    def __init__(self, draws: Mapping[int, Tensor]) -> None:
        # A draw that reaches no result is not in the graph.
        super().__init__(lambda number, like: draws.get(number, torch.zeros_like(like)))
        vars(self).update(_draws=draws)

    def with_ids(self, ids: Any) -> Key:
        """For some of the rows, as a gate purifies only those that it cannot clear."""
        return ReplayedKey({number: draw[list(ids)] for number, draw in self._draws.items()})


def _images(*shape: int) -> Tensor:
    """Their spectrum falls with frequency, as a photo's does. A second one looks attacked, to trip a gate."""
    noise = Key(0).normal(torch.empty(shape))
    field = noise.cumsum(2).cumsum(3)
    images = 0.5 + 0.5 * field / field.abs().amax((1, 2, 3), keepdim=True)
    images[1:] += 8 / 255 * noise[1:].sign()
    return images.clamp(0, 1)
