import csv
import json
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Linear, at_distances, save_data

from unperturb import UnperturbError, load_defence, load_purifier, tune
from unperturb.cli.app import run
from unperturb.defences.methods import Method
from unperturb.defences.settings_files import SettingsFile, write_settings
from unperturb.evaluation.tune import choose, make_candidates
from unperturb.parts import GaussianDenoiser

pytestmark = pytest.mark.usefixtures("scratch_folder")
COMMON = "--classifier toys:linear --denoiser small_models:gaussian"


def used_images(table):
    with open(table, encoding="utf-8-sig") as file:
        return {row["id"] for row in csv.DictReader(file)}


def test_the_chosen_settings_work_everywhere_and_their_images_are_kept_apart(capsys):
    save_data(count=40)
    search = "--method ddpm --try sigma=1.5,0.05 --try steps=2 --try lam=0.5 --steps 8"
    assert run(f"tune --data data.npz {COMMON} {search} --out tuned".split()) == 0
    stored = tomllib.loads(Path("tuned/settings.toml").read_text())
    assert [stored[name] for name in ("format_version", "method", "sigma", "steps", "lam")] == [
        3,
        "ddpm",
        0.05,
        2,
        0.5,
    ]
    assert Image.open("tuned/tradeoff.png").width > 500
    assert (
        load_purifier("tuned/settings.toml", trust_code=True).rounds
        == load_purifier("ddpm", GaussianDenoiser(), sigma=0.05, steps=2, lam=0.5).rounds
    )

    tuning = used_images("tuned/predictions.csv")
    with_file = f"--data data.npz {COMMON} --method tuned/settings.toml --seed 5 --count 30"
    assert run(f"evaluate {with_file} --attack none --out a".split()) == 0
    assert run(f"attack {with_file} --steps 1 --out b".split()) == 0
    assert run(f"certify {with_file} --draws 20 --guess-draws 1 --out c".split()) == 0
    for table in ("a/predictions.csv", "b/predictions.csv", "c/certificates.csv"):
        assert (len(tuning), len(used_images(table)), tuning & used_images(table)) == (20, 20, set())
    assert json.loads(Path("a/report.json").read_text())["methods"]["tuned/settings.toml"]["sigma"] == 0.05
    assert run(f"purify b/images {COMMON} --settings tuned/settings.toml --out d".split()) == 0
    assert "at sigma 0.05" in capsys.readouterr().err

    # The same pictures under other names are still known.
    data, rows = np.load("data.npz"), sorted(map(int, tuning))
    np.savez("data.npz", images=data["images"][rows], labels=data["labels"][rows])
    assert run(f"evaluate {with_file} --out e".split()) == 2
    assert "used to tune" in capsys.readouterr().err


@pytest.mark.parametrize(("max_drop", "expected"), [(1, ("c", True)), (0.15, ("b", True)), (0, ("a", False))])
def test_the_choice_is_the_most_robust_within_the_drop(max_drop, expected):
    accuracies = {"none": (0.95, 0), "a": (0.9, 0.1), "dear": (0.8, 0.3), "b": (0.8, 0.3), "c": (0.5, 0.4)}
    best, remarks = choose(report_with({name: (*pair, 1) for name, pair in accuracies.items()}), max_drop)
    assert (best, "least harmful" not in " ".join(remarks)) == expected


def report_with(accuracies):
    """Each method's are clean, in the worst case, and under a transferred attack."""
    results = [
        {"method": name, "attack": attack, "view": attack, "accuracy": accuracy}
        for name, own in accuracies.items()
        for attack, accuracy in zip(("none", "worst", "transfer"), own, strict=True)
    ]
    return {
        "reference": "labels",
        "results": results,
        "methods": {name: {"calls": len(name)} for name in accuracies},
    }


@pytest.mark.parametrize(
    ("more_noise", "max_drop", "expected"),
    [((0.8, 0, 0.6), 0.2, "more"), ((0.8, 0, 0), 0.2, None), ((0.5, 0.3, 0.5), 0.1, None)],
)
def test_clean_accuracy_alone_never_chooses(more_noise, max_drop, expected):
    report = report_with({"none": (0.95, 0, 0), "least": (0.95, 0.02, 0.02), "more": more_noise})
    assert choose(report, max_drop).name == expected


def test_nothing_is_recommended_when_every_candidate_is_broken(capsys):
    save_data()
    assert run(f"tune --data data.npz {COMMON} --try sigma=0.02,0.1 --eps 0.3 --steps 3 --out out".split()) == 1
    assert ("no settings are recommended" in capsys.readouterr().out, Path("out/settings.toml").exists()) == (
        True,
        False,
    )


def test_tuning_in_python_needs_no_labels_and_no_folder():
    images = at_distances(torch.linspace(0.3, 1, 16))[0] + 0.2  # which one bit turns all white
    report = tune(images, Linear(), "bit-depth", ["pgd-transfer"], tries={"bits": [1, 8]}, eps="2/255", steps=3)
    assert (report["reference"], report["settings"]) == ("clean-answers", {"method": "bit-depth", "bits": 8})
    assert load_purifier(**report["settings"]).bits == 8
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("method", "fixed", "count"), [("purify++", {}, 16), ("one-shot", {}, 4), ("ddpm", {"t": 50}, 4)]
)
def test_the_usual_search_covers_what_the_method_has_and_the_user_left_open(method, fixed, count):
    candidates = make_candidates(Method(method, fixed), {}, fixed).values()
    assert len({load_purifier(method, GaussianDenoiser(), **one.settings).rounds for one in candidates}) == count


def load(text, encoding="utf-8", **arguments):
    Path("a.toml").write_bytes(text.encode(encoding))
    return load_purifier(Path("a.toml"), **{"denoiser": GaussianDenoiser()} | arguments)


def test_a_file_written_by_hand(unet_folder):
    purifier = load('# é\r\nmethod = "MANI-Pure"\r\nt = 50\r\nphase-radius = 4\r\n', "utf-8-sig", sigma=0.2)
    assert (purifier.sigma, purifier.rounds[0].guides[0].phase_radius) == (0.2, 4)
    Path("sub").mkdir()
    Path("sub/model").symlink_to(unet_folder)
    Path("sub/a.toml").write_text('method = "ddpm"\ndenoiser = "model"')
    assert load_purifier("sub/a.toml").denoiser.size == (8, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a line"),
        ("method = ddpm", "line 1"),
        ('method = "ddpm"\nsigma = 0,3', "line 2"),
        ('method = "ddpm"\nsgima = 0.3', "no setting 'sgima'"),
        ('method = "ddpm"\nsigma = true', "sigma"),
        ('method = "ddpm"\n[tuning]\nsigma = 0.3', "move it above"),
        ('method = "ddpm"\nformat_version = 99', "format_version is 99"),
        ('method = "os:mkdir"\npath = "ran"', "names code to run"),
        ('method = "ddpm"\ndenoiser = "small_models:gaussian"', "names code to run"),
    ],
)
def test_a_faulty_file_is_explained(text, message):
    with pytest.raises(UnperturbError, match=message):
        load(text, denoiser=None)
    assert not Path("ran").exists()


def test_images_that_resist_without_a_defence_do_not_make_one_worth_having():
    assert (
        choose(report_with({"none": (1, 0.12, 0.12), "a": (1, 0.12, 0.12), "b": (0.9, 0.12, 0.12)}), 0.2).name
        is None
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_guard_with_options_is_found_from_anywhere_and_needs_trust(monkeypatch):
    torch.jit.trace(Linear(), torch.rand(1, 3, 8, 8)).save("guard.pt")
    write_settings(Path("guarded.toml"), SettingsFile("guarded", None, {"guard": "guard.pt,size=8"}))
    Path("beside.toml").write_text('method = "guarded"\nguard = "guard.pt,size=8"')
    files = [Path(name).absolute() for name in ("guarded.toml", "beside.toml")]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for file in (*files, shutil.copy(files[0], "moved.toml")):
        assert load_defence(file, Linear(), trust_code=True)(torch.rand(2, 3, 8, 8)).shape == (2, 2)
        with pytest.raises(UnperturbError, match="trust"):
            load_defence(file, Linear())


def test_no_earlier_choice_is_left_when_nothing_is_recommended():
    images, labels = at_distances([0.05, -0.05] * 8)
    options = {"tries": {"bits": [1, 2]}, "attacks": ["pgd-transfer,steps=1"], "eps": 1e-4, "out": "tuned"}
    tune((images, labels), Linear(), "bit-depth", max_drop=1, **options)
    assert Path("tuned/settings.toml").exists()
    with mock.patch("unperturb.evaluation.tune.choose", return_value=(None, [])):
        tune((images, labels), Linear(), "bit-depth", max_drop=0, **options)
    assert not Path("tuned/settings.toml").exists()
