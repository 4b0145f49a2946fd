import numpy as np
import pytest
import torch


@pytest.fixture
def exact_square_root(monkeypatch):
    """torch's square root on a CPU is MKL's, which is sometimes a bit off the exactly rounded one."""
    sqrt = torch.sqrt
    monkeypatch.setattr(torch, "sqrt", lambda x: torch.from_numpy(np.sqrt(x.numpy())) if x.is_cpu else sqrt(x))
