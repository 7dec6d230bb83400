"""Zero-shot classifiers from open_clip: an image encoder, and the embeddings of each class's prompts."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.files import expand_home, read_text
from unperturb.errors import UnperturbError, explained, foreign_code, require_extra
from unperturb.identity import digest
from unperturb.models.classifier import CIFAR10_LABELS, Classifier, Preprocessing, with_options
from unperturb.models.specs import CLIP_CONFIG, CLIP_PREFIX, Repository, Spec
from unperturb.runtime.precision import Frozen

Lines = Spec | Sequence[str]
_MOST_PROMPTS = 2_000_000  # ImageNet-21k under all 80 templates has 1.7 million
_LARGEST_FILE = 10_000_000
_PROMPTS_AT_ONCE = 128


class ZeroShotClassifier(Classifier):
    """`classes` has each class's unit embedding times CLIP's scale; `blank` is that of prompts with no class."""

    classes: Tensor
    blank: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        preprocessing: Preprocessing,
        labels: Sequence[str],
        classes: Tensor,
        blank: Tensor,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, preprocessing, labels, config=config)
        self.register_buffer("classes", classes)
        self.register_buffer("blank", blank)

    def fingerprint_weights(self) -> str:
        """Leaves out the embeddings, which vary by machine, if the config says what they were computed from."""
        if self._config is not None and isinstance(self.network, Frozen):
            return self.network.fingerprint_weights()
        return digest(self.state_dict().values())

    def embed(self, images: Tensor) -> Tensor:
        return functional.normalize(super().forward(images))

    def logits(self, embeddings: Tensor) -> Tensor:
        return embeddings @ self.classes.to(embeddings).T

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.embed(images))


def load_clip(
    source: str | Repository, options: Mapping[str, Any], dtype: torch.dtype, device: torch.device
) -> ZeroShotClassifier:
    """The source is a repository in open_clip's format, or `NAME` with an optional `.WEIGHTS`."""
    require_extra("clip", "open_clip", feature="it")
    import open_clip

    labels, names, forms = _read_prompts(options.get("classes"), options.get("templates"))
    described: Any
    if isinstance(source, str):
        described = name, arguments = _named(source)
    else:
        described, name, arguments = _model_config(source), source.prefixed_name, {}
    with foreign_code():
        model = open_clip.create_model(name, device=device, require_pretrained=True, **arguments).eval()
        tokenise = open_clip.get_tokenizer(name)

    def encode(prompts: list[str]) -> Tensor:
        with foreign_code():
            return model.encode_text(tokenise(prompts).to(device), normalize=True)

    with torch.no_grad():
        embeddings = model.logit_scale.exp() * functional.normalize(_mean_embeddings(encode, names, forms))
        blank = _mean_embeddings(encode, [""], _imagenet_templates())
    preprocessing = with_options(_preprocessing(open_clip.get_model_preprocess_cfg(model)), options)
    # What the embeddings are computed from stands for them in the fingerprint: their last bits vary by machine.
    text = digest((each for key, each in model.state_dict().items() if not key.startswith("visual.")), widened=True)
    config = {"model": described, "text_weights": text, "names": names, "templates": forms}
    return ZeroShotClassifier(Frozen(model.visual, dtype, device), preprocessing, labels, embeddings, blank, config)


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
    for text in (model.get("text_cfg", {}), model.get("multimodal_cfg", {})):
        if not isinstance(text, dict):
            raise UnperturbError(f"the text model in its {CLIP_CONFIG} must be a table of settings")
        if text.keys() & {"hf_model_name", "hf_tokenizer_name"}:
            raise UnperturbError("its text model or tokeniser comes from another repository, which could run code")
    return model


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    height, width = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
    if config["resize_mode"] not in ("shortest", "squash"):
        raise UnperturbError(f"its resize_mode, {config['resize_mode']}, is not supported")
    covers = config["resize_mode"] == "shortest" and height != width
    return Preprocessing(
        size=(height, width),
        resize=(height, width) if config["resize_mode"] == "squash" or covers else height,
        fit="cover" if covers else "stretch",
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=config["mean"],
        std=config["std"],
    )


# The prompts.


def _read_prompts(classes: Lines | None, templates: Lines | None) -> tuple[list[str], list[str], list[str]]:
    """Each class's label, its name in prompts, and the templates."""
    if classes is None or classes == "imagenet":
        from open_clip import IMAGENET_CLASSNAMES
        from timm.data import ImageNetInfo

        # CLIP's names suit prompts better, and WordNet's are those that data sets use.
        labels, names = list(ImageNetInfo().label_descriptions()), list(IMAGENET_CLASSNAMES)
    else:
        labels = names = list(CIFAR10_LABELS) if classes == "cifar10" else _lines(classes, "classes")
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise UnperturbError("classes must be two or more different names, one a line")
    if templates is None:
        forms = ["a photo of a {}."]
    else:
        forms = _imagenet_templates() if templates == "imagenet" else _lines(templates, "templates")
    if not forms or not all("{}" in form for form in forms):
        raise UnperturbError("each template must hold {}, where the class's name goes")
    if len(names) * len(forms) > _MOST_PROMPTS:
        raise UnperturbError(f"the classes and templates make over {_MOST_PROMPTS:,} prompts")
    return labels, names, forms


def _imagenet_templates() -> list[str]:
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]


def _lines(given: Lines, what: str) -> list[str]:
    if isinstance(given, str | os.PathLike):
        path = expand_home(given)
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            raise UnperturbError(f"{what} must be a list or a text file of under 10 MB, and {path} is neither")
        with explained(f"read {path}", UnicodeError):
            given = read_text(path).splitlines()
    if not (isinstance(given, Sequence) and all(isinstance(line, str) for line in given)):
        raise UnperturbError(f"{what} must be a list of strings or a text file, not {given!r}")
    return [line.strip() for line in given if line.strip()]


def _mean_embeddings(encode: Callable[[list[str]], Tensor], names: Sequence[str], forms: Sequence[str]) -> Tensor:
    prompts = ((row, form.replace("{}", name)) for row, name in enumerate(names) for form in forms)
    sums = None
    while batch := list(itertools.islice(prompts, _PROMPTS_AT_ONCE)):
        found = encode([prompt for _, prompt in batch])
        sums = found.new_zeros(len(names), found.shape[1]) if sums is None else sums
        sums.index_put_((torch.tensor([row for row, _ in batch], device=found.device),), found, accumulate=True)
    assert sums is not None
    return sums / len(forms)
