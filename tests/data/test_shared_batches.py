"""Batches that are large enough to come in shared memory."""

import contextlib
import gc
import os
import socket
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from hvdclip.data import pooled_loader
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.loader import Collate, CustomLoader
from hvdclip.data.forks import segments
from hvdclip.data.loader import Loader
from hvdclip.data.loader_count import count_loaders
from hvdclip.errors import UserError
from hvdclip.models.pixels import collate_pixels
from tests.data.files import Counting

Pair = namedtuple("Pair", "left right")


def megabyte_of(content, random):
    return np.full((1024, 256), int(content), np.int32)


def collate(rows):
    return collate_pixels(rows.inputs) | {"ids": torch.tensor(rows.ids)}


def numbered(workers):
    (loader := Loader(Counting(1000), megabyte_of, workers=workers)).collate_with(collate)
    return loader


def is_intact(ready):
    pixels, ids = ready.batch["pixels"], ready.batch["ids"]
    return ids.tolist() == ready.ids and (ids[:, None, None] == pixels).all()


def open_segments():
    """The sizes of those that have been written, by inode."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:batch" in os.readlink(link) and (status := link.stat()).st_size:
                sizes[status.st_ino] = status.st_size
    return sizes


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def without_the_collector():
    """Memory must come back as soon as it is unused, and not at some later collection."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_held_batch_never_changes_and_a_dropped_one_is_reused():
    with numbered(2) as loader:
        held = loader.submit_collated([7, 8, 9]).result()
        corner = loader.submit_collated([4, 5, 6]).result().batch["pixels"][1, :2, 0].numpy()
        for first in range(40):
            cancelled = loader.submit_collated(range(first, first + 3))
            ready = loader.submit_collated(range(first, first + 2 + first % 2))
            cancelled.cancel()
            assert is_intact(ready.result()) and ready.result().nbytes // 2**20 == 2 + first % 2
        assert 3 <= len(open_segments()) <= 12
    del ready, cancelled
    assert is_intact(held) and corner.tolist() == [5, 5] and len(open_segments()) == 2
    del held, corner
    assert not open_segments()


def test_spare_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(segments, "MOST_SPARE_BYTES", 8 << 20)
    with numbered(1) as loader:
        held = [loader.submit_collated([x, x]).result() for x in range(20)]
        assert len(open_segments()) == 20
        del held
        eventually(lambda: sum(open_segments().values()) <= 8 << 20)
        assert 2 <= len(open_segments()) <= 3


def test_a_stream_keeps_its_order_and_its_bound(monkeypatch):
    monkeypatch.setattr(pooled_loader, "STREAM_BYTES", 7 << 20)
    batches = [range(x, x + 2) for x in range(0, 60, 2)]
    with numbered(4) as loader:
        assert [x.ids for x in loader.stream(batches)] == list(map(list, batches))
        assert len(open_segments()) <= 4


def odd_batch(items):
    large = torch.stack(items)
    return {
        "pair": Pair(large.bfloat16(), large.T[::2]),
        "arrays": [large.numpy(), np.asfortranarray(large), np.array(["a", None]), np.empty(0)],
        "small": [torch.tensor(True), torch.empty(2, 0), torch.tensor([1j]).conj(), large[:1, 3]],
        "others": ("text", None, large[:, :3].to_sparse()),
    }


@pytest.mark.parametrize("width", [8, 1 << 18])
def test_a_users_batch_of_any_structure_arrives_as_it_was(width):
    dataset = CustomDataset([torch.rand(width) for _ in range(3)], "items", "custom")
    with CustomLoader(dataset, Collate(odd_batch), workers=1) as loader:
        found = loader.submit([2, 0]).result().collated
        assert bool(open_segments()) == (width > 8)
    expected = odd_batch([dataset.items[2], dataset.items[0]])
    assert type(found["pair"]) is Pair and found["others"][:2] == ("text", None)
    for ours, theirs in zip(found.pop("arrays"), expected.pop("arrays"), strict=True):
        assert np.array_equal(ours, theirs) and ours.flags.writeable
    found["others"], expected["others"] = found["others"][2], expected["others"][2]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_batch_that_cannot_be_pickled_is_refused_and_the_loader_goes_on():
    def unpicklable(rows):
        return collate(rows) | {"hook": (lambda: None) if 0 in rows.ids else None}

    before = psutil.Process().children()
    with Loader(Counting(9), megabyte_of, workers=1) as loader:
        loader.collate_with(unpicklable)
        with pytest.raises(UserError, match="cannot be pickled"):
            loader.submit_collated([0, 1]).result()
        assert loader.submit_collated([1, 2]).result().ids == [1, 2]
    assert psutil.Process().children() == before


def test_the_number_of_loaders_follows_the_cores(monkeypatch):
    for cores, on_a_gpu, on_a_cpu in [(1, 1, 1), (2, 1, 1), (12, 11, 3), (224, 16, 16)]:
        monkeypatch.setenv("HVDCLIP_CORES", str(cores))
        assert [count_loaders(None, model_on_cpu=x) for x in (False, True)] == [on_a_gpu, on_a_cpu]
    assert count_loaders(0, model_on_cpu=False) == 0


class OpenFile:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.002)  # Another loader seeks meanwhile.
        return self.file.read(1)[0]


def test_loaders_have_their_own_places_in_a_file_that_the_dataset_holds(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(64)))
    batches = [list(range(x, x + 8)) for x in range(0, 64, 8)]
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        dataset = CustomDataset(OpenFile(file), "items", "custom")
        with CustomLoader(dataset, Collate(list), workers=3) as loader:
            orders = [loader.submit(x) for x in batches]
            assert [x.result().collated for x in orders] == batches
        assert file.tell() == 0


def test_a_programs_default_timeout_for_sockets_does_not_end_a_loader():
    socket.setdefaulttimeout(0.05)
    try:
        with numbered(1) as loader:
            for first in range(3):
                assert is_intact(loader.submit_collated([first, 9]).result())
                time.sleep(0.1)
    finally:
        socket.setdefaulttimeout(None)
