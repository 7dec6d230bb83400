"""Zero-shot CLIP against open_clip's own forward pass on small random models, and CLIPure."""

import copy
import json
import math

import numpy as np
import open_clip
import pytest
import skimage.data
import torch
from diffusers import DDPMScheduler
from PIL import Image
from safetensors.torch import save_file
from small_models import smooth_images
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

from unperturb import Key, UnperturbError, evaluate, load_classifier, load_defence, load_purifier
from unperturb.attacks.attack import make_attack
from unperturb.cli.app import run
from unperturb.evaluation.judge import seen_by, view_of
from unperturb.models.specs import Repository
from unperturb.parts import CosineCLIPure, PriorCLIPure
from unperturb.tasks.classify import Classify

TEXT = {"context_length": 16, "width": 8, "heads": 2, "layers": 1}
VISION = {
    "vit": {"image_size": 32, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
    "resnet": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 16},
}
NAMES, TEMPLATES = ["cat", "café {cup}", "motor bike"], ["a photo of a {}.", "{}, drawn {badly}"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for kind, vision in VISION.items():
        torch.manual_seed(0)
        config, made[kind] = (
            {"embed_dim": 12, "vision_cfg": vision, "text_cfg": TEXT},
            tmp_path_factory.mktemp(kind),
        )
        save_file(open_clip.CLIP(**config).state_dict(), made[kind] / "open_clip_model.safetensors")
        (made[kind] / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return made


@pytest.fixture(scope="module")
def clip(folders):
    return load_classifier(folders["vit"], classes=NAMES, precision="float64")


@pytest.mark.parametrize("kind", VISION)
@torch.no_grad()
def test_the_logits_are_open_clips(folders, kind):
    name, photo = f"local-dir:{folders[kind]}", Image.fromarray(skimage.data.chelsea())
    model, transform = open_clip.create_model_from_pretrained(name)
    forms = [lambda word, form=form: form.replace("{}", word) for form in TEMPLATES]
    weights = open_clip.build_zero_shot_classifier(model.eval(), open_clip.get_tokenizer(name), NAMES, forms)
    ours = load_classifier(folders[kind], classes=NAMES, templates=TEMPLATES)
    assert ours.labels == NAMES
    # Pillow rounds what it resizes to 8 bits.
    for picture, tolerance in ((photo.resize((32, 32)), 1e-4), (photo, 0.03)):
        expected = model.logit_scale.exp() * model.encode_image(transform(picture)[None], normalize=True) @ weights
        torch.testing.assert_close(ours(to_tensor(picture)[None]), expected, atol=tolerance, rtol=0)


def test_classes_and_templates_can_follow_the_spec_as_files_or_lists(folders, tmp_path):
    (tmp_path / "names.txt").write_text("\r\n".join([*NAMES, " "]), encoding="utf-8-sig")
    spec = f"{folders['vit']},classes={tmp_path / 'names.txt'},templates={json.dumps(TEMPLATES)}"
    images = torch.rand(2, 1, 20, 40)
    expected = load_classifier(folders["vit"], classes=NAMES, templates=TEMPLATES)(images)
    assert torch.equal(load_classifier(spec)(images), expected)
    fast = load_classifier(spec, precision="bfloat16")(images)
    torch.testing.assert_close(fast, expected, atol=0.3, rtol=0)


def test_the_usual_class_lists(folders):
    assert load_classifier(f"{folders['vit']},classes=cifar10,templates=imagenet").labels[1] == "automobile"
    labels = load_classifier(folders["vit"]).labels
    assert (len(labels), labels[0]) == (1000, "tench, Tinca tinca")


@pytest.mark.parametrize(("name", "architecture"), [("RN50", "RN50"), ("RN101", "RN101"), ("ViT-L/14", "ViT-L-14")])
def test_the_papers_models_get_openais_weights_and_activation(folders, monkeypatch, name, architecture):
    asked, create, small = [], open_clip.create_model, f"local-dir:{folders['vit']}"

    def create_small(name, **options):
        asked.append((name, options["pretrained"], options["force_quick_gelu"]))
        return create(small)

    monkeypatch.setattr(open_clip, "create_model", create_small)
    monkeypatch.setattr(open_clip, "get_tokenizer", lambda _: open_clip.SimpleTokenizer(context_length=16))
    load_classifier(f"open_clip/{name},classes=cifar10")
    assert asked == [(architecture, "openai", True)]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("open_clip/RN51", "no model named 'RN51'"),
        ("open_clip/RN50.best", "its weights are named openai"),
        ("open_clip/RN50,classes=nowhere.txt", "nowhere.txt is neither"),
        ('open_clip/RN50,classes=["cat", "cat"]', "two or more different"),
        ("open_clip/RN50,classes=7", "list of strings"),
        ('open_clip/RN50,templates=["a photo"]', "must hold {}"),
        ("open_clip/RN50,labels=cifar10", "no setting 'labels'"),
        ("cifar10-wrn,classes=cifar10", "only a CLIP model"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(UnperturbError, match=message):
        load_classifier(spec)


@pytest.mark.parametrize(("text", "message"), [({}, "could not be loaded"), ({"hf_model_name": "a/b"}, "run code")])
def test_a_folder_without_weights_or_with_foreign_parts_is_refused(tmp_path, text, message):
    config = {"embed_dim": 12, "vision_cfg": VISION["vit"], "text_cfg": TEXT | text}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with pytest.raises(UnperturbError, match=message):
        load_classifier(tmp_path, classes=NAMES)


def prior(noisy, time, text):
    tokens = (noisy * time[:, None] / 1000).reshape(len(noisy), 1, 3, 4)
    return functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1) + text


def test_each_cosine_step_turns_the_embedding_by_the_arctangent_of_its_size(clip):
    images, turn = smooth_images(3, 3, 32, 32, dtype=torch.float64), math.atan(0.1)
    start, blank = clip.embed(images), functional.normalize(clip.blank.double())
    angle = torch.acos(start @ blank.T)
    expected = (torch.sin(angle - 3 * turn) * start + math.sin(3 * turn) * blank) / torch.sin(angle)
    torch.testing.assert_close(CosineCLIPure(clip, steps=3, step_size=0.1)(images), clip.logits(expected))


def test_the_published_steps_overshoot_and_come_back(clip):
    clip = copy.deepcopy(clip)
    images = smooth_images(1, 3, 32, 32, dtype=torch.float64)
    # A cosine of about 0.3, as real images and prompts have.
    clip.blank = clip.embed(images) + torch.randn(1, 12)
    assert functional.cosine_similarity(clip.embed(images), clip.blank) > math.cos(math.atan(30))
    torch.testing.assert_close(CosineCLIPure(clip)(images), clip(images))


def test_the_prior_sees_the_scaled_embedding_under_the_cosine_schedules_noise(clip):
    seen, images = [], smooth_images(1, 3, 32, 32, dtype=torch.float64).expand(400, -1, -1, -1)
    PriorCLIPure(clip, lambda *given: seen.append(given) or prior(*given), steps=1)(images, Key(0))
    ((noisy, time, _),) = seen
    assert 900 <= time.min() < 905 < 995 < time.max() <= 999
    kept = DDPMScheduler(beta_schedule="squaredcos_cap_v2").alphas_cumprod[time, None]
    clean = math.sqrt(12) * clip.embed(images)
    expected = kept.sqrt() * clean + (1 - kept).sqrt() * Key(0).fold(0).normal(clean)
    torch.testing.assert_close(noisy, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["bare", "cosine", "prior"])
def test_gradients_are_whole_and_no_image_depends_on_another(clip, variant):
    def logits(x, ids=(0, 1)):
        if variant == "prior":
            return PriorCLIPure(clip, prior, steps=3, step_size=0.5)(x, Key(0, ids))
        return CosineCLIPure(clip, steps=3)(x) if variant == "cosine" else clip(x)

    images = smooth_images(2, 3, 20, 45, dtype=torch.float64)
    assert torch.autograd.gradcheck(logits, images.clone().requires_grad_(), fast_mode=True)
    with torch.inference_mode():
        torch.testing.assert_close(logits(images[1:], [1]), logits(images)[1:])


def test_bpda_keeps_clipures_answer_and_takes_the_bare_gradient(clip):
    images, bpda = smooth_images(1, 3, 32, 32, dtype=torch.float64).requires_grad_(), make_attack("bpda-eot", {})
    defence = CosineCLIPure(clip, steps=1).adapted(images.detach(), Classify())
    outputs = [seen_by(defence, bpda)(images, Key(0)), defence(images, Key(0)), clip(images)]
    seen, exact, bare = (torch.autograd.grad(each[0, 0], images)[0] for each in outputs)
    assert (view_of(defence, bpda), defence.random) == ("bpda", False)
    assert torch.equal(outputs[0], outputs[1])
    assert torch.allclose(seen, bare)
    assert not torch.allclose(seen, exact)


def test_clipure_is_evaluated_like_any_other_method(folders, tmp_path):
    spec, images = f"{folders['vit']},classes=cifar10", smooth_images(4, 3, 32, 32)
    methods = {"still": "clipure,step_size=0", "prior": "clipure,steps=2,prior=small_models:embedding_prior"}
    data = (images, load_classifier(spec)(images).argmax(1))
    report = evaluate(data, spec, methods, ["pgd-eot", "bpda-eot"], eps=0.5, steps=10, eot=1, draws=2, out=tmp_path)
    rows = {(row["method"], row["attack"]): row["accuracy"] for row in report["results"]}
    assert (rows["still", "none"], rows["still", "worst"]) == (1, 0)
    assert {row["view"] for row in report["results"] if row["attack"] == "bpda-eot"} == {"exact", "bpda"}


def test_clipure_is_tuned_with_a_long_list_of_classes_and_warns_of_its_published_steps(folders, tmp_path, capsys):
    names = json.dumps([f"a class of number {number}" for number in range(20)])
    np.savez(tmp_path / "data.npz", images=smooth_images(4, 3, 32, 32).numpy(), labels=np.arange(4))
    given = ["--data", str(tmp_path / "data.npz"), "--classifier", f"{folders['vit']},classes={names}"]
    given += ["--method", "clipure", "--attack", "pgd-transfer,steps=1"]
    assert run(["tune", *given, "--out", str(tmp_path / "tuned")]) == 0
    assert "step_size = 0." in (tmp_path / "tuned" / "settings.toml").read_text()
    assert run(["evaluate", *given, "--out", str(tmp_path / "run")]) == 0
    assert "undo each other" in (tmp_path / "run" / "report.json").read_text()


@pytest.mark.parametrize("settings", [{"steps": 20}, {"step_size": 10}])
def test_clipure_warns_of_any_steps_that_undo_each_other(clip, settings):
    with pytest.warns(UserWarning, match="undo each other"):
        load_defence("clipure", clip, **settings)


def test_clipure_says_what_it_needs():
    with pytest.raises(UnperturbError, match="gives labels, not images"):
        load_purifier("clipure")
    with pytest.raises(UnperturbError, match="needs a CLIP classifier"):
        CosineCLIPure(torch.nn.Identity())


# As a guard.


def named(labels):
    def model(images):
        return 20 * (images.mean((2, 3)) - 0.5)

    model.labels = labels
    return model


@pytest.mark.parametrize(
    ("labels", "settings", "names"),
    [
        (NAMES, {}, NAMES),
        (["n01440764", "n01443537_gold_fish", "motor_bike"], {}, ["tench, Tinca tinca", "gold fish", "motor bike"]),
        (None, {"classes": NAMES, "templates": TEMPLATES}, NAMES),
    ],
)
def test_a_guard_takes_the_models_classes_and_images_of_any_size(folders, labels, settings, names):
    images, alone = smooth_images(2, 3, 8, 8), load_classifier(folders["vit"], **{**settings, "classes": names})
    defence = load_defence("guarded", named(labels), guard=folders["vit"], bonus=0, **settings)
    torch.testing.assert_close(defence(images), alone(images))


@pytest.mark.parametrize("labels", [None, ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_a_guard_asks_for_names_where_the_model_has_none(folders, labels):
    with pytest.raises(UnperturbError, match="a CLIP needs the names of the model's classes"):
        load_defence("guarded", named(labels), guard=folders["vit"])(smooth_images(1, 3, 8, 8))


@pytest.mark.parametrize("origin", ["data", "file"])
def test_a_guard_takes_the_names_of_a_run(folders, origin, tmp_path):
    images, model = torch.rand(12, 3, 8, 8), named(None)
    data, options = {"images": images.numpy(), "labels": model(images).argmax(1).numpy()}, {}
    if origin == "data":
        data["class_names"] = np.array(NAMES)
    else:
        (file := tmp_path / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
        options = {"classes": file}
    method = f"guarded,guard={folders['vit']},max_loss=0.2"
    np.savez(tmp_path / "data.npz", **data)
    report = evaluate(tmp_path / "data.npz", model, [method], [], count=6, **options)
    assert report["methods"][method]["settings"]["classes"] == NAMES


def test_the_robust_clip_is_fetched_by_its_name(folders, clip, monkeypatch):
    hub = {"chs20/FARE4-ViT-B-32-laion2B-s34B-b79K": Repository(folders["vit"])}
    monkeypatch.setattr("unperturb.models.downloads.fetch_configs", hub.get)
    images = smooth_images(2, 3, 32, 32).double()
    assert torch.equal(load_classifier("fare4-vit-b-32", classes=NAMES, precision="float64")(images), clip(images))
