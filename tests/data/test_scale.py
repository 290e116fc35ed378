"""Data of many shards, opened by many workers, and credentials that come late."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hvdclip.data.formats.finding import find_files
from hvdclip.data.index import many_files
from hvdclip.data.io import remote
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.io.storage import LocalStorage
from hvdclip.errors import DataUnavailable, UserError
from tests.data.files import opened, pairs_of, write_shards
from tests.data.servers import serve_s3
from tests.jobs import run

SHARDS = "{00000..00119}.tar"


def test_workers_that_start_together_share_a_look_at_the_shards(tmp_path, pairs, monkeypatch):
    write_shards(tmp_path, pairs * 5, 1)
    looks, arrivals, lock = [], threading.Barrier(8), many_files.lock

    class Counting(LocalStorage):
        def stat(self, path):
            looks.append(path)
            return super().stat(path)

    def lock_together(*arguments):
        arrivals.wait(30)
        return lock(*arguments)

    monkeypatch.setattr(many_files, "lock", lock_together)
    with ThreadPoolExecutor(8) as workers:
        spec = f"{tmp_path}/{SHARDS}"
        found = list(workers.map(lambda _: find_files(Counting(), spec, None, None), range(8)))
    assert found == [[LocalStorage().stat(str(x)) for x in sorted(tmp_path.glob("*.tar"))]] * 8
    assert looks.count(f"{tmp_path}/00007.tar") == 1


def test_one_shard_of_many_that_changes_or_goes_is_noticed(tmp_path, pairs):
    write_shards(tmp_path, pairs * 5, 1)
    before = opened(spec := f"{tmp_path}/{SHARDS}").info.fingerprint
    shutil.copyfile(tmp_path / "00008.tar", tmp_path / "00007.tar")  # The folder keeps its time.
    assert opened(spec).info.fingerprint != before
    (tmp_path / "00007.tar").unlink()
    with pytest.raises(UserError, match=r"no file or folder .*00007\.tar"):
        opened(spec)


def test_an_object_store_is_listed_and_not_asked_for_each_shard(tmp_path):
    for n in range(120):
        (tmp_path / f"{n:05}.tar").write_bytes(bytes(n + 1))
    with serve_s3(tmp_path) as server:
        storage, spec = storage_for(server.url, 10), f"{server.url}/{SHARDS}"
        server.fired.clear()
        files = find_files(storage, spec, None, None)
        assert server.fired.total() == 10 and [x.size for x in files] == list(range(1, 121))
        store = remote._filesystem("s3", 10)
        store.pipe("data/00007.tar", b"8 others")
        assert set(find_files(storage, spec, None, None)) - set(files) == {
            storage.stat(files[7].path)
        }
        store.rm_file("data/00007.tar")
        with pytest.raises(UserError, match=r"no file or folder .*00007\.tar"):
            find_files(storage, spec, None, None)


def test_hundreds_of_shards_stay_open_past_the_soft_limit(tmp_path, pairs):
    write_shards(tmp_path, pairs * 13, 1)
    program = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 2048))
from tests.data.files import opened, pairs_of
dataset, opens = opened({str(tmp_path)!r}), []
first = pairs_of(dataset)
sys.addaudithook(lambda event, arguments: event == "open" and opens.append(arguments))
print(len(first), pairs_of(dataset) == first, len(opens))
"""
    assert run(sys.executable, "-c", program, fresh=True).split() == ["312", "True", "0"]


def test_credentials_are_waited_for(tmp_path, pairs, monkeypatch):
    write_shards(tmp_path / "shards", pairs, 24)
    credentials = tmp_path / "credentials"

    def forget():
        credentials.unlink(missing_ok=True)
        remote._filesystems.clear()

    def provide_after_a_failure(_):
        credentials.write_text("[default]\naws_access_key_id=a\naws_secret_access_key=b\n")
        failures.append(None)

    with serve_s3(tmp_path / "shards") as server, pytest.MonkeyPatch.context() as patch:
        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        patch.delenv("AWS_ACCESS_KEY_ID"), patch.delenv("AWS_SECRET_ACCESS_KEY")
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
        patch.setattr(remote, "_answering_schemes", set())
        spec, failures = f"{server.url}/00000.tar", []
        patch.setenv("HVDCLIP_STORAGE_TIMEOUT", "0")
        with pytest.raises(UserError, match=r"no credentials for .*FSSPEC_S3_ANON"):
            opened(spec)

        with pytest.MonkeyPatch.context() as waiting:
            waiting.setenv("HVDCLIP_STORAGE_TIMEOUT", "60")
            waiting.setattr(remote, "_SECONDS_FOR_FIRST_CREDENTIALS", 60)
            waiting.setattr("hvdclip.outages.time", SimpleNamespace(sleep=provide_after_a_failure))
            dataset = opened(spec)
            forget()
            assert pairs_of(dataset) == pairs and len(failures) == 2

        forget()
        with pytest.raises(DataUnavailable, match="no credentials"):
            storage_for(spec, 10).stat(spec)
