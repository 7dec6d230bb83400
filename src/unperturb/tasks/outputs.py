"""Whatever a model returns: the tensor in it that matters, the task that it suggests, and mixing two of them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from unperturb.errors import UnperturbError, warn
from unperturb.runtime.modules import map_tensors
from unperturb.tasks.base import Task
from unperturb.tasks.registry import TASKS

LOGIT_KEYS = ("logits", "logit", "pred_logits", "scores", "output", "out")
EMBEDDING_KEYS = ("image_embeds", "embeddings", "embedding", "pooler_output", "features")
_NAME_THE_TASK = "If that holds boxes or each pixel's classes, name the task detect or segment"


def fields(returned: Any) -> Mapping[str, Any]:
    """The named parts of a dict, a named tuple or a dataclass. Anything else has none."""
    if isinstance(returned, Mapping):
        return returned
    if hasattr(returned, "_asdict"):
        return returned._asdict()
    return {} if isinstance(returned, Tensor) else getattr(returned, "__dict__", {})


def tensors_in(returned: Any) -> list[Tensor]:
    """The tensors that a model returned, in their order, without those that are nested deeper."""
    parts = fields(returned).values() or (returned if isinstance(returned, tuple | list) else [returned])
    return [part for part in parts if isinstance(part, Tensor)]


def in_unit_range(values: Tensor) -> bool:
    """Whether they could be probabilities. Some runtimes' sigmoids overshoot a little."""
    return bool(((values >= -1e-4) & (values <= 1 + 1e-4)).all())


def log_odds_of(probabilities: Tensor) -> Tensor:
    """Finite everywhere. Unlike `logit` with an `eps`, it keeps the gradient of a tiny probability."""
    return probabilities.clamp_min(1e-30).log() - (-probabilities.clamp_max(1 - 1e-7)).log1p()


def pick_rows(returned: Any, keys: Sequence[str], count: int) -> Tensor:
    """A row of numbers for each of `count` images. `keys` are the names that it may have among several outputs."""
    output = _pick(returned, keys)
    if output.shape[:1] != (count,) and not (count == 1 and output.ndim < 2):  # which `squeeze()` leaves
        raise UnperturbError(f"expected a row of logits an image, and got the shape {tuple(output.shape)}")
    if any(side > 1 for side in output.shape[2:]):
        raise UnperturbError(
            f"the model must return logits, one row an image, not the shape {tuple(output.shape)}. {_NAME_THE_TASK}"
        )
    if not output.is_floating_point():
        raise UnperturbError(f"the model must return logits, not {output.dtype}: remove any argmax")
    return output.reshape(count, -1)


def with_picked(returned: Any, keys: Sequence[str], rows: Tensor) -> Any:
    """A copy of what a model returned, with `rows` in place of the tensor that `pick_rows` finds."""
    old = _pick(returned, keys)
    return map_outputs(lambda part: rows.reshape(old.shape).to(old) if part is old else part, returned)


def map_outputs(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """`map_tensors`, also for an object whose attributes are the outputs, as a dataclass's are."""
    if isinstance(first, Mapping | tuple | list) or not fields(first):
        return map_tensors(function, first, *others)
    mapped = copy.copy(first)
    vars(mapped).update(map_tensors(function, vars(first), *map(vars, others)))
    return mapped


def _pick(returned: Any, keys: Sequence[str]) -> Tensor:
    if isinstance(returned, Tensor):
        return returned
    named = {name: value for name, value in fields(returned).items() if isinstance(value, Tensor)}
    if found := next((key for key in keys if key in named), None):
        return named[found]
    if rows := _candidates(returned):
        # An auxiliary head has the main one's width, and in a tuple the main output comes first.
        if not named or len({part.shape for part in rows}) == 1:
            return rows[0]
        raise UnperturbError(
            f"the model returns several outputs ({', '.join(named)}), and any could be its answer: "
            f"name the right one {keys[0]!r}, or wrap the model in a function that returns it alone"
        )
    advice = f". {_NAME_THE_TASK}" if tensors_in(returned) else ""
    raise UnperturbError(f"the model must return a tensor of logits, not {type(returned).__name__}{advice}")


def _candidates(returned: Any) -> list[Tensor]:
    """The parts with a row of numbers an image, less any that are named as embeddings."""
    named = fields(returned)
    unnamed = returned if isinstance(returned, tuple | list) else ()
    parts = [part for name, part in named.items() if name not in EMBEDDING_KEYS] if named else unnamed
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point() and part.ndim in (1, 2)]


def choose_task(
    name: str | None, model: object, returned: Any, count: int = 1, *, min_cosine: float | None = None
) -> Task:
    """The task of that name. Otherwise the one that the model states, or its output on `count` images suggests."""
    if not fields(returned) and len({part.shape for part in _candidates(returned)}) > 1:
        warn("the model returns several outputs, and the first is taken for its answer")
    stated = getattr(model, "task", None)
    name = name or (stated if isinstance(stated, str) and stated in TASKS else None)
    if min_cosine is None:
        kind = TASKS.find(name or _guess(returned, count)).load()
        return kind.for_output(model, returned, count) if kind.name == "labels" else kind.for_model(model)
    if name not in (None, "embed"):
        raise UnperturbError(f"--min-cosine is for the task embed, and this model's task is {name}")
    return TASKS["embed"].load().within(min_cosine)


def _guess(returned: Any, count: int) -> str:
    if TASKS["labels"].load().recognises(returned, count):
        return "labels"
    named = fields(returned[0] if isinstance(returned, list) and returned else returned)
    if named.keys() & {"boxes", "pred_boxes"}:
        return "detect"
    if named.keys() & {*EMBEDDING_KEYS} and not _candidates(returned):
        return "embed"
    logits = next((named[key] for key in LOGIT_KEYS if isinstance(named.get(key), Tensor)), None)
    # Maps without such a name may as well be features, or a purified image.
    if any(named.get(key) is logits for key in ("logits", "out")) and _is_map(logits):
        return "segment"
    if not _candidates(returned) and TASKS["detect"].load().recognises(returned):
        return "detect"
    return "binary" if pick_rows(returned, LOGIT_KEYS, count).shape[1] == 1 else "classify"


def _is_map(output: Tensor | None) -> bool:
    return output is not None and output.ndim == 4 and output.shape[2:].numel() > 1


# Mixes what a model returned for two versions of a batch, image by image, whatever form that has.


def where_rows(chosen: Tensor, first: Any, second: Any) -> Any:
    """`first` for the images that are `chosen`, and `second` for the others."""
    if _has_an_item_an_image(first):
        return [a if is_chosen else b for is_chosen, a, b in zip(chosen.tolist(), first, second, strict=True)]

    def where(a: Tensor, b: Tensor) -> Tensor:
        # A tensor without the batch's axis is one image's after `squeeze()`, or else is the same in both.
        has_rows = a.shape[:1] == chosen.shape
        return torch.where((chosen.reshape(-1, *[1] * (a.ndim - 1)) if has_rows else chosen[0]).to(a.device), a, b)

    return map_outputs(where, first, second)


def with_rows(whole: Any, count: int, rows: Tensor, part: Any) -> Any:
    """`whole`, which is for `count` images, with `part` in place of its `rows`."""
    if len(rows) == count:
        return part
    if _has_an_item_an_image(whole):
        replaced = dict(zip(rows.tolist(), part, strict=True))
        return [replaced.get(row, item) for row, item in enumerate(whole)]

    def placed(a: Tensor, b: Tensor) -> Tensor:
        has_rows = a.shape[:1] == (count,)
        return a.index_copy(0, rows.to(a.device), b.reshape(len(rows), *a.shape[1:])) if has_rows else a

    return map_outputs(placed, whole, part)


def _has_an_item_an_image(returned: Any) -> bool:
    """As torchvision's detectors return a dict for each."""
    return isinstance(returned, list) and all(map(fields, returned))
