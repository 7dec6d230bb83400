"""An attack proposes images, and the judge scores them on draws that no attack has seen."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from skimage.metrics import structural_similarity
from torch import Tensor

from unperturb.attacks.attack import Attack
from unperturb.attacks.registry import UNBOUNDED
from unperturb.attacks.target import CLEAR_MARGIN, EarlyStopping, Passes, Target, batched_draws
from unperturb.attacks.threat import Threat
from unperturb.data.source import NO_LABEL
from unperturb.defences.base import Defence
from unperturb.defences.registry import BARE
from unperturb.evaluation.public_models import aim, gives_features
from unperturb.keys import Key
from unperturb.runtime.precision import float_twin
from unperturb.tasks.base import Names, Task

Arrays = dict[str, NDArray[Any]]
Defences = Mapping[str, Defence]
# "attack" makes a row's images, if it has an attack, and scores them. "score" is given images that were made on
# another method. "select" takes the separate draws on which each image's worst attack is chosen.
Part = Literal["attack", "score", "select"]
OTHER_MODEL = "the other model"  # its key among the defences
_TRACE_POINTS = 100


@dataclass(frozen=True)
class Batch:
    """Images of one shape from the sample.

    Attributes:
        shown: The rows that the report draws.
        given: Attacked copies to score or, for an attack, what it made of them at the last smaller budget.
    """

    number: int
    ids: list[str]
    images: Tensor
    reference: Tensor
    shown: list[int] = field(default_factory=list)
    given: Tensor | None = None

    def take(self, rows: Sequence[int]) -> "Batch":
        chosen = list(rows)
        return Batch(self.number, [self.ids[row] for row in chosen], self.images[chosen], self.reference[chosen])


class Shown(NamedTuple):
    """One of the few images that a report draws: as the defence got it and as the model saw it, with its answer."""

    given: NDArray[Any]
    seen: NDArray[Any]
    answer: str
    right: bool


@dataclass(frozen=True, kw_only=True)
class Judge:
    """Scores one method under one attack, a batch at a time. It holds no model, so it can be sent to a worker.

    Attributes:
        attack: None for the clean images, and for those of a saved attack.
        patience: The wrong steps in a row after which the attack leaves an image, or None if it never does.
        sprints: As in `Target`.
    """

    method: str
    row: str
    attack: Attack | None = None
    part: Part = "attack"
    patience: int | None = None
    sprints: bool = True
    threat: Threat
    task: Task
    draws: int
    key: Key
    batch_size: int

    def __call__(self, batch: Batch, defences: Defences, device: torch.device) -> Arrays:
        batch = replace(batch, images=batch.images.to(device), reference=batch.reference.to(device))
        x, key, defence = batch.images, self.key.with_ids(batch.ids), self._judged(defences)
        arrays: Arrays = {}
        if self.attack and self.part == "attack":
            x, arrays = self._attacked(self.attack, batch, key, defences)
            arrays["adversarial"] = x.cpu().numpy()
        elif batch.given is not None:  # which is trusted only if one of our attacks made it
            x = batch.given.to(device) if self.attack else self.threat.project(batch.given.to(device), x)

        x = self.attack.delivered(x) if self.attack else x
        draws, start = defence.draws(self.draws), time.perf_counter()
        if self.part == "select":  # on the scoring draws, the unluckiest would win, and not the best attack
            target = Target(defence, batch.reference, True, self.batch_size, self.task)
            reading = target.read(x, key.fold("select"), "log-odds", selection_draws(draws))
            return {"selection_loss": reading.loss.cpu().numpy(), "selection_right": reading.right.cpu().numpy()}
        scores, seen = score(defence, self.task, x, key, draws, self.batch_size)
        scores["pass_seconds"] = np.array([(time.perf_counter() - start) / (draws * len(x))])
        shown = {
            "shown_input": x[batch.shown].cpu().numpy(),
            "shown_output": seen[batch.shown].float().cpu().numpy(),
        }
        return arrays | scores | shown | fidelity(seen, batch.images)

    def passes(self, defences: Defences) -> list[tuple[Defence, Passes]]:
        """The most that it does to one image."""
        defence = self._judged(defences)
        draws = defence.draws(self.draws)
        scoring = defence, Passes(selection_draws(draws) if self.part == "select" else draws, 0)
        if not (self.attack and self.part == "attack"):
            return [scoring]
        model = attacked_model(self.attack, self.method, defences)
        return [(model, self.attack.passes(model.random)), scoring]

    def _judged(self, defences: Defences) -> Defence:
        defence = defences[self.method]
        return defence.judged_under(self.attack.name) if self.attack else defence

    def _attacked(self, attack: Attack, batch: Batch, key: Key, defences: Defences) -> tuple[Tensor, Arrays]:
        """The images and the attack's record. An image that a smaller budget won is not attacked again."""
        model = attacked_model(attack, self.method, defences)
        key = key.fold("attack").fold(UNBOUNDED if self.row == UNBOUNDED else attack.name)

        def attacked(own: Batch) -> tuple[Tensor, Arrays]:
            stopping = EarlyStopping(own.images, self.patience) if self.patience else None
            task, reference = aim(model, self.task, own.images, own.reference)
            target = Target(model, reference, model.random, self.batch_size, task, stopping, self.sprints)
            x = attack(target, own.images, self.threat, key.with_ids(own.ids))
            return x, attack_record(target, attack.algorithm.steps)

        if batch.given is None or self.patience is None or attack.target is not None:
            return attacked(batch)
        x = batch.given.to(batch.images, copy=True)
        whole = Target(model, batch.reference, model.random, self.batch_size, self.task)
        readings = [whole.read(x, key.fold("earlier").fold(draw), "margin", 1) for draw in range(self.patience)]
        standing = torch.stack([each.loss for each in readings]).amin(0) <= CLEAR_MARGIN
        loss = whole.read(x, key.fold("earlier"), getattr(attack.algorithm, "loss", "margin"), 1).loss
        record = None
        if rows := standing.nonzero()[:, 0].tolist():
            x[rows], record = attacked(batch.take(rows))
        return x, _carried_record(record, rows, loss, attack.algorithm.steps)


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


def _carried_record(record: Arrays | None, rows: Sequence[int], loss: Tensor, steps: int) -> Arrays:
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


# What an attack sees of a defence.


def attacked_model(attack: Attack, method: str, defences: Defences) -> Defence:
    if attack.view == "informed":
        other = defences[OTHER_MODEL]
        return defences[method].around(other, same_classes=not gives_features(other)).unmasked()
    if attack.view == "transfer":
        method = OTHER_MODEL if attack.entry.on_other_model else BARE
    return seen_by(defences[method], attack)


def seen_by(defence: Defence, attack: Attack) -> Defence:
    """A gradient that rounding to int8 or a remover's limit hides is no defence, so attacks are given it."""
    view = defence.judged_under(attack.name) if attack.entry.tailored else _part_seen(defence, attack)
    return view if attack.view == "black box" else view.unmasked()


def is_stand_in(defence: Defence, attack: Attack) -> bool:
    """Whether the attack sees a shortened defence, or the float twin of one whose wrong answers would be proof."""
    seen = _part_seen(defence, attack)
    is_twin = attack.view != "black box" and float_twin(seen) is not seen
    return view_of(defence, attack) == "surrogate" or (is_twin and not seen.random)


def _part_seen(defence: Defence, attack: Attack) -> Defence:
    match attack.view:
        case "transfer":
            return defence.bare()
        case "bpda":
            return defence.bpda()
        case "surrogate":
            return defence.surrogate(attack.surrogate_steps, own=attack.own_surrogate)
    return defence


def view_of(defence: Defence, attack: Attack) -> str:
    """With nothing to skip or shorten, an attack that follows gradients gets the defence's own."""
    if attack.view in ("transfer", "informed", "black box") or _part_seen(defence, attack) is not defence:
        return attack.view
    return defence.gradient


# The answers that count as right: the data's labels, or the model's own on the clean images.


def with_clean_answers(task: Task, labels: Tensor, outputs: Sequence[Tensor]) -> tuple[Task, Tensor]:
    """The task as the clean batches' `outputs` fit it, and `labels` with the clean answer where there is none."""
    task, labelled = task.fitted(outputs), labels != NO_LABEL
    answers = task.joined([task.reference(each) for each in outputs])
    return task, torch.where(labelled, labels, answers) if labelled.any() else answers


@dataclass(frozen=True)
class Reference:
    """The right answer for each image of a sample.

    Attributes:
        task: What the answers mean.
        values: One row an image.
        labelled: How many of them are labels. The others are clean answers.
        names: The names of the classes, if the model has any.
        classes: How many answers there are to choose from, if each is one class.
    """

    task: Task
    values: Tensor
    labelled: int
    names: Names = None
    classes: int | None = None

    @property
    def kind(self) -> str:
        return "labels" if self.labelled == len(self.values) else "clean-answers"

    def judged(self, predictions: NDArray[Any], positions: Sequence[int]) -> Arrays:
        """Whether each draw of these images is right, and the chance that a vote among each one's draws is."""
        answers, wanted = torch.from_numpy(predictions), self.values[list(positions)]
        draws = answers.flatten(0, 1), wanted.repeat_interleave(answers.shape[1], 0)
        right, summary = self.task.agrees(*draws), self.task.summary(*draws).unflatten(0, answers.shape[:2])
        votes = [self.task.majority_agrees(*pair) for pair in zip(answers, wanted, strict=True)]
        return {
            "right": right.reshape(answers.shape[:2]).numpy(),
            "vote": np.array(votes),
            "predictions": summary.numpy(),
        }

    def text(self, answer: Tensor | NDArray[Any], *, named: bool = False) -> str:
        if self.classes and int(answer) >= self.classes:  # a guard's floor, where the model would decide
            return "undecided"
        return self.task.text(torch.as_tensor(answer), self.names if named else None)
