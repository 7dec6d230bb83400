"""What fine-tuning gained: a short evaluation of the denoiser before and after, on held-out images."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from unperturb.attacks.registry import CLEAN
from unperturb.data.classes import match_classes
from unperturb.defences.loading import load_purifier
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, warn
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.options import EvaluateConfig
from unperturb.evaluation.reports.tables import measure, threat_text
from unperturb.models.architectures.classifier import Classifier, class_names
from unperturb.models.formats.denoisers import suited_settings
from unperturb.training.denoising import DenoiserObjective, TrainingSet
from unperturb.training.inputs import TrainingInputs
from unperturb.training.record import Comparison, Estimate
from unperturb.training.subset import Subset

_COUNT, _DRAWS = 32, 2
_ATTACK, _STEPS = "pgd-transfer", 10
# A model that states no size is shown images as they are, unless that would take very long.
_LARGEST_NATIVE, _USUAL_SIDE = 512, 224


def compare(inputs: TrainingInputs, objective: DenoiserObjective, device: torch.device) -> Comparison | None:
    """Behind the first guiding classifier. None if there is no classifier, or no model to compare with."""
    guided = next((each for each in objective.sets if each.classifiers), None)
    if guided is None or inputs.settings.init is None:
        return None
    used: dict[str, Any] = objective.config.suited_settings()
    used |= {"precision": inputs.config.precision, "device": device}
    try:
        denoisers = {"before": inputs.model(inputs.settings.init), "after": inputs.out}
        methods = {
            # The model that it started from may have had no remover, and is then not adaptive either.
            name: load_purifier("one-shot", each, **used | {"remover": suited_settings(each).get("remover", 0)})
            for name, each in denoisers.items()
        }
        report = _evaluate(inputs, guided, methods, device)
    except UnperturbError as error:  # the model is whole, and must not be lost over this
        warn(f"the denoiser was not compared with the one that it started from: {error}")
        return None
    clean, attacked = (
        {
            "bare" if row["method"] == BARE else row["method"]: Estimate.model_validate(row)
            for row in report["results"]
            if row["attack"] == attack
        }
        for attack in (CLEAN, _ATTACK)
    )
    return Comparison(
        measure=measure(report),
        classifier=guided.settings.classifiers[0],
        attack=_ATTACK,
        steps=_STEPS,
        threat=threat_text(report),
        count=report["data"]["count"],
        clean=clean,
        attacked=attacked,
    )


def _evaluate(inputs: TrainingInputs, guided: TrainingSet, methods: Any, device: torch.device) -> dict[str, Any]:
    classifier, given = guided.classifiers[0], inputs.model(guided.settings.classifiers[0])
    is_small = max(max(shape[1:]) for shape in guided.shapes) <= _LARGEST_NATIVE
    try:  # on the whole set, since a few images may not show which classes it has
        labels = match_classes(guided.source, class_names(classifier.model), classifier.classes)
    except UnperturbError:
        labels = None

    def evaluation(labels: list[int] | None, scratch: str) -> Evaluation:
        held_out: Any = Subset(guided.source, guided.held_out_indices, labels)
        config = EvaluateConfig(
            data=held_out,
            out=None,
            classifier=given,
            method=methods,
            attack=(_ATTACK,),
            steps=_STEPS,
            draws=_DRAWS,
            count=min(_COUNT, len(held_out)),
            size="auto" if is_small or isinstance(classifier.model, Classifier) else str(_USUAL_SIDE),
            norm=guided.settings.norm,
            eps=guided.settings.threat.eps_text,
            device=None if callable(given) else str(device),
            trust_code=inputs.config.trust_code,
        )
        return Evaluation(config, Path(scratch))

    with tempfile.TemporaryDirectory() as scratch:
        job = evaluation(labels, scratch)
        if labels is None or job.setup.sample.findings:
            warn("the data's labels do not fit the classifier, so its own clean answers are the reference")
            job = job if labels is None else evaluation(None, scratch)
        return job.run()
