import pytest
import torch

from tests.gpu import device


@pytest.fixture(scope="package", autouse=True)
def needs_the_device():
    if device.SIMULATED and not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip(f"torch {torch.__version__} is too old to simulate a device")
