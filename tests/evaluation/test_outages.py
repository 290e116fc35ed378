"""eval, probe and embed wait for files that are away, and refuse to judge by too few."""

import shutil
import threading

import numpy as np
import pytest

from hvdclip.errors import JobStop
from hvdclip.evaluation import results
from hvdclip.evaluation.features import embedding
from hvdclip.evaluation.features.encoder import Encoder
from tests.evaluation.labelled import command, read_result
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, require

COMMANDS = {
    "eval": "--task zeroshot --data test.csv --templates templates.txt",
    "probe": "--train-data train.csv --test-data test.csv --strength 1",
    "embed": "--data test.csv",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_files_that_are_away_or_missing(model, data, tmp_path, monkeypatch, name):
    monkeypatch.chdir(work := shutil.copytree(data, tmp_path / "data"))
    here, away, output = work / "pictures/test/red", work / "away", tmp_path / "out"

    def result(*more):
        flags = ["--model", model, "--batch-size", 8, "--feature-cache-gb", 0, "--output", output]
        command(name, *COMMANDS[name].split(), *flags, *more)
        if name == "embed":
            return np.load(output / "features.npy").tolist()
        return read_result(output)["samples"], read_result(output)["metrics"]

    whole, open_loader, timers = result(), Encoder.open_loader, []

    def open_in_an_outage(*arguments):
        if here.exists():
            here.rename(away)
            timers.append(threading.Timer(0.5, away.rename, [here]))
            timers[-1].start()
        return open_loader(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "open_loader", open_in_an_outage)
        assert result() == whole and timers
        patch.setattr(threading.Timer, "start", lambda _: None)
        patch.setenv("HVDCLIP_STORAGE_TIMEOUT", "0")
        with pytest.raises(JobStop, match=r"could not read .*red/") as stop:
            result()
    assert stop.value.exit_code == 3
    with pytest.raises(JobStop, match="9 of 53 samples are bad, over --max-bad-fraction") as stop:
        result()
    assert stop.value.exit_code == 2
    assert result("--max-bad-fraction", 0.2) != whole


@pytest.mark.parametrize("moment", ["add", "finish", "write_json"])
def test_an_output_that_is_away(model, data, tmp_path, monkeypatch, moment):
    (mount := tmp_path / "mount").mkdir()
    output, away = mount / "deep/out", tmp_path / "away"
    owner = results if moment == "write_json" else embedding._Writer
    original, back = getattr(owner, moment), threading.Timer(0.3, away.replace, [mount])

    def in_an_outage(*arguments):
        mount.rename(away)
        mount.mkdir()
        back.start()
        return original(*arguments)

    monkeypatch.setattr(owner, moment, in_an_outage)
    command("embed", "--model", model, "--data", data / "test.csv", "--output", output)
    back.join()
    assert len(np.load(output / "features.npy")) == 53
    assert read_result(output / "embedding.json")["samples"] == 53


def test_a_worker_that_opens_the_data_during_an_outage_is_replaced(model, data, tmp_path):
    require("horovod")
    work = shutil.copytree(data, tmp_path / "data")
    here, away, gates = work / "pictures/test/red", work / "away", [tmp_path / x for x in "ab"]
    faults = Faults(
        tmp_path / "faults",
        fault("start", gates[0], rank=0),
        fault("hvdclip.evaluation.features.encoder:Encoder.open", gates[1], rank=1),
        fault("start", 0, rank=1),
        without=["hvdclip.training.file_counts:write_text"],  # As if each had a cache of its own.
    )
    words = ["embed", "--model", model, "--data", work / "test.csv", "--max-bad-fraction", 1]
    launch = [*HVDCLIP, "launch", "-np", 2, "--"]
    with Job(*launch, *words, "--output", tmp_path / "out", env=faults.env) as job:
        job.wait_until(lambda: faults.fired(0))
        here.rename(away)
        gates[1].touch()
        job.wait_until(lambda: faults.fired(2))
        gates[0].touch()
        job.wait_until(lambda: "9 file(s) of the data are missing for some" in job.output)
        away.rename(here)
        job.finish()
    assert len(np.load(tmp_path / "out/features.npy")) == 53


def test_the_only_workers_replacement_waits_for_a_class_folder(model, data, tmp_path):
    require("horovod")
    pictures = shutil.copytree(data / "pictures/test", tmp_path / "pictures")
    faults = Faults(tmp_path / "faults", fault("start", tmp_path / "gate"), fault("init"))
    words = ["embed", "--model", model, "--data", pictures, "--output", tmp_path / "out"]
    with Job(*HVDCLIP, "launch", "-np", 1, "--", *words, env=faults.env) as job:
        job.wait_until(lambda: faults.fired(0))
        away = (pictures / "red").rename(tmp_path / "away")
        (tmp_path / "gate").touch()
        job.wait_until(lambda: "9 file(s)" in job.output)
        away.rename(pictures / "red")
        job.finish()
    assert not faults.unfired() and len(np.load(tmp_path / "out/features.npy")) == 53
