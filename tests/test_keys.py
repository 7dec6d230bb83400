import hashlib
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from unperturb import Key, UnperturbError
from unperturb._util import splitmix

LIKE = torch.empty(4, 3, 32, 32)


def test_noise_is_standard_normal():
    assert stats.kstest(Key(0).normal(LIKE).flatten(), "norm").pvalue > 0.01


@given(st.lists(st.integers() | st.text(), min_size=2, max_size=5), st.integers())
def test_an_image_keeps_its_noise_in_any_batch(ids, seed):
    together = Key(seed, ids).fold("a").normal(torch.empty(len(ids), 5))
    assert torch.equal(together[-1:], Key(seed, ids[-1:]).fold("a").normal(torch.empty(1, 5)))


def test_ids_default_to_positions_and_may_be_a_tensor():
    assert torch.equal(Key(3).normal(LIKE)[2:], Key(3, torch.tensor([2, 3])).normal(LIKE[2:]))


def test_streams_are_uncorrelated():
    keys = [Key(0), Key(1), Key(2**32), Key(0).fold(0), Key(0).fold("0"), Key(0, path=[0, 1]), Key(0, path=[1, 0])]
    draws = torch.cat([key.normal(LIKE).flatten(1) for key in keys])
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 4.5 / 3072**0.5


def test_dtype_and_layout_do_not_change_the_noise():
    other = LIKE.double().contiguous(memory_format=torch.channels_last)
    assert torch.equal(Key(0).normal(other), Key(0).normal(LIKE).double())


def test_a_key_without_a_seed_ignores_torchs_generator():
    state = torch.get_rng_state()
    assert not torch.equal(Key().normal(LIKE), Key().normal(LIKE))
    assert torch.equal(state, torch.get_rng_state())


def test_ids_must_match_the_batch():
    with pytest.raises(UnperturbError, match="2 image ids, but the batch has 4"):
        Key(0, [1, 2]).normal(LIKE)


def test_the_bits_are_those_of_javas_splittable_random():
    expected = [6457827717110365317, 3203168211198807973, -8629252141511181193, 4593380528125082431]
    golden = 0x9E3779B97F4A7C15 - 2**64
    for xp in (np, torch):
        assert splitmix.words(xp.asarray([1234567]), xp.asarray([golden]), xp.arange(1, 5)).tolist() == expected


def one_value_at_a_time(seed, image_id, path):
    """The generator in Python's exact integers and float64."""
    digest = hashlib.sha256(json.dumps([seed, image_id, path]).encode()).digest()
    state, increment = int.from_bytes(digest[:8]), int.from_bytes(digest[8:16]) | 1
    if bin(increment ^ increment // 2).count("1") < 24:
        increment ^= int("10" * 32, 2)
    while True:
        word = state = (state + increment) % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        word ^= word >> 31
        radius = math.sqrt(-2 * math.log((word % 2**31 + 0.5) / 2**31))
        yield from (radius * wave(2 * math.pi * (word >> 32) / 2**32) for wave in (math.cos, math.sin))


@pytest.mark.parametrize(("images", "length"), [(200, 7), (2, 33_001)])
def test_the_noise_is_that_of_an_independent_implementation(images, length):
    expected = [np.fromiter(one_value_at_a_time(5, each, ["a", 1]), float, length) for each in range(images)]
    errors = np.abs(Key(5).fold("a").fold(1).normal(torch.empty(images, length)).numpy() - expected)
    assert errors.max() < 1e-4  # a radius near zero magnifies float32's rounding
    assert errors.mean() < 3e-7


@pytest.mark.parametrize("most_words", [3, 1000, 2**23])
def test_a_gpus_operations_give_the_cpus_noise(most_words):
    streams = [splitmix.stream(hashlib.sha256(bytes([each])).digest()) for each in range(5)]
    in_torch = splitmix.draw(torch, streams, 301, "cpu", most_words)
    torch.testing.assert_close(in_torch, splitmix.normal(streams, 301, torch.device("cpu")), atol=2e-6, rtol=0)


def test_noise_for_another_device_takes_no_memory_here():
    noise = Key(0).normal(torch.empty(2, 3, 1001, 1001, device="meta", dtype=torch.float16))
    assert (noise.device.type, noise.dtype, noise.shape) == ("meta", torch.float16, (2, 3, 1001, 1001))


def test_four_million_values_have_normal_tails_and_no_pattern():
    noise = Key(1).normal(torch.empty(16, 2**18)).double()
    edges = np.array([-np.inf, *np.linspace(-4.25, 4.25, 86), np.inf])
    counts = np.histogram(noise, edges)[0]
    assert stats.chisquare(counts, np.diff(stats.norm.cdf(edges)) * noise.numel()).pvalue > 0.001
    for values in (noise, (noise**2 - 1) / 2**0.5):  # the squares would show a pair that shares its radius
        lagged = torch.fft.irfft(torch.fft.rfft(values).abs() ** 2).sum(0)[1:]
        assert lagged.abs().max() < 6 * noise.numel() ** 0.5


def test_the_first_values_of_many_streams_are_normal():
    assert stats.kstest(Key(2).normal(torch.empty(5000, 1)).flatten(), "norm").pvalue > 0.01


def test_the_extreme_words_give_finite_noise():
    noise = np.empty((4, 2), np.float32)
    splitmix.box_muller(np, np.array([0, -1, 2**63 - 1, -(2**63)]), noise)
    assert np.hypot(*noise.T) == pytest.approx([6.66, 0, 0, 6.66], abs=0.01)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (3,)])
def test_noise_may_be_empty_or_one_value_an_image(shape):
    assert Key(0).normal(torch.empty(shape)).shape == shape


def test_the_first_releases_generator_gives_its_values_through_every_derived_key():
    key = Key(0, generator="pcg64").fold("a").with_ids(["photo"])
    digest = hashlib.sha256(b'[0, "photo", ["a"]]').digest()
    expected = np.random.Generator(np.random.PCG64(int.from_bytes(digest))).standard_normal(5, np.float32)
    assert key.normal(torch.empty(1, 5))[0].tolist() == expected.tolist()
    with pytest.raises(UnperturbError, match="splitmix64 or pcg64, not 'mt'"):
        Key(0, generator="mt")
