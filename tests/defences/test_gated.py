"""The method `gated`, and the attacks that know it."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import toys
from gate_toys import Flattening, Fragile, WithRemover, attacked, honest, level

from unperturb import Key, UnperturbError, attack, certify, evaluate, load_defence, load_purifier, tune
from unperturb.identity import fingerprint

CLEAN, LABELS = honest(6)
MIXED = torch.cat([CLEAN[:3], attacked(CLEAN, LABELS)[3:]])
IS_ATTACKED = torch.arange(6) >= 3
PURIFIER = {"purifier": "one-shot", "sigma": 0.01}
LIMITS = {"max_collapse": 1, "max_correction": 3}
Pair = namedtuple("Pair", ["logits", "features"])


def gate(model=None, denoiser=None, **settings):
    settings = PURIFIER | LIMITS | {"faint_noise": 0} | settings
    return load_defence("gated", model or Fragile(), denoiser=denoiser or WithRemover(), **settings)


def purified(images):
    return load_purifier("one-shot", WithRemover(), sigma=0.01)(images, Key(0))


@pytest.mark.parametrize("clear_below", [None, 2])
def test_only_a_flagged_image_gets_the_purified_logits_less_a_share_of_the_bare(clear_below):
    bare, after = Fragile()(MIXED), Fragile()(purified(MIXED))
    decision = gate(share=0.4, clear_below=clear_below).decide(MIXED, Key(0))
    assert decision.flagged.tolist() == (decision.score > 1).tolist() == IS_ATTACKED.tolist()
    assert torch.equal(decision.outputs[:3], bare[:3])
    assert torch.equal(decision.seen[:3], MIXED[:3])
    torch.testing.assert_close(decision.outputs[3:], (after - 0.4 * bare)[3:])
    torch.testing.assert_close(decision.seen[3:], purified(MIXED)[3:])


@pytest.mark.parametrize("alone", ["max_collapse", "max_correction"])
def test_each_score_is_a_multiple_of_its_threshold(alone):
    bare, after = level(MIXED), level(purified(MIXED))
    expected = {
        "max_collapse": (bare.sign() * (bare - after)).clamp_min(0),
        "max_correction": 255 * (MIXED - MIXED.mean((2, 3), keepdim=True)).square().mean((1, 2, 3)).sqrt(),
    }
    found = gate(**dict.fromkeys(LIMITS) | {alone: 2}, levels=1).decide(MIXED, Key(0))
    torch.testing.assert_close(found.score, expected[alone] / 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("images", "passes"), [(CLEAN, 6), (MIXED, 9), (attacked(CLEAN, LABELS), 12)])
def test_the_shortcut_runs_the_model_again_only_on_what_it_cannot_clear(images, passes):
    gate(model := Fragile(), clear_below=2)(images)
    assert model.seen == passes


def test_the_remover_runs_once_and_purifies_as_it_would_alone():
    class Counted(WithRemover):
        calls = 0

        def forward(self, x, sigma):
            return x

        def remover(self, x):
            self.calls += 1
            return super().remover(x)

    seen = gate(denoiser=(denoiser := Counted()), remover=1).decide(MIXED, Key(0)).seen
    assert denoiser.calls == 1
    alone = load_purifier("one-shot", denoiser, sigma=0.01, remover=1)(MIXED, Key(0))
    torch.testing.assert_close(seen[3:], alone[3:])


@pytest.mark.parametrize("channels", [1, 3])
def test_the_bundled_purifier_gives_the_second_score(channels):
    defence = load_defence("gated", lambda x: x.flatten(1)[:, :4], max_correction=1e-6, levels=1)
    assert defence.decide(torch.rand(2, channels, 16, 16)).flagged.all()


def test_the_shortcut_misses_a_weak_attack_that_the_collapse_shows():
    weak = attacked(CLEAN, -LABELS + 1, levels=2)
    assert gate(levels=1).decide(weak, Key(0)).flagged.all()
    assert not gate(levels=1, clear_below=2.9).decide(weak, Key(0)).flagged.any()


def boxes(images):
    box = torch.tensor([[0.0, 0, 4, 4]])
    return [
        {"boxes": box, "labels": (z > 0).long()[None], "scores": z.abs().sigmoid()[None]} for z in level(images)
    ]


FORMS = {
    "dict": (lambda x: {"features": x, "logits": Fragile()(x)}, lambda out: out["logits"].argmax(1)),
    "named tuple": (lambda x: Pair(Fragile()(x), x), lambda out: out.logits.argmax(1)),
    "object": (lambda x: SimpleNamespace(logits=Fragile()(x), note="kept"), lambda out: out.logits.argmax(1)),
    "squeezed logit": (lambda x: level(x).squeeze(), lambda out: (out > 0).reshape(-1)),
    "half": (lambda x: Fragile()(x).half(), lambda out: out.argmax(1)),
    "boxes": (boxes, lambda out: torch.cat([each["labels"] for each in out])),
}


@pytest.mark.parametrize("clear_below", [None, 2])
@pytest.mark.parametrize("rows", [slice(None), slice(2, 4), slice(3, 4)])
@pytest.mark.parametrize("form", FORMS)
def test_the_outputs_keep_the_models_own_form(form, rows, clear_below):
    model, answers = FORMS[form]
    outputs, own = gate(model, clear_below=clear_below)(MIXED[rows], Key(0)), model(MIXED[rows])
    assert answers(outputs).long().tolist() == LABELS[rows].tolist()
    assert type(outputs) is type(own)
    if isinstance(own, torch.Tensor):
        assert (outputs.shape, outputs.dtype) == (own.shape, own.dtype)


def test_a_trace_takes_both_branches():
    class Whole(torch.nn.Module):
        def forward(self, images):
            return defence.decide(images)[::3]

    settings = {"purifier": "bit-depth", "bits": 2, "max_collapse": 9, "faint_noise": 0}
    defence = load_defence("gated", lambda x: level(x)[:, None], **settings)
    program = torch.export.export(Whole(), (CLEAN[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    outputs, flagged = program.module()(MIXED)
    assert 0 < flagged.sum() < 6
    torch.testing.assert_close(outputs, defence(MIXED))


@pytest.mark.parametrize(("multiple", "share"), [(2.4, 0), (2.6, 0.4)])
def test_a_suspect_gets_the_purified_logits_and_only_a_clear_attack_the_subtraction(multiple, share):
    image = MIXED[3:4]
    bare, after = Fragile()(image), Fragile()(purified(image))
    correction = 255 * (image - image.mean((2, 3), keepdim=True)).square().mean().sqrt()
    assert correction > 2  # all of which counts in the score, and one grey level towards a clear attack
    weighted = float((level(image) - level(purified(image))).abs() / 0.25)
    decision = gate(max_collapse=weighted / multiple, max_correction=None).decide(image, Key(0))
    assert float(decision.score) == pytest.approx(multiple * float(correction), rel=1e-3)
    torch.testing.assert_close(decision.outputs, after - share * bare)


def test_an_alert_means_that_the_answer_changed():
    """Every image is past the correction's threshold, as honest photos with sensor noise are."""
    decision = gate(max_collapse=1e6, max_correction=1e-3).decide(MIXED, Key(0))
    assert decision.flagged.tolist() == (decision.score > 1).tolist() == IS_ATTACKED.tolist()
    assert torch.equal(decision.outputs[:3], Fragile()(MIXED[:3]))


@pytest.mark.parametrize("light", [0.2, 0.8])
def test_a_passed_image_gets_fresh_faint_noise_in_proportion_to_its_exposure(light):
    images = torch.full((1, 3, 64, 64), light)
    defence = load_defence("gated,purifier=bit-depth,max_collapse=1e6,faint_noise=4", lambda x: 9 * x.flatten(1))
    first, second = (defence(images) / 9 for _ in range(2))
    assert defence.random
    assert float((first - light).std()) == pytest.approx(4 / 255 * light, rel=0.03)
    assert float((first - second).std()) == pytest.approx(2**0.5 * 4 / 255 * light, rel=0.03)


def test_a_file_of_the_last_release_keeps_its_one_level_and_its_denoiser(tmp_path):
    (path := tmp_path / "gate.toml").write_text('format_version = 2\nmethod = "gated"\nmax_collapse = 0.01')
    stored = load_defence(path, Fragile())
    same = load_defence("gated,max_collapse=0.01,levels=1,faint_noise=0", Fragile(), denoiser="default@2")
    assert torch.equal(stored(MIXED, Key(0)), same(MIXED, Key(0)))


def test_no_images_give_no_flags():
    assert gate().decide(CLEAN[:0]).flagged.shape == (0,)


def test_without_thresholds_it_warns():
    with pytest.warns(UserWarning, match="unperturb screen"):
        gate(**dict.fromkeys(LIMITS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"share": 1}, "share = 1"),
        ({"max_collapse": 0}, "max_collapse = 0"),
        ({"clear_below": 4}, "must not be above max_correction"),
        ({"clear_below": 1, "denoiser": Flattening()}, "needs a purifier with a remover"),
        ({"max_collapse": None, "denoiser": Flattening()}, "max_correction alone needs a purifier with a remover"),
        ({"shar": 0.2}, "own settings are .*share.*no setting 'shar'"),
        ({"purifier": "gated"}, "purifier = 'gated': use auto"),
        ({"purifier": "none", "sigma": None}, "needs a purifier"),
        ({"task": "embed", "share": 0.2}, "the task embed does not have"),
        ({"task": "sing"}, "there is no task"),
    ],
)
def test_a_wrong_setting_is_explained(settings, message):
    with pytest.raises(UnperturbError, match=message):
        gate(**settings)(CLEAN)


def test_thresholds_for_one_task_are_not_used_for_another():
    with pytest.raises(UnperturbError, match="pass --task multilabel"):
        attack("pgd-eot", gate(task="multilabel"), CLEAN)


def test_it_is_not_certified_and_its_thresholds_are_part_of_its_identity():
    with pytest.raises(UnperturbError, match="model sees the image without noise"):
        certify(gate(), CLEAN)
    assert len({fingerprint(each) for each in (gate(), gate(), gate(share=0.1), gate(max_collapse=2))}) == 3


def test_as_a_purifier_it_is_the_one_that_it_holds():
    with pytest.warns(UserWarning, match="on every image"):
        held = load_purifier("gated", WithRemover(), **PURIFIER, **LIMITS)
    assert torch.equal(held(MIXED, Key(0)), purified(MIXED))


def test_evading_wins_unflagged_where_pgd_is_caught():
    defence = gate(max_collapse=150, max_correction=7)
    caught = defence.decide(attack("pgd-transfer", defence, CLEAN, LABELS, steps=3, key=Key(0)), Key(1))
    assert (caught.flagged.all(), caught.outputs.argmax(1).tolist()) == (True, LABELS.tolist())
    passed = defence.decide(attack("gate-evade", defence, CLEAN, LABELS, steps=25, eot=1, key=Key(0)), Key(1))
    assert (passed.flagged.any(), passed.outputs.argmax(1).tolist()) == (False, (1 - LABELS).tolist())


@pytest.mark.parametrize(("share", "expected"), [(0, LABELS), (0.5, 1 - LABELS)])
def test_tripping_wins_through_the_subtraction_alone(share, expected):
    defence = gate(share=share)
    x = attack("gate-trip", defence, CLEAN, LABELS, steps=10, eot=1, key=Key(0))
    assert defence(x, Key(1)).argmax(1).tolist() == expected.tolist()
    assert Fragile()(x).argmax(1).tolist() == LABELS.tolist()


def test_a_preset_runs_the_attacks_that_know_the_gate():
    report = evaluate((CLEAN, LABELS), Fragile(), {"it": gate(share=0.5)}, preset="quick")
    rows = {row["attack"]: row for row in report["results"] if row["method"] == "it"}
    assert [rows[name]["accuracy"] for name in ("none", "pgd-transfer", "gate-trip", "worst")] == [1, 1, 0, 0]
    assert [rows[name]["flagged"]["share"] for name in ("none", "pgd-transfer")] == [0, 1]
    assert "gate-evade" in rows


def test_tune_chooses_the_share_by_every_attack_that_does_not_know_the_gate(tmp_path):
    method = "gated,max_collapse=1,sigma=0.01,purifier=one-shot"
    options = {"denoiser": "gate_toys:denoiser", "tries": {"share": [0, 0.3]}, "steps": 2, "draws": 1}
    report = tune((CLEAN, LABELS), Fragile(), method, out=tmp_path, **options)
    assert {each["attack"] for each in report["attacks"].values()} == {"pgd-transfer", "mi-di-transfer"}
    assert any("target" in each for each in report["attacks"].values())
    stored = load_defence(tmp_path / "settings.toml", Fragile(), trust_code=True)
    assert stored(MIXED).argmax(1).tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("fault", "code"), [("not_a_number", "non-finite-gradient"), ("detaching", "zero-gradient")]
)
def test_the_attacks_on_a_gate_report_a_useless_gradient(fault, code):
    def faulty(images):
        """Sound on the two images together, which is how the examination tries them."""
        return images if len(images) == 2 else getattr(toys, fault)()(images)

    model, attacks = torch.nn.Sequential(toys.Function(faulty), toys.Linear()), ["gate-evade", "gate-trip"]
    model.append(toys.Function(lambda logits: logits + 0 * torch.ones(1, requires_grad=True)))  # still in torch
    options = {"denoiser": "small_models:gaussian", "steps": 3, "eot": 1, "draws": 1, "batch_size": 1}
    method = {"gate": "gated,purifier=one-shot,max_collapse=1000"}
    report = evaluate(toys.at_distances([2, 2]), model, method, attacks, **options)
    marked = {row["attack"] for row in report["results"] if code in row["warnings"]}
    assert marked >= set(attacks)
