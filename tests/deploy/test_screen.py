"""`screen`: its guarantee, its files, and every task."""

import csv
import json
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from gate_toys import PATTERN, Flattening, Fragile, WithRemover, attacked, brightness, honest, level
from PIL import Image

from unperturb import Key, UnperturbError, evaluate, load_defence, screen, tune
from unperturb.cli.app import run
from unperturb.deploy.calibration import calibrate, images_needed

CLEAN = honest(40, seed=1)[0]
HONEST, LABELS = honest(8, seed=2, noise=0.3 / 255)
MIXED = torch.cat([HONEST[:4], attacked(HONEST, LABELS)[4:]])
IS_ATTACKED = [False] * 4 + [True] * 4
METHOD = "one-shot,sigma=0.001"
FLAGS = ["--classifier", "gate_toys:fragile", "--denoiser", "gate_toys:denoiser", "--method", METHOD]
pytestmark = pytest.mark.usefixtures("scratch_folder")


def screened(images=MIXED, model=None, **options):
    options = {
        "clean": CLEAN,
        "false_alarms": 0.05,
        "method": METHOD,
        "denoiser": WithRemover(),
        "seed": 0,
    } | options
    return screen(images, model or Fragile(), **options)


def save(folder, images):
    Path(folder).mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(f"{folder}/{number}.png")


def command(*arguments, out="out"):
    return run(["screen", *arguments, "--seed", "0", "--out", out])


def settings(folder="out"):
    return tomllib.loads(Path(folder, "settings.toml").read_text())


def table(folder="out"):
    with open(f"{folder}/screen.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("levels", [2, 4])
def test_the_threshold_allows_for_sensor_noise(levels):
    """This remover finds all the noise: the clean images' one level, the added levels, and two roundings."""
    strict, lax = (screened(sensor_noise=each).settings["max_collapse"] for each in (0, levels))
    assert lax / strict == pytest.approx((1 + levels**2 + 1 / 6) ** 0.5, rel=0.15)


@pytest.mark.parametrize(("count", "rate"), [(40, 0.05), (40, 0.12), (100, 0.02), (100, 0.29), (9, 0.5)])
@pytest.mark.parametrize("tied", [False, True])
def test_of_any_images_at_most_the_rate_are_flagged_by_the_others(tied, count, rate):
    """That is the guarantee, since an exchangeable image is equally likely to be any one of them."""
    scores = (3 * torch.rand(count)).ceil() if tied else torch.rand(count) ** -5
    flagged = 0
    for left_out in range(count):
        others = scores[torch.arange(count) != left_out]
        flagged += bool(scores[left_out] > calibrate(others, 0 * others, rate).max_collapse)
    allowed = int(rate * count + 1e-9)
    assert flagged <= allowed if tied else flagged == allowed


def test_too_few_clean_images_is_an_error_that_says_how_many():
    with pytest.raises(UnperturbError, match="needs at least 49 clean images, and there are 48"):
        screened(clean=honest(48)[0], false_alarms=0.02)
    assert screened(clean=honest(49)[0], false_alarms=0.02).clean_count == 49


def test_the_count_that_is_asked_for_is_enough():
    for rate in (0.001, 0.003, 0.01, 0.07, 0.1, 1 / 3):
        values = torch.rand(images_needed(rate)) + 1
        assert calibrate(values, values, rate).max_collapse == values.max()


def test_it_finds_the_attacked_images_and_its_settings_make_the_same_gate():
    found = screened(set="faint_noise=0")
    assert (found.flagged.tolist(), found.answer.tolist()) == (IS_ATTACKED, LABELS.tolist())
    assert found.text[:2] == list(Fragile.labels)
    decision = load_defence(model=Fragile(), **found.settings).decide(MIXED, Key(0))
    torch.testing.assert_close(decision.score, found.score, atol=0.02, rtol=0.02)


def test_a_score_does_not_depend_on_the_other_images():
    noisy = {"method": "one-shot,sigma=0.5", "denoiser": Flattening()}
    scores = screened(**noisy).score
    torch.testing.assert_close(screened(MIXED.flip(0)[1:], batch_size=3, **noisy).score, scores.flip(0)[1:])
    assert not torch.equal(screened(seed=1, **noisy).score, scores)


def test_the_shortcut_clears_the_stated_share_of_clean_images():
    settings = screened(shortcut=0.75).settings
    gate = load_defence(model=(model := Fragile()), **settings)
    model.seen = 0
    gate(CLEAN)
    assert len(CLEAN) < model.seen <= 1.25 * len(CLEAN)
    with pytest.raises(UnperturbError, match="needs a purifier with a remover"):
        screened(shortcut=0.5, denoiser=Flattening())


def embedding(images):
    return torch.stack([brightness(images), 0 * level(images) + 0.2, (images * PATTERN).sum((1, 2, 3))], 1)


def detector(images):
    """One box, which the attack hides."""
    box, found = torch.tensor([[0.0, 0, 4, 4]]), level(images) * brightness(images).sign()
    return [{"boxes": box, "labels": torch.tensor([7]), "scores": z.sigmoid()[None]} for z in found]


@pytest.mark.parametrize(
    ("task", "model", "texts"),
    [
        ("binary", level, ["0", "1"]),
        ("multilabel", lambda x: torch.stack([level(x), 0 * level(x) + 3], 1), ["1", "0+1"]),
        ("detect", detector, ["7", "7"]),
        ("embed", embedding, None),
    ],
)
def test_the_collapse_alone_finds_an_attack_on_every_task(task, model, texts):
    found = screened(model=model, task=task, denoiser=Flattening())
    assert found.flagged.tolist() == IS_ATTACKED
    if texts is None:  # the nearest clean image has the same brightness
        assert (brightness(CLEAN[[*map(int, found.text)]]) - brightness(HONEST)).abs().max() < 0.03
    else:
        assert found.text == texts * 4


def test_probabilities_give_the_thresholds_of_their_logits():
    models = (Fragile(), lambda x: Fragile()(x).softmax(1))
    first, second = (screened(model=model, denoiser="gate_toys:denoiser").settings for model in models)
    assert first.pop("screened")["model"] == pytest.approx(second.pop("screened")["model"], rel=1e-3)
    assert first == second


def test_the_settings_refuse_another_model_even_after_being_stored():
    settings = json.loads(json.dumps(screened(denoiser="gate_toys:denoiser").settings))
    assert load_defence(model=Fragile(), **settings).thresholds.max_collapse == settings["max_collapse"]
    with pytest.raises(UnperturbError, match="set for another model"):
        load_defence(model=lambda x: 2 * Fragile()(x), **settings)


def test_the_command_writes_a_table_a_page_and_a_method(capsys):
    save("clean", CLEAN)
    save("in/a<i>", MIXED)
    Path("in/a<i>/2.png").write_bytes(b"no picture")
    np.savez("more.npz", images=(255 * MIXED[-1:]).round().byte().numpy())
    assert command("in", "more.npz", "clean/0.png", *FLAGS, "--clean", "clean", "--false-alarms", "0.05") == 1
    printed, rows = capsys.readouterr(), table()
    assert "Failed: cannot read in/a<i>/2.png" in printed.err
    assert "Flagged 5 of 9 images" in printed.out
    assert list(rows[0]) == ["path", "score", "flagged", "answer"]
    assert [row["path"] for row in rows[-3:]] == ["in/a<i>/7.png", "more.npz:0", "clean/0.png"]
    assert [row["flagged"] for row in rows] == ["false"] * 3 + ["true"] * 5 + ["false"]
    assert all((float(row["score"]) > 1) == (row["flagged"] == "true") for row in rows)
    assert [row["answer"] for row in rows[:2]] == ["'=dark", "<b>bright"]
    page = Path("out/screen.html").read_text()
    assert (page.count("<article>"), "<i>" in page, "<b>" in page, "&lt;b&gt;bright" in page) == (5, 0, 0, 1)

    stored = ["--method", "out/settings.toml", "--trust-code"]
    assert command("in", "more.npz", "clean/0.png", *FLAGS[:2], *stored, out="again") == 1
    assert table("again") == rows
    assert settings("again") == settings()
    assert run(["purify", "clean/0.png", "--out", "purified", *stored]) == 0


def test_evaluate_takes_the_settings_and_passes_over_the_images_that_set_them():
    screened(denoiser="gate_toys:denoiser", out="out")
    assert settings()["method"] == "gated"
    options = {"steps": 3, "draws": 1, "trust_code": True}
    report = evaluate(torch.cat([CLEAN, HONEST]), Fragile(), ["out/settings.toml"], ["pgd-transfer"], **options)
    attacked_rows = [row for row in report["results"] if row["attack"] == "pgd-transfer"]
    assert [(row["count"], row["accuracy"]) for row in attacked_rows] == [(8, 0), (8, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --clean"),
        (
            ["--clean", "in"],
            "needs at least 49 clean images, and there are 8. Give more, or pass --false-alarms 0.112",
        ),
        (["--clean", "in", "--false-alarms", "2"], "false alarms must be at most 0.5, not 2"),
        (["--clean", "in", "--false-alarms", "nan"], "false alarms must be a finite number"),
        (["--clean", "in", "--shortcut", "80"], "shortcut must be at most 1"),
        (["--clean", "nowhere"], "no such file or folder"),
        (["nowhere", "--clean", "in"], "no such file or folder"),
        (["empty", "--clean", "in"], "holds no pictures"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(arguments, message, capsys):
    save("in", MIXED)
    Path("empty").mkdir()
    assert command("in", *arguments, *FLAGS) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_no_settings_are_lost():
    screened(denoiser="gate_toys:denoiser", out="out")
    with pytest.raises(UnperturbError, match="is an input, and would be overwritten"):
        screened(method="out/settings.toml", denoiser=None, trust_code=True, out="out")
    Path("out/screen.csv").unlink()
    with pytest.raises(UnperturbError, match="that screen did not write"):
        screened(denoiser="gate_toys:denoiser", out="out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": MIXED.numpy()}, "not ndarray"),
        ({"images": 255 * MIXED}, "pass images / 255"),
        ({"method": "guarded"}, "guarded is neither"),
        ({"out": "out"}, "give them as specs"),
        ({"images": MIXED[..., :5]}, "cannot screen 0"),
    ],
)
def test_a_mistake_in_python_is_explained(options, message):
    with pytest.raises(UnperturbError, match=message):
        screened(**options)


def test_the_settings_keep_the_size_at_which_they_were_set():
    large, clean = (images.repeat_interleave(2, 2).repeat_interleave(2, 3) for images in (MIXED, CLEAN))
    first = screened(large, clean=clean, denoiser="gate_toys:denoiser", size=8, out="out")
    again = screen(large, Fragile(), method="out/settings.toml", trust_code=True, seed=0)
    assert again.score.tolist() == first.score.tolist()
    report = evaluate(HONEST, Fragile(), ["out/settings.toml"], [], draws=1, trust_code=True)
    assert any("set at --size 8, and this run has auto" in each["message"] for each in report["warnings"])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sigma": 0.5}, "another sigma"), ({"denoiser": WithRemover()}, "another denoiser"), ({"size": 8}, "has 8")],
)
def test_thresholds_that_were_set_otherwise_draw_a_warning_until_they_are_set_again(change, message):
    screened(denoiser="gate_toys:denoiser", out="out")
    stored = {"method": "out/settings.toml", "trust_code": True}
    with pytest.warns(UserWarning, match=f"{message}, so its false-alarm rate no longer holds"):
        screen(MIXED, Fragile(), **stored, **change)
    with warnings.catch_warnings(action="error"):
        screen(MIXED, Fragile(), clean=CLEAN, false_alarms=0.05, **stored, **change)
        screen(MIXED, Fragile(), sigma=0.001, set="share=0.1", denoiser="gate_toys:denoiser", **stored)


def test_tune_does_not_search_the_purifier_of_a_screened_gate():
    screened(denoiser="gate_toys:denoiser", out="out")
    with pytest.raises(UnperturbError, match="hold only for the sigma that screen ran with"):
        tune(HONEST, Fragile(), "out/settings.toml", tries={"sigma": [0.1, 0.2]}, trust_code=True)


def test_an_odd_first_upload_does_not_stop_the_others():
    screened(denoiser="gate_toys:denoiser", out="first")
    save("uploads", MIXED)
    Image.new("RGB", (9, 9)).save("uploads/0.png")
    stored = ["--classifier", "gate_toys:fragile", "--method", "first/settings.toml", "--trust-code"]
    assert command("uploads", *stored) == 1
    assert len([row for row in table() if row["score"]]) == len(MIXED) - 1


def test_without_a_seed_the_noise_is_secret():
    noisy = {"method": "one-shot,sigma=0.5", "denoiser": Flattening(), "seed": None}
    assert not torch.equal(screened(**noisy).score, screened(**noisy).score)


@pytest.mark.parametrize("denoiser", [WithRemover(), Flattening()])
def test_attacked_images_among_the_clean_ones_are_named_and_raise_no_threshold(denoiser):
    clean = torch.cat([CLEAN, attacked(*honest(5, seed=3), levels=20)])
    with pytest.warns(UserWarning, match="5 of the clean images look attacked"):
        found = screened(clean=clean, denoiser=denoiser)
    assert found.outliers == [str(number) for number in range(40, 45)]
    assert found.flagged.tolist() == IS_ATTACKED
    assert screened(denoiser=denoiser).outliers == []


def test_the_spelling_of_the_clean_folder_does_not_choose_its_sample():
    save("clean", CLEAN)
    spellings = ("clean", "clean/../clean/", Path("clean").absolute())
    assert (
        len({screened(clean=each, count=19, false_alarms=0.1).settings["max_collapse"] for each in spellings}) == 1
    )


def test_every_upload_gets_a_row_or_is_named(capsys):
    save("clean", CLEAN)
    save("in", MIXED[:4])
    Path("in/0.png").rename("in/9f86d081")
    Path("in/1.png").rename("in/.dotted.png")
    deep = Path("in", *"d" * 400)
    deep.mkdir(parents=True)
    Path("in/2.png").rename(deep / "photo.bin")
    Path("in/unmounted").symlink_to("nowhere", target_is_directory=True)
    Path("in/.cache").mkdir()
    Path("in/batch.zip").write_bytes(b"PK\3\4")
    Path("in/torn.parquet").write_bytes(b"PAR1")
    picture = Path("in/3.png").read_bytes()
    pyarrow.parquet.write_table(pyarrow.table({"image": [picture, None, b"junk", picture]}), "in/day.parquet")
    assert command("in", *FLAGS, "--clean", "clean", "--false-alarms", "0.05") == 1
    expected = {"9f86d081", ".dotted.png", "photo.bin", "3.png", "day.parquet:0", "day.parquet:3"}
    assert {Path(row["path"]).name for row in table()} == expected
    said = capsys.readouterr().err
    assert [name for name in ("unmounted", ".cache", "batch.zip", "torn.", "t:1", "t:2") if name not in said] == []


def test_links_that_multiply_are_named_and_not_followed_for_ever(capsys):
    save("clean", CLEAN)
    save("in", MIXED[:1])
    for depth in range(40):
        Path(f"maze/{depth}").mkdir(parents=True)
        for name in "ab" if depth else "":
            Path(f"maze/{depth}/{name}").symlink_to(f"../{depth - 1}")
    Path("in/door").symlink_to("../maze/39")
    assert command("in", *FLAGS, "--clean", "clean", "--false-alarms", "0.05") == 1
    assert (len(table()), "links lead to it" in capsys.readouterr().err) == (1, True)


def test_a_transparent_picture_is_answered_as_on_white_and_cannot_hide_an_attack():
    Path("in").mkdir()
    dark, bad = ((255 * image).round().byte().permute(1, 2, 0).numpy() for image in (MIXED[0], MIXED[5]))
    Image.fromarray(np.dstack([0 * dark, np.full_like(dark[..., 0], 40)])).save("in/faint-ink.png")
    Image.fromarray(np.dstack([bad, 0 * bad[..., 0]])).save("in/veiled.png")
    found = screened("in")
    assert (found.answer.tolist(), found.flagged.tolist()) == ([1, 1], [False, True])
    Image.fromarray(np.dstack([0 * dark + 255, bad[..., 0]])).save("in/white-ink.png")
    with pytest.raises(UnperturbError, match="white on a transparent background"):
        screened("in")


def test_transparent_pictures_keep_the_rate_of_false_alarms():
    """A thick veil leaves these pictures plain on white, so it is their stored colours that score high."""
    Path("veiled").mkdir()
    for number, image in enumerate(CLEAN):
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(np.dstack([pixels, np.full_like(pixels[..., 0], 8)])).save(f"veiled/{number}.png")
    found = screened("veiled", clean="veiled", method="gated,levels=1,faint_noise=0,purifier=one-shot,sigma=0.001")
    assert (found.clean_count, len(found.path)) == (40, 40)
    assert found.flagged.sum() <= 2


def test_a_photo_is_reduced_as_it_is_read_and_evaluate_still_knows_it(capsys):
    save("clean", CLEAN[:19])
    Image.open("clean/0.png").resize((2500, 2000)).save("clean/0.png", "JPEG")
    screened(HONEST, clean="clean", false_alarms=0.1, size=8, denoiser="gate_toys:denoiser", out="out")
    with pytest.raises(UnperturbError, match="every image here was used"):
        evaluate("clean", Fragile(), ["out/settings.toml"], [], size=8, trust_code=True)
    Image.new("L", (5000, 4000)).save("huge.jpg")
    assert command("huge.jpg", "clean/1.png", *FLAGS, "--clean", "clean", "--false-alarms", "0.2") == 1
    assert "huge.jpg: it has over 16,777,216 pixels" in capsys.readouterr().err
    assert len(table()) == 1


@pytest.mark.parametrize("name", ["screen.csv", "screen.html", "settings.toml"])
def test_it_replaces_its_own_files_and_none_of_the_users(name):
    for _ in range(2):
        screened(denoiser="gate_toys:denoiser", out="out")
    Path("out", name).write_text("mine")
    with pytest.raises(UnperturbError, match=f"{name} that screen did not write"):
        screened(denoiser="gate_toys:denoiser", out="out")
    assert Path("out", name).read_text() == "mine"
