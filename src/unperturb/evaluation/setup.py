"""What every run starts from: its models and its sample, both checked."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unperturb._util.choices import is_function, is_ours, names_code
from unperturb.attacks.attack import Attack
from unperturb.attacks.threat import Threat
from unperturb.data.loading import open_data
from unperturb.data.source import Source, survey
from unperturb.defences.adapter import as_preprocessor
from unperturb.defences.base import Defence
from unperturb.defences.methods import Method, with_auto_resolved
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, collecting, explained, warn
from unperturb.evaluation.checks import Finding
from unperturb.evaluation.folder import RunFolder, refuse_inside_data
from unperturb.evaluation.guards import Bonuses, with_class_names
from unperturb.evaluation.judge import OTHER_MODEL, Judge
from unperturb.evaluation.models import ModelSpecs, WorkerModels
from unperturb.evaluation.options import DataOptions
from unperturb.evaluation.sample import (
    Resize,
    Sample,
    SavedAttack,
    draw_sample,
    in_groups,
    trial_images,
    usual_batch,
)
from unperturb.identity import Probe, fingerprint, name_of, probe
from unperturb.keys import Key
from unperturb.migrate import Defaults
from unperturb.models.specs import Spec, pinned
from unperturb.models.trained import trained_on
from unperturb.purify.rounds import Round
from unperturb.tasks.labels import Labels


@dataclass(frozen=True)
class Sampling:
    """What a command decides about its sample.

    Attributes:
        count: How many images to take unless the user says, or all if the data has fewer.
        size: The size to use unless the user says.
        adversarial: Saved attacks. The sample is then every image that all of them have.
        for_tuning: Whether to take the images that an evaluation would reach last.
        earlier: The ids of the images that the run began with, and then of those that each later command added.
    """

    count: int
    size: str = "auto"
    adversarial: Sequence[Spec] = ()
    for_tuning: bool = False
    earlier: Sequence[Sequence[str]] = ()


class Setup:
    """`findings` are the warnings that are known before any attack has run."""

    def __init__(
        self,
        config: DataOptions,
        classifier: Any,
        methods: Mapping[str, Method],
        sampling: Sampling,
        defaults: Defaults,
        task: str | None = None,
        other: Any = None,
    ) -> None:
        """`other` is a second model, on which attacks may be made."""
        self.config, self.defaults, self._sampling = config, defaults, sampling
        self.seed, self._size = int(config.seed), str(config.size or sampling.size)
        self.key = Key(self.seed, generator=defaults.generator)
        options = ("prompt", "min_cosine")  # which an experiment lacks
        self._task_options = {name: value for name in options if (value := getattr(config, name, None)) is not None}
        self._classifier_name = name_of(classifier)
        with collecting() as messages:
            source = config.data if isinstance(config.data, Source) else open_data(config.data)
            methods = {name: with_auto_resolved(method) for name, method in methods.items()}
            for screened in filter(None, (method.screened for method in methods.values())):
                screened.check_size(self._size)
            classifier = pinned(classifier, defaults.bundled)
            self.specs = ModelSpecs(
                classifier,
                methods,
                config.precision,
                config.device,
                config.trust_code,
                task,
                pinned(other, defaults.bundled),
                **self._task_options,
            )
            self.saved = [SavedAttack(spec, source) for spec in sampling.adversarial]
            indices = self._draw(source)
            groups = in_groups(source, indices, sampling.earlier)
            model, device = self.specs.load_classifier()
            self._warn_of_training_images(source)
            resize = Resize(self._size, model, colour=any(len(image) == 3 for image in source.read(indices)))
            self._trial = trial_images(source, groups[0], resize)
            methods = {name: with_class_names(method, model, source, config) for name, method in methods.items()}
            self.bonuses = Bonuses(methods, source, groups[0], resize, config, for_tuning=sampling.for_tuning)
            self.models = replace(self.specs, methods=self.bonuses.to_build()).defend(model, device, self._trial)
            self.specs = replace(self.specs, methods=self.bonuses.as_built(self.models.modules))
            self.image = self._trial[:1].to(device)
            self.batch = int(config.batch_size or usual_batch(self.image.shape[1:], device))
            self.sample = Sample(source, groups, resize, self.models, self.batch, config, self.key)
            self.bonuses.warn_of_reported(self.sample.fingerprints)
        self.findings = [*(Finding("input", message) for message in messages), *self.sample.findings]
        self.methods, self._weights = self.describe_methods(), fingerprint(self.models.classifier)

    def judge(self, method: str, row: str, attack: Attack | None, threat: Threat, draws: int) -> Judge:
        task = self.sample.reference.task
        return Judge(
            method=method,
            row=row,
            attack=attack,
            sprints=self.defaults.sprints,
            threat=threat,
            task=task,
            draws=draws,
            key=self.key,
            batch_size=self.batch,
        )

    def rounds(self, method: str) -> list[Round]:
        """Those that a diffusion method runs on the largest images."""
        module = self.models.modules[method]
        return list(as_preprocessor(module).for_size(*self.largest_size).rounds) if module is not None else []

    def check_attackable(self, threat: Threat, attacked: bool) -> None:
        if attacked and not self.models.sees_images:
            raise UnperturbError("the classifier gives the same outputs for every picture, so it would seem robust")
        if threat.per_pixel(self.image.numel()) > 1:
            raise UnperturbError(
                f"eps is for pixels in [0, 1], and {threat} is more than the whole image: divide by 255"
            )

    def describe_methods(self, identify: Callable[[nn.Module], str] = fingerprint) -> dict[str, dict[str, Any]]:
        """Each method's settings and fingerprints, for the report and for the run folder."""
        described, identify = {}, functools.cache(identify)
        for name, method in self.specs.methods.items():
            entry: dict[str, Any] = {"settings": dict(method.settings), "method": name_of(method.source)}
            if (module := self.models.modules[name]) is not None:
                whole = as_preprocessor(module)
                purifier = (module.preprocessor if isinstance(module, Defence) else None) or whole
                entry |= purifier.for_size(*self.largest_size).describe()
                if purifier.rounds and not isinstance(method.source, nn.Module):
                    entry["denoiser"] = name_of(method.denoiser_for(purifier.rounds))
                entry |= {key: identify(part) for key, part in whole.weighted_parts().items()}
            described[name] = entry | self.bonuses.describe(name)
        return described

    @cached_property
    def largest_size(self) -> Sequence[int]:
        """The height and width of the image with the longest side."""
        return max((shape[1:] for shape in self.sample.shapes), key=max)

    @cached_property
    def probes(self) -> dict[str, Probe]:
        """Of the bare model, and of each method that runs the user's code."""
        probes = {}
        for name, defence in self.models.defences.items():
            if name == BARE or self.specs.methods[name].is_users_code:
                with explained(f"run {name}"):
                    probes[name] = probe(defence, self.image, backward=name != BARE or self._is_users_model)
        if self.models.other is not None:
            probes[OTHER_MODEL] = probe(self.models.other, self.image, backward=True)
        return probes

    @property
    def _is_users_model(self) -> bool:
        return not is_ours(inspect.unwrap(self.models.classifier))

    @property
    def gives_gradient(self) -> bool:
        """False if the model says that it has none, or if its gradient was tried and is of no use."""
        is_stated = getattr(self.models.classifier, "differentiable", True)
        return is_stated and not self.models.gradient_fault and not isinstance(self.models.task, Labels)

    @property
    def gradients(self) -> str | None:
        """A sentence on the model's gradients, if there is anything to say of them."""
        if fault := self.models.gradient_fault:
            return f"The model gives no gradient that an attack can follow: {fault}."
        return getattr(self.models.classifier, "gradients", None)

    def run_folder(
        self, out: Path, settings: Mapping[str, Any], outputs: Sequence[str], growing: Sequence[str] = ()
    ) -> RunFolder:
        """`growing` names those of the job's `settings` that may gain entries, as the sample may gain images."""
        if not isinstance(self.config.data, Source):
            refuse_inside_data(out, os.fspath(self.config.data))
        probes = self.probes if self.config.out is not None else {}  # nothing resumes a run without a folder
        sample, whole = self.sample, {**self.settings(), **settings}
        del whole["count"]
        whole["images"] = {str(group.stop): sample.group_fingerprint(group) for group in sample.groups}
        if len(sample.groups) > 1 and sample.reference.task is not self.models.task:
            raise UnperturbError(
                f"the task {self.models.task.name} tells each image from all the others, so more images "
                f"would change the results in {out}: choose another --out"
            )
        if (out / "run.json").exists():
            unknown = (name for name, each in probes.items() if each.answer is None)
            message = "Its noise follows no seed, so nothing checked that it is unchanged since this run began."
            self.findings += [Finding("unchecked-resume", message, name) for name in unknown]
            if isinstance(self.models.task, Labels):
                message = "Labels alone cannot show that the model is unchanged since this run began."
                self.findings.append(Finding("unchecked-resume", message))
        return RunFolder(
            out,
            whole,
            outputs,
            self.defaults,
            {name: each.answer for name, each in probes.items() if each.answer is not None},
            {name: each.gradient for name, each in probes.items() if each.gradient is not None},
            ("images", *growing),
            [sample.ids[each.start : each.stop] for each in sample.groups],
        )

    def settings(self) -> dict[str, Any]:
        """All that results depend on here. Files count by their content, so they may move."""
        return {
            "seed": self.seed,
            "count": len(self.sample.ids),
            "size": self._size,
            "batch size": self.batch,
            "precision": self.specs.precision,
            "classifier": self._weights,
            "images": self.sample.fingerprint,
            "methods": {
                name: {field: value for field, value in entry.items() if field != "denoiser" or is_function(value)}
                for name, entry in self.methods.items()
            },
            **({"factory": self.specs.classifier} if names_code(self.specs.classifier) else {}),
            "task": self.models.task.name,
            **self._task_options,
        }

    @property
    def description(self) -> dict[str, Any]:
        """The part of a report that says what was run."""
        return {
            "reference": self.sample.reference.kind,
            "task": self.models.task.name,
            **self._task_options,
            "data": {
                "name": name_of(self.config.data),
                "count": len(self.sample.ids),
                "labelled": self.sample.reference.labelled,
                "available": len(self.sample.source),
                "shapes": [list(shape) for shape in sorted(set(self.sample.shapes))],
                "fingerprint": self.sample.fingerprint,
            },
            "classifier": {
                "name": self._classifier_name,
                "classes": self.sample.label_count,
                "weights": self._weights,
                "differentiable": self.gives_gradient,
                "gradients": self.gradients,
            },
            "methods": self.methods,
            "seed": self.seed,
            "batch_size": self.batch,
            "precision": self.specs.precision,
            "device": self.models.device.type,
            "generator": self.defaults.generator,
            "versions": {name: version(name) for name in ("unperturb", "torch", "pyautoattack", "diffusers")},
        }

    def for_workers(self) -> WorkerModels:
        if not self.specs.are_portable:
            raise UnperturbError(
                "workers load their own models: name each as a spec, such as package.module:function"
            )
        torch.cuda.empty_cache()  # the first worker shares this process's GPU
        return WorkerModels(self.specs, self._trial, self.models.fingerprints())

    def _warn_of_training_images(self, source: Source) -> None:
        parts = (
            part for each in self.specs.methods.values() for part in (each.denoiser, each.settings.get("guard"))
        )
        for spec in dict.fromkeys([self.specs.classifier, *parts]):
            if (seen := trained_on(spec)) and not self._sampling.for_tuning and survey(source).identity in seen:
                warn(f"{spec} was trained on this data, so it will do worse on new images")

    def _draw(self, source: Source) -> list[int]:
        count, for_tuning = self.config.count, self._sampling.for_tuning
        among = set.intersection(*(set(saved.partner) for saved in self.saved)) if self.saved else None
        if not (available := len(source if among is None else among)):
            raise UnperturbError(
                "the adversarial sets have no image in common" if self.saved else "there is no data"
            )
        if count and count > available:
            warn(f"{count} images were asked for, and there are {available}")
        usual = available if self.saved else self._sampling.count
        if for_tuning:
            usual = min(usual, max(1, available // 2))  # half is left for the evaluation
        tuned_on = frozenset[str]().union(*(method.tuned_on for method in self.specs.methods.values()))
        excluded = () if for_tuning else tuned_on
        return draw_sample(source, count or usual, self.seed, among=among, excluding=excluded, from_end=for_tuning)
