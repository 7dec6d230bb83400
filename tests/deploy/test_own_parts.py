"""Every kind of method and model in `purify`, `demo` and the server."""

from pathlib import Path

import numpy as np
import own_parts
import pytest
import torch
from PIL import Image

from unperturb import load_purifier
from unperturb.cli.app import run
from unperturb.deploy.demo import Demo
from unperturb.deploy.options import DemoConfig, ServeConfig
from unperturb.deploy.pipeline import Pipeline, Query

pytestmark = pytest.mark.usefixtures("scratch_folder")
PIXELS = np.random.default_rng(0).integers(180, 256, size=(9, 12, 3), dtype=np.uint8)
IMAGE = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255
NEGATIVE = "own_parts:Negative"


def purify(*arguments, out="out"):
    Image.fromarray(PIXELS).save("a.png")
    return run(["purify", "a.png", *arguments, "--out", out])


@pytest.mark.parametrize("method", ["jpeg,quality=20", "bit-depth", NEGATIVE])
def test_a_method_without_diffusion_works_in_each_command(method):
    expected = load_purifier(method)(IMAGE[None].clone())[0]
    assert not torch.equal(expected, IMAGE)
    assert purify("--method", method) == 0
    assert np.array_equal(Image.open("out/a.png"), (255 * expected).round().permute(1, 2, 0))
    (served,) = Pipeline.load(ServeConfig(method=method), print).run([Query(IMAGE, classify=False)], 1)
    assert torch.equal(served, expected)
    example = Demo(DemoConfig(method=method, classifier="own_parts:OneLogit")).attack_and_purify("horse")
    assert torch.equal(example[method].image, load_purifier(method)(example["attacked"].image[None].clone())[0])


@pytest.mark.parametrize("name", own_parts.CLASSIFIERS)
def test_a_classifier_of_any_habit_gives_labels_in_each_command(name, capsys, monkeypatch):
    spec, dark = f"own_parts:{name}", "not light" if name == "OneName" else "dark"
    assert purify("--method", NEGATIVE, "--classifier", spec) == 0
    assert capsys.readouterr().out.endswith(f"\tlight (100%) -> {dark} (100%)\n")
    pipeline = Pipeline.load(ServeConfig(method=NEGATIVE, classifier=spec), print)
    verdicts = pipeline.run([Query(image, classify=True) for image in (IMAGE, 1 - IMAGE)], 2)
    assert [(each.index, each.label, each.votes) for each in verdicts] == [(0, dark, 2), (1, "light", 2)]
    monkeypatch.setattr("unperturb.deploy.demo._sample", lambda *_: torch.full((1, 3, 4, 4), 0.51))
    example = Demo(DemoConfig(method="bit-depth", classifier=spec)).attack_and_purify("grey")
    assert (example["clean"].prediction.label, example["attacked"].prediction.label) == ("light", dark)
    assert (example["clean"].image == 0.51).all()


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("own_parts:Multilabel", "light+picture -> dark+picture"),
        ("own_parts:Detector", "light×2 -> dark×2"),
        ("own_parts:InDict --task multilabel", "light -> dark"),
    ],
)
def test_purify_prints_the_answers_of_other_tasks(options, labels, capsys):
    assert purify("--method", NEGATIVE, "--classifier", *options.split()) == 0
    assert capsys.readouterr().out.endswith(f"\t{labels}\n")


@pytest.mark.parametrize(
    ("command", "name", "message"),
    [
        ("purify a.png --out out", "Embedder", "task embed gives no label"),
        ("demo", "Embedder", "task is embed"),
        ("demo", "Multilabel", "task is multilabel"),
        ("serve --port 0", "Embedder", "/classify needs a model that gives one class"),
        ("serve --port 0", "Detector", "task is detect"),
    ],
)
def test_a_task_that_cannot_work_is_refused_at_the_start(command, name, message, capsys):
    Image.fromarray(PIXELS).save("a.png")
    assert run([*command.split(), "--method", "jpeg", "--classifier", f"own_parts:{name}"]) == 2
    out, errors = capsys.readouterr()
    assert message in errors
    assert (out, errors.count("\n"), list(Path().iterdir())) == ("", 1, [Path("a.png")])


def test_a_seed_reaches_a_method_that_draws_from_torch():
    def result(out, seed, *others):
        assert purify(*others, "--method", "own_parts:Noisy", "--seed", seed, out=out) == 0
        return Path(out, "a.png").read_bytes()

    Image.fromarray(PIXELS).save("b.png")
    assert result("alone", "1") == result("together", "1", "b.png") != result("other", "2")


def test_a_method_that_changes_the_size_is_explained(capsys):
    assert purify("--method", "own_parts:Cropping") == 1
    assert "must return images of the shape (1, 3, 9, 12), not (1, 3, 9, 11)" in capsys.readouterr().err


def test_a_picture_that_fails_the_method_leaves_the_rest_of_its_batch(capsys):
    Image.fromarray(0 * PIXELS).save("black.png")
    assert purify("black.png", "--method", "own_parts:Brightening") == 1
    assert "Failed: black.png: cannot purify it: the method gave NaN" in capsys.readouterr().err
    assert [path.name for path in Path("out").iterdir()] == ["a.png"]


@pytest.mark.parametrize("part", ["write_picture", "as_written"])
def test_a_bug_of_ours_is_not_blamed_on_the_picture(part, monkeypatch):
    monkeypatch.setattr(f"unperturb.deploy.folder.{part}", lambda *_: {}["bug"])
    with pytest.raises(KeyError):
        purify("--method", "jpeg", "--classifier", "own_parts:OneLogit")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_trust_code_reaches_the_classifier(capsys):
    torch.jit.trace(own_parts.OneLogit(), IMAGE[None]).save("model.pt")
    options = ["--method", NEGATIVE, "--classifier", "model.pt,size=8,mean=0,std=1"]
    assert purify(*options) == 2
    assert "--trust-code" in capsys.readouterr().err
    assert purify(*options, "--trust-code") == 0
    assert capsys.readouterr().out.endswith("\t1 (100%) -> 0 (100%)\n")


def test_the_demo_draws_its_picture(capsys):
    assert run(["demo", "--offline", "--method", "jpeg", "--classifier", "own_parts:OneLogit"]) == 0
    out, errors = capsys.readouterr()
    assert [line.split("\t")[0] for line in out.splitlines()[:2]] == ["chelsea", "horse"]
    assert "\tjpeg: " in out
    assert "under PGD" in errors
    assert Image.open("demo.png").width == 1000
