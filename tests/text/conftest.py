import pytest

from tests.text.encoders import write_encoder, write_tables


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="package")
def tables(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("tables"))
