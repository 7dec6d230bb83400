"""Work that is left out changes no result, and the time left follows the run so far."""

import numpy as np
import pytest
import torch
from toys import Function, Linear, at_distances, noise

from unperturb import evaluate
from unperturb.evaluation.cost import Cost, Pace, Price, _warm_seconds

DISTANCES = [0.1, 0.2, 0.3, 1]  # 8/255 reaches 0.43


def passes_and_results(attacks, distances=DISTANCES, methods=(), **options):
    """The passes that needed a gradient, and each row's accuracy."""
    passes = []
    model = Function(lambda x: passes.append(len(x) * x.requires_grad) or Linear()(x))
    report = evaluate(at_distances(distances), model, methods, attacks, **options)
    return sum(passes), [row["accuracy"] for row in report["results"]]


def test_an_attack_on_a_model_without_noise_goes_on_only_where_it_has_not_won():
    (few, results), (many, same) = (passes_and_results(["pgd-eot"], steps=steps) for steps in (10, 50))
    assert (many - few, results) == (40, same)
    assert results == [1, 0.25, 0.25]


@pytest.mark.parametrize("attack", ["pgd-transfer", "mi-di-transfer"])
def test_the_bare_models_figure_does_not_depend_on_the_other_methods(attack):
    def bare(methods):
        data = at_distances(np.linspace(0.05, 0.4, 24).tolist())
        return evaluate(data, Linear(), methods, [attack], steps=10, draws=1)["results"][1]["accuracy"]

    assert bare([]) == bare(["bit-depth"])


def test_the_bare_model_is_attacked_once_by_attacks_that_are_the_same_on_it():
    once, _ = passes_and_results(["pgd-eot"], steps=10)
    assert passes_and_results(["pgd-eot", "pgd-surrogate", "bpda-eot,eot=2"], steps=10) == (once, [1, *[0.25] * 4])


def test_the_unbounded_check_is_left_out_when_the_attack_won_everything():
    few, _ = passes_and_results(["pgd-eot"], [0.1] * 4, steps=50)
    assert few <= 4 + 2 * 4  # the probes, and two steps


def test_the_unbounded_check_finds_survivors_past_the_first_batch():
    """The gradient is masked only for the later images, and the first ones fall at once."""

    def masking(x):
        far = (Linear()(x).abs().amax(1) > 8)[:, None, None, None]
        return x.detach().where(far, x)

    report = evaluate(
        at_distances([0.1] * 4 + [2] * 4), Linear(), {"it": masking}, ["pgd-eot"], batch_size=4, steps=8
    )
    assert ("it", "unbounded") in {(each["method"], each["code"]) for each in report["warnings"]}


def test_the_standard_preset_takes_every_step_on_a_random_defence_and_of_a_transferred_attack():
    methods = {"noisy": noise(0.001)}
    counts = [
        passes_and_results([name], [0.1] * 4, methods, steps=n, eot=1)[0]
        for name in ("pgd-eot", "pgd-transfer")
        for n in (10, 20)
    ]
    assert (counts[1] - counts[0], counts[3] - counts[2]) == (40, 40)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_the_time_left_follows_each_kind_of_unit_and_moves_inside_one():
    """The attack is priced 45 times too high, and the scoring rightly."""
    prices = {
        f"{kind}{n}": Price(kind, 100, Cost(seconds=each))
        for kind, each in (("a", 450), ("s", 2))
        for n in range(4)
    }
    clock, told = Clock(), []
    pace = Pace(prices, lambda share, left: told.append((share, left)), clock)
    for unit, seconds in (("s0", 2), ("a0", 10)):
        pace.begin(unit)
        clock.now += seconds
        pace.finish(unit)
    assert told[-1] == pytest.approx((0.25, 36))
    pace.begin("a1")
    clock.now += 4
    pace.advance(1)
    assert told[-1] == pytest.approx((16 / 48, 32))


@pytest.mark.parametrize(("start_up", "each", "calls"), [(0, 0.1, 2), (2, 0.1, 2), (0, 60, 1)])
def test_a_price_leaves_out_start_up_and_does_not_repeat_a_long_call(monkeypatch, start_up, each, calls):
    spent = []

    def network():
        spent.append(each if spent else start_up + each)
        return torch.zeros(1)

    monkeypatch.setattr("time.perf_counter", lambda: sum(spent))
    assert (_warm_seconds(network), len(spent)) == (pytest.approx(each), calls)


def test_the_first_unit_is_estimated_from_its_own_pace():
    clock, told = Clock(), []
    pace = Pace({"a": Price("a", 100, Cost(seconds=1))}, lambda _, left: told.append(left), clock)
    pace.begin("a")
    clock.now = 5
    pace.advance(25)
    assert told == pytest.approx([15])


def test_the_quick_preset_stops_on_a_random_defence_too_and_its_worst_case_is_its_worst_attack():
    passes, results = passes_and_results(None, [0.1] * 4, {"noisy": noise(0.001)}, preset="quick")
    assert (passes <= 4 + 4 * (10 + 5), results) == (True, [1, 0, 0, 0] * 2)
    _, results = passes_and_results(None, [0.45] * 60, {"noisy": noise(0.3)}, preset="quick", count=60)
    assert 0 < results[-1] == min(results[4:-1]) < results[4]


@pytest.mark.parametrize("is_global", [True, False])
def test_rare_noise_from_outside_torch_is_attacked_as_noise_or_else_warned_of(is_global):
    np.random.seed(1)
    chance = np.random.random if is_global else np.random.default_rng(1).random
    model = Function(lambda x: Linear()(x) * torch.from_numpy(np.where(chance((len(x), 1)) < 0.05, -1, 1)))
    report = evaluate(at_distances([0.3] * 40), model, [], ["pgd-eot,step_size=0.003"], steps=20, eot=4)
    if is_global:
        assert report["results"][-1]["accuracy"] < 0.12
    else:
        assert "hidden-noise" in report["results"][-1]["warnings"]
