"""Vision-language models, with transformers' own processor and `generate` as the oracle."""

import csv
import json
import shutil

import pytest
import skimage.data
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from unperturb import Key, UnperturbError, attack, evaluate, load_classifier, load_defence
from unperturb.cli.app import run
from unperturb.tasks.generate import Generate

PROMPT, TOKENS = "what is it", 4
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>"]
WORDS = [*SPECIAL, "what", "is", "it", "user", "assistant", "cat", "dog", "=1+1", "<b>", "stop", *"abcdefg"]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**SIZES, "image_size": 16, "patch_size": 4}
TEXT = {**SIZES, "vocab_size": 96, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 2}
SQUARE = {"height": 16, "width": 16}


def tokenizer(around=None):
    words = [*WORDS, *(f"w{number}" for number in range(len(WORDS), 48))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if around:
        inner.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    named = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=False))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens={"image_token": "<image>"}, **named
    )


def idefics3():
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    config = hf.Idefics3Config(vision_config=VISION, text_config=TEXT, image_token_id=4, pad_token_id=0)
    processor = hf.Idefics3Processor(images, tokenizer(), image_seq_len=4, chat_template=TEMPLATE)
    return hf.Idefics3ForConditionalGeneration(config), processor


def llava():
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SQUARE)
    vision, text = hf.CLIPVisionConfig(**VISION), hf.LlamaConfig(**TEXT)
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=4)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(images, tokenizer("<s> $A"), chat_template=TEMPLATE, **options)
    return hf.LlavaForConditionalGeneration(config), processor


def paligemma():
    images = hf.SiglipImageProcessor(size=SQUARE, image_seq_length=16)
    vision, text = hf.SiglipVisionConfig(**VISION, vision_use_head=False), hf.GemmaConfig(**TEXT)
    config = hf.PaliGemmaConfig(
        vision_config=vision, text_config=text, image_token_index=4, projection_dim=32, hidden_size=32
    )
    return hf.PaliGemmaForConditionalGeneration(config), hf.PaliGemmaProcessor(images, tokenizer())


def blip():
    text = {**SIZES, "vocab_size": 48, "encoder_hidden_size": 32, "bos_token_id": 3, "sep_token_id": 2}
    model = hf.BlipForConditionalGeneration(hf.BlipConfig(vision_config=VISION, text_config=text))
    return model, hf.BlipProcessor(hf.BlipImageProcessor(size=SQUARE), tokenizer("<s> $A </s>"))


FAMILIES = {family.__name__: family for family in (idefics3, llava, paligemma, blip)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(family):
        if family not in folders:
            torch.manual_seed(0)
            model, processor = FAMILIES[family]()
            for weight in model.parameters():  # large enough for the answer to depend on the image
                if weight.ndim > 1:
                    torch.nn.init.normal_(weight, std=0.3)
            model.generation_config.eos_token_id = [2, WORDS.index("stop")]
            folders[family] = tmp_path_factory.mktemp(family)
            model.save_pretrained(folders[family])
            processor.save_pretrained(folders[family])
        return folders[family]

    return save


def loaded(folder, **options):
    return load_classifier(f"{folder},max_tokens={TOKENS}", prompt=PROMPT, **options)


@pytest.fixture(scope="module")
def model(saved):
    return loaded(saved("llava"))


def photos(count, height=24, width=24):
    whole = torch.from_numpy(skimage.data.astronaut()[::3, ::3]).permute(2, 0, 1) / 255
    return torch.stack([whole[:, 9 * row :, 7 * row :][:, :height, :width] for row in range(count)])


def picture(image):
    return Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())


def own_answers(folder, images, prompt=PROMPT, tokens=TOKENS):
    """Each text and its log-probability, as transformers' own examples get them."""
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    stops = [2] if model.config.model_type == "blip" else model.generation_config.eos_token_id
    for image in map(picture, images):
        text = prompt
        if getattr(processor, "chat_template", None):
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
            text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(images=image, text=text, return_tensors="pt")
        found = model.generate(**inputs, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True)
        said, logits = found.sequences[0, -len(found.logits) :], torch.cat(found.logits)
        words = said[~torch.isin(said, torch.tensor(stops))]
        yield processor.tokenizer.decode(words).strip(), logits.log_softmax(1).amax(1).sum()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_and_its_likelihood_are_the_models_own(saved, family):
    model, batches = loaded(saved(family)), [photos(4), photos(2, 13, 41), photos(2, 50, 20)]
    texts, likelihoods = zip(*own_answers(saved(family), [x for batch in batches for x in batch]), strict=True)
    features = torch.cat([model(batch) for batch in batches])
    assert model.texts(features) == list(texts)
    assert len(set(texts)) > 1
    task = Generate.for_model(model)
    surprise = task.loss("ce", features, task.answers(features))
    torch.testing.assert_close(surprise, -torch.stack(likelihoods), rtol=0.02, atol=1e-3)  # two stops count as one


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_slope_of_the_loss(saved, family):
    model, x = loaded(saved(family)), photos(2, 20, 30).clamp(0.2, 0.8).requires_grad_()
    task = Generate.for_model(model)
    reference = task.answers(model(x))
    (gradient,) = torch.autograd.grad(task.loss("log-odds", model(x), reference).sum(), x)
    step = 1e-4 * gradient.sign()
    up, down = (task.loss("log-odds", model(x.detach() + side * step), reference) for side in (1, -1))
    torch.testing.assert_close((up - down) / 2, (gradient * step).sum((1, 2, 3)), rtol=0.05, atol=0)


def test_the_margin_is_positive_exactly_where_the_text_changes(model):
    task, clean = Generate.for_model(model), photos(16)
    reference = task.answers(model(clean))
    outputs = model((clean + 0.03 * torch.randn_like(clean)).clamp(0, 1))
    right = task.agrees(task.answers(outputs), reference)
    assert 0 < right.sum() < len(right)
    assert torch.equal(task.loss("margin", outputs, reference) <= 0, right)
    odds, without_decoding = task.loss_and_right("log-odds", outputs, reference)
    assert torch.equal(without_decoding, right)
    torch.testing.assert_close(odds, task.loss("ce", outputs, reference).expm1().log())


def test_any_stop_ends_an_answer_and_saved_sampling_is_ignored(saved, model, tmp_path):
    images = photos(8)
    answers = model.greedy(model(images))
    settings = {"eos_token_id": [2, int(answers[0, 1])], "do_sample": True, "repetition_penalty": 5.0}
    shutil.copytree(saved("llava"), tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(settings))
    task = Generate.for_model(other := loaded(tmp_path / "model"))
    shorter = task.answers(outputs := other(images))
    assert shorter[0].tolist() == [answers[0, 0], 2, 2, 2]
    assert (task.loss("margin", outputs, shorter) < 0).all()


def test_an_attack_changes_the_text_without_decoding_at_each_step(model, monkeypatch):
    images, decoded, greedy = photos(4), [], model.greedy
    monkeypatch.setattr(model, "greedy", lambda features: decoded.append(len(features)) or greedy(features))
    attacked = attack("pgd-transfer", model, images, steps=5, key=Key(0))
    assert decoded == [4]  # the clean answers
    assert all(map(str.__ne__, model.texts(model(attacked)), model.texts(model(images))))


def test_an_attack_makes_the_model_say_its_target(saved):
    """Not every text is within a random model's reach, but another photo's is."""
    model, images = load_classifier(f"{saved('llava')},max_tokens=2", prompt=PROMPT), photos(3)
    target, *clean = model.texts(model(images))
    assert target not in clean
    attacked = attack("pgd-transfer", model, images[1:], eps=0.5, steps=50, target=target, key=Key(0))
    assert [text for text, _ in own_answers(saved("llava"), attacked, tokens=2)] == [target, target]


def test_a_defence_gives_text(saved):
    defence = load_defence("jpeg", loaded(saved("llava")))
    texts = defence.classifier.texts(defence(photos(2)))
    assert texts == [text for text, _ in own_answers(saved("llava"), defence.purifier(photos(2)))]


def test_the_command_evaluates_photos_of_any_shape_and_keeps_text_as_text(saved, tmp_path, monkeypatch):
    (tmp_path / "photos").mkdir()
    for number, image in enumerate([*photos(2), *photos(1, 13, 41)]):
        picture(image).save(tmp_path / "photos" / f"{number}.png")
    decode = hf.PreTrainedTokenizerFast.decode
    monkeypatch.setattr(hf.PreTrainedTokenizerFast, "decode", lambda *given: f"=1,\n<blink>{decode(*given)}")
    words = ["evaluate", "--classifier", f"{saved('idefics3')},max_tokens=3", "--prompt", PROMPT, "--draws", "1"]
    words += ["--data", str(tmp_path / "photos"), "--method", "none", "--method", "jpeg"]
    assert run([*words, "--attack", "pgd-transfer,steps=4", "--out", str(tmp_path / "run")]) == 0
    results = json.loads((tmp_path / "run" / "report.json").read_text())["results"]
    bare = {row["attack"]: row["accuracy"] for row in results if row["method"] == "none"}
    assert (bare["none"], bare["pgd-transfer"]) == (1, 0)
    with open(tmp_path / "run" / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        assert all(json.loads(row["predictions"]).startswith("=1,\n<blink>") for row in csv.DictReader(file))
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;blink&gt;" in page
    assert "<blink>" not in page


def test_half_precision_keeps_the_gradient(saved, model):
    gradients = []
    for each in (model, loaded(saved("llava"), precision="bfloat16")):
        x, reference = photos(2).requires_grad_(), model.greedy(model(photos(2)))
        gradients += torch.autograd.grad(Generate.for_model(each).loss("ce", each(x), reference).sum(), x)
    assert torch.cosine_similarity(*(each.flatten() for each in gradients), dim=0) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--prompt"),
        (",prompt=what,max_tokens=0", "max_tokens must be"),
        (",prompt=what,size=32", "leave out size"),
    ],
)
def test_wrong_options_are_refused(saved, options, message):
    with pytest.raises(UnperturbError, match=message):
        load_classifier(f"{saved('llava')}{options}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "cat " * 5}, "max_tokens=6"),
        ({"target": "zebra"}, "cannot spell"),
        ({"target": "random"}, "needs one class"),
        ({"loss": "dlr"}, "does not apply"),
    ],
)
def test_wrong_attacks_are_refused(model, settings, message):
    with pytest.raises(UnperturbError, match=message):
        attack("pgd-transfer", model, photos(1), **settings)


def test_a_classifier_does_not_generate():
    with pytest.raises(UnperturbError, match="needs a vision-language model"):
        evaluate(photos(2), lambda x: x.mean((2, 3)), ["none"], task="generate")


def test_a_model_that_cannot_be_followed_is_refused_by_name(saved, monkeypatch):
    """As where the positions of an image's tokens depend on more than their order."""
    forward = hf.LlavaModel.forward

    def shifted(self, *arguments, **options):
        output = forward(self, *arguments, **options)
        output.last_hidden_state = output.last_hidden_state + 0.01 * (options.get("input_ids") is not None)
        return output

    monkeypatch.setattr(hf.LlavaModel, "forward", shifted)
    with pytest.raises(UnperturbError, match=r"LlavaForConditionalGeneration.*logits differ"):
        loaded(saved("llava"))


def test_a_processor_without_a_gradient_is_refused(saved, monkeypatch):
    resize = hf.CLIPImageProcessor.resize
    monkeypatch.setattr(hf.CLIPImageProcessor, "resize", lambda *given, **named: resize(*given, **named).detach())
    with pytest.raises(UnperturbError, match="gives no gradient"):
        loaded(saved("llava"))


def test_tiles_is_the_processors_own_choice(saved, tmp_path):
    folder = shutil.copytree(saved("idefics3"), tmp_path / "model")
    processor = hf.AutoProcessor.from_pretrained(folder)
    processor.image_processor.do_image_splitting = False
    processor.save_pretrained(folder)
    model = loaded(f"{saved('idefics3')},tiles=false")
    assert model.texts(model(photos(3))) == [text for text, _ in own_answers(folder, photos(3))]
    with pytest.raises(UnperturbError, match="leave out tiles"):
        loaded(f"{saved('llava')},tiles=false")


@pytest.mark.usefixtures("fork_server")
def test_workers_aim_for_a_text_and_are_sent_no_weights(saved, monkeypatch):
    spec, images = f"{saved('llava')},max_tokens=1", photos(4)
    model = load_classifier(spec, prompt=PROMPT)
    target, *_ = clean = model.texts(model(images))
    monkeypatch.setattr(type(model), "__reduce_ex__", None)
    attacks = {"aimed": f"pgd-transfer,steps=30,target={target}"}
    report = evaluate(images, spec, ["none"], attacks, prompt=PROMPT, eps=0.5, workers=1)
    (hit,) = (row["target_hit"] for row in report["results"] if row["attack"] == "aimed")
    assert (hit["count"], hit["share"]) == (len(clean) - clean.count(target), 1)
