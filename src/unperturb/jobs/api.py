"""`attack`, `evaluate` and `certify`, as Python functions."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unperturb.attacks.catalogue import make_attack
from unperturb.attacks.target import Target
from unperturb.attacks.threat import Threat
from unperturb.data.source import Source, row_numbers
from unperturb.errors import UnperturbError
from unperturb.evaluation.checks import check_gradients
from unperturb.evaluation.defence import make_defence
from unperturb.evaluation.judge import attack_record
from unperturb.evaluation.plan import BARE
from unperturb.evaluation.smoothing import Certificates, Smoothing
from unperturb.files import expand_home
from unperturb.jobs.evaluate import Evaluation
from unperturb.jobs.lineup import Lineup, choose_method
from unperturb.jobs.presets import choose_attacks, find_preset
from unperturb.jobs.sample import usual_batch
from unperturb.jobs.study import Selection, Study
from unperturb.keys import Key
from unperturb.loading.methods import AUTO
from unperturb.loading.specs import Spec
from unperturb.notices import warn
from unperturb.runs.workers import Workers
from unperturb.tensors import at_least_float32, check_images, device_of


@torch.inference_mode(False)
def attack(
    name: str,
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    norm: str = "linf",
    eps: float | str | None = None,
    key: Key | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> Tensor:
    """Adversarial images, within `eps` of `images` and within [0, 1].

    Args:
        name: Such as "pgd-eot", "bpda-eot" or "pgd-transfer". docs/attacks.md lists them.
        model: A `Defended`, whose parts the transfer, BPDA and surrogate attacks need, or any module from
            images to logits.
        images: A float NCHW batch in [0, 1].
        labels: The true class of each.
        norm: "linf" or "l2".
        eps: For pixels in [0, 1]; by default 8/255, or 0.5 in l2.
        key: Makes the attack repeatable.
        batch_size: The most images in one call of the model.
        **settings: The attack's own, such as `steps` and `eot`.
    """
    chosen, threat = make_attack(name, settings), Threat.parse(norm, eps)
    labels = _checked_labels(images, labels)
    if len(images) == 0:
        return images.clone()
    x = _on_device_of(model, images).clamp(0, 1)
    defence = make_defence(model, None, x[:1])
    seen = make_defence(None, defence.classifier, x[:1]) if chosen.view == "transfer" else defence.seen_by(chosen)
    with torch.no_grad():
        if labels.max() >= (classes := seen(x[:1], Key(0)).shape[1]):
            raise UnperturbError(f"the model has {classes} classes, and the labels reach {int(labels.max())}")
    target = Target(seen, labels.to(x.device).clone(), seen.random, _batch(batch_size, x))
    key = _checked_key(key, images)
    # The caller may well score with the same key.
    adversarial = chosen(target, x, threat, key.fold("attack").fold(name))
    for finding in check_gradients(attack_record(target, chosen.algorithm.steps)):
        warn(finding.message)
    return adversarial.to(images.device)


def certify(
    model: nn.Module,
    images: Tensor,
    *,
    draws: int = 1000,
    guess_draws: int = 100,
    alpha: float = 0.001,
    key: Key | None = None,
    batch_size: int | None = None,
) -> Certificates:
    """Each image's smoothed class, or -1 for an abstention, and the ℓ2 radius within which it cannot change.

    Args:
        model: A `Defended` whose purifier sees the image through white noise alone.
        images: A float NCHW batch in [0, 1]. Radii are in the same units.
        draws: For the bound. More of them allow larger radii.
        guess_draws: To choose the class.
        alpha: The chance that a certificate is wrong.
        key: Makes the draws repeatable.
        batch_size: The most images in one call of the model.
    """
    smoothing = Smoothing(draws, guess_draws, alpha)
    check_images(images)
    if len(images) == 0:
        return Certificates(torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.float64))
    x = _on_device_of(model, images)
    return smoothing(make_defence(model, None, x[:1]), x, _checked_key(key, images), _batch(batch_size, x))


@torch.inference_mode(False)
def evaluate(
    data: Spec | tuple[Tensor, Tensor],
    classifier: Spec | nn.Module,
    methods: Sequence[str] | Mapping[str, str | nn.Module] = (AUTO,),
    attacks: Sequence[str] | None = None,
    *,
    out: Spec,
    denoiser: Spec | None = None,
    adversarial: Sequence[Spec] = (),
    preset: str = "standard",
    norm: str = "linf",
    eps: float | str | None = None,
    count: int | None = None,
    steps: int | None = None,
    eot: int | None = None,
    draws: int | None = None,
    seed: int = 0,
    size: int | str = "auto",
    classes: Spec | None = None,
    batch_size: int | None = None,
    precision: str = "auto",
    device: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Run `unperturb evaluate` into the folder `out`, and return what its report.json holds.

    Args:
        data: A data set's path or name, or a pair of images and labels.
        classifier: A spec or a module.
        methods: As the command's `--method` takes them, or by a name of your choice. With a name, a method may
            be a module: from images to images, to go before the classifier, or from images to logits.
        attacks: As `--attack` takes them. By default the preset's.

    The other arguments are the command's options: see docs/evaluating.md.
    """
    suite, threat, cluster = find_preset(preset), Threat.parse(norm, eps), Workers(workers, scheduler)
    if isinstance(data, tuple | list) and len(data) == 2:
        source: Spec | Source = _Tensors(*data)
    elif isinstance(data, str | os.PathLike):
        source = data
    else:
        raise UnperturbError(
            f"data must be a path, a name or a pair of images and labels, not {type(data).__name__}"
        )
    if not isinstance(denoiser, str | os.PathLike | None):
        raise UnperturbError("denoiser must be a spec. For a module, pass methods={'name': load_purifier(...)}")
    named = methods
    if not isinstance(named, Mapping):
        named = {str(choice) if isinstance(choice, Path) else choice: choice for choice in _listed(methods)}
    if not all(isinstance(name, str) for name in named) or named.get(BARE, BARE) != BARE:
        raise UnperturbError("give each module a name other than 'none': methods={'mine': module}")
    spec = None if denoiser is None else os.fspath(denoiser)
    chosen = {
        name: choose_method(choice, {}, spec, trust_code=trust_code)
        for name, choice in {BARE: BARE, **named}.items()
    }
    wanted = _listed(attacks) if attacks is not None else [] if adversarial else list(suite.attacks)
    suite_attacks = choose_attacks(wanted, suite, {"steps": steps, "eot": eot})
    selection = Selection(
        data=source,
        count=count,
        usual_count=suite.count,
        seed=operator.index(seed),
        size=str(size),
        classes=None if classes is None else Path(classes),
        batch=batch_size,
        adversarial=_listed(adversarial),
    )
    study = Study(Lineup(classifier, chosen, precision, device), selection)
    evaluation = Evaluation(study, suite_attacks, threat, suite.draws if draws is None else draws, expand_home(out))
    return evaluation.run(cluster)


class _Tensors(Source):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.labels = _checked_labels(images, labels).tolist()
        self.ids, self._images = row_numbers(len(images)), images.detach()

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return (self._images[index].float().clamp(0, 1).cpu() for index in indices)


def _listed(choices: Any) -> list[Any]:
    return [choices] if isinstance(choices, str | os.PathLike | nn.Module) else list(choices)


def _checked_labels(images: Tensor, labels: Any) -> Tensor:
    check_images(images)
    indices = torch.as_tensor(labels)
    if indices.shape != (len(images),) or (len(images) and (indices.is_floating_point() or indices.min() < 0)):
        raise UnperturbError(f"labels must be one class index an image ({len(images)})")
    return indices.long()


def _checked_key(key: Key | None, images: Tensor) -> Key:
    key = Key() if key is None else key
    if not isinstance(key, Key) or (key.ids is not None and len(key.ids) != len(images)):
        raise UnperturbError("key must be an unperturb.Key, with one id an image if it has any")
    return Key(key.seed, key.ids or range(len(images)), key.path)


def _on_device_of(model: nn.Module, images: Tensor) -> Tensor:
    if not isinstance(model, nn.Module):
        raise UnperturbError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return at_least_float32(images.detach()).to(device_of(model)).contiguous()


def _batch(batch_size: int | None, images: Tensor) -> int:
    if batch_size is not None and batch_size < 1:
        raise UnperturbError(f"batch_size must be at least 1, not {batch_size}")
    return batch_size or usual_batch(images.shape[1:], images.device)
