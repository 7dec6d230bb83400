import itertools

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, ttest_1samp

from unperturb.evaluation.statistics import always_right, interval, mean_interval, paired_interval
from unperturb.tasks.classify import Classify


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 20), (7, 20), (20, 20), (256, 512)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert interval(np.arange(count) < right) == pytest.approx(list(expected))


@pytest.mark.parametrize("count", [8, 100])
def test_intervals_cover_the_truth_when_images_differ_and_draws_are_shared(count):
    random, single, paired = np.random.default_rng(0), [], []
    for _ in range(1000):
        chance, draws = random.beta(0.6, 0.4, (count, 1)), random.random((count, 5))
        first, second = (draws < chance).mean(1), (draws < 0.8 * chance).mean(1)
        single.append(interval(first)[0] <= 0.6 <= interval(first)[1])
        paired.append(paired_interval(first, second)[0] <= 0.12 <= paired_interval(first, second)[1])
    assert min(np.mean(single), np.mean(paired)) >= 0.95


def test_pairing_sees_what_separate_intervals_cannot():
    first, second = (np.arange(100) < 60) * 1.0, (np.arange(100) < 50) * 1.0
    assert interval(first)[0] < interval(second)[1]
    assert paired_interval(first, second)[0] > 0


def test_worst_of_is_the_mean_over_every_choice_of_draws():
    right = np.array([[True] * 5 + [False] * 2, [True] * 2 + [False] * 5])
    expected = [np.mean([all(choice) for choice in itertools.combinations(row, 3)]) for row in right]
    assert always_right(right, 3).tolist() == pytest.approx(expected)


def test_the_vote_is_among_classes_and_a_tie_is_shared():
    predictions = torch.tensor([[0, 0, 1, 2], [0, 0, 1, 1], [1, 1, 1, 0]])
    assert [Classify().majority_agrees(row, torch.tensor(0)) for row in predictions] == [1, 0.5, 0]


def test_a_continuous_measurement_gets_students_interval():
    values = np.random.default_rng(0).normal(0.01, 0.002, 30)
    assert mean_interval(values, (-1, 1)) == pytest.approx(list(ttest_1samp(values, 0).confidence_interval()))
    assert mean_interval(values[:1], (-1, 1)) == [-1, 1]
