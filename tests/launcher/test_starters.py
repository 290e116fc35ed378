"""Every worker command gives one result, however it is started."""

import contextlib

import numpy as np
import pytest

from hvdclip.cli.main import WORKER_COMMANDS
from tests.evaluation.labelled import command, read_result, write_data
from tests.jobs import HVDCLIP, Job, elastic_horovodrun, horovodrun, require
from tests.runs import records

STARTERS = {
    "alone": lambda: HVDCLIP,
    "launch": lambda: [*HVDCLIP, "launch", "-np", 2, "--"],
    "horovodrun": lambda: [*horovodrun(2), *HVDCLIP],
    "elastic horovodrun": lambda: [*elastic_horovodrun(2), *HVDCLIP],
    "horovodrun with MPI": lambda: [*horovodrun(2, "mpi"), *HVDCLIP],
    "mpirun": lambda: ["mpirun", "-np", 2, "--oversubscribe", *HVDCLIP],
}
# `mine` needs other data, and starts its job as `embed` does. `replay` starts as `train` does.
NAMES = [name for name in WORKER_COMMANDS if name not in ("mine", "replay")]
# Its flags, and how to read its numbers.
COMMANDS = {
    "train": (
        "--train-data test.csv --global-batch-size 10 --steps 3 --report-to none --logs {out} "
        "--name run",
        lambda out: [x["loss"] for x in records(out / "run")],
    ),
    "eval": (
        "--task retrieval --data test.csv --batch-size 8 --feature-cache-gb 0 --output {out}",
        lambda out: read_result(out)["metrics"],
    ),
    "probe": (
        "--train-data train.csv --test-data test.csv --strength 1 --batch-size 8 "
        "--feature-cache-gb 0 --output {out}",
        lambda out: read_result(out)["metrics"],
    ),
    "embed": (
        "--data test.csv --batch-size 8 --feature-cache-gb 0 --output {out}",
        lambda out: np.load(out / "features.npy"),
    ),
    "predict": (
        "--head probe --data test.csv --batch-size 8 --feature-cache-gb 0 --output {out}",
        lambda out: np.loadtxt(out, delimiter=",", skiprows=1, usecols=2),
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("starters"))
    return folder


def words_of(name, model, folder):
    flags = (x.format(out=folder / name) for x in COMMANDS[name][0].split())
    return [name, "--model", model, "--precision", "fp64", *flags]


@pytest.fixture(scope="module")
def expected(training, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data)
        for name in NAMES:
            command(*words_of(name, training.model, data))
    return {name: COMMANDS[name][1](data / name) for name in NAMES}


@pytest.mark.parametrize("starter", STARTERS)
def test_every_worker_command(training, data, expected, tmp_path, starter):
    require("horovod", *["mpirun"] * (starter == "mpirun"))
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                Job(*STARTERS[starter](), *words_of(name, training.model, tmp_path), cwd=data)
            )
            for name in NAMES
        }
        for name, job in jobs.items():
            assert "Traceback" not in job.finish()
            assert COMMANDS[name][1](tmp_path / name) == pytest.approx(expected[name], abs=1e-9)
    assert records(tmp_path / "train/run")[0]["world_size"] == (1 if starter == "alone" else 2)
