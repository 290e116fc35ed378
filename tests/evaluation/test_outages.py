"""eval, probe and embed wait for files that are away, and refuse to judge by too few."""

import shutil
import threading

import numpy as np
import pytest

from hvdclip.errors import JobStop
from hvdclip.evaluation.encoder import Encoder
from tests.evaluation.labelled import command, read_result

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
