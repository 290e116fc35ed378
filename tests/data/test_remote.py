import itertools

import numpy as np
import pytest

from hvdclip.data.io import remote
from hvdclip.data.io.readahead import BlockCache
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.errors import DataUnavailable, UserError
from tests.data.files import (
    members_of,
    opened,
    pairs_of,
    write_files,
    write_shards,
    write_table,
    write_tar,
)
from tests.data.servers import TIMEOUT, serve_http, serve_s3


@pytest.mark.parametrize("serve", [serve_http, serve_s3])
def test_remote_shards_equal_local_ones_and_are_read_in_blocks(
    tmp_path, pairs, serve, quick_retries
):
    write_shards(tmp_path, pairs * 8, 128)
    with serve(tmp_path) as server:
        spec = f"{server.url}/{{00000..00001}}.tar"
        server.fail_every(3)
        source = opened(spec, remote_timeout=TIMEOUT)
        assert source.info == opened(tmp_path).info and server.fired["error"]
        server.faults, server.reads[:] = iter(()), []
        assert pairs_of(source) == pairs_of(source) == pairs * 8
        assert len(server.reads) == 3

        server.reads[:] = []
        with Loader(opened(spec), ImageTransform((8, 8)), workers=3) as loader:
            batches = [loader.submit(range(x, 192, 16), seed=0, epoch=0) for x in range(16)]
            found = [x.result() for x in batches][5]
        assert len(server.reads) == 3  # Each block is fetched by one process, once.
        with Loader(opened(tmp_path), ImageTransform((8, 8)), workers=0) as loader:
            expected = loader.submit(range(5, 192, 16), seed=0, epoch=0).result()
        assert found.samples == expected.samples and np.array_equal(found.inputs, expected.inputs)

        uncached = opened(spec, remote_timeout=TIMEOUT, remote_cache_mb=0)
        server.faults = iter(["cut", "stall", "busy", "error"])
        assert uncached.read(5).content == pairs[5][0] and next(server.faults, None) is None
        assert server.reads[-1] < 5000
        with Loader(uncached, ImageTransform((8, 8)), workers=1) as loader:
            assert loader.submit(range(9)).result().ids == list(range(9))

        server.faults = itertools.repeat("busy")
        with Loader(uncached, ImageTransform((8, 8)), workers=0) as loader:
            assert isinstance(loader.submit([0]).exception(), DataUnavailable)
        with Loader(uncached, ImageTransform((8, 8)), workers=2) as loader:
            assert isinstance(loader.submit([0, 64]).exception(), DataUnavailable)
        with pytest.raises(DataUnavailable):
            opened(spec, remote_timeout=TIMEOUT)
        server.faults = iter(())
        with pytest.raises(UserError, match=r"no file or folder .*00002\.tar"):
            opened(f"{server.url}/{{00000..00002}}.tar")


def test_folders_globs_and_tables_on_s3(tmp_path, pairs):
    write_shards(tmp_path / "shards/train", pairs, 10)
    write_files(tmp_path / "loose", members_of(pairs[:4]))
    write_table(tmp_path / "table", pairs[:4])
    (tmp_path / "table/img/3.jpg").unlink()
    with serve_s3(tmp_path) as server:
        for spec in ["shards", "shards/train/*.tar", "loose/", "table/pairs.csv"]:
            there, here = opened(f"{server.url}/{spec}"), opened(f"{tmp_path}/{spec}")
            assert there.info == here.info and pairs_of(there)[:3] == pairs[:3]
        assert "there is no file s3://data/table/img/3.jpg" in pairs_of(there)[3]


def test_a_benchmark_on_a_server_that_lists_nothing(tmp_path, pairs):
    write_tar(tmp_path / "set/test/0.tar", {"s.jpg": pairs[0][0], "s.cls": "1"})
    write_files(tmp_path / "set", {"test/nshards.txt": "1", "classnames.txt": "a\nb"})
    with serve_http(tmp_path) as server:
        source = opened(f"{server.url}/set", "test")
        assert (source.info.classes, source.read(0).labels) == (("a", "b"), (1,))


def test_a_server_that_ignores_ranges_serves_only_small_files(tmp_path, pairs, monkeypatch):
    write_shards(tmp_path, pairs, 24)
    with serve_http(tmp_path, ranges=False) as server:
        assert pairs_of(opened(f"{server.url}/00000.tar")) == pairs
        monkeypatch.setattr(remote, "_MAX_UNRANGED_BYTES", 1000)
        with pytest.raises(UserError, match="ignores requests for a range"):
            opened(f"{server.url}/00000.tar").read(0)


@pytest.mark.parametrize(("capacity", "most_traffic"), [(10_000, 1), (3000, 1.5), (0, 1)])
def test_the_cache_keeps_its_bound_and_never_thrashes(capacity, most_traffic):
    cache, traffic, hits = BlockCache(capacity), [], 0
    # Twice over, 100 blocks of 10 samples are in use at once, a sample from each in turn.
    for window, _, lane in itertools.product(range(2), range(10), range(100)):
        block = cache.get((window, lane), 100, 10, lambda: traffic.append(100) or bytes(100))
        traffic.append(10 if block is None else 0)
        hits += block is not None
        assert cache.held <= capacity
    assert sum(traffic) <= most_traffic * 20_000 and hits >= 0.15 * capacity
