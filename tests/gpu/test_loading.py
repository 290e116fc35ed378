"""Batches arrive in pinned memory, and their copies overlap compute without a wait of the host."""

import time
from unittest import mock

import numpy as np
import pytest
import torch

from hvdclip.config.model import ComputeConfig
from hvdclip.data.loader import Loader
from hvdclip.models.compute import Compute
from hvdclip.models.pixels import collate_pixels
from hvdclip.models.transfer import copy_stream, segment_pin
from tests.data.files import Counting
from tests.gpu import device

pytestmark = pytest.mark.skipif(device.KIND == "cpu", reason="a CPU needs no copies")
simulated_only = pytest.mark.skipif(not device.SIMULATED, reason="the device is real")

BATCHES, ROWS = 12, 4


def filled(content, random):
    return np.full((512, 512, 3), int(content), np.uint8)


def send_batches():
    """Drops each batch as soon as its copy is queued, and reads the device only at the end."""
    compute = Compute.claim(ComputeConfig(device="cuda"))
    pinned, addresses, sums = [], set(), []
    with Loader(Counting(BATCHES * ROWS), filled, workers=2) as loader:
        loader.collate_with(lambda rows: collate_pixels(rows.inputs), segment_pin(compute.device))
        for first in range(0, BATCHES * ROWS, ROWS):
            batch = loader.submit_collated(range(first, first + ROWS)).result().batch
            pinned.append(batch["pixels"].is_pinned())
            addresses.add(batch["pixels"].data_ptr())
            sums.append(compute.send(batch)["pixels"].flatten(1).sum(1))
            del batch
            if first // ROWS % 3 == 2:
                torch.cuda.synchronize()
    values = (torch.cat(sums).cpu() // filled("0", None).size).tolist()
    return {"pinned": pinned, "segments": len(addresses), "values": values}


def test_batches_come_in_pinned_memory_that_is_reused_after_their_copies():
    found = device.call(send_batches)
    assert found["pinned"] == [True] * BATCHES and found["values"] == list(range(BATCHES * ROWS))
    assert found["segments"] <= BATCHES // 2


def copy_behind_kernels():
    compute = Compute.claim(ComputeConfig(device="cuda"))
    batch = compute.pin({"x": torch.ones(1 << 20)})
    if device.SIMULATED:
        from tests.gpu.simulation import waits

        waits.clear()
        total = compute.send(batch)["x"].sum()
        return {"overlapped": not waits, "sum": total.item()}
    matrix = torch.ones(8192, 8192, device="cuda", dtype=torch.float64)
    # Allocating, and loading a kernel, may wait for the device.
    compute.send(batch), matrix @ matrix
    torch.cuda.synchronize()
    for _ in range(50):
        matrix @ matrix
    computed = torch.cuda.current_stream().record_event()
    sent = compute.send(batch)["x"]
    copied, _ = copy_stream(compute.device)._in_flight[-1]
    while not copied.query():
        time.sleep(0.001)
    return {"overlapped": not computed.query(), "sum": sent.sum().item()}


def test_a_copy_waits_for_no_kernel():
    assert device.call(copy_behind_kernels) == {"overlapped": True, "sum": 1 << 20}


def leave_out_each_guard():
    from tests.gpu import simulated_streams, simulation

    stream, errors = copy_stream(simulation.CUDA), []
    for patch in [
        mock.patch.object(stream, "_in_flight", mock.MagicMock(__bool__=lambda _: False)),
        mock.patch.object(simulated_streams.Stream, "wait_event"),
        mock.patch.object(simulation.OnDevice, "record_stream"),
    ]:
        with patch as left_out, pytest.raises(RuntimeError) as caught:
            left_out.append = lambda _: None
            send_batches()
        errors.append(str(caught.value))
        simulated_streams._unfinished.clear()
    return errors


@simulated_only
def test_the_simulation_notices_each_missing_guard():
    early, unawaited, unrecorded = device.call(leave_out_each_guard)
    assert "reused before its copy" in early
    assert unawaited.endswith("without wait_event") and unrecorded.endswith("without record_stream")


def refuse_to_pin():
    with mock.patch.object(torch.cuda.cudart(), "cudaHostRegister", return_value=801):
        return send_batches()


@simulated_only
def test_memory_that_cannot_be_pinned_still_serves():
    found = device.call(refuse_to_pin)
    assert not any(found["pinned"]) and found["values"] == list(range(BATCHES * ROWS))
