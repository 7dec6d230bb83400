import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from unperturb.parts import EDM, VE, VP, ddpm_sigma, ddpm_sigmas


def test_ddpm_steps_as_sigmas():
    table = {20: 0.0762, 36: 0.1276, 50: 0.1728, 75: 0.2546, 100: 0.3388, 125: 0.4264, 150: 0.5182, 200: 0.7193}
    assert {t: round(ddpm_sigma(t), 4) for t in table} == table


def test_five_steps_from_t_100():
    assert ddpm_sigmas(ddpm_sigma(100), 5) == pytest.approx([0.3388, 0.2712, 0.2053, 0.1405, 0.0762, 0], abs=5e-5)


def test_purify_plus_plus_table_8():
    expected = [0.2877, 0.1698, 0.0959, 0.0515, 0.0261, 0.0122, 0.0052, 0.002, 0]
    assert EDM().sigmas(25, 8) == pytest.approx(expected, abs=5e-5)
    starts = [EDM().sigmas(*row)[0] for row in [(50, 16), (100, 30), (200, 60)]]
    assert starts == pytest.approx([0.3425, 0.2922, 0.3051], abs=5e-5)


def test_vp_and_ve_schedules():
    vp = [math.sqrt(math.exp(9.95 * time**2 + 0.1 * time) - 1) for time in (0.003, 0.002, 0.001)]
    assert VP().sigmas(1000, 3) == pytest.approx([*vp, 0])
    assert VE(0.01, 100).sigmas(5, 4) == pytest.approx([10, 1, 0.1, 0.01, 0])


@pytest.mark.parametrize("process", [VP(), VE(), EDM()])
@given(steps=st.integers(8, 100))
def test_a_sigma_given_directly_continues_the_same_schedule(process, steps):
    listed = process.sigmas(100, steps)
    assert process.sigmas_from(listed[0], steps) == pytest.approx(listed)


def test_few_steps_are_no_coarser_than_the_papers_list():
    assert EDM().sigmas_from(0.2877, 3) == pytest.approx([0.2877, 0.1698, 0.0959, 0], abs=1e-4)


@pytest.mark.parametrize("h", [0.05, 0.5, 2])
def test_interaction_time_solves_the_papers_definition(h):
    def vp_gap(time):
        alpha = math.exp(-9.95 * time**2 - 0.1 * time)
        return 2 * math.sqrt(alpha) * h - 6 * math.sqrt(1 - alpha)

    assert VP().interaction_time(h) == pytest.approx(brentq(vp_gap, 0, 1))
    assert VE().interaction_time(h) == pytest.approx(brentq(lambda t: 2 * h - 6 * 0.01 ** (1 - t) * 50**t, 0, 1))
    assert EDM().interaction_time(h) == pytest.approx(h / 3)


def test_interaction_time_for_small_gaps():
    assert VP().interaction_time(1e-4) == pytest.approx(1e-8 / (9 * 0.1), rel=1e-4)
    assert VE().interaction_time(0.029) == VP().interaction_time(0) == 0
