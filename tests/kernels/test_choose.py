import sys

import pytest
import torch

from aquaserve.kernels.choose import choose_backend
from aquaserve.system.errors import UserError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would be chosen")


def test_a_cpu_gets_the_tuned_kernels():
    assert choose_backend().description.startswith("C++")


def test_without_the_tuned_kernels_it_runs_but_never_silently(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "aquaserve.kernels.cpu.backend", None)
    assert "slow" in choose_backend().description
    assert "many times slower" in caplog.text
    with pytest.raises(UserError, match="compiler"):
        choose_backend("cpu")
