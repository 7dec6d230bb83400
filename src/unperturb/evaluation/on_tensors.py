"""`attack` and `certify` on one batch in memory, with no folder and no report."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unperturb._util.tensors import at_least_float32, check_images, device_of
from unperturb.attacks.attack import make_attack
from unperturb.attacks.target import Target, batched_draws
from unperturb.attacks.threat import Threat
from unperturb.data.in_python import label_indices
from unperturb.data.source import NO_LABEL
from unperturb.defences.adapter import as_module, try_on
from unperturb.defences.base import Defence, as_defence
from unperturb.errors import UnperturbError, warn
from unperturb.evaluation.checks import check_gradients, check_proposals
from unperturb.evaluation.judge import attack_record, seen_by, with_clean_answers
from unperturb.evaluation.sample import usual_batch
from unperturb.evaluation.smoothing import Certificates, Smoothing
from unperturb.keys import Key
from unperturb.tasks.base import Task
from unperturb.tasks.outputs import choose_task


@torch.inference_mode(False)
def attack(
    name: str | Callable[..., Tensor],
    model: Callable[..., Any],
    images: Tensor,
    labels: Tensor | None = None,
    *,
    norm: str = "linf",
    eps: float | str | None = None,
    key: Key | None = None,
    batch_size: int | None = None,
    task: str | None = None,
    min_cosine: float | None = None,
    **settings: Any,
) -> Tensor:
    """Make adversarial images, within [0, 1] and within `eps` of `images`, or the attack's own budget.

    Args:
        name: An attack, such as "pgd-eot", "bpda-eot" or "pgd-transfer", or a function of your own.
        model: What `load_defence` returns, a `Defended`, or any module or function of a batch of images. The
            transfer, BPDA and surrogate attacks need one of the first two, to take it apart.
        images: A float NCHW batch in [0, 1].
        labels: The true class of each image. Without one, or for -1, the bare model's clean answer is attacked.
        norm: "linf" or "l2".
        eps: The budget, for pixels in [0, 1]. By default 8/255, or 0.5 in l2.
        key: Makes the attack repeatable.
        batch_size: The most images in one call of the model.
        task: What the output means, such as "embed", "detect" or "segment". By default it is guessed.
        min_cosine: For embeddings, the cosine with the clean one below which an image is won.
        **settings: The attack's own, such as `steps`, `eot`, `restarts` and `target`.
    """
    chosen, threat = make_attack(name, settings), Threat.parse(norm, eps)
    if chosen.entry.on_other_model:
        raise UnperturbError(
            f"{chosen.name} is for evaluate: here, pass the other model itself to a transfer attack"
        )
    labels = label_indices(images, labels)
    if len(images) == 0:
        return images.clone()
    x, key = _on_device_of(model, images).clamp(0, 1), _checked_key(key, images)
    defence, meaning, differentiable = _adapted(as_module(model, images.dtype), x[:1], task, min_cosine)
    batch = _batch(batch_size, x)
    if obstacle := chosen.obstacle(meaning, differentiable=differentiable):
        raise UnperturbError(obstacle)
    if chosen.entry.tailored and chosen.name not in defence.tailored_attacks:
        raise UnperturbError(f"{chosen.name} {chosen.entry.summary}, so it does not apply to this defence")
    meaning, reference = _reference(defence.bare(), meaning, x, labels.to(x.device), key, batch)
    seen = seen_by(defence, chosen)
    target = Target(seen, reference, seen.random, batch, meaning)
    # The caller may well score with the same key.
    adversarial = chosen(target, x, threat, key.fold("attack").fold(chosen.name))
    record = attack_record(target, chosen.algorithm.steps)
    for finding in (*check_gradients(record), *check_proposals(record)):
        warn(finding.message)
    return chosen.delivered(adversarial).to(images.device)


def certify(
    model: Callable[..., Any],
    images: Tensor,
    *,
    draws: int = 1000,
    guess_draws: int = 100,
    alpha: float = 0.001,
    key: Key | None = None,
    batch_size: int | None = None,
) -> Certificates:
    """Find each image's smoothed class, and the ℓ2 radius within which no attack can change it.

    Args:
        model: What `load_defence` returns, or a `Defended`. It must see the image through white noise alone.
        images: A float NCHW batch in [0, 1]. Radii are in the same units.
        draws: The draws behind each bound. More of them allow larger radii.
        guess_draws: The draws that choose each class.
        alpha: The chance that a certificate is wrong.
        key: Makes the draws repeatable.
        batch_size: The most images in one call of the model.

    Returns:
        A pair of `classes`, with -1 where it abstains, and `radii`.
    """
    smoothing = Smoothing(draws, guess_draws, alpha)
    check_images(images)
    if len(images) == 0:
        return Certificates(torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.float64))
    x = _on_device_of(model, images)
    defence, task, _ = _adapted(model, x[:1], None)
    if not task.takes_labels:
        raise UnperturbError(f"certify is for a model that gives one class an image, not for the task {task.name}")
    return smoothing(defence, task, x, _checked_key(key, images), _batch(batch_size, x))


def _adapted(
    model: Callable[..., Any], image: Tensor, task: str | None, min_cosine: float | None = None
) -> tuple[Defence, Task, bool]:
    """The model as attacks call it, its task, and whether it has a gradient."""
    defence = as_defence(model, None, image, segments=(task or getattr(model, "task", None)) == "segment")
    meaning = choose_task(task, defence.classifier, try_on(defence, image), min_cosine=min_cosine)
    return defence.adapted(image, meaning), meaning, getattr(defence.classifier, "differentiable", True)


@torch.no_grad()
def _reference(bare: Defence, task: Task, x: Tensor, labels: Tensor, key: Key, batch: int) -> tuple[Task, Tensor]:
    """The labels, with the clean answers where there are none, and the task as those fit it."""
    labelled = labels != NO_LABEL
    if labelled.any():
        if not task.takes_labels:
            raise UnperturbError(f"the task {task.name} takes no labels: its clean answers are the reference")
        if (classes := task.label_count(bare(x[:1], Key(0)))) and labels.max() >= classes:
            raise UnperturbError(f"the model has {classes} classes, and the labels reach {int(labels.max())}")
        if labelled.all():
            return task, labels.clone()
    outputs = [
        task.kept(bare(x[rows], own)) for rows, own in batched_draws(key.fold("reference"), len(x), 1, batch)
    ]
    return with_clean_answers(task, labels, outputs)


def _checked_key(key: Key | None, images: Tensor) -> Key:
    key = Key() if key is None else key
    if not isinstance(key, Key) or (key.ids is not None and len(key.ids) != len(images)):
        raise UnperturbError("key must be an unperturb.Key, with one id an image if it has any")
    return key.with_ids(key.ids or range(len(images)))


def _on_device_of(model: Callable[..., Any], images: Tensor) -> Tensor:
    if not callable(model):
        raise UnperturbError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
    return at_least_float32(images.detach()).to(device_of(as_module(model))).contiguous()


def _batch(batch_size: int | None, images: Tensor) -> int:
    if batch_size is not None and batch_size < 1:
        raise UnperturbError(f"batch size must be at least 1, not {batch_size}")
    return batch_size or usual_batch(images.shape[1:], images.device)
