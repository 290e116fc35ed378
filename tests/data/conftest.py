import pytest

from tests.data.files import make_pairs


@pytest.fixture(scope="session")
def pairs():
    return make_pairs(24)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setenv("HVDCLIP_STORAGE_TIMEOUT", "0")
