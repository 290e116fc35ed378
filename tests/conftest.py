import gc
import os
import signal

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HVDCLIP_STORAGE_TIMEOUT"] = "10"
# On a loaded machine some workers really are slow, which only the tests of that may notice.
os.environ["HVDCLIP_SLOW_SECONDS"] = "1e6"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every worker compiles hvdclip anew.
if os.environ.get("TEST_DEVICE") != "cuda":  # The others start more workers than there are GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
# Or its examples would take constants from whichever modules earlier tests have imported.
providers.is_local_module_file = lambda _: False
# A shell's background jobs ignore Ctrl-C, and every job that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Indexes and features made by the tests stay out of the user's cache."""
    os.environ["HVDCLIP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """With all that the tests import, each full collection would take most of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    from tests.runs import Training

    return Training(tmp_path_factory.mktemp("training"))
