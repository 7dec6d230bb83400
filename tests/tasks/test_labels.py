"""Functions that return only labels."""

import numpy as np
import pytest
import torch
from toys import Linear, at_distances, score

from unperturb import Key, UnperturbError, attack, evaluate

pytestmark = pytest.mark.usefixtures("scratch_folder")
DATA = IMAGES, LABELS = at_distances([-0.02, 0.03, 0.04, 0.05, 1, 1, 1, 1])
LONG = "é" * 60


def indices(images):
    return (score(images) > 0).long()


def words(images):
    return [("tabby cat", "dog")[index] for index in indices(images).tolist()]


def accuracies(report):
    return {row["attack"]: row["accuracy"] for row in report["results"] if row["method"] == "none"}


@pytest.mark.parametrize(
    "service",
    [
        indices,
        words,
        lambda x: indices(x)[:, None],
        lambda x: indices(x).squeeze(),
        lambda x: indices(x).bool(),
        lambda x: indices(x).numpy().astype("uint8"),
        lambda x: (7 * indices(x) - 1).tolist(),
        lambda x: list(indices(x)),
        lambda x: np.array(words(x)),
        lambda x: [LONG + word for word in words(x)],
    ],
)
def test_any_form_of_labels_is_attacked_as_the_logits_are(service):
    options = {"steps": 40, "key": Key(0), "repeats": 3}
    assert torch.equal(attack("rays", service, IMAGES, **options), attack("rays", Linear(), IMAGES, **options))


def test_indices_and_listed_names_are_held_against_the_labels_and_other_text_against_itself(tmp_path):
    def named(images):
        return words(images)

    named.labels = ["tabby cat", "dog"]
    for service in (indices, named):
        report = evaluate(DATA, service, (), "rays", steps=100)
        assert (report["task"], report["reference"]) == ("labels", "labels")
        assert accuracies(report) == {"none": 7 / 8, "rays": 0.5, "worst": 0.5}
    assert accuracies(evaluate(DATA, words, (), "rays", steps=100, out="run")) == {
        "none": 1,
        "rays": 0.5,
        "worst": 0.5,
    }
    assert "tabby_cat" in (tmp_path / "run/predictions.csv").read_text()
    assert not (indices(attack("rays", indices, *DATA, steps=100)) == LABELS)[:4].any()


@pytest.mark.parametrize("service", [indices, words])
def test_a_preset_runs_what_applies(service):
    report = evaluate(IMAGES, service, "jpeg", transfer_from=Linear(), steps=30, count=4)
    names = {each["attack"] for each in report["attacks"].values()}
    honest = {"sensor-noise", "sharpening", "recompression", "low-light"}
    assert names == {"rays", "mi-di-other-model", "mi-di-informed", *honest}
    assert [*evaluate(IMAGES, service, (), preset="quick", norm="l2", steps=30)["attacks"]] == ["hop-skip-jump"]


def test_another_model_with_the_same_classes_is_attacked_through_its_logits():
    assert (
        accuracies(evaluate(DATA, indices, (), "pgd-other-model", transfer_from=Linear()))["pgd-other-model"] == 0.5
    )


def test_few_calls_go_to_anything_but_the_attack():
    def service(images):
        assert not images.requires_grad
        assert 0 <= images.min() <= images.max() <= 1
        asked.append(len(images))
        return indices(images)

    asked = []
    attack("rays", service, IMAGES[4:], steps=50)
    assert sum(asked) <= 4 * 50 + 45
    asked = []
    evaluate(IMAGES[4:], service, (), "rays", steps=50, draws=1)
    assert sum(asked) <= 4 * 50 + 80


def test_noise_that_no_clean_label_shows_is_found():
    generator = np.random.default_rng(0)

    def service(images):
        return score(images).numpy() + generator.normal(0, 0.02, len(images)) > 0

    noisy, plain = (evaluate(IMAGES[4:], each, (), "rays", steps=10) for each in (service, indices))
    assert accuracies(noisy)["none"] == 1
    assert noisy["retries"]  # which only a random model has
    assert not plain["retries"]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: attack("square", indices, IMAGES), "only labels: use rays"),
        (lambda: attack("pgd-eot", words, IMAGES), "only labels: use rays"),
        (lambda: evaluate(DATA, indices, "gated", "rays"), "only labels"),
        (lambda: evaluate(DATA, indices, "guarded", "rays"), "only labels"),
        (lambda: evaluate(IMAGES, lambda x: ["safe"] * len(x), (), "rays"), "same outputs for every picture"),
        (lambda: attack("rays", lambda x: indices(x)[:1], IMAGES), "for each image"),
        (lambda: attack("rays", lambda x: indices(x) + 2**24, IMAGES), "whole number up to"),
        (lambda: attack("rays", words, *DATA), "takes no labels"),
    ],
)
def test_refusals(run, message):
    with pytest.raises(UnperturbError, match=message):
        run()
