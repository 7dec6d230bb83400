"""A stopped training goes on only as it began: from its checkpoint, or from a snapshot if that is lost."""

import json
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from small_runs import ON_CPU, card, command, largest_difference, refusal, stop_after, stored, train, weights

from unperturb import load_classifier, load_denoiser
from unperturb.cli.app import run
from unperturb.models.specs import LATEST
from unperturb.models.trained import ClassifierConfig, DenoiserConfig, save_trained
from unperturb.training import loop

pytestmark = pytest.mark.usefixtures("few_images")
GUIDED = "--images 64 --sigma 0.3"


def save_random(folder, config):
    network = config.network()
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    save_trained(Path(folder), config, network)


@pytest.mark.parametrize(
    ("flag", "config"),
    [
        ("--teacher", DenoiserConfig(channels=3, widths=[4], blocks=[1], preconditioning="edm")),
        ("--classifier", ClassifierConfig(channels=3, architecture="resnet-8", size=8, classes=2, labels=None)),
    ],
)
def test_a_teacher_or_a_classifier_may_move_but_not_change(flag, config, capsys):
    save_random("guide", config)
    stop_after(1, command(f"{GUIDED} {flag} guide"))
    Path("guide").rename("moved")
    save_random("guide", config)
    assert "other settings" in refusal(command(f"{GUIDED} {flag} guide"), capsys)
    train(f"{GUIDED} {flag} moved")
    assert "Resuming at 25%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "other", "message"),
    [
        ("--classifier toys:linear", "--classifier toys:swapped", "classifier 1 answered otherwise"),
        ("--classifier toys:linear", "--classifier small_runs:linear_with_half_the_gradient", "another gradient"),
        (
            "--teacher small_runs:narrow_teacher",
            "--teacher small_runs:doubling_teacher",
            "teacher answered otherwise",
        ),
    ],
)
def test_a_users_code_is_known_by_what_it_computes(first, other, message, capsys):
    stop_after(1, command(f"{GUIDED} {first}"))
    assert message in refusal(command(f"{GUIDED} {other}"), capsys)
    assert run(command(f"{GUIDED} {first} --snapshot snapshot")) == 0
    assert message in refusal(command(f"{GUIDED} {other} --continue-from snapshot", "new"), capsys)


def test_a_users_code_may_be_renamed_and_run_in_another_precision(capsys):
    stop_after(3, command(f"{GUIDED} --classifier toys:linear"))
    train(f"{GUIDED} --classifier small_runs:renamed_linear --precision bfloat16")
    assert "Resuming at 75%" in capsys.readouterr().err


def as_format_1(folder, without=(), classifiers=(), **changes):
    """Rewrites run.json as the first release wrote it."""
    settings = stored(folder, "run.json")["settings"] | changes
    settings["data 1"] |= {"size": None, "classifiers": classifiers}
    settings = {name: value for name, value in settings.items() if name not in without}
    Path(folder, "run.json").write_text(json.dumps({"format_version": 1, "settings": settings, "answers": {}}))


@pytest.mark.parametrize("without", [(), ("weight_decay", "label_smoothing")])
def test_a_classifier_of_format_1_resumes_with_or_without_the_later_settings(without, capsys):
    np.savez("data.npz", images=np.load("data.npz")["images"], labels=np.arange(40) % 2)
    arguments = (
        f"train classifier --data data.npz --out model --architecture resnet-8 --images 8 --batch 4 {ON_CPU}"
    )
    stop_after(1, arguments.split())
    as_format_1("model", without)
    assert "weight_decay was 0.02, and is now 0.1" in refusal(f"{arguments} --weight-decay 0.1".split(), capsys)
    assert run(arguments.split()) == 0
    assert "Resuming at 50%" in capsys.readouterr().err


def test_a_classifier_of_format_1_that_started_from_another_resumes(capsys):
    np.savez("data.npz", images=np.load("data.npz")["images"], labels=np.arange(40) % 2)
    arguments = f"train classifier --data data.npz --architecture resnet-8 --images 8 --batch 4 {ON_CPU} --out"
    assert run(f"{arguments} base".split()) == 0
    stop_after(1, f"{arguments} model --init base".split())
    as_format_1("model", init="0123456789abcdef")
    assert "init was" in refusal(f"{arguments} model".split(), capsys)
    assert run(f"{arguments} model --init base".split()) == 0
    assert "Resuming at 50%" in capsys.readouterr().err


def test_in_format_1_default_is_its_first_version_and_a_teacher_is_a_name(monkeypatch, capsys):
    options = "--images 4 --batch 2 --widths 64,128,192 --blocks 1,1,1 --init default{0} --teacher default{0}"
    stop_after(1, command(options.format("@1")))
    as_format_1("model", ("architecture", "weight_decay"), init="0123456789abcdef", teacher="default")
    monkeypatch.setitem(LATEST, "default", "default@99")
    other = options.format("").replace("teacher default", "teacher robust")
    assert "teacher was default@1" in refusal(command(other), capsys)
    train(options.format(""))
    assert "Resuming at 50%" in capsys.readouterr().err


def test_in_format_1_a_classifier_alone_does_not_mean_fine_tuning(capsys):
    options = "--images 4 --batch 2 --sigma 0.3 --classifier toys:linear"
    stop_after(1, command(f"{options} --init none", usual=ON_CPU))
    as_format_1("model", ("architecture",), classifiers=["toys:linear"])
    train(options, usual=ON_CPU)
    assert "Resuming at 50%" in capsys.readouterr().err
    assert stored("model", "config.json")["widths"] == [48, 96, 128]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:2000]),
        lambda path: torch.save([1], path),
        lambda path: torch.save(torch.load(path) | {"parts": [{}]}, path),
        lambda path: torch.save(torch.load(path) | {"tally": {"steps": "many"}}, path),
    ],
    ids=["empty", "cut", "a list", "no weights", "no count"],
)
def test_a_damaged_checkpoint_gives_a_sentence(damage, capsys):
    stop_after(1, command("--images 32"))
    damage(Path("model/checkpoint.pt"))
    for extra in ("", "--snapshot snapshot"):
        assert "it is damaged" in refusal(command(f"--images 32 {extra}"), capsys)
    assert not Path("snapshot").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        ('{"format_version": 1, "settings": {"data 1": 3}}', "damaged"),
        ('{"format_version": 2, "settings": {"seed": 0}, "answers": {"a": "b"}}', "damaged"),
        ('{"format_version": 99}', "newer unperturb"),
    ],
)
def test_a_run_that_cannot_be_read_is_left_alone(content, message, capsys):
    Path("model").mkdir()
    Path("model/run.json").write_text(content)
    assert message in refusal(command("--images 16"), capsys)
    assert [path.name for path in Path("model").iterdir()] == ["run.json"]


def test_a_folder_with_the_users_files_or_with_a_running_training_is_refused(capsys):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("My work")
    assert "is not from a run" in refusal(command("--images 16", "mine"), capsys)
    stop_after(1, command("--images 32"))
    with filelock.FileLock("model/.lock"):
        assert "another run is writing" in refusal(command("--images 32"), capsys)


def test_a_snapshot_is_the_averaged_weights_of_a_run_that_may_be_going_on(capsys):
    stop_after(60, command("--images 400 --batch 4"))
    with filelock.FileLock("model/.lock"):
        before = {path: path.read_bytes() for path in Path("model").iterdir()}
        assert run(command("--images 400 --batch 4 --snapshot snapshot")) == 0
        assert {path: path.read_bytes() for path in Path("model").iterdir()} == before
    assert "unfinished" in capsys.readouterr().out
    latest, average, *_ = torch.load("model/checkpoint.pt")["parts"]
    assert largest_difference(weights("snapshot"), average) < 1e-3 < largest_difference(weights("snapshot"), latest)
    assert load_denoiser("snapshot")(torch.zeros(1, 3, 8, 8), 0.3).isfinite().all()
    assert "training is unfinished" in card("snapshot")
    assert "240 images, which is 60% of the budget of 400 images" in card("snapshot")
    assert {"finished": False, "images": 240, "steps": 60}.items() <= stored("snapshot").items()


def test_a_snapshot_replaces_only_a_snapshot_and_needs_the_runs_own_settings(capsys):
    for steps in (1, 2):
        stop_after(1, command("--images 64"))
        assert run(command("--images 64 --snapshot snapshot")) == 0
        assert stored("snapshot")["steps"] == steps
    assert "other settings" in refusal(command("--images 32 --snapshot snapshot"), capsys)
    Path("mine").mkdir()
    Path("mine/README.md").write_text("My work")
    train("--images 16", "finished")
    for folder in ("mine", "finished"):
        assert "is not from a snapshot" in refusal(command(f"--images 64 --snapshot {folder}"), capsys)
    assert "has finished" in refusal(command("--images 16 --snapshot snapshot", "finished"), capsys)
    assert "unfinished" not in card("finished")


def test_a_run_continues_from_a_snapshot_at_its_place_in_the_schedule(monkeypatch, capsys):
    train("--images 16 --seed 1", "base")
    options = "--images 128 --init base"
    stop_after(4, command(options))
    assert run(command(f"{options} --snapshot snapshot")) == 0
    for lost in ("model", "base"):
        shutil.rmtree(lost)
    continuing = f"{options} --continue-from snapshot"
    assert "seed was 0, and is now 1" in refusal(command(f"{continuing} --seed 1"), capsys)

    stop_after(0, command(continuing))
    assert "Continuing from snapshot at 50%" in capsys.readouterr().err
    latest, average, *optimisers = torch.load("model/checkpoint.pt")["parts"]
    assert largest_difference(weights("snapshot"), latest) == largest_difference(weights("snapshot"), average) == 0
    assert [each["state"] for each in optimisers] == [{}, {}]

    shares, factor = set(), loop.rate_factor
    monkeypatch.setattr(loop, "rate_factor", lambda spent: shares.add(spent) or factor(spent))
    stop_after(2, command(continuing))
    train(continuing)
    assert "Resuming at 75%" in capsys.readouterr().err
    assert shares == {4 / 8, 5 / 8, 6 / 8, 7 / 8}
    assert {"finished": True, "images": 128, "continued_at": [4]}.items() <= stored("model").items()
    assert "At step 4 it went on from a snapshot" in card("model")


def test_a_classifier_of_format_1_continues_in_its_own_folder():
    np.savez("data.npz", images=np.load("data.npz")["images"], labels=np.arange(40) % 2)
    arguments = (
        f"train classifier --data data.npz --out model --architecture resnet-8 --images 8 --batch 4 {ON_CPU}"
    )
    stop_after(1, arguments.split())
    as_format_1("model")
    assert run(f"{arguments} --snapshot snapshot".split()) == 0
    assert load_classifier("snapshot")(torch.rand(1, 3, 8, 8)).shape == (1, 2)
    Path("model/checkpoint.pt").unlink()
    assert run(f"{arguments} --continue-from snapshot".split()) == 0
    assert (stored("model")["steps"], stored("model")["continued_at"]) == (2, [1])


def test_a_resumed_run_says_its_own_precision(capsys):
    stop_after(1, command("--images 64 --precision float32"))
    capsys.readouterr()
    stop_after(1, command("--images 64 --precision bfloat16"))
    assert "in bfloat16.\nResuming at 25%" in capsys.readouterr().err
