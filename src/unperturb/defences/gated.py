"""A gate: the bare model answers, unless the image looks attacked."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb._util.tensors import at_least_float32, check_images, device_of
from unperturb.attacks.tailored import Exposed
from unperturb.defences.adapter import as_module, takes
from unperturb.defences.base import Decision, Defence, Defended, Timer
from unperturb.errors import UnperturbError, foreign_code, warn
from unperturb.keys import Key, global_noise, key_for_rows
from unperturb.purify.denoisers import correction_size
from unperturb.purify.noise import exposure
from unperturb.purify.preprocessor import Preprocessor
from unperturb.tasks.activations import Activation
from unperturb.tasks.base import Task
from unperturb.tasks.labels import Labels
from unperturb.tasks.outputs import choose_task, where_rows, with_rows
from unperturb.tasks.registry import TASKS

Limit = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] | None
Share = Annotated[float, Field(ge=0, lt=1, strict=True)] | None
_USUAL_SHARE = {1: 0.3, 2: 0.4}  # by the gate's levels
# These were chosen on training images. The bundled removers find less than the first in most honest ones.
_USUAL_CORRECTION, _CLEAR = 0.25, 2.5
# A search by queries leaves a large correction but an ordinary collapse. Subtracting would spoil its right answers.
_CLEAREST_CORRECTION = 1.0


@checked
class Thresholds:
    """An image is suspect if either score is above its threshold. A score without one is not used.

    Attributes:
        max_collapse: For how much of the model's answer is lost on purifying, as the task measures that.
        max_correction: For the root mean square of the remover's correction, in grey levels.
        clear_below: An image whose correction is no larger is cleared at once, and is never purified.
    """

    max_collapse: Limit = None
    max_correction: Limit = None
    clear_below: Limit = None


_UNCALIBRATED = Thresholds(max_collapse=20, max_correction=1)


class Inspection(NamedTuple):
    """What a gate finds in a batch.

    `returned` and `again` are the model's, on the images and on `purified`. `bare` is what the task reads in the
    first. `corrected` is what each image would get as a suspect, and `subtracted` as a clear attack.
    """

    returned: Any
    again: Any
    purified: Tensor
    bare: Tensor
    corrected: Tensor
    subtracted: Tensor
    collapse: Tensor
    correction: Tensor


class Gated(Defended):
    """The model's outputs under faint noise or, for a suspect, on the purified image.

    An attack pushes the right class down, and so marks it. For a clear attack, `share` of the bare logits is
    therefore subtracted. The gradient is that of the branch which an image takes.
    """

    screens = True
    tailored_attacks = ("gate-evade", "gate-trip")
    unprotected_part = "model"

    def __init__(
        self,
        purifier: Preprocessor,
        classifier: Callable[..., Any],
        thresholds: Thresholds,
        share: float | None = None,
        task: str | None = None,
        faint_noise: float = 0,
        levels: int = 2,
    ) -> None:
        super().__init__(purifier, classifier)
        self.faint_noise, self.levels = faint_noise, levels
        self.thresholds, self._share, self._task_name = thresholds, share, task
        self._task: Task | None = None  # until the model's first output shows it

    def fingerprint_settings(self) -> dict[str, Any]:
        later = (
            {"faint_noise": self.faint_noise, "levels": self.levels} if self.faint_noise or self.levels > 1 else {}
        )
        return {"thresholds": self.thresholds, "share": self._share, "task": self._task_name, **later}

    def with_settings(self, thresholds: Thresholds, share: float | None) -> "Gated":
        return self._with(thresholds=thresholds, _share=share)

    @property
    def share(self) -> float:
        if self._share is not None:
            return self._share
        return _USUAL_SHARE[self.levels] if self._task is None or self._task.has_logits else 0

    def decide(self, images: Tensor, key: Key | None = None) -> Decision:
        check_images(images)
        if not torch.compiler.is_exporting() and len(images) == 0:
            return Decision(self.model_output(images, key), images, images.new_empty(0), images.new_empty(0).bool())
        found = self.inspect(images, key, may_skip=not torch.compiler.is_exporting())
        score = self.score(found)
        flagged = ~(score <= 1)  # NaN is suspect too
        assert self._task is not None
        again = self._task.written(found.again, found.corrected) if self._task.has_logits else found.again
        seen = where_rows(flagged, found.purified, images)
        outputs = (self._activation or Activation()).restored(
            where_rows(flagged, again, found.returned), images.shape[0]
        )
        return Decision(outputs, seen, score, flagged)

    def inspect(self, images: Tensor, key: Key | None, *, may_skip: bool = False) -> Inspection:
        """Both answers and both scores. With `may_skip`, an image that is cleared stands for its purified self."""
        count, clear_below = images.shape[0], self.thresholds.clear_below
        returned, task = self.model_logits(self._faintly_noised(images, key), key), self._task
        assert task is not None
        bare = at_least_float32(task.read(returned, count))
        if (estimate := self._preprocessor.correction(images)) is not None:
            correction = correction_size(estimate).to(bare)
        elif clear_below is None and self.thresholds.max_collapse is not None:
            correction = bare.new_zeros(count)
        else:  # no image would ever be flagged
            setting = "max_correction alone" if clear_below is None else "clear_below"
            raise UnperturbError(f"{setting} needs a purifier with a remover, as the bundled default has")
        if may_skip and clear_below is not None:
            rows = (correction > clear_below).nonzero()[:, 0].to(images.device)
            purified, again = self._some_purified(images, key, estimate, rows, returned)
        else:
            purified = self._purified(images, key, estimate)
            again = self.model_logits(purified, key)
        after = at_least_float32(task.read(again, count))
        subtracted = after - self.share * bare if self.share else after
        collapse = task.collapse(bare, after)
        found = Inspection(returned, again, purified, bare, subtracted, subtracted, collapse, correction)
        if self.levels == 1 or not self.share:
            return found
        return found._replace(corrected=where_rows(self._clearness(found) > 1, subtracted, after))

    def _clearness(self, found: Inspection) -> Tensor:
        """Above 1, the bare logits are subtracted."""
        if self.levels == 1:
            return torch.maximum(*self.multiples(found))
        capped = found._replace(correction=found.correction.clamp_max(_CLEAREST_CORRECTION))
        return self.multiples(capped)[0] / _CLEAR

    def score(self, found: Inspection) -> Tensor:
        """The larger of the two scores, each as a multiple of its threshold, but at most 1 if the answer stands."""
        collapse, correction = self.multiples(found)
        if (clear_below := self.thresholds.clear_below) is not None:
            collapse = torch.where(found.correction > clear_below, collapse, 0)
        score, task = torch.maximum(collapse, correction), self._task
        if self.levels == 1 or task is None or not task.has_logits:
            return score
        stands = task.agrees(task.answers(found.corrected), task.answers(found.bare))
        return torch.where(stands, score.clamp_max(1.0), score)

    def exposed(self, images: Tensor, key: Key) -> Exposed:
        found = self.inspect(images, key)
        collapse, correction = self.multiples(found)
        if (clear_below := self.thresholds.clear_below) is not None:
            collapse = torch.minimum(collapse, found.correction / clear_below)
        scores = torch.stack([collapse, correction], 1)
        return Exposed(found.bare, found.corrected, found.subtracted, scores, self._clearness(found))

    def multiples(self, found: Inspection) -> tuple[Tensor, Tensor]:
        def multiple(score: Tensor, threshold: float | None) -> Tensor:
            return torch.zeros_like(score) if threshold is None else score / threshold

        limits = self.thresholds
        collapse = self.weighted(found.collapse, found.correction)
        return multiple(collapse, limits.max_collapse), multiple(found.correction, limits.max_correction)

    def weighted(self, collapse: Tensor, correction: Tensor) -> Tensor:
        """A JPEG shrinks both signs of an attack, and honest images seldom have both. The remover can only add."""
        return collapse * (correction / _USUAL_CORRECTION).clamp_min(1.0) if self.levels > 1 else collapse

    @torch.no_grad()
    def sketch(self, shape: Sequence[int]) -> tuple[float, ...]:
        """A few numbers from the model's outputs on made-up images. Its file's name and format leave them alike."""
        gate, outputs = self._with(), []
        device = device_of(as_module(self.classifier)) or device_of(self) or torch.device("cpu")
        for cells in (3, 8, 24):
            coarse = Key(cells).normal(torch.empty(1, shape[0], cells, cells)).sigmoid()
            image = functional.interpolate(coarse, tuple(shape[1:]), mode="bilinear").to(device)
            with global_noise(Key(0), device), foreign_code():
                returned = gate.model_logits(image, Key(0))
            task = gate._task
            assert task is not None
            row = task.read(returned, 1).cpu().double().nan_to_num(0, 0, 0)
            outputs.append((row - row.mean() if task.has_classes and task.has_logits else row).flatten())
        values = torch.cat(outputs)[None]  # whose random projections keep its distance from another model's
        return tuple(float(f"{(values * Key(number).normal(values)).sum():.5g}") for number in range(16))

    def _faintly_noised(self, images: Tensor, key: Key | None) -> Tensor:
        """A search by queries walks along the edge between two answers, and fresh noise blurs that edge."""
        if not self.faint_noise:
            return images
        x = at_least_float32(images)
        noise = (key or Key()).fold("faint").normal(x)
        return x.addcmul(noise, exposure(x), value=self.faint_noise / 255).clamp(0, 1).to(images)

    @property
    def random(self) -> bool:
        return bool(self.faint_noise) or super().random

    def draws(self, wanted: int) -> int:
        return wanted if self.faint_noise else super().draws(wanted)

    def _purified(self, images: Tensor, key: Key | None, estimate: Tensor | None) -> Tensor:
        is_direct = self.purifier is self._preprocessor and not self._straight_through
        if estimate is not None and is_direct and takes(self.purifier, "correction"):
            return self.purifier(images, key=key, correction=estimate)  # so that the remover runs once
        if (purified := self.model_input(images, key)).shape[1:] != images.shape[1:]:
            raise UnperturbError("gated needs a purifier that keeps the image's shape")
        return purified.to(images)

    def _some_purified(
        self, images: Tensor, key: Key | None, estimate: Tensor | None, rows: Tensor, returned: Any
    ) -> tuple[Tensor, Any]:
        """The images and the model's outputs, purified in those `rows`. Each keeps the noise of its place."""
        if len(rows) == 0:
            return images, returned
        key = key and key_for_rows(key, rows, len(images))
        part = self._purified(images[rows], key, None if estimate is None else estimate[rows])
        again = with_rows(returned, len(images), rows, self.model_logits(part, key))
        return images.index_copy(0, rows, part), again

    def _task_of(self, returned: Any, count: int) -> Task:
        self._task = self._checked(choose_task(self._task_name, self.classifier, returned, count))
        return self._task

    def _checked(self, task: Task) -> Task:
        if isinstance(task, Labels):
            raise UnperturbError("gated needs the model's logits, and it returns only labels")
        stated = TASKS.find(self._task_name or task.name).load()
        if stated.collapse is not type(task).collapse:
            raise UnperturbError(
                f"its thresholds are for the task {stated.name}, and this model was taken for {task.name}: "
                f"pass --task {stated.name}"
            )
        if self._share and not task.has_logits:
            raise UnperturbError(f"share subtracts logits, which the task {task.name} does not have: leave it out")
        return task

    def adapted(self, image: Tensor, task: Task) -> Defence:
        return self._with_adapted_parts(image, task)._with(_task=self._checked(task))

    def seconds(self, timed: Timer, gradient: bool) -> float:
        return self._plain().seconds(timed, gradient) + timed(self.bare(), gradient)


def gated(
    classifier: Any,
    purifier: Preprocessor | None,
    *,
    max_collapse: Limit = None,
    max_correction: Limit = None,
    clear_below: Limit = None,
    share: Share = None,
    faint_noise: Annotated[float, Field(ge=0, le=32, strict=True)] = 3,
    levels: Literal[1, 2] = 2,
    task: str | None = None,
) -> Gated:
    """The model answers, unless the image looks attacked. `unperturb screen` sets the thresholds.

    A suspect gets the answer on the purified image, and is flagged if that answer differs.

    Args:
        max_collapse: An image is suspect if more than this of the model's answer is lost on purifying. The loss
            counts for more where the remover finds more than a quarter of a grey level.
        max_correction: It is also suspect if the remover's estimate of the attack has a root mean square above so
            many grey levels. If only one threshold is given, the other is not used.
        clear_below: An image whose correction is no larger is cleared without being purified.
        share: The share of the bare logits that is subtracted from the purified ones for a clear attack, which is
            2.5 times past `max_collapse` with a correction of at most one grey level counted. By default it is 0.4,
            or 0 for outputs that are no logits.
        faint_noise: The deviation, in grey levels at full exposure, of the fresh noise on every image that the
            model sees unpurified. It spoils a search by queries.
        levels: With 1, the collapse is not weighted, and every suspect is flagged and counts as a clear attack.
            That costs noisy photos dearly.
        task: What the model's outputs mean. By default it is guessed.
    """
    if purifier is None:
        raise UnperturbError("gated needs a purifier")
    thresholds = Thresholds(max_collapse, max_correction, clear_below)
    if max_collapse is None and max_correction is None:
        warn(
            "gated has no thresholds from your clean images, so it takes rough ones, and may flag many honest "
            "images or few attacked ones. Use the settings.toml that `unperturb screen` writes"
        )
        thresholds = dataclasses.replace(_UNCALIBRATED, clear_below=clear_below)
    if clear_below and thresholds.max_correction and clear_below > thresholds.max_correction:
        raise UnperturbError("clear_below must not be above max_correction, which makes an image suspect")
    if task is not None:
        TASKS.find(task)
    return Gated(purifier, classifier, thresholds, share, task, faint_noise, levels)
