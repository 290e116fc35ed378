import pytest

from tests.gpu import device


@pytest.fixture(scope="package", autouse=True)
def needs_the_device():
    if device.SIMULATED:
        device.require_cuda_without_a_driver()
