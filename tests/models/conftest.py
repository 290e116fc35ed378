import functools

import pytest

from tests.models.folders import write_folder, write_sounds


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Each kind's folder is written once. A test that changes one copies it first."""
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda kind: write_folder(root / kind, kind))


@pytest.fixture(scope="session")
def sounds(tmp_path_factory):
    return write_sounds(tmp_path_factory.mktemp("sounds"))
