"""Vision-language models from transformers, cut in two: images to a prompt's embeddings, and those to text.

No family's preprocessing is written again here. The model's own processor runs, on floats where a gradient is
wanted, and a model is refused unless the two halves give the logits of its own `generate`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from unperturb._util.tensors import antialiased, at_least_float32, check_images, device_of
from unperturb.errors import UnperturbError, explained, foreign_code, require_extra
from unperturb.keys import Key
from unperturb.models.specs import CONFIG, Repository
from unperturb.models.transformers import require_all_weights, without_provenance
from unperturb.runtime.precision import Frozen

_USUAL_TOKENS, _MOST_TOKENS = 32, 4096
_TRIAL_SIZE = (75, 300)  # a processor must crop, pad or stretch it, and cuts it into few tiles
_TRIAL_TOKENS = 3


def is_generative(repository: Repository) -> bool:
    architectures = (repository.config(CONFIG) or {}).get("architectures") or ()
    return any(str(name).endswith("ForConditionalGeneration") for name in architectures)


def load(repository: Repository, options: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> nn.Module:
    require_extra("transformers", "transformers", feature="it")
    import transformers

    prompt, max_tokens, tiles = _checked(options)
    with foreign_code():
        processor = transformers.AutoProcessor.from_pretrained(repository.name, trust_remote_code=False)
        model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
            repository.name, trust_remote_code=False, output_loading_info=True
        )
    require_all_weights(loading["missing_keys"])
    if tiles is not None:
        if not hasattr(getattr(processor, "image_processor", None), "do_image_splitting"):
            raise UnperturbError("its processor has no choice of tiles: leave out tiles")
        processor.image_processor.do_image_splitting = tiles
    config = without_provenance(repository.config(CONFIG) or {})
    kind = _Captioner if model.config.model_type == "blip" else VisionLanguageModel
    with explained(f"follow a {type(model).__name__} from the image to the text"), foreign_code():
        loaded = kind(Frozen(_Applied(model), dtype, device), processor, prompt, max_tokens, config)
        loaded.check()
    return loaded


def _checked(options: Mapping[str, Any]) -> tuple[str, int, bool | None]:
    if others := sorted(options.keys() - {"prompt", "max_tokens", "tiles"}):
        raise UnperturbError(f"a vision-language model's own processor prepares its images: leave out {others[0]}")
    prompt, max_tokens, tiles = (
        options.get("prompt"),
        options.get("max_tokens", _USUAL_TOKENS),
        options.get("tiles"),
    )
    if not isinstance(prompt, str):
        raise UnperturbError('it generates text, so say what it is asked, as in --prompt "What is this?"')
    if type(max_tokens) is not int or not 1 <= max_tokens <= _MOST_TOKENS:
        raise UnperturbError(f"max_tokens must be a whole number from 1 to {_MOST_TOKENS:,}, not {max_tokens!r}")
    if not isinstance(tiles, bool | None):
        raise UnperturbError(f"tiles must be true or false, not {tiles!r}")
    return prompt, max_tokens, tiles


class _Applied(nn.Module):
    """Lets any part of a model run under `Frozen`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, function: Callable[[Tensor], Any]) -> Any:
        return function(x)


class VisionLanguageModel(nn.Module):
    """Images in [0, 1] to features, which `texts` turns into the model's answers.

    The features are the embeddings of the prompt with the image in it: (images, tokens, width + 1). The last number
    is 0 for padding, and otherwise one more than the token's type.

    Attributes:
        stops: The tokens that end an answer. The first stands for them all, and pads an answer to `max_tokens`.
    """

    task = "generate"

    def __init__(
        self, network: Frozen, processor: Any, prompt: str, max_tokens: int, config: Mapping[str, Any]
    ) -> None:
        from transformers import GenerationConfig

        super().__init__()
        self.network, self.processor, self.prompt, self.max_tokens = network, processor, prompt, max_tokens
        self._config, self._text = config, self._written()
        self.stops = self._stops()
        # For `check`. A saved penalty or temperature would choose other tokens than the likeliest.
        self._model.generation_config = GenerationConfig(eos_token_id=self.stops, pad_token_id=self.stops[0])
        square = self._processed(torch.zeros(3, 64, 64, dtype=torch.uint8))
        self._prompt_ids = square["input_ids"][0].tolist()
        self._answer_type = None
        if "token_type_ids" in square and hasattr(self._model.config, "image_token_id"):
            is_image = square["input_ids"] == self._model.config.image_token_id
            self._answer_type = 1 - int(square["token_type_ids"][is_image][0])  # an image's tokens see ahead

    @property
    def _model(self) -> Any:
        return self.network.network.model

    def fingerprint_settings(self) -> dict[str, Any]:
        processor = without_provenance(self.processor.image_processor.to_dict())
        return {
            "config": self._config,
            "processor": processor,
            "prompt": self._prompt_ids,
            "stops": self.stops,
            "max_tokens": self.max_tokens,
        }

    def _run(self, function: Callable[[Tensor], Any], x: Tensor) -> Any:
        """`function(x)` in the model's precision. `Frozen` takes four axes."""
        return self.network(x.reshape(len(x), 1, 1, -1), lambda flat: function(flat.reshape(x.shape)))

    # From images to features.

    def forward(self, images: Tensor) -> Tensor:
        check_images(images)
        if images.shape[1] not in (1, 3):
            raise UnperturbError(f"the model takes images of 1 or 3 channels, not {images.shape[1]}")
        if not len(images):
            return images.new_zeros(0, 1, 1)
        # On the CPU, since elsewhere processors exchange some filters for others.
        levels = 255 * images.cpu().float().expand(-1, 3, -1, -1)
        with foreign_code():
            features = torch.stack([self._features(self._inputs(each)) for each in levels])
        # A square has the most tiles, so images of any shape get features of one shape.
        padding = max(0, len(self._prompt_ids) - features.shape[1])
        return functional.pad(features, (0, 0, 0, padding)).to(images.device)

    def _processed(self, image: Tensor | Image.Image) -> dict[str, Tensor]:
        start = self.processor.tokenizer.bos_token
        once = {"add_special_tokens": False} if start and self._text.startswith(start) else {}
        return dict(self.processor(text=[self._text], images=[[image]], return_tensors="pt", **once))

    def _inputs(self, levels: Tensor) -> dict[str, Tensor]:
        """Exactly the processor's on whole grey levels, and with the slope that it has where it does not round."""
        whole = levels.detach().round().clamp(0, 255)
        inputs = self._processed(whole.byte())
        if levels.requires_grad or not torch.equal(levels, whole):
            moved, fixed = (self._processed(each)["pixel_values"] for each in (levels, whole))
            inputs["pixel_values"] = inputs["pixel_values"] + (moved - fixed)
        return {name: value.to(device_of(self)) for name, value in inputs.items()}

    def _features(self, inputs: dict[str, Tensor]) -> Tensor:
        ids = inputs.pop("input_ids")[0]
        types = inputs.pop("token_type_ids", torch.zeros_like(ids)).reshape(-1, 1)
        visual = {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_"))}
        pixels = visual["pixel_values"]
        if pixels.ndim == 5 and pixels.shape[1] > 1 and all(each.ndim > 3 for each in visual.values()):
            # Tiles are encoded apart, and recomputing each for its gradient keeps memory flat in their number.
            splits = zip(*(each.split(1, 1) for each in visual.values()), strict=True)
            tiles = (dict(zip(visual, tile, strict=True)) for tile in splits)
            seen = torch.cat([checkpoint(self._encoded, use_reentrant=False, **tile) for tile in tiles])
        else:
            seen = self._encoded(**visual)
        is_image = ids == self._model.config.image_token_id
        words = self._model.get_input_embeddings()(ids.masked_fill(is_image, 0)).to(seen)
        return torch.cat([words.masked_scatter(is_image[:, None], seen), 1 + types.to(seen)], 1)

    def _encoded(self, pixel_values: Tensor, **others: Tensor) -> Tensor:
        def encode(x: Tensor) -> Tensor:
            parts = self._model.get_image_features(pixel_values=x, return_dict=True, **others).pooler_output
            return torch.cat([part.flatten(0, -2) for part in parts])[None]

        return self._run(encode, pixel_values)[0]

    # From features to tokens.

    def texts(self, features: Tensor) -> list[str]:
        """The greedy answer for each image, from what this model or a defence around it returned."""
        return [self.decoded(answer) for answer in self.greedy(features)] if len(features) else []

    @torch.no_grad()
    def greedy(self, features: Tensor) -> Tensor:
        """Each answer's tokens: (images, max_tokens)."""

        def decode(prompts: Tensor) -> Tensor:
            tokens = prompts.new_full((len(prompts), self.max_tokens), self.stops[0], dtype=torch.long)
            stops, has_ended = tokens.new_tensor(self.stops), tokens.new_zeros(len(tokens), dtype=torch.bool)
            for place, logits in enumerate(islice(self._steps(prompts), self.max_tokens)):
                has_ended |= torch.isin(logits.argmax(1), stops)
                if has_ended.all():
                    break
                tokens[:, place] = logits.argmax(1).masked_fill(has_ended, self.stops[0])
            return tokens

        return self._by_length(lambda x, _rows: self._run(decode, x), features)

    def logits(self, features: Tensor, tokens: Tensor) -> Tensor:
        """For each of the `tokens`, the logits after those before it: (images, tokens, vocabulary)."""
        before = tokens[:, :-1].to(device_of(self))
        return self._by_length(lambda x, rows: self._run(partial(self._forced, before[rows]), x), features)

    def _by_length(self, function: Callable[[Tensor, Tensor], Tensor], features: Tensor) -> Tensor:
        """Prompts of one length run together and without their padding, so that none needs a mask."""
        x = at_least_float32(features).to(device_of(self))
        lengths = (x[..., -1] > 0.5).sum(1)
        groups = {length: (lengths == length).nonzero()[:, 0] for length in lengths.unique().tolist()}
        with foreign_code():
            results = torch.cat([function(x[rows, :length], rows) for length, rows in groups.items()])
        return results[torch.cat([*groups.values()]).argsort()].to(features.device)

    def _forced(self, before: Tensor, prompts: Tensor) -> Tensor:
        return self._started(prompts, before, use_cache=False, logits_to_keep=before.shape[1] + 1).logits

    def _steps(self, prompts: Tensor) -> Iterator[Tensor]:
        """The logits at each step of greedy decoding, without end."""
        nothing = prompts.new_zeros(len(prompts), 0, dtype=torch.long)
        output = self._started(prompts, nothing, use_cache=True, logits_to_keep=1)
        while True:
            yield output.logits[:, -1]
            cache = "cache" if "cache" in output else "past_key_values"  # its name in earlier versions
            output = self._continued(prompts, output.logits[:, -1:].argmax(2), **{cache: output[cache]})

    def _started(self, prompts: Tensor, tokens: Tensor, **options: Any) -> Any:
        embeddings = torch.cat([prompts[..., :-1], self._model.get_input_embeddings()(tokens)], 1)
        if self._answer_type is not None:
            types = [prompts[..., -1].round().long() - 1, torch.full_like(tokens, self._answer_type)]
            options["token_type_ids"] = torch.cat(types, 1)
        return self._model(inputs_embeds=embeddings, **options)

    def _continued(self, prompts: Tensor, tokens: Tensor, **cache: Any) -> Any:
        return self._model(inputs_embeds=self._model.get_input_embeddings()(tokens), use_cache=True, **cache)

    def _stops(self) -> list[int]:
        stops = self._model.generation_config.eos_token_id
        stops = self.processor.tokenizer.eos_token_id if stops is None else stops
        if stops is None:
            raise UnperturbError("it names no token that ends an answer")
        return list(dict.fromkeys(stops)) if isinstance(stops, list) else [stops]

    # Between tokens and text.

    def decoded(self, answer: Tensor) -> str:
        return self.processor.tokenizer.decode(answer[answer != self.stops[0]].tolist()).strip()

    def encoded(self, text: str) -> Tensor:
        """The answer that says `text` and ends. Its first token depends on how the prompt ends."""
        tokenise = partial(self.processor.tokenizer.encode, add_special_tokens=False)
        gap = ""
        if self._has_template and text and (whole := self._written(text)).startswith(self._text):
            reply = whole.removeprefix(self._text)
            gap = reply[: len(reply) - len(reply.lstrip())]
        asked, both = tokenise(self._text), tokenise(self._text + gap + text)
        tokens = both[len(asked) :] if self._has_template and both[: len(asked)] == asked else tokenise(text)
        if len(tokens) > self.max_tokens:
            raise UnperturbError(
                f"the target has {len(tokens)} tokens, and answers are cut at {self.max_tokens}: "
                f"add ,max_tokens={len(tokens) + 1} to the model's name"
            )
        if {*tokens} & {*self.stops, self.processor.tokenizer.unk_token_id}:
            raise UnperturbError(f"the model's tokens cannot spell the target {text!r}")
        return torch.tensor(tokens + self.stops[:1] * (self.max_tokens - len(tokens)))

    @property
    def _has_template(self) -> bool:
        return bool(getattr(self.processor, "chat_template", None))

    def _written(self, reply: str | None = None) -> str:
        """The prompt as the model reads it, with the image's place, and any reply after it."""
        if not self._has_template:
            place = str(self.processor.image_token)
            return self.prompt if place in self.prompt else place + self.prompt
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.prompt}]}]
        if reply is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        with foreign_code():
            return self.processor.apply_chat_template(turns, add_generation_prompt=reply is None)

    # Whether all of this is the model that its own library runs.

    def check(self) -> None:
        noise = Key(0).normal(torch.empty(1, 3, 5, 20))
        image = (128 + 50 * antialiased(noise, _TRIAL_SIZE, "bicubic"))[0].clamp(0, 255).byte()
        inputs = self._processed(Image.fromarray(image.permute(1, 2, 0).numpy()))
        with torch.enable_grad():
            smooth = self._processed(image.float().requires_grad_())["pixel_values"]
        if not smooth.requires_grad or _distance(smooth.detach(), inputs["pixel_values"]) > 0.05:
            raise UnperturbError("its processor gives no gradient")

        def own(x: Tensor) -> tuple[Tensor, Tensor]:
            given = {name: value.to(x.device) for name, value in inputs.items()} | {"pixel_values": x}
            options = {"max_new_tokens": _TRIAL_TOKENS, "output_logits": True, "return_dict_in_generate": True}
            found = self._model.generate(**given, **options)
            return found.sequences[:, -len(found.logits) :], torch.stack(found.logits, 1)

        def first_steps(prompts: Tensor) -> Tensor:
            return torch.stack([*islice(self._steps(prompts), tokens.shape[1])], 1)

        with torch.no_grad():
            tokens, logits = self._run(own, inputs["pixel_values"].float())
            features = self(image[None] / 255)
            ways = [self.logits(features, tokens)]
            if self.network.dtype.itemsize > 2:  # in half precision, rounding may send the two down other paths
                ways.append(self._by_length(lambda x, _rows: self._run(first_steps, x), features))
        if not all(_distance(ours, logits) < max(1e-4, 8 * torch.finfo(self.network.dtype).eps) for ours in ways):
            raise UnperturbError("its logits differ from those of its own generate, so its family is not supported")


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return float((ours - theirs).norm() / theirs.norm())


class _Captioner(VisionLanguageModel):
    """BLIP, whose decoder continues the prompt and attends to the image from the side."""

    def _features(self, inputs: dict[str, Tensor]) -> Tensor:
        seen = self._run(lambda x: self._model.vision_model(pixel_values=x)[0], inputs["pixel_values"])
        return functional.pad(seen[0], (0, 1), value=1)

    def _started(self, prompts: Tensor, tokens: Tensor, **options: Any) -> Any:
        start = tokens.new_tensor([self._model.config.text_config.bos_token_id, *self._prompt_ids[1:-1]])
        ids = torch.cat([start.expand(len(tokens), -1), tokens], 1)
        return self._model.text_decoder(input_ids=ids, encoder_hidden_states=prompts[..., :-1], **options)

    def _continued(self, prompts: Tensor, tokens: Tensor, **cache: Any) -> Any:
        seen = prompts[..., :-1]
        return self._model.text_decoder(input_ids=tokens, encoder_hidden_states=seen, use_cache=True, **cache)

    def _stops(self) -> list[int]:
        return [self._model.config.text_config.sep_token_id]

    def _written(self, reply: str | None = None) -> str:
        return self.prompt
