"""`unperturb train`, from the command line."""

import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from small_runs import (
    ON_CPU,
    SMALL,
    SPREAD,
    card,
    command,
    exit_codes,
    largest_difference,
    narrow_teacher,
    recipe_on_card,
    refusal,
    stored,
    train,
    weights,
)
from torch import nn

from unperturb import Key, UnperturbError, attack, evaluate, load_classifier, load_denoiser, load_purifier
from unperturb._util.choices import Entry
from unperturb.cli.app import run
from unperturb.identity import fingerprint
from unperturb.models.architectures.by_name import DENOISER_ARCHITECTURES
from unperturb.models.trained import DenoiserConfig, read_config, read_network
from unperturb.parts import GaussianDenoiser
from unperturb.training.denoising import Recogniser

pytestmark = pytest.mark.usefixtures("gaussian_images")


def error_against(oracle, folder, sigma=0.3):
    x = (SPREAD**2 + sigma**2) ** 0.5 * torch.randn(64, 3, 8, 8)
    expected = oracle(x, sigma)
    return float((load_denoiser(folder, precision="float32")(x, sigma) - expected).norm() / expected.norm())


@pytest.mark.parametrize("preconditioning", ["edm", "vp", "ve"])
def test_on_gaussian_data_each_convention_learns_the_exact_denoiser(preconditioning):
    train(f"--images 6400 --preconditioning {preconditioning} --sigma 0.3")
    assert error_against(GaussianDenoiser(0, SPREAD), "model") < 0.25  # untrained, 0.8 or more


def test_a_teacher_is_learnt_in_place_of_the_data():
    train("--images 4800 --teacher small_runs:narrow_teacher --sigma 0.3")
    assert error_against(narrow_teacher(), "model") < 0.2 < error_against(GaussianDenoiser(0, SPREAD), "model")


@pytest.mark.parametrize("weights", ["30 --label-weight 0", "0 --label-weight 30"])
def test_a_classifier_pulls_the_estimate_towards_what_it_sees(weights):
    """On a plain image the teacher is wrong by 0.4, which only the classifier can put right."""
    np.savez("data.npz", images=np.full((50, 8, 8, 3), 128, np.uint8))
    options = "--images 640 --learning-rate 0.03 --sigma 0.3 --teacher small_runs:bright_teacher"
    train(options, "plain")
    train(f"{options} --classifier small_runs:light_meter --feature-weight {weights}", "guided")
    x = 0.3 * torch.randn(16, 3, 8, 8)
    plain, guided = (float(load_denoiser(name)(x, 0.3).mean()) for name in ("plain", "guided"))
    assert abs(guided) < 0.15 < 0.3 < plain


@pytest.mark.parametrize(("brightest", "by_exposure"), [(255, True), (150, False)])
def test_auto_brightens_pictures_only_for_a_denoiser_that_met_bright_ones(brightest, by_exposure):
    np.savez("data.npz", images=np.random.default_rng(0).integers(brightest, size=(50, 8, 8, 3), dtype=np.uint8))
    train("--images 16 --sigma 0.3", "model")
    assert load_purifier(denoiser="model").rounds[0].by_exposure == by_exposure


def test_attacks_teach_the_denoiser_to_ignore_what_they_push_along():
    guided = "--images 2400 --sigma 0.3 --classifier toys:linear --label-weight 3 --eps 4/255"
    gains = {}
    for name in ("guided", "transfer", "exact"):
        train(guided if name == "guided" else f"{guided} --attack {name} --attacked 1 --attack-steps 2", name)
        images = (0.5 + SPREAD / 2 * torch.randn(64, 3, 8, 8)).requires_grad_()
        logits = load_classifier("toys:linear")(load_purifier("one-shot", name)(images, key=Key(0)))
        gains[name] = float(torch.autograd.grad(logits[:, 1].sum(), images)[0].flatten(1).norm(dim=1).mean())
    assert max(gains["transfer"], gains["exact"]) < gains["guided"] / 2


@pytest.mark.parametrize("warm_up", [0, 0.99])
def test_the_lowest_level_learns_the_classifiers_answers(warm_up):
    shades = np.random.default_rng(0).choice(np.uint8([90, 165]), size=(100, 1, 1, 1))
    np.savez("data.npz", images=shades * np.ones((8, 8, 3), np.uint8))
    guided = f"--sigma 0.3 --classifier small_runs:light_meter --class-weight 1 --warm-up {warm_up}"
    train(f"--images 800 {guided} --attack exact --label-weight 0 --feature-weight 0")
    recogniser = Recogniser(read_network(Path("model"), read_config(Path("model"), DenoiserConfig)), 2)
    x = torch.tensor([0.5, -0.5])[:, None, None, None] + 0.5 * torch.randn(2, 3, 8, 8)
    assert recogniser(x, torch.full((2,), 0.3).log() / 4).softmax(1).diag().min() > 0.8


def test_a_killed_run_resumes_to_the_same_weights(capsys, fork_server):
    options = "--images 160 --sigma 0.3 --classifier small_runs:dying --checkpoint-seconds 0"
    expected = train(options, "whole")
    Path("fuse").write_text("19")
    assert exit_codes(fork_server, command(options), [{}]) == [-signal.SIGKILL]
    with pytest.raises(UnperturbError, match="has not finished"):
        load_denoiser("model")
    assert largest_difference(train(options), expected) == 0
    assert "Resuming at 4" in capsys.readouterr().err
    assert not Path("model/checkpoint.pt").exists()


def test_two_processes_train_what_one_does(fork_server):
    # As torchrun's agent does, this holds the store, so no other test can take its port first.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    options = "--images 160 --sigma 0.3 --classifier toys:linear --attack exact"
    as_torchrun = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    as_torchrun |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    as_torchrun["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    ranks = [as_torchrun | {"RANK": rank} for rank in "01"]
    assert exit_codes(fork_server, command(options, "two"), ranks) == [0, 0]
    one, other_seed = train(options), train(f"{options} --seed 1", "other")
    assert largest_difference(load_file("two/model.safetensors"), one) < 2e-3 < largest_difference(other_seed, one)
    assert "2 processes" in Path("two/README.md").read_text(encoding="utf-8")


def test_a_finished_folder_is_kept_and_other_settings_are_refused(capsys):
    train("--images 32")
    written = {path: path.read_bytes() for path in Path("model").iterdir()}
    train("--images 32")
    assert run(command("--images 64")) == 2
    assert {path: path.read_bytes() for path in Path("model").iterdir()} == written
    assert "already holds" in capsys.readouterr().err


def test_a_budget_in_minutes_is_kept():
    train("--minutes 0.005")
    record = stored("model")
    assert 0.3 <= record["seconds"] <= 0.3 + 10 * record["seconds"] / record["steps"] + 0.1


@pytest.mark.usefixtures("with_samples")
def test_unlabelled_pictures_of_any_size_give_a_denoiser_that_works_everywhere():
    Path("`my` <b>photos").mkdir()
    for number, (mode, size) in enumerate([("L", (5, 40)), ("RGB", (90, 70)), ("RGBA", (30, 30))] * 2):
        Image.new("L", size, 40 * number).convert(mode).save(f"`my` <b>photos/{number}.png")
    options = f"--out model --images 32 --sigma 0.2 --copies 2 {SMALL}".split()
    assert run(["train", "denoiser", "--data", "`my` <b>photos", *options]) == 0
    assert "`` `my` <b>photos ``: 5 images" in Path("model/README.md").read_text(encoding="utf-8")
    assert Image.open("model/samples.png").height > 100
    for denoiser in ("model", Path("model"), load_denoiser("model")):
        purifiers = [load_purifier(method, denoiser) for method in (None, "one-shot", "ddpm")]
        assert [(round(p.sigma, 2), p.calls) for p in purifiers] == [(0.2, 2), (0.2, 1), (0.34, 5)]
    assert load_purifier(denoiser="model", t=100).sigma == pytest.approx(0.339, abs=1e-3)
    assert run(["purify", "`my` <b>photos", "--denoiser", "model", "--out", "clean"]) == 0


def test_a_recipe_equals_its_flags_and_flags_replace_it():
    Path("recipes").mkdir()
    Path("data.npz").rename("recipes/data.npz")
    Path("recipes/r.toml").write_text(
        'format_version = 1\nminutes = 9\nseed = 2\nnotes = "## Mine"\n[[data]]\npath = "data.npz"\nflip = true'
    )
    assert run(f"train denoiser --recipe recipes/r.toml --out a --images 64 {SMALL}".split()) == 0
    Path("recipes/data.npz").rename("data.npz")
    assert largest_difference(load_file("a/model.safetensors"), train("--images 64 --seed 2 --flip")) == 0
    assert "## Mine" in Path("a/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--images 9 --minutes 1", "one budget"),
        ("--images 0", "images"),
        ("--attack exact", "needs a --classifier"),
        ("--classifier toys:linear", "give --sigma"),
        ("--copies 2", "give --sigma"),
        ("--class-weight 1", "needs a --classifier"),
        ("--sigma 0.3 --classifier toys:linear --focus 0", "cannot be 0"),
        ("--sigma 0.3 --classifier toys:linear --attack exact --attacked 0", "no image would be attacked"),
        ("--sigma 0.3 --classifier mnist-lenet --no-resize --warm-up 0.5", "cannot run mnist-lenet on 8-pixel"),
        ("--teacher small_runs:grey_teacher", "turns the shape"),
        ("--init mnist-vp", "it has channels 1"),
        ("--init default --widths 64,128,192 --blocks 1,1,1", "and this run has"),
        ("--init mnist-lenet", "it is a classifier"),
        ("--architecture transformer", "there is no denoiser architecture"),
        ("--weight-decay 2", "weight decay must be at most 1"),
        ("--widths 0", "--widths"),
        ("--blocks one", "--blocks"),
        ("--precision float16", "bfloat16"),
        ("--init data.npz", "give it as --teacher"),
        ("--sigma 0.3 --classifier small_runs:detached_linear --attack exact", "has no gradient"),
        ("--snapshot snapshot", "holds no run with a checkpoint"),
        ("--snapshot model", "another folder than --out"),
        ("--continue-from default@1", "not a snapshot"),
        ("--teacher missing", "no such file"),
        ("--recipe missing.toml", "cannot read the recipe"),
        ("--sigma 0.3 --classifier cifar10-wrn --eps much", "eps"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(options, message, capsys):
    assert run(command(options)) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not Path("model").exists()


_WITHOUT_TORCH = """
import sys
from unperturb.cli.app import run
print(*(run(["train", *words.split(), "--out", "model"]) for words in sys.argv[1:]), "torch" in sys.modules)
"""


def test_a_wrong_path_or_flag_is_reported_before_torch_loads():
    denoiser = [
        "--classifier missing",
        "--teacher missing",
        "--init missing",
        "--images 0",
        "--eps much",
        "--device tpu",
    ]
    commands = [f"denoiser --data data.npz {each}" for each in denoiser]
    commands += ["denoiser --data missing", "classifier --data data.npz --architecture resnet-9"]
    child = subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, *commands], capture_output=True, text=True)
    assert child.stdout.split() == [*"2" * len(commands), "False"], child.stderr
    assert child.stderr.count("Error: ") == len(commands)


class Gain(nn.Module):
    def __init__(self, channels, widths, blocks, time_scale):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(channels))

    def forward(self, x, time):
        return self.gain[:, None, None] * x


def test_a_registered_architecture_is_trained_stored_and_inherited(monkeypatch, capsys):
    monkeypatch.setitem(DENOISER_ARCHITECTURES, "gain", Entry("one factor a channel", "test_train:Gain"))
    assert train("--images 32 --architecture gain")["gain"].abs().min() > 0
    assert stored("model", "config.json")["architecture"] == "gain"
    assert any(isinstance(part, Gain) for part in load_denoiser("model").modules())
    assert train("--images 16 --init model", "again", ON_CPU).keys() == {"gain"}
    guided = "--architecture gain --sigma 0.3 --classifier toys:linear --class-weight 1"
    assert "for the architecture unet" in refusal(command(guided, "other"), capsys)


def test_a_config_without_an_architecture_is_the_same_model():
    train("--images 16")
    config, before = Path("model/config.json"), fingerprint(load_denoiser("model"))
    config.write_text(config.read_text().replace('"architecture": "unet",', ""))
    assert "architecture" not in stored("model", "config.json")
    assert fingerprint(load_denoiser("model")) == before


def test_weight_decay_shrinks_the_hidden_convolutions():
    name, options = "encoders.0.0.first.weight", "--images 64 --learning-rate 0.1 --weight-decay"
    assert train(f"{options} 1", "decayed")[name].float().norm() < 0.9 * train(f"{options} 0")[name].float().norm()


def test_weights_too_large_to_store_are_not_a_model(capsys):
    assert run(command("--images 16 --learning-rate 1e8")) == 2
    assert "diverged" in capsys.readouterr().err
    assert not Path("model/config.json").exists()


def test_init_gives_the_first_weights_and_counts_by_them(capsys):
    base = train("--images 32 --seed 1", "base")
    tuning = "--images 16 --learning-rate 1e-9 --init"
    assert largest_difference(train(f"{tuning} base"), base) < 1e-6
    train(f"{tuning} ./base/")
    assert "already holds" in capsys.readouterr().err
    save_file(train("--images 32", "other"), "base/model.safetensors")
    assert run(command(f"{tuning} base")) == 2
    assert "other settings" in capsys.readouterr().err


def test_classifiers_wait_for_the_warm_up():
    plain, guided = train("--images 32 --sigma 0.3", "plain"), "--images 32 --sigma 0.3 --classifier toys:linear"
    assert largest_difference(train(f"{guided} --warm-up 0.6", "late"), plain) == 0
    assert largest_difference(train(f"{guided} --warm-up 0.4", "early"), plain) > 0


def test_damaged_pictures_are_left_out_and_the_data_is_not_written_to(capsys):
    Path("photos").mkdir()
    for number in range(20):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"photos/{number}.png")
    Path("photos/7.png").write_bytes(Path("photos/7.png").read_bytes()[:40])
    assert run(f"train denoiser --data photos --out model --images 32 {SMALL}".split()) == 0
    assert "7.png" in capsys.readouterr().err
    assert run(f"train denoiser --data photos --out photos/model --images 32 {SMALL}".split()) == 2
    assert "inside the data" in capsys.readouterr().err


def test_a_model_on_the_hub_is_fetched_whole(monkeypatch):
    def download(name, allow_patterns, revision="commit", **_):
        Path("cache", revision).mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in Path("model").glob(pattern)):
            shutil.copy(file, Path("cache", revision))
        return f"cache/{revision}"

    train("--images 16")
    monkeypatch.setattr("unperturb.models.downloads.snapshot_download", download)
    x = torch.randn(1, 3, 8, 8)
    assert torch.equal(load_denoiser("me/mine")(x, 0.3), load_denoiser("model")(x, 0.3))


def test_a_damaged_or_newer_model_is_refused():
    trained = train("--images 16")
    config = Path("model/config.json")
    for old, new, message in [('version": 1', 'version": 2', "reads 1"), ("16", "2048", "does not hold")]:
        config.write_text(config.read_text().replace(old, new))
        with pytest.raises(UnperturbError, match=message):
            load_denoiser("model")
        config.write_text(config.read_text().replace(new, old))
    save_file(dict(list(trained.items())[1:]), "other")
    Path("other").replace("model/model.safetensors")
    with pytest.raises(UnperturbError, match="does not hold"):
        load_denoiser("model")


def two_cues(count, seed):
    """A faint cue that is always right, in every pixel, and a strong one that is right 85% of the time."""
    random = np.random.default_rng(seed)
    labels = random.integers(2, size=count)
    images = 0.5 + 0.02 * (2 * labels - 1)[:, None, None, None] + 0.01 * random.normal(size=(count, 1, 8, 8))
    images[:, :, 3:5, 3:5] = (labels ^ (random.random(count) < 0.15))[:, None, None, None]
    return images.astype(np.float32), labels


@pytest.mark.parametrize("architecture", ["lenet", "resnet-8", "wrn-10-1"])
def test_a_classifier_learns_and_is_evaluated(architecture):
    images, labels = two_cues(400, 0)
    np.savez("cues.npz", images=images, labels=labels)
    options = f"--architecture {architecture} --images 2400 --batch 32 --shift 0 --learning-rate 0.01"
    assert run(f"train classifier --data cues.npz --out model {options}".split()) == 0
    fresh = tuple(map(torch.from_numpy, two_cues(64, 1)))
    report = evaluate(fresh, "model", [], [], out="report")
    assert report["results"][0]["accuracy"] > 0.95
    assert "was trained on" not in str(report["warnings"])
    assert "was trained on" in str(evaluate("cues.npz", "model", [], [], count=4, out="seen")["warnings"])


def test_adversarial_training_gives_up_the_faint_cue():
    images, labels = two_cues(400, 0)
    np.savez("cues.npz", images=images, labels=labels)
    images, labels = map(torch.from_numpy, two_cues(100, 1))
    accuracies = []
    for out, extra in (("plain", ""), ("hard", "--adversarial --eps 0.06 --attack-steps 2")):
        options = f"--architecture lenet --images 2400 --batch 32 --shift 0 --learning-rate 0.01 {extra}"
        assert run(f"train classifier --data cues.npz --out {out} {options}".split()) == 0
        model = load_classifier(out)
        attacked = attack("pgd-eot", model, images, labels, eps=0.06, steps=10, key=Key(0))
        accuracies.append(float((model(attacked).argmax(1) == labels).float().mean()))
    assert accuracies[0] < 0.2 < 0.7 < accuracies[1]


def test_class_folders_name_the_classes_and_unlabelled_data_is_refused(capsys):
    for name in ("10/a", "10/b", "2/a", "2/b", "été/a"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 12)).save(f"in/{name}.png")
    assert run(["train", "classifier", "--data", "in", "--out", "model", "--images", "8", "--batch", "4"]) == 0
    assert list(load_classifier("model").labels) == ["2", "10", "été"]
    assert run(["train", "classifier", "--data", "data.npz", "--out", "other"]) == 2
    assert "needs a label" in capsys.readouterr().err


def train_classifier(options, out="model"):
    assert run(f"train classifier --data cues.npz --out {out} --batch 32 --shift 0 {ON_CPU} {options}".split()) == 0


def test_of_partly_labelled_data_a_classifier_takes_the_labelled_and_a_denoiser_all(capsys):
    images, labels = two_cues(50, 0)
    np.savez("cues.npz", images=images[10:], labels=labels[10:])
    train_classifier("--architecture resnet-8 --images 64", "labelled")
    np.savez("cues.npz", images=images, labels=np.where(np.arange(50) < 10, -1, labels))
    train_classifier("--architecture resnet-8 --images 64")
    assert largest_difference(weights("model"), weights("labelled")) == 0
    assert "leaves out 10 images without a label" in capsys.readouterr().err
    assert "10 images without a label" in card("model")
    Path("cues.npz").replace("data.npz")
    train("--images 16", "denoiser")
    assert stored("denoiser")["data"] == [[45, 5]]


def test_label_smoothing_caps_the_confidence_and_init_gives_the_architecture():
    images, labels = two_cues(200, 0)
    np.savez("cues.npz", images=images, labels=labels)
    train_classifier("--architecture lenet --images 1280 --learning-rate 0.01 --label-smoothing 0.5")
    confidence = load_classifier("model")(torch.from_numpy(images)).softmax(1).amax(1)
    assert float(confidence.median()) == pytest.approx(0.75, abs=0.06)
    train_classifier("--init model --images 32", "again")
    assert stored("again", "config.json")["architecture"] == "lenet"


def test_a_cards_settings_are_a_recipe_and_so_are_those_on_an_older_card():
    images, labels = two_cues(50, 0)
    np.savez("cues.npz", images=images, labels=labels)
    train_classifier("--architecture resnet-8 --images 64 --flip --seed 3")
    recipe = card("model").split("## Settings")[1]
    older = recipe_on_card("model")
    older["data"][0] |= {"classifiers": [], "victims": [], "resize": True}
    for out, text in (("new", recipe), ("old", tomli_w.dumps(older))):
        Path("r.toml").write_text(text)
        assert run(f"train classifier --recipe r.toml --out {out} {ON_CPU}".split()) == 0
        assert largest_difference(weights(out), weights("model")) == 0


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ('out = "elsewhere"', "has no setting 'out'"),
        ("batch = 8", "has no setting 'batch'"),
        ("[[data]]\nseed = 1", "has no setting 'seed'"),
        ("widths = [0]", "widths must be at least 1"),
        ("notes = 3", "notes"),
        ('[[data]]\nclassifiers = "toys"', "classifier"),
        ('[[data]]\nclassifiers = ["toys:linear"]', "--trust-code"),
        ("[[data]]\n[[data]]", "cannot tell which"),
    ],
)
def test_a_recipes_mistakes_are_named(recipe, message, capsys):
    Path("r.toml").write_text(recipe)
    assert message in refusal(command("--recipe r.toml", usual=ON_CPU), capsys)


def test_a_flag_at_its_default_still_replaces_the_recipes_value():
    Path("r.toml").write_text("images = 16\nseed = 2\n[[data]]\nflip = true")
    assert largest_difference(train("--recipe r.toml --seed 0 --no-flip"), train("--images 16", "plain")) == 0


def test_a_card_lists_only_the_settings_that_had_an_effect():
    train("--images 32", "plain")
    train("--images 32 --sigma 0.3 --classifier toys:linear", "guided")
    plain, guided = (recipe_on_card(name).keys() for name in ("plain", "guided"))
    assert {"widths", "learning_rate"} <= plain
    assert guided - plain == {
        "sigma",
        "focus",
        "copies",
        "warm_up",
        "feature_weight",
        "label_weight",
        "class_weight",
    }
    assert not guided & {"attack_steps", "reuse", "notes"}
