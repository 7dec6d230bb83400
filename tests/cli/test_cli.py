import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from unperturb import Key, load_purifier
from unperturb.cli.app import run

CHEAP = ["--denoiser", "small_models:gaussian", "--method", "one-shot"]
pytestmark = pytest.mark.usefixtures("scratch_folder")


def save(name, level=128, size=(12, 9), mode="RGB", **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).convert(mode).save(name, **options)


def purify(*arguments, out="out"):
    return run(["purify", *arguments, "--out", out, *CHEAP])


def written(folder="out"):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_output_is_the_librarys(unet_folder):
    pixels = np.random.default_rng(0).integers(256, size=(9, 21, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    options = ["--method", "mani-pure", "--t", "50", "--steps", "2", "--lam", "0.5", "--set", "reading=B"]
    options += ["--set", "amplitude-radius=6", "--denoiser", str(unet_folder), "--seed", "3"]
    assert run(["purify", "a.png", "--out", "out", *options]) == 0
    purifier = load_purifier("mani-pure", unet_folder, t=50, steps=2, lam=0.5, reading="B", amplitude_radius=6)
    expected = purifier(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255, key=Key(3, ["a.png"]))
    assert np.array_equal(Image.open("out/a.png"), (255 * expected[0]).round().permute(1, 2, 0))


def test_a_folder_as_people_keep_it(capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("in/upright.jpg")
    save("in/turned.JPG", exif=exif)
    save("in/été/Zoë [1].v2.WebP")
    save("in/deep/er/grey.png", mode="L")
    save("in/alpha.png", mode="RGBA")
    Image.fromarray(np.full((9, 12), 40000, np.uint16)).save("in/sixteen.png")
    for stray in ("notes.txt", ".DS_Store", "._upright.jpg", "Thumbs.db"):
        Path("in", stray).write_text("stray")
    assert purify("in", "--sigma", "0.01") == 0
    assert {name: (Image.open(f"out/{name}").mode, Image.open(f"out/{name}").size) for name in written()} == {
        "upright.png": ("RGB", (12, 9)),
        "turned.png": ("RGB", (9, 12)),
        "été/Zoë [1].v2.png": ("RGB", (12, 9)),
        "deep/er/grey.png": ("L", (12, 9)),
        "alpha.png": ("RGBA", (12, 9)),
        "sixteen.png": ("I;16", (12, 9)),
    }
    assert np.mean(Image.open("out/sixteen.png")) == pytest.approx(40000, rel=0.01)
    assert "Passing over 2 files" in capsys.readouterr().err


def test_a_hidden_picture_is_purified_and_a_hidden_folder_is_named(capsys):
    for name in ("plain.png", ".dotted.png", ".cache/thumbnail.png"):
        save(f"in/{name}")
    assert purify("in") == 0
    assert sorted(each.name for each in Path("out").iterdir()) == [".dotted.png", "plain.png"]
    assert ".cache" in capsys.readouterr().err


def test_names_that_clash_all_get_their_own_picture():
    results = {
        "a.jpg": "a.jpg.png",
        "a.png": "a-2.png",
        "A.PNG": "A.png",
        "a.jpg.png": "a.jpg-2.png",
        "b.gif": "b.png",
    }
    for number, name in enumerate(results):
        save(f"in/{name}", level=40 * number + 20)
    assert purify("in", "--sigma", "0.01") == 0
    levels = [np.mean(Image.open(f"out/{name}")) for name in results.values()]
    assert levels == pytest.approx([20, 60, 100, 140, 180], abs=2)


def test_several_paths_keep_their_places_and_a_repeat_counts_once():
    for name in ("data/cats/1.png", "data/dogs/1.png", "data/2.png"):
        save(name)
    assert purify("data/cats", "data/dogs/1.png", "data/2.png", "./data/cats/1.png") == 0
    assert written() == {"cats/1.png", "dogs/1.png", "2.png"}


def test_unreadable_pictures_are_named_and_the_rest_finished(capsys):
    for name in ("a.png", "cut.jpg", "z.png"):
        save(f"in/{name}")
    Path("in/cut.jpg").write_bytes(Path("in/cut.jpg").read_bytes()[:-4])
    Path("in/empty.png").touch()
    Path("in/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("in/gone.png").symlink_to("nowhere")
    os.mkfifo("in/pipe.png")
    assert purify("in") == 1
    assert written() == {"a.png", "z.png"}
    errors = capsys.readouterr().err
    assert all(f"Failed: in/{name}" in errors for name in ("cut.jpg", "empty", "phone.HEIC", "gone", "pipe"))
    assert "5 failed" in errors


def test_an_unwritable_result_does_not_stop_the_others(capsys):
    save("in/a/1.png")
    save("in/b/1.png")
    Path("out").mkdir()
    Path("out/a").touch()
    assert purify("in") == 1
    assert written() == {"a", "b/1.png"}
    assert "cannot write out/a/1.png" in capsys.readouterr().err


def test_labels_before_and_after(capsys):
    save("in/\x1b[31m.png", level=250)
    assert purify("in", "--classifier", "small_models:brightness") == 0
    expected = "in/\\x1b[31m.png\tout/\\x1b[31m.png\t[bold]light (100%) -> [bold]light (100%)\n"
    assert capsys.readouterr().out == expected


def test_a_seed_repeats_a_picture_whatever_lies_beside_it():
    def result(out, *seed):
        assert purify("in", *seed, out=out) == 0
        return Path(out, "b.png").read_bytes()

    save("in/b.png")
    alone = result("alone", "--seed", "1")
    save("in/a.png")
    assert alone == result("together", "--seed", "1") != result("other", "--seed", "2")
    assert Path("together/a.png").read_bytes() != alone
    assert result("fresh") != result("fresh")


@pytest.mark.parametrize(("path", "out"), [("in", "in"), ("in/a.png", "in"), ("in/a.png", "link"), ("in", "link")])
def test_an_input_is_never_overwritten(path, out):
    save("in/a.png")
    Path("link").symlink_to("in")
    original = Path("in/a.png").read_bytes()
    assert purify(path, "--overwrite", out=out) == 2
    assert Path("in/a.png").read_bytes() == original


def test_a_users_file_in_the_output_folder_is_replaced_only_on_request(capsys):
    save("in/a.png")
    save("out/a.png", size=(2, 2))
    assert (purify("in"), Image.open("out/a.png").size) == (2, (2, 2))
    assert "--overwrite" in capsys.readouterr().err
    assert (purify("in", "--overwrite"), Image.open("out/a.png").size) == (0, (12, 9))


def test_results_inside_the_input_folder_are_not_purified_again():
    save("in/a.png")
    assert purify("in", out="in/clean") == purify("in", out="in/clean") == 0
    assert written("in") == {"a.png", "clean/a.png"}


def test_linked_folders_are_followed_but_not_round_in_circles():
    save("in/a.png")
    save("elsewhere/b.png")
    save("outside.png")
    Path("in/linked").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../in")
    Path("in/up").symlink_to("..")
    assert purify("in") == 0
    assert written() == {"a.png", "linked/b.png"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent --out out", "no file or folder absent"),
        ("empty --out out", "no pictures in empty"),
        ("a.png --out a.png", "must be a folder"),
        ("a.png --out a.png/out --denoiser small_models:gaussian", "cannot write to"),
        ("a.png", "--out"),
        ("a.png --out out --format gif", "gif"),
        ("a.png --out out --task binary", "needs a --classifier"),
        ("a.png --out out --method best", "there is no method 'best'"),
        ("a.png --out out --method ddpm --steps 0", "steps must be at least 1"),
        ("a.png --out out --steps many", "many"),
        ("a.png --out out --set gamma", "NAME=VALUE"),
        ("a.png --out out --set device=cpu", "--device"),
        ("a.png --out out --set t=3 --t 4", "twice"),
        ("a.png --out out --denoiser empty", "cannot load the denoiser empty"),
        ("a.png --out out --denoiser small_models:gaussian --classifier a.png", "cannot load the classifier a.png"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(capsys, arguments, message):
    save("a.png")
    Path("empty").mkdir()
    assert run(["purify", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_our_warnings_reach_the_user(capsys):
    save("a.png")
    assert purify("a.png", "--sigma", "100") == 0
    assert "Warning: sigma 100" in capsys.readouterr().err


def test_ctrl_c(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    save("a.png")
    monkeypatch.setattr(os, "fsync", interrupt)
    assert (purify("a.png"), written()) == (130, set())
    assert "Stopped" in capsys.readouterr().err


# Prints each command's status, and which of the slow libraries have been loaded by then.
_IMPORTS = """
import contextlib, io, runpy, sys
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            runpy.run_module("unperturb", run_name="__main__")
    except SystemExit as stop:
        print(stop.code, *sorted(sys.modules.keys() & {"cyclopts", "numpy", "torch"}))
"""


def test_help_and_mistakes_do_not_import_torch():
    save("a.png")
    Path("theirs.onnx").write_text("someone's work")
    helps = ["--help", "--version", "purify --help", "demo --help", "evaluate --help", "tune -h"]
    mistakes = {
        "purify absent --out out": "no file or folder absent",
        "purify a.png --out out --method best": "no method 'best'",
        "purify a.png --out out --method clipure": "turns images into images",
        "purify a.png --out out --size 0": "--size must be",
        "purify a.png --out out --classifier absent": "cannot load the classifier absent",
        "demo --out a.png": "--overwrite",
        "demo --offline --denoiser absent": "cannot load the denoiser absent",
        "serve --port 70000": "--port must be",
        "serve --device tpu": "device must be",
        "export --out model.txt": "ends in .onnx",
        "export --out theirs.onnx": "theirs.onnx exists",
    }
    command = [sys.executable, "-c", _IMPORTS, *helps, *mistakes]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert finished.stdout.splitlines() == ["0 cyclopts"] * len(helps) + ["2 cyclopts numpy"] * len(mistakes)
    for message, line in zip(mistakes.values(), finished.stderr.splitlines(), strict=True):
        assert message in line


def test_size_and_format():
    save("in/a.jpg", size=(40, 20))
    save("in/b.bmp", size=(4, 6))
    assert purify("in", "--size", "10", "--format", "keep") == 0
    found = {name: (Image.open(f"out/{name}").format, Image.open(f"out/{name}").size) for name in written()}
    assert found == {"a.jpg": ("JPEG", (20, 10)), "b.png": ("PNG", (4, 6))}


@pytest.mark.parametrize("terminal", [False, True])
def test_the_header_is_on_standard_output_only_for_a_terminal(terminal, capsys, monkeypatch):
    save("a.png")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert purify("a.png", "--classifier", "small_models:brightness") == 0
    out, errors = capsys.readouterr()
    assert out.splitlines()[:-1] == ["input\toutput\tlabel before -> after"] * terminal
    assert ("input  output  label before -> after" in errors) != terminal


def test_a_failing_classifier_does_not_cost_the_picture(capsys):
    save("a.png")
    assert (purify("a.png", "--classifier", "small_models:broken"), written()) == (1, {"a.png"})
    assert "No label for a.png" in capsys.readouterr().err
    assert purify("a.png") == 0
    assert "Replacing 1 file" in capsys.readouterr().err


def test_a_closed_pipe_does_not_stop_the_job(monkeypatch):
    save("in/a.png")
    save("in/b.png", size=(5, 5))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert (purify("in"), written()) == (0, {"a.png", "b.png"})
