"""Storage that goes away changes nothing in a run, whether it comes back soon or late."""

import csv
import logging
import multiprocessing
import os
import shutil
import signal
import threading
import time

import pytest

from hvdclip import outages
from hvdclip.data.index import catalog
from hvdclip.data.io import storage
from hvdclip.data.sample import BadSample
from hvdclip.elastic import environment
from hvdclip.errors import JobStop
from hvdclip.runs import checkpoints
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.trainer import Trainer
from tests.data.files import encode, members_of, noise, opened, write_files, write_shards, write_tar
from tests.evaluation.labelled import write_table
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, horovodrun, require
from tests.runs import (
    assert_one_curve,
    assert_same_run,
    last_checkpoint,
    records,
    steps_done,
    worker_pids,
)


class Outage(logging.Handler):
    """Takes `path` away at chosen steps. With `brief`, it is back once the job has waited."""

    def __init__(self, path, leaves=None):
        super().__init__()
        self.path, self.leaves, self.aside = path, leaves, path.with_name(".away")
        self.brief, self._timer = True, None
        self._waits = multiprocessing.RawValue("i")  # It may be a loader process that waits.

    @property
    def waits(self):
        return self._waits.value

    def begin(self):
        if self._timer is not None:
            self._timer.join()
        self._timer = None
        self.path.rename(self.aside)
        if self.leaves:
            self.leaves(self.path)

    def end(self):
        self.aside.replace(self.path)

    def emit(self, record):
        if self.brief and self._timer is None and self.aside.exists():
            self._waits.value += 1
            self._timer = threading.Timer(0.2, self.end)
            self._timer.start()


@pytest.fixture
def strike(monkeypatch):
    """`strike(outage, steps)` begins it before each of these steps."""
    log, step, due = logging.getLogger(outages.__name__), Trainer._step, {}
    monkeypatch.setattr(outages, "_SECONDS_BEFORE_WARNING", 0)
    monkeypatch.setattr(log, "handlers", [])

    def step_after_fault(self, *arguments):
        due.pop(self.state.cursor.step + 1, lambda: None)()
        return step(self, *arguments)

    def plan(outage, steps):
        log.addHandler(outage)
        due.update(dict.fromkeys(steps, outage.begin))

    monkeypatch.setattr(Trainer, "_step", step_after_fault)
    return plan


def pairs_of(training):
    rows = list(csv.reader(training.data.read_text().splitlines()))[1:]
    return [((training.data.parent / name).read_bytes(), caption) for name, caption in rows]


def table_over_folders(training, folder):
    """The usual pairs. No sample of `part2` enters the fingerprint."""
    pairs = pairs_of(training)
    names = [f"part{2 if n in (1, 2, 4, 5) else n % 2}/{n}.png" for n in range(len(pairs))]
    write_files(folder / "images", {x: pair[0] for x, pair in zip(names, pairs, strict=True)})
    rows = [(f"images/{x}", pair[1]) for x, pair in zip(names, pairs, strict=True)]
    return write_table(folder / "pairs.csv", [("filepath", "title"), *rows])


def lay_out(kind, training, folder):
    """The data, and an outage of it."""
    if kind in ("a shard", "a shard of other content"):
        write_shards(folder, pairs := pairs_of(training), 100)
        size = (folder / "00001.tar").stat().st_size

        def same_size(path):
            content = bytearray((folder / ".away").read_bytes())
            content[content.index(pairs[100][1].encode())] ^= 1
            assert path.write_bytes(content) == size

        return folder, Outage(folder / "00001.tar", None if kind == "a shard" else same_size)
    if kind == "loose files":
        for n, (picture, caption) in enumerate(pairs_of(training)):
            write_files(folder, {f"{n:03}.png": picture, f"{n:03}.txt": caption})
        return folder, Outage(folder, os.mkdir)
    table = table_over_folders(training, folder)

    def forget_the_index(_):
        shutil.rmtree(folder.parent / "cache", ignore_errors=True)
        catalog._open_part.cache_clear()

    return table, {
        "the image folder": Outage(folder / "images"),
        "an empty mount point": Outage(folder, os.mkdir),
        "one folder of several": Outage(folder / "images/part2"),
        "one file": Outage(folder / "images/part2/4.png"),
        "the table": Outage(table, forget_the_index),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "the image folder",
        "an empty mount point",
        "one folder of several",
        "one file",
        "the table",
        "loose files",
        "a shard",
        "a shard of other content",
    ],
)
def test_data_that_is_away(training, tmp_path, monkeypatch, strike, kind):
    monkeypatch.setenv("HVDCLIP_CACHE", str(tmp_path / "cache"))
    (data, outage), folder = lay_out(kind, training, tmp_path / "data"), tmp_path / "run"
    # The index that a loader process has open cannot be taken from it.
    flags = "--train-data", data, "--workers", 0 if kind == "the table" else 1
    strike(outage, [1])
    training.here(folder, *flags, "--stop-at-step", 10)
    assert outage.waits == 1

    outage.brief = False
    strike(outage, [12])
    with monkeypatch.context() as patch:
        patch.setenv(outages.TIMEOUT_VARIABLE, "0")
        with pytest.raises(JobStop, match=r"could not read .* is saved") as stop:
            training.here(folder, *flags)
        saved = steps_done(folder)
        assert stop.value.exit_code == 3 and last_checkpoint(folder).name == f"step_{saved:08d}"
        with pytest.raises(JobStop) as stop:  # Given again too soon.
            training.here(folder, *flags)
        assert stop.value.exit_code == (2 if kind == "a shard of other content" else 3)
        assert steps_done(folder) == saved
    outage.end()

    outage.brief = True
    strike(outage, [22])
    training.here(folder, *flags)
    assert outage.waits == 2 and not records(folder, "events", "bad_sample")
    assert not any(x["steps_redone"] for x in records(folder, "events", "resumed"))
    assert_same_run(folder, training.reference())


def test_a_shard_may_be_touched_or_copied_but_not_rewritten(training, tmp_path, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0")
    pairs = [(picture, "one") for picture, _ in pairs_of(training)[:3]]
    source, shard = opened(write_shards(tmp_path, pairs, 3)), tmp_path / "00000.tar"
    first, size = source.read(1), shard.stat().st_size
    os.utime(shard, (1, 1))
    assert source.read(1) == first
    os.replace(shutil.copy(shard, tmp_path / "copy"), shard)
    assert source.read(1) == first
    write_tar(shard, members_of([(picture, "two") for picture, _ in pairs]))
    assert shard.stat().st_size == size
    with pytest.raises(JobStop, match="changed while it was in use"):
        source.read(1)


def test_a_shard_that_was_swapped_is_not_read_in_place_of_its_original(
    training, tmp_path, monkeypatch
):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0")
    pairs = [(picture, "one") for picture, _ in pairs_of(training)[:3]]
    source, shard = opened(write_shards(tmp_path, pairs, 3)), tmp_path / "00000.tar"
    original = shard.rename(tmp_path / "original")
    write_tar(shard, members_of([(picture, "two") for picture, _ in pairs]))
    storage._descriptor.cache_clear()
    with pytest.raises(JobStop, match="changed while it was in use"):
        source.read(1)
    original.replace(shard)
    assert source.read(1).texts == ("one",)


def test_a_tables_frame_folders(tmp_path, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0")
    write_files(tmp_path, {f"{x}/{n}.jpg": encode(noise(n)) for x in "abc" for n in range(2)})
    (tmp_path / "c/2.jpg").symlink_to("nowhere")
    (tmp_path / "d").mkdir()
    rows = [("video", "caption"), *((x, "a film") for x in "abcd")]
    source = opened(write_table(tmp_path / "videos.csv", rows), modality="video")
    for index, missing in [(2, "c/2.jpg"), (3, r"d/\*.jpg")]:
        with pytest.raises(BadSample, match=f"there is no file .*{missing}"):
            source.read(index)
    Outage(tmp_path / "b", os.mkdir).begin()
    with pytest.raises(JobStop, match=r"could not read .* it has no frames"):
        source.read(1)
    assert len(source.read(0).content) == 2


def test_files_that_really_are_missing_stay_bad_samples(training, tmp_path, monkeypatch):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0")
    table, images = table_over_folders(training, tmp_path / "data"), tmp_path / "data/images"
    shutil.rmtree(images / "part2")
    (images / "part0/6.png").unlink()
    (images / "part0/6.png").symlink_to("nowhere")
    folder, flags = tmp_path / "run", ("--train-data", table)

    def bad():
        return {x["id"] for x in records(folder, "events", "bad_sample")}

    training.here(folder, *flags, "--stop-at-step", 12)
    assert bad() == {1, 2, 4, 5, 6}
    (images / "part0/8.png").unlink()
    with pytest.raises(JobStop, match=r"1 file\(s\) .* have gone .* --allow-missing-files"):
        training.here(folder, *flags)
    with monkeypatch.context() as patch, pytest.raises(JobStop, match="have gone"):
        patch.setenv(environment.FURTHEST_STEP, "12")  # As for a worker that replaces another.
        training.here(folder, *flags, "--allow-missing-files")
    training.here(folder, *flags, "--allow-missing-files", "--stop-at-step", 14)
    training.here(folder, *flags)
    assert bad() == {1, 2, 4, 5, 6, 8}


@pytest.mark.parametrize("leaves", [None, os.mkdir])
def test_a_run_folder_that_is_away(training, tmp_path, monkeypatch, strike, leaves):
    (logs := tmp_path / "logs").mkdir()
    folder, outage, flags = logs / "run", Outage(logs, leaves), ("--save-every-steps", 4)
    strike(outage, [2, 13, 21])  # The last two meet a checkpoint that is being written.
    training.here(folder, *flags, "--stop-at-step", 24)
    assert outage.waits == 3
    outage.brief = False
    strike(outage, [26])
    with monkeypatch.context() as patch, pytest.raises(JobStop, match="cannot write") as stop:
        patch.setenv(outages.TIMEOUT_VARIABLE, "0")
        training.here(folder, *flags)
    assert stop.value.exit_code == 3 and not folder.exists()
    outage.end()
    monkeypatch.setattr("hvdclip.runs.lease._alive_here", lambda _: False)  # It was this process.
    assert_same_run(training.here(folder, *flags), training.reference())
    assert_one_curve(folder)


@pytest.mark.parametrize("moment", ["take_lease", "newest_intact", "verify", "read_state"])
def test_a_run_folder_that_is_away_while_a_job_opens_it(
    training, tmp_path, monkeypatch, strike, moment
):
    (logs := tmp_path / "logs").mkdir()
    folder, outage = logs / "run", Outage(logs, os.mkdir)
    training.here(folder, "--save-every-steps", 2, "--stop-at-step", 4)
    strike(outage, [])
    owner, name = RunDirectory if moment == "take_lease" else checkpoints, moment
    original, struck = getattr(owner, name), []

    def in_an_outage(*arguments, **options):
        if struck or options.get("weights_only"):
            return original(*arguments, **options)
        struck.append(outage.begin())
        try:
            return original(*arguments, **options)
        finally:
            if moment == "verify":  # So short that only this one checkpoint seems to be damaged.
                outage.end()

    monkeypatch.setattr(owner, name, in_an_outage)
    training.here(folder)
    assert struck and not list(folder.glob("checkpoints/*.damaged"))
    assert [(x["step"], x["steps_redone"]) for x in records(folder, "events", "resumed")] == [
        (4, 0)
    ]
    assert_same_run(folder, training.reference())


def test_an_outage_of_the_validation_data_saves_too(training, tmp_path, monkeypatch, strike):
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0")
    table, outage = lay_out("one folder of several", training, tmp_path / "data")
    folder, outage.brief = tmp_path / "run", False
    flags = "--val-data", table, "--eval-by-steps", "--val-frequency", 20
    strike(outage, [3])
    with pytest.raises(JobStop, match="Step 20 is saved"):
        training.here(folder, *flags)
    with pytest.raises(JobStop, match=r"4 file\(s\) .* have gone") as stop:  # Given again too soon.
        training.here(folder, *flags)
    assert stop.value.exit_code == 3
    outage.end()
    assert_same_run(training.here(folder, *flags), training.reference())
    found = [(x["step"], x["details"]["samples"]) for x in records(folder, "results")]
    assert found == [(0, 230), (20, 230), (30, 230)]


def test_outages_in_jobs(training, tmp_path):
    """One worker alone loses its storage, then all do, and then a signal comes while they wait."""
    require("horovod")
    table, outage = lay_out("one folder of several", training, tmp_path / "data")
    folder, gates = tmp_path / "run", [tmp_path / "gate1", tmp_path / "gate2"]
    faults = Faults(
        tmp_path / "faults",
        fault("update", "lose_the_storage", rank=0, step=2),
        fault("update", gates[0], rank=0, step=10),
        fault("update", gates[1], rank=0, step=21),
        full_size=2,
        full_until=10,
    )
    words, env = training.words(folder, "--train-data", table), faults.env
    launch = [*HVDCLIP, "launch", "-np", 2, "--"]
    with Job(*launch, *words, env=env | {outages.TIMEOUT_VARIABLE: 1}) as job:
        job.wait_until(lambda: faults.fired(1))
        outage.begin()
        gates[0].touch()
        output = job.finish(3)
    assert "leaves, as others can go on" in output and "Traceback" not in output
    assert output.count(f"Step {steps_done(folder)} is saved") == 1
    outage.end()
    with Job(*horovodrun(2), *HVDCLIP, *words, env=env | {outages.TIMEOUT_VARIABLE: 200}) as job:
        job.wait_until(lambda: faults.fired(2))
        outage.begin()
        gates[1].touch()
        job.wait_until(lambda: "waiting up to 200 s" in job.output)
        os.kill(records(folder, "events", "workers")[-1]["workers"][0]["pid"], signal.SIGTERM)
        os.kill(records(folder, "events", "workers")[-1]["workers"][1]["pid"], signal.SIGTERM)
        assert "stopped by a signal" in job.finish(1)
    outage.end()
    training.here(folder, "--train-data", table)
    assert [x["steps_redone"] for x in records(folder, "events", "resumed")] == [0, 0]
    assert_same_run(folder, training.reference())


def test_a_replacement_waits_for_the_run_folder(training, tmp_path):
    require("horovod")
    (logs := tmp_path / "logs").mkdir()
    folder, outage = logs / "run", Outage(logs, os.mkdir)
    faults = Faults(tmp_path / "faults", fault("update", tmp_path / "gate", rank=0, step=6))
    launch = [*HVDCLIP, "launch", "-np", 1, "--heartbeat-timeout", 3, "--"]
    with Job(*launch, *training.words(folder, "--save-every-steps", 2), env=faults.env) as job:
        job.wait_until(lambda: faults.fired(0))
        time.sleep(3)  # Five heartbeats, of which any tells the launcher that the run has begun.
        (pid,) = worker_pids(folder)
        outage.begin()
        os.kill(pid, signal.SIGKILL)
        job.wait_until(lambda: "waiting up to" in job.output.partition("SIGKILL")[2])
        outage.end()
        job.finish()
    assert len(records(folder, "events", "resumed")) == 1
    assert_same_run(folder, training.reference())
