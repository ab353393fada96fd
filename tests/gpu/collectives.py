"""Each of two ranks tries the simulated NCCL's collectives, and the mistakes that it must catch."""

import os

import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpu import Fault
from tests.simulated_gpu.counters import counting

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("cpu:gloo,cuda:nccl")


def numbers(count=4):
    return torch.arange(float(count), device="cuda") + 10 * rank


with counting() as counts:
    dist.all_reduce(x := numbers())
    assert x.tolist() == [10, 12, 14, 16]
    dist.broadcast(x := numbers(), 1)
    assert x.tolist() == [10, 11, 12, 13]
    dist.reduce(x := numbers(), 1)
    assert x.tolist() == [[0, 1, 2, 3], [10, 12, 14, 16]][rank]
    dist.all_gather(list(x := numbers().view(2, 2)), numbers(2))
    assert x.tolist() == [[0, 1], [10, 11]]
    dist.all_gather_into_tensor(x := numbers(), x.view(2, 2)[rank])
    assert x.tolist() == [0, 1, 12, 13]
    dist.reduce_scatter_tensor((x := numbers()).view(2, 2)[rank], x)
    assert x.tolist() == [[10, 12, 2, 3], [10, 11, 14, 16]][rank]
    x, taken = numbers(10), [2, 6][rank]
    dist.all_to_all_single(x[4 : 4 + taken], x[:4], [taken // 2] * 2, [1, 3])
    assert x[4 : 4 + taken].tolist() == [[0, 10], [1, 2, 3, 11, 12, 13]][rank]
assert counts.collectives[0] == ("all_reduce", 16, 16)
assert [each.sent for each in counts.collectives[-3:]] == [8, 8, [12, 4][rank]]

for mistake in (
    lambda: dist.all_reduce(numbers(4 + rank)),
    lambda: dist.all_reduce(numbers().half() if rank else numbers()),
    lambda: dist.all_reduce(numbers(), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
    lambda: dist.broadcast(numbers(), rank),
    lambda: dist.all_reduce(numbers()) if rank else dist.broadcast(numbers(), 0),
    lambda: dist.all_to_all_single(numbers(), numbers(), [1, 3], [1, 3]),
):
    with pytest.raises(Fault, match="collectives differ"):
        mistake()
with pytest.raises(Fault, match="overlap"):
    dist.all_gather_into_tensor(x := numbers(), x[1:3])
dist.destroy_process_group()
print("all as expected")
