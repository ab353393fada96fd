import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cm.rng import Rng, host_normal, keys


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.integers(-(2**70), 2**70), st.lists(st.integers(0, 2**63), min_size=1, max_size=5))
def test_a_draw_depends_on_its_own_id_only(seed, ids):
    alone = torch.cat([Rng(seed, [i]).normal("x", (64,)) for i in ids])
    assert torch.equal(Rng(seed, ids).normal("x", (64,)), alone)


@pytest.mark.parametrize("shape", [(3,), (4, 32, 32), (4, 101, 101)])
def test_the_hosts_noise_for_many_seeds_is_that_of_each_alone(shape):
    seeds = [number**9 for number in range(20)]
    alone = torch.cat([Rng(seed, [0]).normal("x", shape) for seed in seeds])
    assert torch.equal(torch.from_numpy(host_normal(seeds, "x", shape)), alone)


def test_noise_is_normal_and_streams_are_unrelated():
    noise = Rng(0, range(500)).normal("a", (200,))
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    others = [Rng(2**32, range(500)).normal("a", (200,)), Rng(0, range(500)).normal("b", (200,))]
    for other in (*others, noise.roll(1, 0), noise.roll(1, 1)):
        assert float((noise * other).mean()) == pytest.approx(0, abs=0.012)
    assert stats.kstest(Rng(0, range(9999)).uniform("u"), "uniform").pvalue > 0.01


def test_positions_as_a_tensor_give_the_same_draws_and_those_of_the_hosts_keys():
    ids = [0, 1, 2**40, 2**62 + 5]
    host, device = Rng(7, ids), Rng(7, torch.tensor(ids))
    assert torch.equal(host.normal("a", (3,)), device.normal("a", (3,)))
    bits = [int(key) for key in keys(7, "a", ids)]
    for rng in (host, device):
        assert rng.uniform("a").tolist() == [(key >> 40) / 2**24 for key in bits]
        assert rng.integers("a", torch.tensor(1000)).tolist() == [key % 1000 for key in bits]
