import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from unperturb import Key, UnperturbError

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
