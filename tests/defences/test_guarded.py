"""The method `guarded`, and its floor."""

import numpy as np
import pytest
import torch
from gate_toys import Fragile, Guard, WithRemover, attacked, brightness, honest, level
from torch import nn
from toys import Function

from unperturb import Key, UnperturbError, attack, certify, evaluate, load_defence, tune
from unperturb.cli.app import run
from unperturb.models.classifier import Classifier, Preprocessing

LABELS = torch.arange(6) % 2
LEADS = torch.tensor([0.1, 0.4, 0.7, 1.0, 1.3, 1.6])  # an attack of 8/255 takes 0.31 off each
IMAGES = (0.5 + (2 * LABELS - 1) * LEADS / 10)[:, None, None, None].repeat(1, 3, 8, 8)


def guarded(model=None, guard=None, **settings):
    return load_defence("guarded", model or Fragile(), guard=guard or Guard(), **settings)


def test_the_model_decides_only_where_the_guard_leads_by_less_than_the_bonus():
    contrary = Function(lambda x: -1000 * Fragile()(x))
    outputs = guarded(contrary, bonus=0.8)(IMAGES)
    torch.testing.assert_close(outputs, Guard()(IMAGES) + 0.8 * nn.functional.one_hot(1 - LABELS))
    assert (outputs.argmax(1) == LABELS).tolist() == (LEADS > 0.8).tolist()


def test_the_outputs_keep_the_models_own_form():
    outputs = guarded(lambda x: {"logit": level(x), "features": x})(IMAGES)
    torch.testing.assert_close(outputs["logit"], (2 * LABELS - 1) * (LEADS + 0.5))
    assert torch.equal(outputs["features"], IMAGES)


def test_a_purifier_stands_before_the_model_and_not_before_the_guard():
    x = attacked(IMAGES, LABELS)
    defence = guarded(bonus=5, purifier="one-shot", sigma=0.001, denoiser=WithRemover())
    assert guarded(bonus=5)(x).argmax(1).tolist() == (1 - LABELS).tolist()
    torch.testing.assert_close(defence(x, Key(0)), Guard()(x) + 5 * nn.functional.one_hot(LABELS))
    assert (guarded().preprocessor, defence.preprocessor.sigma) == (None, 0.001)


def test_the_gradient_turns_the_vote_of_a_confident_model():
    defence = guarded(lambda x: 1e4 * Fragile()(x), bonus=2)
    x = attack("pgd-eot", defence, IMAGES, LABELS, steps=5, random_start=False, key=Key(0))
    assert defence(x).argmax(1).tolist() == (1 - LABELS).tolist()


def test_the_row_of_guard_margin_is_the_floor_even_behind_a_robust_model():
    methods = {"it": guarded(Guard(), bonus=0.5)}
    report = evaluate((IMAGES, LABELS), Guard(), methods, ["pgd-eot", "guard-margin"], steps=4)
    rows = {row["attack"]: row["accuracy"] for row in report["results"] if row["method"] == "it"}
    lead = LEADS - 80 / 255
    assert rows["pgd-eot"] == pytest.approx(float((lead > 0).double().mean()))
    assert rows["guard-margin"] == rows["worst"] == pytest.approx(float((lead > 0.5).double().mean()))


@pytest.mark.parametrize(("rivals", "answer"), [(0, 0), (2, 2)])
def test_guard_margin_tries_a_class_that_is_not_the_nearest(rivals, answer):
    def guard(x):
        level = brightness(x)
        return torch.stack([0 * level + 3, 2 - level, 110 * (level - 0.003)], 1)

    defence = guarded(Function(guard), Function(guard), bonus=0.1)
    grey = torch.full((2, 3, 8, 8), 0.5)
    x = attack("guard-margin", defence, grey, steps=4, rivals=rivals, key=Key(0))
    assert defence(x).argmax(1).tolist() == [answer] * 2


def sized(side, labels=None):
    return Classifier(Guard(), Preprocessing(size=(side, side), resize=side, mean=[0] * 3, std=[1] * 3), labels)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guard": Function(lambda x: x.flatten(1)[:, :3])}, "has 3 classes and the model has 2"),
        ({"guard": sized(8, "abc")}, "has 3 classes and the model has 2"),
        ({"guard": sized(8, Fragile.labels[::-1])}, "in another order"),
        ({"guard": sized(16)}, "for images of 16×16 pixels, and these have 8×8"),
        ({"bonus": -1}, "bonus = -1"),
        ({"sigma": 0.2}, "no setting 'sigma' without a purifier"),
    ],
)
def test_a_guard_that_does_not_fit_is_explained(settings, message):
    with pytest.raises(UnperturbError, match=message):
        guarded(**settings)(IMAGES)


def test_the_floor_competes_for_the_worst_case_of_a_defence_with_more_draws():
    defence = guarded(Guard(), sized(8), purifier="one-shot", sigma=0.001, denoiser=WithRemover())
    report = evaluate(
        (IMAGES, LABELS), Guard(), {"it": defence}, ["pgd-transfer", "guard-margin"], steps=4, draws=3
    )
    floor, worst = report["results"][-2:]
    assert (floor["draws"], worst["draws"], floor["accuracy"], worst["accuracy"]) == (1, 3, 0.5, 0.5)


def test_restarts_of_guard_margin_are_chosen_without_the_model():
    def calls(restarts):
        attack("guard-margin", guarded(model := Fragile()), IMAGES, LABELS, steps=2, restarts=restarts)
        return model.seen

    assert calls(3) == calls(1)


def test_the_verdict_ranks_no_defence_above_the_guard_for_having_met_no_attack():
    methods = {"unattacked": lambda x: x, "it": guarded()}
    verdict = evaluate((IMAGES, LABELS), Fragile(), methods, ["guard-margin"], steps=4, draws=1)["verdict"]
    assert "The best defence, it," in verdict


def test_other_names_for_the_classes_draw_a_warning_and_larger_images_are_shrunk():
    with pytest.warns(UserWarning, match="'night' where the model has '=dark'"):
        defence = guarded(guard=sized(4, ["night", "day"]))
    assert defence(IMAGES).argmax(1).tolist() == LABELS.tolist()


def test_the_bundled_guard_is_for_cifar10_alone():
    defence = load_defence("guarded", lambda x: x.flatten(1)[:, :10])
    assert defence(torch.rand(1, 3, 32, 32)).shape == (1, 10)
    with pytest.raises(UnperturbError, match="for images of 32×32 pixels, and these have 64×64"):
        defence(torch.rand(1, 3, 64, 64))


def test_it_needs_one_class_an_image_and_is_not_certified():
    with pytest.raises(UnperturbError, match="not for the task multilabel"):
        attack("pgd-eot", guarded(), IMAGES, task="multilabel")
    with pytest.raises(UnperturbError, match="its guard sees the image without noise"):
        certify(guarded(), IMAGES)


def biased_guard():
    """Wrong on the dark images that are less than 0.15 from mid-grey."""
    return Function(lambda x: Guard()(x + 0.15))


@pytest.mark.parametrize(("max_drop", "bonus"), [(0, 0.5), (0.2, 0)])
def test_tune_takes_the_most_robust_bonus_within_the_stated_loss(max_drop, bonus, tmp_path):
    data, method = honest(40), "guarded,guard=test_guarded:biased_guard"
    options = {"tries": {"bonus": [0, 0.5, 2]}, "count": 40, "steps": 2, "out": tmp_path}
    report = tune(data, Fragile(), method, ["guard-margin"], max_drop=max_drop, **options)
    assert report["settings"]["bonus"] == bonus
    assert load_defence(tmp_path / "settings.toml", Fragile(), trust_code=True).bonus == bonus


# The bonus from clean images.


def scaled(scale):
    return Function(lambda x: scale * biased_guard()(x))


def changed(defence, images):
    return float((defence(images).argmax(1) != Fragile()(images).argmax(1)).double().mean())


def doubted(count, seed=0):
    """Dark images, on all of which the biased guard is wrong, each by another lead."""
    levels = 0.36 + 0.1 * torch.rand(count, generator=torch.Generator().manual_seed(seed))
    return levels[:, None, None, None].repeat(1, 3, 8, 8)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_max_loss_takes_the_smallest_bonus_at_its_rank_on_any_scale(scale):
    images = doubted(99)
    leads = (10 * scale * (brightness(images) + 0.15)).sort(descending=True).values
    bonus = guarded(guard=scaled(scale), max_loss=0.1, clean=images).bonus
    assert leads[9] < bonus < 1.011 * leads[9]


def test_max_loss_holds_on_new_images_even_with_the_fewest_clean_ones():
    new = doubted(500, seed=1000)
    losses = [changed(guarded(guard=scaled(1), max_loss=0.2, clean=doubted(4, seed)), new) for seed in range(200)]
    assert 0.16 < sum(losses) / len(losses) < 0.23  # 0.2, with a standard error of 0.012


def test_a_guard_that_agrees_needs_no_bonus_and_one_that_ties_needs_a_little():
    assert guarded(max_loss=0.2, clean=IMAGES).bonus == 0
    assert changed(guarded(guard=Function(lambda x: 0 * Guard()(x) + 7), max_loss=0.2, clean=IMAGES), IMAGES) == 0


def test_a_guard_that_gives_probabilities_counts_by_its_logits():
    defence = guarded(guard=Function(lambda x: Guard()(x).softmax(1)))
    torch.testing.assert_close(defence(IMAGES).softmax(1), guarded()(IMAGES).softmax(1))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_attacks_find_the_same_on_any_scale(scale):
    def rows(scale):
        methods = {"it": guarded(guard=Function(lambda x: scale * Guard()(x)), bonus=0.5 * scale)}
        report = evaluate((IMAGES, LABELS), Fragile(), methods, ["pgd-eot", "guard-margin"], steps=4, draws=1)
        return [row["accuracy"] for row in report["results"] if row["method"] == "it"]

    assert rows(scale) == rows(1) == [1, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_loss": 0.03}, "needs at least 33 clean images: name them with the setting clean"),
        ({"max_loss": 0.03, "clean": IMAGES}, "needs at least 33 clean images, and there are 6"),
        ({"max_loss": 3, "clean": IMAGES}, "max_loss must be a share"),
        ({"max_loss": 0, "clean": IMAGES}, "max_loss must be a share"),
        ({"max_loss": 0.2, "bonus": 1, "clean": IMAGES}, "only one of them"),
        ({"max_loss": 0.2, "clean": "absent.npz"}, "cannot use the setting clean"),
        ({"clean": IMAGES}, "clean is for max_loss"),
        ({"classes": ["a", "b"]}, "for a guard that is a CLIP"),
        (
            {"max_loss": 0.2, "clean": attacked(IMAGES, LABELS), "purifier": "one-shot", "denoiser": WithRemover()},
            "the purifier alone changes",
        ),
    ],
)
def test_a_bonus_that_cannot_be_set_is_explained(settings, message):
    with pytest.raises(UnperturbError, match=message):
        guarded(**settings)


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["export", "--out", "model.onnx"]])
def test_a_command_without_data_asks_for_clean_images(command, scratch_folder, capsys):
    assert run([*command, "--method", "guarded,max_loss=0.03", "--classifier", "cifar10-wrn"]) != 0
    assert "name them with the setting clean" in " ".join(capsys.readouterr().err.split())


BY_LOSS = "guarded,guard=test_guarded:biased_guard,max_loss=0.1"


def bonus_in(report):
    (entry,) = (each for each in report["methods"].values() if "max_loss" in each)
    return entry["settings"]["bonus"]


def reuses_images(report):
    return any("also set the bonus" in each["message"] for each in report["warnings"])


def test_an_evaluation_sets_the_bonus_on_other_images_and_keeps_it_as_it_grows(tmp_path):
    images = torch.cat([doubted(39), IMAGES[-1:]])
    first = evaluate(images, Fragile(), [BY_LOSS], [], count=20, out=tmp_path)
    others = [row for row in range(40) if str(row) not in first["images"]["ids"]]
    assert bonus_in(first) == guarded(guard=scaled(1), max_loss=0.1, clean=images[others]).bonus
    assert f"bonus of {bonus_in(first):g}" in first["verdict"]
    grown = evaluate(images, Fragile(), [BY_LOSS], [], count=40, out=tmp_path)
    assert (bonus_in(grown), reuses_images(first), reuses_images(grown)) == (bonus_in(first), False, True)


def test_a_run_keeps_its_bonus_when_its_clean_images_change(scratch_folder):
    def bonus(clean, out):
        np.save("clean.npy", clean.numpy())
        return bonus_in(evaluate(IMAGES, Fragile(), [f"{BY_LOSS},clean=clean.npy"], [], out=out))

    assert bonus(doubted(20), "run") == bonus(doubted(20) - 0.005, "run") > bonus(doubted(20) - 0.005, "other")


def test_a_small_data_set_serves_twice_with_a_warning_and_a_smaller_one_is_refused():
    assert reuses_images(evaluate(honest(12), Fragile(), [BY_LOSS], []))
    with pytest.raises(UnperturbError, match="at least 9 clean images, and there are 8"):
        evaluate(honest(8), Fragile(), [BY_LOSS], [])


@pytest.mark.parametrize("tries", [{}, {"max_loss": [0.1, 0.2]}])
def test_tune_writes_the_bonus_and_the_images_that_set_it(tries, tmp_path):
    data, file = honest(60), tmp_path / "settings.toml"
    report = tune(data, Fragile(), BY_LOSS, ["guard-margin"], tries=tries, count=10, steps=2, out=tmp_path)
    assert load_defence(file, Fragile(), trust_code=True).bonus == report["settings"]["bonus"] > 0
    assert evaluate(data, Fragile(), [file], [], trust_code=True)["data"]["count"] == 30
    assert (
        load_defence(file, Fragile(), trust_code=True, max_loss=0.2, clean=IMAGES[1::2].repeat(2, 1, 1, 1)).bonus
        == 0
    )
