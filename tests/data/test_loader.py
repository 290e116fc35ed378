import concurrent.futures
import contextlib
import errno
import multiprocessing
import operator
import os
import signal
import subprocess
import sys
from concurrent.futures import Future

import numpy as np
import psutil
import pytest

from hvdclip.data.forks.pool import ForkPool
from hvdclip.data.io import storage
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.modalities.text import TextTransform
from hvdclip.errors import DataUnavailable
from tests.data.files import Counting, opened, write_shards, write_table
from tests.data.test_shared_batches import eventually
from tests.jobs import Job, run

PREPARE = ImageTransform((16, 16))


def load(source, ids, prepare=PREPARE, hard_negatives=None, **key):
    return (
        Loader(source, prepare, workers=0, hard_negatives=hard_negatives)
        .submit(ids, **key)
        .result()
    )


def test_rows_are_the_same_with_any_loaders(tmp_path, pairs):
    broken = [*pairs[:5], (pairs[5][0][:700], "half"), *pairs[6:]]
    source, ids = opened(write_shards(tmp_path, broken, 10)), np.arange(23, 2, -2)
    expected = load(source, ids, seed=1, epoch=2)
    assert expected.ids == [x for x in ids if x != 5]
    assert [(x.id, x.file, x.row) for x in expected.bad] == [(5, f"{tmp_path}/00000.tar", "000005")]
    assert [(x.content, x.texts) for x in expected.samples] == [
        (b"", (pairs[x][1],)) for x in expected.ids
    ]
    for workers in (1, 3):
        with Loader(source, PREPARE, workers=workers) as loader:
            rows = loader.submit(ids, seed=1, epoch=2).result()
            assert (rows.ids, rows.samples, rows.bad) == (
                expected.ids,
                expected.samples,
                expected.bad,
            )
            assert np.array_equal(rows.inputs, expected.inputs)
            assert loader.submit([]).result().ids == []


def test_crops_and_captions_follow_seed_epoch_and_id_alone(tmp_path, pairs):
    source = opened(write_shards(tmp_path, pairs, 24))
    crops = load(source, range(8), seed=0, epoch=0).inputs
    assert np.array_equal(crops[5], load(source, [5], seed=0, epoch=0).inputs[0])
    for key in [{"seed": 1, "epoch": 0}, {"seed": 0, "epoch": 1}, {}]:
        assert not np.array_equal(crops, load(source, range(8), **key).inputs)
    drawn = {
        load(Counting(9), [4], TextTransform(), seed=0, epoch=x).samples[0].texts for x in range(30)
    }
    assert drawn == {("a",), ("b",), ("c",)}
    assert load(Counting(9), [4], TextTransform()).samples[0].texts == ("a", "b", "c")


def test_hard_negatives_are_cut_or_refilled_from_themselves():
    def negatives(count, **key):
        rows = load(Counting(4), range(4), TextTransform(), count, **key)
        return ["".join(sample.negatives) for sample in rows.samples]

    assert negatives(None, seed=0, epoch=0) == ["", "x", "xy", "xyz"]
    assert negatives(2, seed=0, epoch=0) == ["", "xx", "xy", "xy"]
    assert negatives(0) == [""] * 4 and negatives(4) == ["", "xxxx", "xyxy", "xyzx"]
    assert {negatives(4, seed=0, epoch=x)[2] for x in range(40)} == {"xyxx", "xyxy", "xyyx", "xyyy"}


def test_a_passing_io_error_is_retried_and_a_lasting_one_raised(
    tmp_path, pairs, monkeypatch, quick_retries
):
    source, read, failures = opened(write_shards(tmp_path, pairs, 24)), storage.Descriptor.read, [3]

    def flaky(self, offset, size):
        if size > 500 and failures[0]:
            failures[0] -= 1
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(self, offset, size)

    monkeypatch.setattr(storage.Descriptor, "read", flaky)
    assert load(source, [0, 1]).ids == [0, 1] and failures == [0]
    failures[0] = 1000
    with (
        Loader(source, PREPARE, workers=2) as loader,
        pytest.raises(DataUnavailable, match="Stale"),
    ):
        loader.submit(range(4)).result()


def test_storage_that_has_gone_is_not_a_bad_sample(tmp_path, pairs, quick_retries):
    source = opened(write_table(tmp_path / "mount", pairs))
    (tmp_path / "mount").rename(tmp_path / "elsewhere")
    loader = Loader(source, PREPARE, workers=1)
    with loader, pytest.raises(DataUnavailable, match=r"0\.jpg .* No such file"):
        loader.submit([0]).result()


def test_cancelled_work_is_dropped_and_close_does_not_wait():
    entered, gate = multiprocessing.Semaphore(0), multiprocessing.Semaphore(0)
    reads = multiprocessing.RawArray("i", 9)

    class Slow(Counting):
        def read(self, index):
            reads[index] += 1
            entered.release()
            gate.acquire(timeout=0.01 if index < 5 else 30)
            return super().read(index)

    loader = Loader(Slow(9), TextTransform(), workers=1)
    dropped = [loader.submit([0] * 3000), loader.submit([1]), loader.submit([2])]
    assert entered.acquire(timeout=30)
    assert all(future.cancel() for future in reversed(dropped))
    assert not concurrent.futures.wait(dropped, timeout=30).not_done
    assert loader.submit([3]).result().inputs == ["3"]
    assert 0 < reads[0] < 3000 and reads[1:4] == [0, 0, 1]
    stuck = loader.submit([5])
    while not reads[5]:
        assert entered.acquire(timeout=30)
    loader.close()
    assert stuck.cancelled()


WORKER = """
import signal, sys, time
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.text import TextTransform
from tests.data.files import Counting
def go_on(*_):
    print("then", loader.submit([2, 3]).result().inputs, flush=True)
signal.signal(signal.SIGTERM, go_on)
loader = Loader(Counting(9), TextTransform(), workers=2)
print("first", loader.submit([0, 1]).result().inputs, flush=True)
time.sleep(60)
"""


def test_processes_ignore_signals_and_die_with_their_worker():
    with Job(sys.executable, "-c", WORKER, timeout=60) as job:
        job.wait_until(lambda: "first" in job.output)
        children = psutil.Process(job.process.pid).children()
        assert len(children) == 2
        for child in children:
            child.send_signal(signal.SIGINT)
            child.terminate()
        os.killpg(job.process.pid, signal.SIGTERM)
        job.wait_until(lambda: "then ['2', '3']" in job.output)
        job.process.kill()
        alive = psutil.wait_procs(children, timeout=3)[1]
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_a_loader_that_is_never_closed_does_not_hold_up_the_exit():
    assert "first" in run(sys.executable, "-c", WORKER.replace("time.sleep(60)", ""), timeout=60)


def test_a_killed_process_is_an_error_and_no_hang():
    before = set(psutil.Process().children())
    with Loader(Counting(9), TextTransform(), workers=1) as loader:
        loader.submit([0]).result()
        (child,) = set(psutil.Process().children()) - before
        child.suspend()
        pending = [loader.submit([index]) for index in range(4)]
        child.kill()
        for future in [*pending, loader.submit([0])]:
            with pytest.raises(ChildProcessError, match="code -9"):
                future.result(timeout=30)


def test_a_loader_amid_a_long_call_ends_with_its_killed_worker(tmp_path):
    program = """
import os, pathlib, sys, time
from hvdclip.data.forks.pool import ForkPool
def hold_the_gil(file):
    file.write_text(str(os.getpid()))
    sum(range(10**10))
file = pathlib.Path(sys.argv[1])
pool = ForkPool(file, 1)
pool.submit(hold_the_gil, finish=id)
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program, file := tmp_path / "pid"]) as worker:
        eventually(lambda: file.exists() and file.read_text())
        loader = psutil.Process(int(file.read_text()))
        worker.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: loader.status() == psutil.STATUS_ZOMBIE)


def test_what_a_call_needs_is_fetched_only_shortly_before_its_turn():
    started = []

    def needs():
        started.append(Future())
        return started[-1:]

    with contextlib.closing(ForkPool(1, 2)) as pool:
        sums = [pool.submit(operator.add, finish=lambda x: x.value, needs=needs) for _ in range(9)]
        for number, future in enumerate(sums):
            eventually(lambda done=number: len(started) == min(done + 2, 9))
            started[number].set_result(number)
            assert future.result(timeout=30) == number + 1


def test_the_data_package_needs_no_torch():
    modules = "import hvdclip.data.opening, hvdclip.data.sampler, hvdclip.data.check.summary"
    run(sys.executable, "-c", f"{modules}, sys; assert 'torch' not in sys.modules")
