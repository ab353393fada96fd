import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cm.rng import Rng


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.integers(-(2**70), 2**70), st.lists(st.integers(0, 2**63), min_size=1, max_size=5))
def test_a_draw_depends_on_its_own_id_only(seed, ids):
    alone = torch.cat([Rng(seed, [i]).normal("x", (64,)) for i in ids])
    assert torch.equal(Rng(seed, ids).normal("x", (64,)), alone)


def test_noise_is_normal_and_streams_are_unrelated():
    noise = Rng(0, range(500)).normal("a", (200,))
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    others = [Rng(2**32, range(500)).normal("a", (200,)), Rng(0, range(500)).normal("b", (200,))]
    for other in (*others, noise.roll(1, 0), noise.roll(1, 1)):
        assert float((noise * other).mean()) == pytest.approx(0, abs=0.012)
    assert stats.kstest(Rng(0, range(9999)).uniform("u"), "uniform").pvalue > 0.01
