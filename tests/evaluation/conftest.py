import pytest

import hvdclip
from tests.datasets import write_model
from tests.evaluation import labelled


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    labelled.write_data(folder)
    return folder


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    """Runs `eval` or `probe` in this process, with a cache of its own, and reads the result."""
    monkeypatch.setenv("HVDCLIP_CACHE", str(tmp_path / "cache"))

    def run(name, *words):
        output = tmp_path / "result.json"
        labelled.command(name, "--model", model, "--batch-size", 16, "--output", output, *words)
        return labelled.read_result(output)

    return run


@pytest.fixture(scope="package")
def trained(model, data, tmp_path_factory):
    """A run with checkpoints at steps 5 and 10."""
    flags = {"epochs": 2, "global_batch_size": 20, "lr": 3e-3, "warmup": 1, "report_to": "none"}
    logs = tmp_path_factory.mktemp("logs")
    return hvdclip.train(model, data / "train.csv", logs=logs, name="run", **flags).path
