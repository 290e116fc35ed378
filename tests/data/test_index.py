import os
import shutil
import sys
from pathlib import Path

import filelock
import pytest

from hvdclip.data.formats import shards
from hvdclip.data.index import cache as index
from hvdclip.data.index import catalog
from hvdclip.errors import DataUnavailable, UserError
from tests.data.files import members_of, opened, pairs_of, write_shards, write_tar
from tests.jobs import Job, run

SAMPLE = Path(__file__).parents[1] / "samples/index-v1.index"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDCLIP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def scanned(monkeypatch):
    """The names of the shards that this process has read through."""
    names, scan = [], shards.ShardScanner.__call__

    def spy(self, file, writer):
        names.append(os.path.basename(file.path))
        return scan(self, file, writer)

    monkeypatch.setattr(shards.ShardScanner, "__call__", spy)
    return names


def test_only_a_changed_shard_is_indexed_again(tmp_path, pairs, cache, scanned, quick_retries):
    folder = write_shards(tmp_path / "data", pairs, 10)
    running = opened(folder)
    assert pairs_of(opened(folder)) == pairs and len(scanned) == 3
    write_tar(folder / "00001.tar", members_of(pairs[:2]))
    assert pairs_of(opened(folder)) == pairs[:10] + pairs[:2] + pairs[20:]
    assert scanned[3:] == ["00001.tar"]
    with pytest.raises(DataUnavailable, match=r"00001\.tar .* changed while it was in use"):
        running.read(15)


def test_a_damaged_or_emptied_cache_is_rebuilt(tmp_path, pairs, cache):
    folder = write_shards(tmp_path / "data", pairs, 10)
    opened(folder)
    for number, path in enumerate(cache.rglob("*.index")):
        path.write_bytes(path.read_bytes()[: number * 40])
    source = opened(folder)
    shutil.rmtree(cache)
    assert pairs_of(source) == pairs


def test_processes_index_large_data(tmp_path, pairs, cache, scanned, monkeypatch):
    monkeypatch.setattr(catalog, "_PARALLEL_BYTES", 1)
    monkeypatch.setattr("hvdclip.data.index.catalog.usable_cores", lambda: 2)
    folder = write_shards(tmp_path / "data", pairs, 5)
    assert pairs_of(opened(folder)) == pairs and not scanned
    (folder / "00002.tar").write_text("<html>")
    (folder / "00003.tar").touch()
    with pytest.raises(UserError, match="not a tar archive"):
        opened(folder)


OPEN = """
import pathlib, sys, time
from tests.data.files import opened, pairs_of
print("ready", flush=True)
while not pathlib.Path(sys.argv[2]).exists():
    time.sleep(0.002)
source = opened(sys.argv[1])
print(source.info.fingerprint, [pair[1] for pair in pairs_of(source)])
"""


def test_jobs_that_index_at_once_agree(tmp_path, pairs, cache):
    folder, go = write_shards(tmp_path / "data", pairs * 5, 2), tmp_path / "go"
    words = [sys.executable, "-c", OPEN, folder, go]
    with Job(*words) as a, Job(*words) as b, Job(*words) as c:
        a.wait_until(lambda: all("ready" in job.output for job in (a, b, c)))
        go.touch()
        outputs = {job.finish() for job in (a, b, c)}
    assert outputs == {f"ready\n{opened(folder).info.fingerprint} {[x[1] for x in pairs * 5]}\n"}
    assert not list(cache.rglob("*.part"))


def test_a_frozen_indexer_is_not_waited_for(tmp_path, pairs, cache, monkeypatch):
    monkeypatch.setattr(catalog, "_LOCK_SECONDS", 0.05)
    path = write_tar(tmp_path / "0.tar", members_of(pairs))
    opened(path)
    indexes = list(cache.rglob("*.index"))
    locks = [filelock.FileLock(x.with_suffix(".lock")) for x in indexes]
    for lock, stale in zip(locks, indexes, strict=True):
        lock.acquire()
        stale.unlink()
    assert pairs_of(opened(path)) == pairs


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    stored = index.load_index(SAMPLE, "stamp")
    assert stored.summary["count"] == 2
    assert stored.read(0) == (["000000", {"jpg": [512, 3], "txt": [1536, 5]}], b"")
    assert stored.read(1) == ({"embedded": True, "texts": ["café"], "row": 2}, b"\0picture")
    assert index.load_index(SAMPLE, "another stamp") is None
    newer = tmp_path / "newer.index"
    newer.write_bytes(SAMPLE.read_bytes().replace(b"index\n\x01", b"index\n\x02"))
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        index.load_index(newer, "stamp")


def test_what_a_killed_indexer_left_is_cleared_but_not_a_living_ones_file(tmp_path, pairs, cache):
    program = """
import os, sys
from hvdclip.data.formats import shards
from tests.data.files import opened
shards.ShardScanner.__call__ = lambda *_: os.kill(os.getpid(), 9)
opened(sys.argv[1])
"""
    folder = write_shards(tmp_path / "data", pairs, 24)
    run(sys.executable, "-c", program, folder, code=-9)
    (left,) = cache.rglob("*.part")
    with index.index_writer(index.index_path("another")) as writer:
        assert pairs_of(opened(folder)) == pairs and not left.exists()
        writer.finish(stamp="")
    assert index.index_path("another").exists() and not list(cache.rglob("*.part"))
