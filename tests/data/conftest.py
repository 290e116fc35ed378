import pytest

from hvdclip.data import retries
from tests.data.files import make_pairs


@pytest.fixture(scope="session")
def pairs():
    return make_pairs(24)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0,) * 6)
