"""The steps of `screen`: load, calibrate, screen and write."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from unperturb._util.files import expand_home
from unperturb.defences.adapter import try_on
from unperturb.defences.gated import Gated, Inspection
from unperturb.defences.methods import with_auto_resolved
from unperturb.defences.settings_files import Screened, SettingsFile, write_settings
from unperturb.deploy.predictions import label_names
from unperturb.deploy.screening.calibration import calibrate, check_enough, correction_under_noise, images_needed
from unperturb.deploy.screening.inputs import Images, Item, OnFailure, open_images, read_items, stacked
from unperturb.deploy.screening.options import GATED, SETTINGS_NAME, ScreenConfig
from unperturb.deploy.screening.result import Screening, Suspect, thumbnail, write_outputs
from unperturb.errors import UnperturbError, explained, warn
from unperturb.evaluation.runner.models import ModelSpecs
from unperturb.evaluation.runner.sample import Resize, draw_sample, usual_batch
from unperturb.keys import Key
from unperturb.models.formats.bundled import pinned
from unperturb.purify.preprocessor import Preprocessor
from unperturb.tasks.rows import where_rows

_USUAL_CLEAN = 1000
_MOST_SHOWN = 200
_MOST_TRIED = 64


class ScreenJob:
    """An image's noise follows its content, so its score does not depend on its name or on the other images.

    Args:
        failed: Is told of each image that cannot be screened. The others go on, unless it raises.
    """

    def __init__(self, config: ScreenConfig, images: Sequence[Any], failed: OnFailure) -> None:
        self.config, self._failed = config, failed
        self.images = [*map(open_images, images)]
        self.clean = None if config.clean is None else self._sampled(open_images(config.clean))
        self._method, self._size = with_auto_resolved(config.gate), config.screening_size
        if self.clean is not None:
            self._method = dataclasses.replace(self._method, screened=None)
        elif self._method.screened:
            self._method.screened.check_size(self._size)
        if config.out is not None and any(map(callable, (self._method.denoiser, *self._method.settings.values()))):
            raise UnperturbError("settings.toml names the purifier and the denoiser, so give them as specs")
        self._load()
        if self.clean is not None:
            check_enough(len(self.clean.indices), config.false_alarms, 1 + self._has_remover)

    def _sampled(self, clean: Images) -> Images:
        count = self.config.count or max(_USUAL_CLEAN, 2 * images_needed(self.config.false_alarms, 2))
        return clean._replace(indices=draw_sample(clean.source, count, self.config.seed))

    def _load(self) -> None:
        config, method = self.config, self._method
        task = config.task or method.settings.get("task")
        if self.clean is not None:  # any threshold will do until the clean images have set them
            method = method.with_settings(
                {"max_collapse": 1, "max_correction": None, "clear_below": None, "task": task}
            )
        specs = ModelSpecs(
            pinned(config.classifier), {GATED: method}, config.precision, config.device, config.trust_code, task
        )
        model, self._device = specs.load_classifier()
        screened = method.screened
        colour = screened.colour if screened else any(len(image) == 3 for image in self._examples())
        self._resize = Resize(self._size, model, colour)
        trial = self._trial(model)
        self.models = specs.defend(model, self._device, trial)
        self._gate, self._task = cast(Gated, self.models.defences[GATED]), self.models.task
        self._names = label_names(self.models.classifier, self._task)
        self.purifier = cast(Preprocessor, self._gate.preprocessor)
        with torch.no_grad():
            self._has_remover = self.purifier.correction(trial) is not None
        if config.shortcut and not self._has_remover:
            raise UnperturbError("--shortcut needs a purifier with a remover, as the bundled default has")
        self._answers_by_gallery = self._task.has_classes and not self._task.takes_labels
        if self._answers_by_gallery and self.clean is None:
            raise UnperturbError("an embedding's answer is the nearest clean image, so this model needs --clean")

    def _trial(self, model: nn.Module) -> Tensor:
        """An image that the model takes, so that an odd first upload stops nothing. Failing that, the first."""
        first = None
        for image in itertools.islice(self._examples(), _MOST_TRIED):
            trial = self._resize(image)[None].to(self._device)
            with suppress(UnperturbError):
                try_on(model, trial)
                return trial
            first = trial if first is None else first
        if first is None:
            raise UnperturbError(f"no {'' if self.clean is None else 'clean '}image can be read")
        return first

    def _examples(self) -> Iterator[Tensor]:
        for images in self.images if self.clean is None else [self.clean]:
            yield from (item.image for item in read_items(images, lambda _reason: None))

    @property
    def count(self) -> int:
        """How many images it will go through, with the clean ones."""
        return sum(len(each.indices) for each in (*self.images, self.clean) if each is not None)

    @torch.no_grad()
    def run(self, advance: Callable[[int], None] = lambda _count: None) -> Screening:
        fingerprints = [] if self.clean is None else self._calibrate(self.clean, advance)
        paths: list[str] = []
        scores, answers = [torch.empty(0)], []
        suspects: list[Suspect] = []
        items = itertools.chain.from_iterable(read_items(images, self._failed) for images in self.images)
        for batch, found in self._inspected(items, self._failed):
            score = self._gate.score(found)
            outputs = where_rows(score > 1, found.corrected, found.bare)
            paths += [item.path for item in batch]
            scores.append(score.float().cpu())
            answers.append(self._task.answers(outputs).cpu())
            if self.config.out is not None:
                suspects = heapq.nlargest(_MOST_SHOWN, [*suspects, *self._suspects(batch, found, score)])
            advance(len(batch))
        score, answer = torch.cat(scores), torch.cat(answers or [torch.empty(0, dtype=torch.long)])
        file = self._settings_file(fingerprints)
        settings = {
            "method": GATED,
            **({} if file.denoiser is None else {"denoiser": file.denoiser}),
            **file.settings,
        }
        rate = None if self.clean is None else self.config.false_alarms
        result = Screening(
            score, score > 1, answer, [*map(self._text, answer)], paths, settings, rate, len(fingerprints)
        )
        if self.config.out is not None:
            write_outputs(out := expand_home(self.config.out), result, suspects)
            write_settings(out / SETTINGS_NAME, file)
        return result

    def _calibrate(self, clean: Images, advance: Callable[[int], None]) -> list[str]:
        """Sets the thresholds, and returns the fingerprints of the images that did."""

        def passed_over(reason: str) -> None:
            warn(f"passing over a clean image: {reason}")

        paths, fingerprints, collapses, corrections, noisy, outputs = [], [], [], [], [], []
        config = self.config
        for batch, found in self._inspected(read_items(clean, passed_over), passed_over):
            paths += [item.path for item in batch]
            fingerprints += [item.fingerprint for item in batch]
            collapses.append(found.collapse.cpu())
            corrections.append(found.correction.cpu())
            outputs.append(found.bare.cpu())
            if self._has_remover and config.sensor_noise:
                images, key = stacked(batch).to(self._device), self._key(batch)
                noisy.append(correction_under_noise(self.purifier, images, config.sensor_noise, key).cpu())
            advance(len(batch))
        check_enough(len(paths), config.false_alarms, 1 + self._has_remover)
        correction = torch.cat(corrections) if self._has_remover else None
        under_noise = torch.cat(noisy) if noisy else None
        thresholds = calibrate(
            torch.cat(collapses), correction, config.false_alarms, config.shortcut, under_noise=under_noise
        )
        share = self._method.settings.get("share")
        if self._task.has_logits and all(map(self._task.are_probabilities, outputs)):
            warn("the model returns probabilities, which hide most of an answer's collapse: give it logits instead")
            share = share or 0
        self._gate = self._gate.with_settings(thresholds, share)
        self._task = self._task.fitted(outputs)
        self._names = paths if self._answers_by_gallery else self._names
        return fingerprints

    def _inspected(self, items: Iterable[Item], failed: OnFailure) -> Iterator[tuple[list[Item], Inspection]]:
        resized = (item._replace(image=self._resize(item.image)) for item in items)
        for shape, alike in itertools.groupby(resized, key=lambda item: item.image.shape):
            while batch := list(
                itertools.islice(alike, self.config.batch_size or usual_batch(shape, self._device))
            ):
                yield from self._together_or_alone(batch, failed)

    def _key(self, batch: list[Item]) -> Key:
        return Key(self.config.seed, [item.fingerprint for item in batch])

    def _together_or_alone(self, batch: list[Item], failed: OnFailure) -> Iterator[tuple[list[Item], Inspection]]:
        try:
            with explained(f"screen {batch[0].path}"):
                found = self._gate.inspect(stacked(batch).to(self._device), self._key(batch), may_skip=True)
        except UnperturbError as error:
            reason = str(error)
        else:
            yield batch, found
            return
        if len(batch) == 1:
            failed(reason)
        else:
            for item in batch:
                yield from self._together_or_alone([item], failed)

    def _suspects(self, batch: list[Item], found: Inspection, score: Tensor) -> Iterator[Suspect]:
        collapse, correction = self._gate.multiples(found)
        bare, defended = self._task.answers(found.bare), self._task.answers(found.corrected)
        for row in (score > 1).nonzero()[:, 0].tolist():
            yield Suspect(
                score=float(score[row]),
                path=batch[row].path,
                collapse=float(collapse[row]),
                correction=float(correction[row]),
                bare_answer=self._text(bare[row]),
                answer=self._text(defended[row]),
                given=thumbnail(batch[row].image),
                purified=thumbnail(found.purified[row]),
            )

    def _text(self, answer: Tensor) -> str:
        if self._answers_by_gallery and self._names:
            return self._names[int(answer)]
        return self._task.text(answer, self._names)

    def _settings_file(self, fingerprints: list[str]) -> SettingsFile:
        method, rounds = self._method, self.purifier.rounds
        own = dataclasses.asdict(self._gate.thresholds) | {"share": self._gate.share, "task": self._task.name}
        settings = {name: value for name, value in {**method.settings_today, **own}.items() if value is not None}
        denoiser = method.denoiser_for(rounds) if rounds else None
        precision = self.purifier.describe().get("precision")
        screened = method.screened or Screened(self._size, self._resize.colour, precision)
        return SettingsFile(
            GATED, denoiser, settings, method.tuned_on.union(fingerprints), method.defaults, screened
        )
