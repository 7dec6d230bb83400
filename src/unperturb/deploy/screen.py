"""`screen`: sets a gate's thresholds from clean images, and finds which other images were attacked.

- `screen.csv` has each image's `path`, its `score`, whether it is `flagged`, and its `answer`. A score above 1 is
  flagged, and the answer is then the defended one.
- `screen.html` shows the flagged images, each with the bare model's answer and the defended one.
- `settings.toml` is the defence `gated` with these thresholds, for any `--method`.
"""

import base64
import csv
import heapq
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import jinja2
import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import to_pil_image

from unperturb._util.files import as_text, atomic_write, expand_home
from unperturb._util.tensors import device_of
from unperturb._util.words import plural
from unperturb.data.specs import examples
from unperturb.defences.adapter import as_module, try_on
from unperturb.defences.building import build_defence
from unperturb.defences.gated import Gated, Inspection
from unperturb.defences.methods import with_auto_resolved
from unperturb.defences.settings_files import LARGEST_SKETCHED, Screened, SettingsFile, write_settings
from unperturb.deploy.calibration import calibrate, check_enough, correction_under_noise, images_needed, outliers
from unperturb.deploy.inputs import Images, Item, OnFailure, open_images
from unperturb.deploy.models import (
    answers_by_gallery,
    batches,
    channels_taken,
    denoiser_spec,
    label_names,
    together_or_alone,
    wanted_side,
    with_channels,
)
from unperturb.deploy.options import GATED, PAGE_NAME, SETTINGS_NAME, TABLE_COLUMNS, TABLE_NAME, ScreenConfig
from unperturb.errors import UnperturbError, explained, warn
from unperturb.evaluation.sample import Resize, draw_sample, usual_batch
from unperturb.keys import Key
from unperturb.models.loading import load_classifier
from unperturb.models.specs import Spec
from unperturb.purify.preprocessor import Preprocessor
from unperturb.runtime.devices import choose_device
from unperturb.tasks.outputs import choose_task, where_rows

_USUAL_CLEAN = 1000
_MOST_TRIED = 64
_HIGHEST = 1e6  # for a score that is not finite, which a gate flags
_MOST_SHOWN, _THUMBNAIL = 200, 128


@dataclass(frozen=True)
class Screening:
    """The findings, with one row an image.

    Attributes:
        score: How suspect each image is, as a multiple of the threshold.
        flagged: Whether its score is above 1.
        answer: The answer of the defence `gated`: the model's under faint noise, unless the image is flagged. It
            is a class index, a mask of labels, rows of boxes or, for an embedding, the position of the nearest
            clean image.
        text: That answer in words.
        path: The image's path, or its position in a tensor.
        settings: The defence with these thresholds, for `load_defence(model=model, **settings)`, which refuses
            another model.
        false_alarms: The guaranteed rate, or None if the thresholds were given.
        clean_count: How many clean images set them.
        outliers: The paths of those that looked attacked. The guarantee does not cover images like them.
    """

    score: Tensor
    flagged: Tensor
    answer: Tensor = field(repr=False)
    text: list[str] = field(repr=False)
    path: list[str] = field(repr=False)
    settings: dict[str, Any]
    false_alarms: float | None
    clean_count: int
    outliers: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        """The findings in a sentence or two."""
        flagged = f"Flagged {int(self.flagged.sum()):,} of {plural(len(self.path), 'image')}"
        if self.false_alarms is None:
            return f"{flagged}, at the thresholds that were given."
        usual = f"{self.clean_count - len(self.outliers):,} {'ordinary ' * bool(self.outliers)}clean ones"
        return (
            f"{flagged}. If all were honest, and like the {usual}, at most "
            f"{100 * self.false_alarms:g}% would be flagged on average: "
            f"{self.false_alarms * len(self.path):,.1f} of these."
        )


@torch.inference_mode(False)
def screen(
    images: Tensor | Spec | Sequence[Spec],
    model: Spec | Callable[..., Any],
    *,
    clean: Tensor | Spec | None = None,
    false_alarms: float = 0.02,
    out: Spec | None = None,
    **options: Any,
) -> Screening:
    """Find which images were attacked, as `unperturb screen` does. No labels are needed.

    Args:
        images: A float NCHW batch in [0, 1], or the paths of pictures, folders or data sets.
        model: A spec, a module, or a plain function of a batch of images.
        clean: Images known not to be attacked, as a batch or a path. They set the thresholds, and are required
            unless `method` is a settings file from an earlier screen.
        false_alarms: The most that the chance of flagging an image like the clean ones may be.
        out: A folder for screen.csv, the page and settings.toml. Without one, nothing is written.
        **options: The command's other flags, with underscores, such as `method="ddpm"`, `task="multilabel"`
            or `shortcut=0.8`.

    Returns:
        An object with `score`, `flagged`, `answer`, `text` and `path`, each with one entry an image. Its
        `settings` make the same gate, as in `load_defence(model=model, **found.settings)`.
    """
    given = list(images) if isinstance(images, list | tuple) else [images]
    for each in (*given, *([] if clean is None else [clean])):
        if not isinstance(each, Tensor | str | os.PathLike):
            raise UnperturbError(f"images must be a float NCHW torch.Tensor or a path, not {type(each).__name__}")
    if callable(model) and given and isinstance(given[0], Tensor):
        model = as_module(model, given[0].dtype)
    if isinstance(options.get("set"), str):
        options["set"] = (options["set"],)
    fields: dict[str, Any] = {"classifier": model, "clean": clean, "out": out}
    config = ScreenConfig(false_alarms=false_alarms, **fields, **options)
    config.check()
    config.check_paths([each for each in given if not isinstance(each, Tensor)])
    return ScreenJob(config, given, _refuse).run()


def _refuse(reason: str) -> NoReturn:
    """Leaving an image out would shift the rows that the caller matches by position."""
    raise UnperturbError(reason)


def _pass_over(reason: str) -> None:
    warn(f"passing over a clean image: {reason}")


class _Suspect(NamedTuple):
    """A flagged image on the page. `collapse` is a multiple of the threshold, and `correction` in grey levels."""

    score: float
    path: str
    collapse: float
    correction: float
    bare_answer: str
    answer: str
    given: str
    purified: str


class ScreenJob:
    """An image's noise follows its content, so its score does not depend on its name or on the other images.

    Args:
        failed: Is told of each image that cannot be screened. The others go on, unless it raises.
    """

    def __init__(self, config: ScreenConfig, images: Sequence[Any], failed: OnFailure) -> None:
        self._config, self._failed, self._key = config, failed, Key(config.seed)
        self._images = [each for given in images for each in open_images(given, failed)]
        self._method, self._clean = with_auto_resolved(config.gate), None
        self._odd: list[str] = []
        if config.clean is not None:
            (clean,) = open_images(config.clean, _pass_over, clean=True)
            count = config.count or max(_USUAL_CLEAN, 4 * images_needed(config.false_alarms))
            self._clean = clean._replace(indices=draw_sample(clean.source, count, config.seed or 0))
            self._method = replace(self._method, screened=None)
        elif self._method.screened:
            self._method.screened.check_size(config.screening_size)
        if config.out is not None and any(map(callable, (self._method.denoiser, *self._method.settings.values()))):
            raise UnperturbError("settings.toml names the purifier and the denoiser, so give them as specs")
        self._load()
        if config.shortcut and not self._has_remover:
            raise UnperturbError("--shortcut needs a purifier with a remover, as the bundled default has")
        if self._clean is not None:
            check_enough(len(self._clean.indices), config.false_alarms)
        elif answers_by_gallery(self._task):
            raise UnperturbError("an embedding's answer is the nearest clean image, so this model needs --clean")

    @property
    def count(self) -> int:
        """How many images it will go through, with the clean ones."""
        return sum(len(each.indices) for each in (*self._images, self._clean) if each is not None)

    def _load(self) -> None:
        config, method = self._config, self._method
        task = config.task or method.settings.get("task")
        if self._clean is not None:  # any threshold will do until the clean images have set them
            method = method.with_settings(
                {"max_collapse": 1, "max_correction": None, "clear_below": None, "task": task}
            )
        model, self._device = _load_model(config)
        self._side, self._channels = wanted_side(config.screening_size, model), channels_taken(model)
        if method.screened:
            colour = method.screened.colour
        else:
            colour = self._channels != 1 and (self._channels == 3 or any(len(x) == 3 for x in self._examples()))
        self._resize = Resize(config.screening_size, model, colour)
        trial = self._trial(model)
        with explained("run the classifier"):
            # A converted model is compared with its original.
            self.model = model.checked_on(trial) if hasattr(model, "checked_on") else model
            self._task = choose_task(task, self.model, try_on(self.model, trial))
        gate = build_defence(method, self.model, config.precision, self._device)
        with explained(f"run {GATED}"), torch.no_grad():
            self._gate = cast(Gated, gate.adapted(trial, self._task))
            self.purifier = cast(Preprocessor, self._gate.preprocessor)
            self._has_remover = self.purifier.correction(trial) is not None
        self._names = label_names(self.model, self._task)
        self._screened = method.screened or self._conditions(cast(Gated, gate), trial)

    def _conditions(self, gate: Gated, trial: Tensor) -> Screened:
        screened = Screened(self._resize.size, self._resize.colour, self.purifier.describe().get("precision"))
        shape = tuple(min(side, LARGEST_SKETCHED) for side in trial.shape[1:])
        with suppress(UnperturbError):  # a model with noise of its own cannot be known again
            sketched = replace(screened, model=gate.sketch(shape), model_shape=shape)  # type: ignore[arg-type]
            sketched.check_model(gate)
            return sketched
        return screened

    def _examples(self, failed: OnFailure = lambda _reason: None) -> Iterator[Tensor]:
        for images in self._images if self._clean is None else [self._clean]:
            yield from (item.image for item in images.read(self._side, failed))

    def _trial(self, model: nn.Module) -> Tensor:
        """An image that the model takes, so that an odd first upload stops nothing. Failing that, any image."""
        trial, reasons = None, ["there is none"]
        for image in itertools.islice(self._examples(reasons.append), _MOST_TRIED):
            trial = self._resized(image)[None].to(self._device)
            with suppress(UnperturbError):
                try_on(model, trial)
                break
        if trial is None:
            raise UnperturbError(f"no {'' if self._clean is None else 'clean '}image can be read: {reasons[-1]}")
        return trial

    def _resized(self, image: Tensor) -> Tensor:
        return self._resize(with_channels(image, self._channels))

    @torch.no_grad()
    def run(self, advance: Callable[[int], None] = lambda _count: None) -> Screening:
        config, fingerprints = self._config, [] if self._clean is None else self._calibrate(self._clean, advance)
        paths: list[str] = []
        scores: list[list[float]] = []
        answers = []
        suspects: list[_Suspect] = []
        for batch, found in self._inspected(self._images, self._failed):
            score = self._gate.score(found)
            shown = _add_pictures(paths, scores, batch, score.float().nan_to_num(_HIGHEST, _HIGHEST)[:, None])
            answers.append(self._task.answers(where_rows(score > 1, found.corrected, found.bare)).cpu()[shown])
            if config.out is not None:
                suspects = heapq.nlargest(_MOST_SHOWN, [*suspects, *self._suspects(batch, found, score)])
            advance(len(shown))
        score = torch.tensor(scores).flatten()
        answer = self._task.joined(answers) if answers else torch.empty(0).long()
        file = self._settings_file(fingerprints)
        settings = {"method": GATED, **file.settings, "screened": asdict(self._screened)}
        settings |= {} if file.denoiser is None else {"denoiser": file.denoiser}
        rate, texts = None if self._clean is None else config.false_alarms, [*map(self._text, answer)]
        result = Screening(score, score > 1, answer, texts, paths, settings, rate, len(fingerprints), self._odd)
        if config.out is not None:
            _write_outputs(out := expand_home(config.out), result, suspects)
            write_settings(out / SETTINGS_NAME, file)
        return result

    def _calibrate(self, clean: Images, advance: Callable[[int], None]) -> list[str]:
        """Sets the thresholds, and returns the fingerprints of the images that did."""
        config = self._config
        paths: list[str] = []
        fingerprints, outputs = [], []
        scores: list[list[float]] = []
        for batch, found in self._inspected([clean], _pass_over):
            correction = found.correction
            if self._has_remover and config.sensor_noise:
                images, key = self._stacked(batch)
                correction = correction.maximum(
                    correction_under_noise(self.purifier, images, config.sensor_noise, key)
                )
            columns = (self._gate.weighted(found.collapse, correction), found.collapse, found.correction)
            shown = _add_pictures(paths, scores, batch, torch.stack(columns, 1))
            fingerprints += [batch[row].fingerprint for row in shown]
            outputs.append(self._task.kept(found.bare).cpu()[shown])
            advance(len(shown))
        check_enough(len(paths), config.false_alarms)
        weighted, collapse, correction = torch.tensor(scores).unbind(1)
        odd = outliers(collapse, correction, in_logits=self._task.has_logits)
        self._odd = [path for path, is_odd in zip(paths, odd, strict=True) if is_odd]
        if self._odd:
            warn(
                f"{len(self._odd):,} of the clean images look attacked, or are unlike all the others, so they "
                f"do not raise the thresholds, and their like will be flagged: {examples(self._odd, _MOST_SHOWN)}"
            )
        thresholds = calibrate(weighted, correction, config.false_alarms, config.shortcut, odd)
        share = self._method.settings.get("share")
        self._gate, self._task = self._gate.with_settings(thresholds, share), self._task.fitted(outputs)
        if answers_by_gallery(self._task):
            self._names = paths
        return fingerprints

    def _inspected(self, sources: Iterable[Images], failed: OnFailure) -> Iterator[tuple[list[Item], Inspection]]:
        """Batches of the resized images, with what the gate finds in each."""

        def most(shape: Sequence[int]) -> int:
            return self._config.batch_size or usual_batch(shape, self._device, gradients=False)

        def inspect(batch: list[Item]) -> Inspection:
            return self._gate.inspect(*self._stacked(batch), may_skip=True)

        items = (
            item._replace(image=self._resized(item.image))
            for each in sources
            for item in each.read(self._side, failed)
        )
        for batch in batches(items, lambda item: item.image.shape, most):
            yield from together_or_alone(
                batch, inspect, lambda item, why: failed(f"cannot screen {item.path}: {why}")
            )

    def _stacked(self, batch: list[Item]) -> tuple[Tensor, Key]:
        images = torch.stack([item.image for item in batch]).to(self._device)
        return images, self._key.with_ids(item.fingerprint for item in batch)

    def _suspects(self, batch: list[Item], found: Inspection, score: Tensor) -> Iterator[_Suspect]:
        collapse, correction = self._gate.multiples(found)[0], found.correction
        bare, defended = self._task.answers(found.bare), self._task.answers(found.corrected)
        for row in (score > 1).nonzero()[:, 0].tolist():
            yield _Suspect(
                score=float(score[row]),
                path=batch[row].path,
                collapse=float(collapse[row]),
                correction=float(correction[row]),
                bare_answer=self._text(bare[row]),
                answer=self._text(defended[row]),
                given=_thumbnail(batch[row].image),
                purified=_thumbnail(found.purified[row]),
            )

    def _text(self, answer: Tensor) -> str:
        if answers_by_gallery(self._task) and self._names:
            return self._names[int(answer)]
        return self._task.text(answer, self._names)

    def _settings_file(self, fingerprints: list[str]) -> SettingsFile:
        method = self._method
        own = asdict(self._gate.thresholds) | {"task": self._task.name}
        own |= {name: getattr(self._gate, name) for name in ("share", "faint_noise", "levels")}
        settings = {name: value for name, value in (method.settings_today | own).items() if value is not None}
        denoiser, tuned_on = denoiser_spec(method, self.purifier), method.tuned_on.union(fingerprints)
        return SettingsFile(GATED, denoiser, settings, tuned_on, method.defaults, self._screened)


def _add_pictures(paths: list[str], scores: list[list[float]], batch: list[Item], rows: Tensor) -> list[int]:
    """Returns the rows that began a picture. Each picture keeps the highest scores of its views.

    Clean pictures are scored in the same way, or else a second view would be a second chance of a false alarm.
    """
    for item, row in zip(batch, rows.tolist(), strict=True):
        if not item.is_hidden:
            paths.append(item.path)
            scores.append(row)
        elif paths[-1:] == [item.path]:
            scores[-1] = [*map(max, scores[-1], row)]
    return [number for number, item in enumerate(batch) if not item.is_hidden]


def _load_model(config: ScreenConfig) -> tuple[Any, torch.device]:
    """A module of the user's stays where it is, unless a device is named."""
    given: Any = config.classifier
    if callable(given) and config.device is None:
        return (model := as_module(given)), device_of(model) or torch.device("cpu")
    device = choose_device(config.device)
    if callable(given):
        return as_module(given).to(device), device
    return load_classifier(given, device=device, trust_code=config.trust_code), device


def _thumbnail(image: Tensor) -> str:
    picture = to_pil_image((255 * image[:3].cpu().float().clamp(0, 1)).round().byte())
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(buffer := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _write_outputs(folder: Path, found: Screening, suspects: Sequence[_Suspect]) -> None:
    """Programs read the table, so unlike a report's it has no byte-order mark before its first column's name."""
    writer = csv.writer(table := io.StringIO())
    writer.writerow(TABLE_COLUMNS)
    for path, score, flagged, text in zip(found.path, found.score.tolist(), found.flagged, found.text, strict=True):
        writer.writerow((as_text(path), f"{score:.8g}", "true" if flagged else "false", as_text(text)))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("unperturb.deploy"), autoescape=True, trim_blocks=True
    )
    page = templates.get_template(f"{PAGE_NAME}.jinja").render(found=found, suspects=suspects)
    for name, text in ((TABLE_NAME, table.getvalue()), (PAGE_NAME, f"{page}\n")):
        with atomic_write(folder / name) as file:
            file.write(text.encode(errors="backslashreplace"))
