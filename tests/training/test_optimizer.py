import pytest
import torch

from cm.checkpoints import power_ema
from cm.planning.options import Optimization
from cm.training.ema import Averages
from cm.training.optimizer import Optimizer


def stepped(optimizer, param, grads):
    for count, grad in enumerate(grads, 1):
        param.grad = grad.clone()
        if isinstance(optimizer, Optimizer):
            optimizer.step(0.01, count, (~grad.isfinite().all()).float())
        else:
            optimizer.step()
    return param.detach()


@pytest.mark.parametrize(
    "kind, stock", [("adamw", torch.optim.AdamW), ("radam", torch.optim.RAdam)]
)
def test_adam_variants_are_torchs(kind, stock):
    grads, (a, b) = torch.randn(20, 5), (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    ours = stepped(Optimizer([a], Optimization(kind, weight_decay=0.1)), a, grads)
    torch.testing.assert_close(ours, stepped(stock([b], 0.01, weight_decay=0.1), b, grads))


def muon(param):
    return Optimizer([param], Optimization("muon", weight_decay=0.1), {param})


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_is_torchs(shape):
    grads, (a, b) = (
        torch.randn(5, *shape),
        (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2)),
    )
    stock = torch.optim.Muon([b], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    ours, theirs = stepped(muon(a), a, grads), stepped(stock, b, grads)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # torch's iterates in bf16


@pytest.mark.parametrize("make", [muon, lambda p: Optimizer([p], Optimization(weight_decay=0.1))])
def test_a_non_finite_step_leaves_no_trace(make):
    grads, (a, b) = (
        torch.randn(3, 16, 16),
        (torch.nn.Parameter(torch.ones(16, 16)) for _ in range(2)),
    )
    poisoned = [grads[0], grads[0] / 0, grads[1], grads[1] * torch.nan, grads[2]]
    assert torch.equal(stepped(make(a), a, poisoned), stepped(make(b), b, grads))


def test_averages_follow_their_closed_forms():
    net = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    net.weight.zero_()
    averages = Averages(net, ["0.5", "power0.1"], host=False)
    for count in range(1, 1001):
        net.weight.fill_(count / 1000)
        averages.update(count)
    found, gamma = averages.gathered(), power_ema.exponent(0.1)
    assert float(found["0.5"]["weight"]) == pytest.approx(0.999)
    assert float(found["power0.1"]["weight"]) == pytest.approx((gamma + 1) / (gamma + 2), abs=1e-3)
    with averages.applied():
        assert float(net.weight) == pytest.approx(0.999)
    assert float(net.weight) == 1
