import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Linear, at_distances, save_data

from unperturb import UnperturbError, evaluate
from unperturb.cli.app import run

pytestmark = pytest.mark.usefixtures("scratch_folder")


def report_of(command, out):
    assert run([*command.split(), "--classifier", "toys:linear", "--out", out]) == 0
    return json.loads(Path(out, "report.json").read_text())


def scores(report, attack):
    row = next(row for row in report["results"] if (row["method"], row["attack"]) == ("one-shot", attack))
    return [row[name] for name in ("count", "accuracy", "interval", "majority_vote", "worst_of")]


@pytest.mark.parametrize(("norm", "eps"), [("linf", "8/255"), ("linf", "7.6/255"), ("l2", "0.4")])
def test_written_images_are_within_the_budget_and_reproduce_the_report(norm, eps):
    save_data()
    common = f"--method one-shot --denoiser small_models:gaussian --norm {norm} --eps {eps} --draws 20"
    first = report_of(f"attack --data data.npz --count 18 --steps 10 --eot 1 {common}", "adv")
    again = report_of(
        f"evaluate --data data.npz --adversarial adv/adversarial.npz --adversarial adv/images {common}", "again"
    )
    assert scores(again, "saved:adversarial.npz") == scores(first, "pgd-eot") != scores(first, "none")
    assert scores(again, "saved:images")[1] == pytest.approx(scores(first, "pgd-eot")[1], abs=0.05)
    assert [warning["code"] for warning in again["warnings"]] == ["no-exact-attack"]
    alone = report_of(f"evaluate --data adv --attack none {common}", "alone")
    assert scores(alone, "none") == scores(again, "saved:images")

    clean = np.load("data.npz")["images"][np.load("adv/adversarial.npz")["ids"].astype(int)]
    written = np.stack([Image.open(path) for path in sorted(Path("adv/images").iterdir())]).transpose(0, 3, 1, 2)
    distances = np.linalg.norm(
        (written - clean.astype(int)).reshape(18, -1), np.inf if norm == "linf" else 2, axis=1
    )
    assert (
        0.9 * 255 * first["threat"]["eps_value"]
        < distances.min()
        <= distances.max()
        <= 255 * first["threat"]["eps_value"]
    )


def test_another_tools_tensor_is_paired_by_row_and_projected():
    images, labels = at_distances([0.1, 0.1, 0.1, 0.6, 1, 1])
    torch.save({"adv_complete": at_distances([-0.1, -0.1, 0.1, -0.1])[0]}, "theirs.pth")
    report = evaluate((images, labels), Linear(), [], adversarial="theirs.pth", norm="l2", eps=0.5, out="out")
    assert [(row["count"], row["accuracy"]) for row in report["results"]] == [(4, 1), (4, 0.5), (4, 0.5)]
    assert report["results"][1]["warnings"] == ["over-budget", "unperturbed"]
    torch.save(at_distances([-0.1, -0.1, -0.1, -0.1, 3])[0], "mixed up.pth")
    with pytest.raises(UnperturbError, match="2 for 4"):
        evaluate((images, labels), Linear(), [], adversarial="mixed up.pth", norm="l2", eps=0.5, out="other")
    with pytest.raises(UnperturbError, match=r"typically 0\.2 from"):
        evaluate((images, labels), Linear(), [], adversarial="theirs.pth", norm="l2", eps=0.05, out="other")


@pytest.mark.parametrize("name", ["{label}/={row}.png", "={row}.png"])
def test_another_tools_pictures_are_paired_by_name(name):
    for row in range(12):
        for path, level in ((f"data/{row % 2}/={row}.bmp", 126 + 3 * (row % 2)), (f"adv/{name}", 129)):
            path = Path(path.format(label=row % 2, row=row))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), (level,) * 3).save(path)
    report = evaluate("data", "small_models:brightness", [], adversarial="adv", out="out")
    assert [row["accuracy"] for row in report["results"]] == [1, 0.5, 0.5]
    Image.new("RGB", (8, 8)).save(path.with_name("stranger.png"))
    with pytest.raises(UnperturbError, match=r"cannot pair.*stranger"):
        evaluate("data", "small_models:brightness", [], adversarial="adv", out="other")


@pytest.mark.parametrize("out", ["data", "data/run"])
def test_nothing_is_written_into_the_data(out, capsys):
    Path("data").mkdir()
    save_data("data/data.npz")
    assert run(["attack", "--data", "data", "--classifier", "toys:linear", "--out", out]) == 2
    assert "inside the data" in capsys.readouterr().err
