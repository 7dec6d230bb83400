"""Zero-shot classifiers from open_clip."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError
from unperturb.extras import require_extra
from unperturb.loading.prompts import Lines, imagenet_templates, read_prompts
from unperturb.loading.specs import Repository
from unperturb.networks.classifier import Preprocessing
from unperturb.networks.precision import Frozen
from unperturb.networks.zero_shot import ZeroShotClassifier

PREFIX, CONFIG = "open_clip/", "open_clip_config.json"
_PROMPTS_AT_ONCE = 128


def load_clip(
    source: str | Repository,
    dtype: torch.dtype,
    device: torch.device,
    classes: Lines | None = None,
    templates: Lines | None = None,
) -> ZeroShotClassifier:
    """`source` is a repository in open_clip's format, or one of its names, as `NAME` or `NAME.WEIGHTS`."""
    require_extra("clip", "open_clip", feature="it")
    import open_clip

    labels, names, forms = read_prompts(classes, templates)
    name, options = _named(source) if isinstance(source, str) else _stored(source)
    model = open_clip.create_model(name, device=device, require_pretrained=True, **options).eval()
    tokenise = open_clip.get_tokenizer(name)

    def encode(prompts: list[str]) -> Tensor:
        return model.encode_text(tokenise(prompts).to(device), normalize=True)

    with torch.no_grad():
        embeddings = model.logit_scale.exp() * functional.normalize(_mean_embeddings(encode, names, forms))
        blank = _mean_embeddings(encode, [""], imagenet_templates())
    preprocessing = _preprocessing(open_clip.get_model_preprocess_cfg(model))
    return ZeroShotClassifier(Frozen(model.visual, dtype, device), preprocessing, labels, embeddings, blank).eval()


def _named(source: str) -> tuple[str, dict[str, Any]]:
    import open_clip

    name, _, weights = source.replace("/", "-").partition(".")
    if name not in open_clip.list_models():
        raise UnperturbError(f"open_clip has no model named {name!r}: try RN50, RN101 or ViT-L-14")
    weights = weights or "openai"
    if not (config := open_clip.get_pretrained_cfg(name, weights)):
        known = ", ".join(open_clip.list_pretrained_tags_by_model(name))
        raise UnperturbError(f"write {PREFIX}{name}.WEIGHTS, where its weights are named {known or 'nothing'}")
    # OpenAI's weights need their own activation, and open_clip only warns of it.
    return name, {"pretrained": weights, "force_quick_gelu": config.get("quick_gelu", False)}


def _stored(repository: Repository) -> tuple[str, dict[str, Any]]:
    model = (repository.config(CONFIG) or {}).get("model_cfg", {})
    for text in (model.get("text_cfg", {}), model.get("multimodal_cfg", {})):
        if text.keys() & {"hf_model_name", "hf_tokenizer_name"}:
            raise UnperturbError("its text model or tokeniser comes from another repository, which could run code")
    return f"{'local-dir' if repository.is_local else 'hf-hub'}:{repository.name}", {}


def _mean_embeddings(encode: Callable[[list[str]], Tensor], names: Sequence[str], forms: Sequence[str]) -> Tensor:
    prompts = ((row, form.replace("{}", name)) for row, name in enumerate(names) for form in forms)
    sums = None
    while batch := list(itertools.islice(prompts, _PROMPTS_AT_ONCE)):
        found = encode([prompt for _, prompt in batch])
        sums = found.new_zeros(len(names), found.shape[1]) if sums is None else sums
        sums.index_put_((torch.tensor([row for row, _ in batch], device=found.device),), found, accumulate=True)
    assert sums is not None
    return sums / len(forms)


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    height, width = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
    if config["resize_mode"] not in ("shortest", "squash"):
        raise UnperturbError(f"its resize_mode, {config['resize_mode']}, is not supported")
    return Preprocessing(
        size=(height, width),
        resize=(height, width) if config["resize_mode"] == "squash" else min(height, width),
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=config["mean"],
        std=config["std"],
    )
