import pytest

from tests.evaluation.labelled import command
from tests.multitask.corpus import write_coca, write_corpus


@pytest.fixture(scope="package")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="package")
def train(corpus, tmp_path_factory):
    """The words of a run of the tiny CoCa."""
    model = write_coca(tmp_path_factory.mktemp("coca"))

    def words(run, *more):
        flags = ["--model", model, "--train-data", corpus / "stills.csv", "--precision", "fp64"]
        flags += ["--global-batch-size", 10, "--steps", 5, "--lr", 0.02, "--warmup", 1]
        flags += ["--save-frequency", 0, "--report-to", "none"]
        return ["train", *flags, "--logs", run.parent, "--name", run.name, *more]

    return words


@pytest.fixture(scope="package")
def coca(train, tmp_path_factory):
    """Trained just enough to write captions that end, and that differ."""
    run = tmp_path_factory.mktemp("trained") / "run"
    command(*train(run, "--steps", 60, "--precision", "fp32", "--lr-scheduler", "const"))
    return run
