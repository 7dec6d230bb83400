"""Plain folders, partly labelled sets, and labels that count from somewhere else."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Function, Linear, at_distances, save_data

from unperturb import Key, UnperturbError, attack, evaluate
from unperturb.cli.app import run

pytestmark = pytest.mark.usefixtures("scratch_folder")
MODELS = "--classifier toys:swapped --denoiser small_models:gaussian"


def save_photos(place=lambda row: "photos"):
    for row, pixels in enumerate(np.load(save_data())["images"]):
        Path(place(row)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(f"{place(row)}/{row:02}.png")


def report_of(command):
    assert run([*command.split(), "--out", "out"]) == 0
    return json.loads(Path("out/report.json").read_text())


def read(name):
    return list(csv.DictReader(Path("out", name).read_text("utf-8-sig").splitlines()))


def test_a_plain_folder_is_scored_by_agreement_with_the_clean_answers(capsys):
    save_photos()
    report = report_of(f"evaluate --data photos {MODELS} --method none --attack pgd-transfer")
    assert (report["reference"], [row["accuracy"] for row in report["results"]]) == (
        "clean-answers",
        [1, 2 / 3, 2 / 3],
    )
    assert [row["reference"] for row in read("predictions.csv")[:24]] == ["1", "0"] * 12
    texts = [
        capsys.readouterr().out,
        *(Path("out", name).read_text("utf-8") for name in ("report.html", "results.csv")),
    ]
    assert [("agreement" in text.lower(), "accuracy" in text.lower()) for text in texts] == [(True, False)] * 3


def test_attack_and_certify_need_no_labels(capsys):
    save_photos()
    assert (
        report_of(f"certify --data photos {MODELS} --sigma 0.002 --draws 20 --radius 0")["results"][0]["accuracy"]
        == 1
    )
    assert "Certified agreement" in capsys.readouterr().out
    Path("out").rename("certified")
    assert report_of(f"attack --data photos {MODELS} --steps 5")["pngs"]["accuracy"] == 2 / 3
    listed = read("images.csv")
    assert [(row["label"], Path(row["source"])) for row in listed] == [
        ("", path.absolute()) for path in sorted(Path("photos").iterdir())
    ]
    Path("out").rename("attacked")
    again = report_of(f"evaluate --data photos {MODELS} --method none --adversarial attacked")
    assert again["results"][-1]["accuracy"] == 2 / 3


def test_labels_count_where_there_are_any():
    images, labels = at_distances([1] * 8)
    report = evaluate((images, [None, None, -1, -1, *(1 - labels[4:6]), *labels[6:]]), Linear(), [], [])
    assert (report["data"]["labelled"], report["results"][0]["accuracy"]) == (4, 0.75)
    assert "the label on the 4 that have one" in report["verdict"]


def test_an_attack_on_tensors_leaves_the_clean_answer_where_there_is_no_label():
    images, labels = at_distances([0.1] * 4)
    attacked = attack("pgd-eot", Linear(gain=-10), images, torch.tensor([-1, -1, 0, 1]), steps=3, key=Key(0))
    assert Linear()(attacked).argmax(1).tolist() == [1, 0, *labels[2:].tolist()]


def test_folders_that_are_no_classes_name_the_way_out(capsys):
    save_photos(lambda row: f"photos/{'june' if row % 3 else 'july'}")
    command = f"evaluate --data photos {MODELS} --method none --attack none"
    assert run([*command.split(), "--out", "out"]) == 2
    assert "--ignore-labels" in capsys.readouterr().err
    assert report_of(f"{command} --ignore-labels")["reference"] == "clean-answers"


@pytest.mark.parametrize("shift", [1, -1])
def test_labels_that_are_shifted_by_one_are_recognised(shift):
    classes = 2 + torch.arange(20) % 5
    images = (classes / 10)[:, None, None, None].expand(-1, 3, 8, 8)
    model = Function(lambda x: -(10 * x.mean((1, 2, 3))[:, None] - torch.arange(10)).square())
    with pytest.raises(
        UnperturbError, match=f"0% match the model's answers, and 100% would.*--first-label={shift}"
    ):
        evaluate((images, classes + shift), model, [], [])
    report = evaluate((images, classes + shift), model, [], [], first_label=shift)
    assert (report["warnings"], report["results"][0]["accuracy"]) == ([], 1)


def test_a_label_past_the_last_class_names_the_flag():
    with pytest.raises(UnperturbError, match="--first-label 1"):
        evaluate((at_distances([1, 1])[0], [2, 3]), Linear(3), [], [])


def test_a_classifier_that_draws_once_for_a_batch_keeps_its_class_names():
    save_photos(lambda row: f"photos/{('second', 'first')[row % 2]}")
    model = Function(lambda x: Linear()(x) * (1 + torch.rand(())))
    model.labels = ["second", "first"]
    assert evaluate("photos", model, [], [])["results"][0]["accuracy"] == 1
