"""Finds out whether a model from a lone file lacks its normalisation, by trying the usual ones."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb._util.choices import parse_assignments
from unperturb.attacks.registry import CLEAN
from unperturb.defences.registry import BARE
from unperturb.evaluation.scoring.checks import Finding
from unperturb.evaluation.scoring.statistics import paired_interval
from unperturb.models.formats.preprocessing_options import NORMALISATIONS, chosen_normalisation
from unperturb.tasks.base import Task

_GOOD_ENOUGH = 0.9
# By the words that ask for each. CIFAR-100's is too like CIFAR-10's to be told from it.
_USUAL = {
    words: parse_assignments(words.split(","))
    for words in ("mean=0,std=1", "mean=0.5,std=0.5", "mean=0,std=1/255", "mean=imagenet", "mean=cifar10")
}


def check_normalisation(
    classifier: Any, task: Task, batches: Iterable[Tensor], labels: NDArray[Any]
) -> Iterator[Finding]:
    """Warns if another normalisation gives clearly more right answers. Other models' batches are left unread."""
    if not getattr(classifier, "normalisation_is_assumed", False):
        return
    batches = list(batches)
    own = _right(classifier, task, batches, labels)
    if own.mean() >= _GOOD_ENOUGH:
        return
    channels = classifier.network_input(batches[0][:1]).shape[1]
    others = {}
    for words, options in _USUAL.items():
        if channels == 3 or options["mean"] not in NORMALISATIONS:
            other = classifier.renormalised(*chosen_normalisation(options, [0.0] * channels, [1.0] * channels))
            others[words] = _right(other, task, batches, labels)
    words, best = max(others.items(), key=lambda item: item[1].mean())
    if paired_interval(best, own)[0] > 0:
        message = (
            f"The model's normalisation seems to be missing: {own.mean():.0%} of {len(labels)} clean images are "
            f"answered rightly, and {best.mean():.0%} with {words}. Add the one that it was trained with to its "
            f"name, as in FILE,{words}."
        )
        yield Finding("normalisation", message, BARE, CLEAN)


@torch.no_grad()
def _right(classifier: Any, task: Task, batches: Sequence[Tensor], labels: NDArray[Any]) -> NDArray[Any]:
    answers = torch.cat([task.answers(task.read(classifier(batch), len(batch))) for batch in batches])
    return np.equal(answers.cpu().numpy(), labels).astype(float)
