"""The commands as Python functions. Each builds the config that its command builds from flags."""

import dataclasses
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from unperturb._util.progress import watching
from unperturb.attacks.registry import CLEAN, AttackChoice
from unperturb.data.in_python import InMemory, as_source
from unperturb.defences.adapter import as_module
from unperturb.defences.registry import AUTO
from unperturb.errors import UnperturbError
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.options import AttackOptions, EvaluateConfig, TuneConfig
from unperturb.evaluation.reports.documents import Report
from unperturb.evaluation.tune import Tuning
from unperturb.models.specs import Spec

Data = Spec | Tensor | NDArray[Any] | tuple[Any, Any] | Dataset[Any] | DataLoader[Any]
Model = Spec | Callable[..., Any]
Attacks = Sequence[AttackChoice] | Mapping[str, AttackChoice]
Function = TypeVar("Function", bound=Callable[..., Any])
_NOT_KEYWORDS = ("method", "attack", "dry_run")


def _with_options_of(config: type) -> Callable[[Function], Function]:
    """Spells out `**options` in the function's signature, for `help` and for completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        options = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for field in dataclasses.fields(config)
            if field.name not in (*signature.parameters, *_NOT_KEYWORDS)
        ]
        function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
        return function

    return decorate


@_with_options_of(EvaluateConfig)
def evaluate(
    data: Data,
    classifier: Model,
    methods: Sequence[Spec] | Mapping[str, Model] = (AUTO,),
    attacks: Attacks | None = None,
    *,
    out: Spec | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Report:
    """Measure what defences are worth under attack, as `unperturb evaluate` does.

    Args:
        data: A data set's path or name, a DataLoader, images, or a pair of images and labels. Images are floats
            in [0, 1] or bytes, in a tensor or a NumPy array. Labels are indices or one-hot rows.
            Where there is no label, the model's own answer on the clean image is the reference.
        classifier: A spec, a module, or a plain function of a batch of images.
        methods: As `--method` takes them, or in a mapping from names of your choice. With a name, a method may be
            a module or function from images to images, to go before the model, or from images to outputs.
        attacks: As `--attack` takes them, or in a mapping from names of your choice. An attack may also be a
            function `(model, images, labels, eps)` that returns the attacked images. By default, the preset's.
        out: A folder for the report, where a stopped run resumes and a finished one grows. Without one, nothing is
            kept on disk.
        progress: Whether to show a progress bar. By default one is shown in a notebook or a terminal.
        **options: The command's other flags, with underscores, such as `eps="4/255"`, `preset="quick"`,
            `count=64` or `task="embed"`. `eps` may be a list, and `transfer_from` a module or a function.
            `fail_under` may be a mapping, such as `{"your-model": 60}`.

    Returns:
        The contents of report.json. Its `verdict` is the answer in words, `attackers` has the main figures, and
        `results` has them all. `failures` lists what `fail_under` and `baseline` found, which raises no error.
    """
    method = methods if isinstance(methods, Mapping) else _listed(methods)
    if isinstance(floors := options.get("fail_under"), Mapping):
        options["fail_under"] = [f"{attacker}={floor}" for attacker, floor in floors.items()]
    for name in ("adversarial", "attacker", "fail_under"):
        options[name] = () if options.get(name) is None else _listed(options[name])
    config = EvaluateConfig(**_fields(data, classifier, attacks, out, options, method=method))
    return _run(Evaluation, config, progress)


@_with_options_of(TuneConfig)
def tune(
    data: Data,
    classifier: Model,
    method: Spec = AUTO,
    attacks: Attacks | None = None,
    *,
    tries: Mapping[str, Sequence[Any]] | Sequence[str] = (),
    out: Spec | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Report:
    """Search a method's settings for the best trade of clean against attacked accuracy, as `unperturb tune` does.

    Args:
        data: As for `evaluate`.
        classifier: As for `evaluate`.
        method: A method's name, or a settings file.
        attacks: As for `evaluate`. By default, a transferred attack and a short exact one.
        tries: The values to try, such as `{"sigma": [0.2, 0.3]}`. By default, a few of the main settings.
        out: A folder for the report and for settings.toml. Without one, nothing is kept on disk.
        progress: As for `evaluate`.
        **options: The command's other flags, with underscores, such as `max_drop=0.05`.

    Returns:
        The report. Its `settings` can be passed on, as in `load_purifier(**report["settings"])`. They are None if
        the attacks broke every candidate.
    """
    grid = tries if isinstance(tries, Mapping) else _listed(tries)
    config = TuneConfig(**_fields(data, classifier, attacks, out, options, method=method, tries=grid))
    return _run(Tuning, config, progress)


def _fields(
    data: Data, classifier: Model, attacks: Any, out: Spec | None, options: Mapping[str, Any], **more: Any
) -> dict[str, Any]:
    """Python's values in the form that flags give."""
    if unknown := [name for name in options if name in _NOT_KEYWORDS]:
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    source = data if isinstance(data, str | os.PathLike) else as_source(data)
    if isinstance(source, InMemory) and callable(classifier):
        classifier = as_module(classifier, source.dtype)
    attack = () if attacks is None else (attacks if isinstance(attacks, Mapping) else _listed(attacks)) or (CLEAN,)
    fields = {**options, **more, "data": source, "classifier": classifier, "attack": attack}
    return fields | {"out": None if out is None else Path(out), "set": _listed(options.get("set", ()))}


def _listed(choices: Any) -> tuple[Any, ...]:
    if isinstance(choices, str | os.PathLike) or callable(choices):
        return (choices,)
    if not isinstance(choices, Iterable):
        raise UnperturbError(f"expected a name or a list of names, not {choices!r}")
    return tuple(choices)


@torch.inference_mode(False)
def _run(kind: type[Evaluation], config: AttackOptions, progress: bool | None) -> Report:
    config.check()
    with tempfile.TemporaryDirectory() as scratch:
        job = kind(config, Path(scratch))
        with watching(progress) as watcher:
            return Report(job.run(watcher=watcher))
