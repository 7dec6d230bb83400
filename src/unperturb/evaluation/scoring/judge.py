"""Scores frozen images on draws that no attack has seen."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from skimage.metrics import structural_similarity
from torch import Tensor

from unperturb.attacks.target import Target, batched_draws
from unperturb.defences.base import Defence
from unperturb.keys import Key
from unperturb.tasks.base import Task

Arrays = dict[str, NDArray[Any]]
_TRACE_POINTS = 100


def selection_draws(draws: int) -> int:
    return math.ceil(draws / 2)


@torch.no_grad()
def score(defence: Defence, task: Task, x: Tensor, key: Key, draws: int, batch: int) -> tuple[Arrays, Tensor]:
    """Every draw's answer and any flag, as (images, draws, ...), and what the model saw of each image first."""
    found: dict[str, list[Tensor]] = defaultdict(list)
    seen, start = [], 0
    for rows, part_key in batched_draws(key.fold("score"), len(x), draws, batch):
        decision = defence.decide(x[rows], part_key)
        found["predictions"].append(task.answers(decision.outputs))
        if decision.flagged is not None:
            found["flagged"].append(decision.flagged)
        seen.append(decision.seen[-start % draws :: draws].clone())
        start += len(rows)
    arrays = {name: torch.cat(own).unflatten(0, (len(x), draws)).cpu().numpy() for name, own in found.items()}
    return arrays, torch.cat(seen)


def for_selection(target: Target, x: Tensor, key: Key, draws: int) -> Arrays:
    """Choosing the worst attack on the scoring draws would pick the unluckiest draws, not the best attack."""
    reading = target.read(x, key.fold("select"), "log-odds", selection_draws(draws))
    return {"selection_loss": reading.loss.cpu().numpy(), "selection_right": reading.right.cpu().numpy()}


def fidelity(seen: Tensor, clean: Tensor) -> Arrays:
    """The squared error and SSIM of each image against the clean one. Nothing, if the defence reshapes it."""
    if seen.shape != clean.shape:
        return {}
    ours, theirs = seen.float().cpu().numpy(), clean.cpu().numpy()
    arrays = {"squared_error": np.square(ours - theirs, dtype=np.float64).mean((1, 2, 3))}
    if min(clean.shape[2:]) >= 7:  # SSIM's window
        pairs = zip(ours, theirs, strict=True)
        arrays["ssim"] = np.array([structural_similarity(a, b, data_range=1, channel_axis=0) for a, b in pairs])
    return arrays


def attack_record(target: Target, steps: int) -> Arrays:
    """Each image's loss and accuracy at up to 100 steps, and the share of its gradients that were of no use."""
    arrays = dict(target.notes)
    if target.trace:
        # An attack that stopped early keeps its last reading.
        readings = [target.trace[min(step, len(target.trace) - 1)] for step in trace_steps(steps)]
        arrays["trace_loss"] = torch.stack([reading.loss for reading in readings], 1)
        arrays["trace_right"] = torch.stack([reading.right for reading in readings], 1)
    if target.zero:
        arrays["zero_gradient"] = torch.stack(target.zero, 1).float().mean(1)
        arrays["non_finite_gradient"] = torch.stack(target.non_finite, 1).float().mean(1)
    return {name: values.cpu().numpy() for name, values in arrays.items()}


def carried_record(record: Arrays | None, rows: Sequence[int], loss: Tensor, steps: int) -> Arrays:
    """The record of a whole batch, of which only `rows` were attacked. The others were won already, at `loss`."""
    flat = loss.float().cpu().numpy()[:, None].repeat(len(trace_steps(steps)), 1)
    if record is None:
        return {"trace_loss": flat, "trace_right": 0 * flat}
    whole = {name: np.zeros((len(flat), *own.shape[1:]), own.dtype) for name, own in record.items()}
    for name, own in record.items():
        whole[name] = flat if name == "trace_loss" else whole[name]
        whole[name][list(rows)] = own
    return whole


def trace_steps(steps: int) -> list[int]:
    return np.linspace(0, steps - 1, min(steps, _TRACE_POINTS)).round().astype(int).tolist()
