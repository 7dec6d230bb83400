"""A model as an attack sees it: a loss and its gradient, averaged over draws of the model's noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import Tensor

from unperturb.attacks.threat import Threat, unit_rms
from unperturb.errors import foreign_code
from unperturb.keys import Key, key_for_rows
from unperturb.tasks.base import LossName, Names, Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.generate import Generate

Model = Callable[[Tensor, Key], Tensor]
# From images, a key and their right answers to the model's outputs, and what to raise in place of the task's loss.
Objective = Callable[[Tensor, Key, Tensor], tuple[Tensor, Tensor]]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
CLEAR_MARGIN = 1e-2  # a smaller win might be undone by rounding, in a batch of another size


def batched_draws(key: Key, images: int, draws: int, batch: int) -> Iterator[tuple[Tensor, Key]]:
    """Every draw of every image in turn, `batch` at a time: the images' rows, and a key for them."""
    ids = key.ids or range(images)
    for start in range(0, images * draws, batch):
        pairs = [divmod(index, draws) for index in range(start, min(start + batch, images * draws))]
        rows = torch.tensor([row for row, _ in pairs])
        yield rows, key.with_ids(f"{draw}/{ids[row]}" for row, draw in pairs)


class Targeted(Task):
    """A task whose reference is the answer to reach. An answer counts as right for as long as it is another.

    It turns any attack that raises a task's loss into one that aims.
    """

    name = "targeted"

    def __init__(self, task: Task) -> None:
        self.task = task

    def read(self, returned: Any, count: int) -> Tensor:
        return self.task.read(returned, count)

    def answers(self, outputs: Tensor) -> Tensor:
        return self.task.answers(outputs)

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return ~self.task.agrees(answers, reference)

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        return -self.task.loss(name, outputs, reference)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return self.task.text(answer, names)


def loss_and_right(task: Task, name: LossName, outputs: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(task, Targeted):
        loss, reached = loss_and_right(task.task, name, outputs, reference)
        return -loss, ~reached
    if isinstance(task, Generate):  # whose answers cost a pass for each token
        return task.loss_and_right(name, outputs, reference)
    return task.loss(name, outputs, reference), task.agrees(task.answers(outputs), reference)


class Metrics(NamedTuple):
    """Means over draws, for each image. `right` is the share of draws that gave the right answer."""

    loss: Tensor
    right: Tensor

    def beats(self, other: "Metrics") -> Tensor:
        """Where this is as good for the attacker: wrong more often, or as often and with no lower a loss."""
        return (self.right < other.right) | ((self.right == other.right) & (self.loss >= other.loss))


class Best:
    """Each image's best point so far, with its reading."""

    def __init__(self, x: Tensor, beats: Callable[[Metrics, Metrics], Tensor] = Metrics.beats) -> None:
        self.x, self._beats = x, beats
        self.reading = Metrics(x.new_full((len(x),), -torch.inf), x.new_ones(len(x)))

    def offer(self, x: Tensor, new: Metrics) -> None:
        better = self._beats(new, self.reading)
        self.x = torch.where(better[:, None, None, None], x, self.x)
        self.reading = Metrics(*(torch.where(better, *pair) for pair in zip(new, self.reading, strict=True)))


class Passes(NamedTuple):
    """Runs of the model for one image, without and with a gradient."""

    forward: int
    backward: int


@dataclass
class Target:
    """One batch under attack. It also keeps what the report needs to judge the attack.

    Attributes:
        model: `(images, key) -> outputs`.
        reference: The right answer for each image.
        random: Whether the model has noise. If not, one draw stands for any number.
        batch: The most images in one call of the model.
        task: What the outputs mean.
        stopping: If given, an image that it counts as won is no longer sent through the model.
        sprints: Whether a short run of PGD on a random model keeps its steps long, as it does in any new run.
        trace: A reading for each step.
        zero: For each gradient taken, the images on which it was zero.
        non_finite: Likewise, those on which it held NaN or infinity.
        notes: Anything else that the attack records, with one value an image.
    """

    model: Model
    reference: Tensor
    random: bool
    batch: int
    task: Task = field(default_factory=Classify)
    stopping: "EarlyStopping | None" = None
    sprints: bool = True
    trace: list[Metrics] = field(default_factory=list)
    zero: list[Tensor] = field(default_factory=list)
    non_finite: list[Tensor] = field(default_factory=list)
    notes: dict[str, Tensor] = field(default_factory=dict)

    def open_rows(self) -> Tensor:
        """The images that are still to be won."""
        rows = torch.arange(len(self.reference), device=self.reference.device)
        return rows if self.stopping is None else rows[~self.stopping.won]

    @torch.no_grad()
    def read(self, x: Tensor, key: Key, loss: LossName, eot: int, rows: Tensor | None = None) -> Metrics:
        """The loss without its gradient. `rows` says which of the batch's images `x` holds, if not all."""
        chosen, draws = self.open_rows() if rows is None else rows, eot if self.random else 1
        given = x[chosen] if rows is None else x
        outputs = [self.model(given[part], k) for part, k in self.draws(key, chosen, draws)]
        return self._reading(outputs, chosen, loss) if rows is not None else self._whole(x, outputs, chosen, loss)

    def gradient(
        self,
        x: Tensor,
        key: Key,
        loss: LossName,
        eot: int,
        best: Best | None = None,
        objective: Objective | None = None,
    ) -> Tensor:
        """One step's gradient. Its reading joins the trace, and is offered to `best`.

        An `objective` may differ in scale from draw to draw, so each of its gradients counts by its direction.
        """
        chosen, draws = self.open_rows(), eot if self.random else 1
        total, non_finite, outputs = torch.zeros_like(x), x.new_zeros(len(x)), []
        for part, part_key in self.draws(key, chosen, draws):
            rows = chosen[part]
            with torch.enable_grad():
                copies = x.detach()[rows].requires_grad_()
                found, raised = (objective or partial(self._loss, loss))(copies, part_key, self.reference[rows])
                outputs.append(found.detach())
                if (
                    draws == 1
                    and self.stopping
                    and self.stopping.would_win(rows, self._is_wrong(outputs[-1], rows))
                ):
                    continue
                # The second term gives a model that detaches its input a gradient, of zero.
                summed = raised.sum() + 0 * copies.sum()
                with foreign_code():
                    (gradient,) = torch.autograd.grad(summed, copies)
            non_finite.index_add_(0, rows, (~gradient.isfinite()).flatten(1).any(1).to(x))
            gradient = gradient.nan_to_num(0, 0, 0)
            total.index_add_(0, rows, unit_rms(gradient) if objective else gradient)
        reading = self._whole(x, outputs, chosen, loss)
        zero = ~total.flatten(1).any(1) & (non_finite == 0) & (reading.right > 0)  # on a won image it hides nothing
        self.zero.append(zero & ~self.stopping.won if self.stopping else zero)
        self.non_finite.append(non_finite > 0)
        self.trace.append(reading)
        if best is not None:
            best.offer(x, reading)
        return total / draws

    def more_harmful(self, first: Tensor, second: Tensor, key: Key, eot: int) -> Tensor:
        """For each image, the better of two points on the same fresh draws."""
        a, b = (self.read(x, key, "log-odds", eot) for x in (first, second))
        return torch.where(b.beats(a)[:, None, None, None], second, first)

    def draws(self, key: Key, rows: Tensor, draws: int) -> Iterator[tuple[Tensor, Key]]:
        """`batched_draws` for some of the images, each of which keeps the noise that it has in the whole batch."""
        own = key_for_rows(key, rows, len(self.reference))
        return ((part.to(rows.device), k) for part, k in batched_draws(own, len(rows), draws, self.batch))

    def _loss(self, name: LossName, x: Tensor, key: Key, reference: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(x, key)
        return outputs, self.task.loss(name, outputs, reference)

    def _is_wrong(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.task.loss("margin", outputs, self.reference[rows]) > CLEAR_MARGIN

    def _reading(self, outputs: list[Tensor], rows: Tensor, loss: LossName) -> Metrics:
        joined = torch.cat(outputs)
        reference = self.reference[rows.repeat_interleave(len(joined) // len(rows))]
        values = loss_and_right(self.task, loss, joined, reference)
        return Metrics(*(value.reshape(len(rows), -1).to(joined).mean(1) for value in values))

    def _whole(self, x: Tensor, outputs: list[Tensor], rows: Tensor, loss: LossName) -> Metrics:
        """A reading of the whole batch, in which an image that is won keeps its last."""
        if self.stopping is None:
            return self._reading(outputs, rows, loss)
        if len(rows):
            joined = torch.cat(outputs)
            wrong = self._is_wrong(joined, rows.repeat_interleave(len(joined) // len(rows)))
            self.stopping.note(x, rows, self._reading(outputs, rows, loss), wrong.reshape(len(rows), -1).all(1))
        return Metrics(*(values.clone() for values in self.stopping.last))


class EarlyStopping:
    """Counts an image as won once every draw has been wrong for `patience` steps in a row, and keeps that point.

    On a model without noise, one step is proof. On a random one it may be luck, so only a quick run stops early.
    """

    def __init__(self, images: Tensor, patience: int) -> None:
        self._patience, self._points = patience, images.clone()
        self._streak = images.new_zeros(len(images), dtype=torch.long)
        self.last = Metrics(images.new_zeros(len(images)), images.new_ones(len(images)))

    @property
    def won(self) -> Tensor:
        return self._streak >= self._patience

    def would_win(self, rows: Tensor, wrong: Tensor) -> bool:
        return bool((wrong & (self._streak[rows] + 1 >= self._patience)).all())

    def note(self, x: Tensor, rows: Tensor, reading: Metrics, wrong: Tensor) -> None:
        self._streak[rows] = (self._streak[rows] + 1) * wrong
        for kept, new in zip((self._points, *self.last), (x.detach()[rows], *reading), strict=True):
            kept[rows] = new.to(kept)

    def in_place_of(self, x: Tensor) -> Tensor:
        return torch.where(self.won[:, None, None, None], self._points, x)


class Algorithm(Protocol):
    """An attack's optimiser, as a dataclass of its settings."""

    @property
    def steps(self) -> int: ...

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor: ...

    def passes(self, random: bool) -> Passes:
        """The most that one image can cost."""
