"""The choice of GPU, against a pretended CUDA."""

import os
from types import SimpleNamespace

import pytest
import torch

from cm import dist_util
from cm.errors import UserError
from cm.ranks import devices


@pytest.fixture
def cuda(monkeypatch):
    """`cuda(variable)` shows those cards, and returns the calls that would touch one."""

    def show(visible):
        cards, calls = visible.split(","), []

        def properties(device):
            calls.append(("read", device.index))
            return SimpleNamespace(uuid=cards[device.index], name="pretend")

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(
            torch.cuda, "set_device", lambda device: calls.append(("set", device.index))
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: properties(device).name)
        return calls

    return show


@pytest.mark.parametrize("visible", ["6,7", "GPU-8932f937,GPU-1c2a5b00"])
@pytest.mark.parametrize("rank", [4, 5])
def test_the_local_rank_selects_its_card_first_and_starts_nccl(
    cuda, monkeypatch, capsys, visible, rank
):
    calls, local = cuda(visible), rank % 2
    for name, value in {
        "RANK": rank,
        "WORLD_SIZE": 6,
        "LOCAL_RANK": local,
        "OMP_NUM_THREADS": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
    meeting = SimpleNamespace(lifeline=None, hosts=list("aabbcc"), store=None, interface=None)
    monkeypatch.setattr(dist_util, "job", type(dist_util.job)())
    monkeypatch.setattr(dist_util, "_meeting_point", lambda _: ("", 0, None))
    monkeypatch.setattr(dist_util, "total", lambda _: torch.zeros(1))
    monkeypatch.setattr(dist_util.rendezvous, "meet", lambda *_: meeting)
    monkeypatch.setattr(
        dist_util.rendezvous, "exchange", lambda *_: [f'["{r}", [0]]' for r in range(6)]
    )
    monkeypatch.setattr(
        dist_util.dist, "init_process_group", lambda backend, **_: calls.append(("start", backend))
    )
    monkeypatch.setattr(torch, "ones", lambda _, device: calls.append(("allocate", device.index)))
    monkeypatch.setattr("sys.excepthook", None)
    monkeypatch.setattr("cm.log.state.rank", 0)
    assert dist_util.dev() == torch.device("cuda", local)
    assert calls[0] == ("set", local)
    assert {target for _, target in calls} == {local, "cpu:gloo,cuda:nccl"}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
    assert f"GPU {visible.split(',')[local]}" in capsys.readouterr().out


def test_gpus_choose_among_the_visible(cuda, capsys):
    cuda("2,3,5")
    assert devices.choose((1,), 0, 1).index == 1
    assert devices.choose((2, 0), 1, 2).index == 0
    assert devices.choose((), 1, 2).index == 1
    assert "1 of 3 GPUs stay idle" in capsys.readouterr().out
    for gpus, ranks, message in (((3,), 1, "3 GPU"), ((), 4, "4 ranks"), ((1, 1), 2, "twice")):
        with pytest.raises(UserError, match=message):
            devices.choose(gpus, 0, ranks)


def test_one_visible_gpu_for_each_task(cuda):
    cuda("0")
    assert devices.choose((), 3, 4).index == 0
    devices.check_distinct(["a", "b"])
    for cards, message in ((["a", "a"], "only 1 GPU"), (["a", "cpu"], "Rank 1")):
        with pytest.raises(UserError, match=message):
            devices.check_distinct(cards)
