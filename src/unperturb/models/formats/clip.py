"""Zero-shot classifiers from open_clip."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError, foreign_code, require_extra
from unperturb.identity import digest
from unperturb.models.architectures.classifier import Preprocessing
from unperturb.models.architectures.zero_shot import ZeroShotClassifier
from unperturb.models.formats.prompts import imagenet_templates, read_prompts
from unperturb.models.formats.registry import CLIP_CONFIG, CLIP_PREFIX
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.specs import Repository
from unperturb.runtime.precision import Frozen

_PROMPTS_AT_ONCE = 128


def load_clip(request: ModelRequest[str | Repository]) -> ZeroShotClassifier:
    """The source is a repository in open_clip's format, or `open_clip/NAME` with an optional `.WEIGHTS`."""
    require_extra("clip", "open_clip", feature="it")
    import open_clip

    source, device = request.source, request.device
    labels, names, forms = read_prompts(request.options.get("classes"), request.options.get("templates"))
    name, options = _named(source.removeprefix(CLIP_PREFIX)) if isinstance(source, str) else _stored(source)
    with foreign_code():
        model = open_clip.create_model(name, device=device, require_pretrained=True, **options).eval()
        tokenise = open_clip.get_tokenizer(name)

    def encode(prompts: list[str]) -> Tensor:
        with foreign_code():
            return model.encode_text(tokenise(prompts).to(device), normalize=True)

    with torch.no_grad():
        embeddings = model.logit_scale.exp() * functional.normalize(_mean_embeddings(encode, names, forms))
        blank = _mean_embeddings(encode, [""], imagenet_templates())
    preprocessing = _preprocessing(open_clip.get_model_preprocess_cfg(model))
    # What the embeddings are computed from stands for them in the fingerprint: their last bits vary by machine.
    text_weights = (weight for key, weight in model.state_dict().items() if not key.startswith("visual."))
    config = {
        "model": [name, options] if isinstance(source, str) else _model_config(source),
        "text_weights": digest(text_weights, widened=True),
        "names": names,
        "templates": forms,
    }
    encoder = Frozen(model.visual, request.dtype, device)
    return ZeroShotClassifier(encoder, preprocessing, labels, embeddings, blank, config)


def _named(source: str) -> tuple[str, dict[str, Any]]:
    import open_clip

    name, _, weights = source.replace("/", "-").partition(".")
    if name not in open_clip.list_models():
        raise UnperturbError(f"open_clip has no model named {name!r}: try RN50, RN101 or ViT-L-14")
    weights = weights or "openai"
    if not (config := open_clip.get_pretrained_cfg(name, weights)):
        known = ", ".join(open_clip.list_pretrained_tags_by_model(name))
        raise UnperturbError(f"write {CLIP_PREFIX}{name}.WEIGHTS, where its weights are named {known or 'nothing'}")
    # OpenAI's weights need their own activation, and open_clip only warns of it.
    return name, {"pretrained": weights, "force_quick_gelu": config.get("quick_gelu", False)}


def _model_config(repository: Repository) -> dict[str, Any]:
    model = (repository.config(CLIP_CONFIG) or {}).get("model_cfg", {})
    if not isinstance(model, dict):
        raise UnperturbError(f"the model_cfg in its {CLIP_CONFIG} must be a table of settings")
    return model


def _stored(repository: Repository) -> tuple[str, dict[str, Any]]:
    model = _model_config(repository)
    for text in (model.get("text_cfg", {}), model.get("multimodal_cfg", {})):
        if not isinstance(text, dict):
            raise UnperturbError(f"the text model in its {CLIP_CONFIG} must be a table of settings")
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
