import pytest
import torch

from cm import dist_util


@pytest.fixture
def fifth_card(isolated, monkeypatch):
    """Whatever then lands on GPU 0, as it does in a new thread, is an error."""
    torch.cuda.set_device(5)
    monkeypatch.setattr(dist_util.job, "device", torch.device("cuda:5"))
