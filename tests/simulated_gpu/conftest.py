import os

import pytest

from fleetx.ops import gpu
from fleetx.ops.gpu import self_check


@pytest.fixture(scope="session", autouse=True)
def has_the_device():
    assert "SIMULATED_GPU" in os.environ, "run these tests with `make test-simulated-gpu`"


@pytest.fixture
def device(monkeypatch):
    """A GPU that has not checked itself yet. A test may change its `card`."""
    import paddle

    from tests.simulated_gpu import cuda_build

    def forget():
        for cached in (gpu.capability, self_check.check_model_ops, self_check.check_optimizer_ops):
            cached.cache_clear()
        cuda_build.fused_ops.calls.clear()

    monkeypatch.setattr(cuda_build.card, "capability", cuda_build.card.capability)
    monkeypatch.setattr(gpu, "replaced", set())
    monkeypatch.setattr(self_check, "_LENGTH", 128)  # the real length takes a CPU seconds
    paddle.device.set_device("gpu")
    forget()
    yield cuda_build
    forget()
