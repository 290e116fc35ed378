"""The flags that tune or measure speed, and what a run says about its time and memory."""

import json

import pytest
import torch

from hvdclip.errors import UserError
from hvdclip.training.step import TrainStep
from hvdclip.training.stopwatch import PHASES
from tests.jobs import HVDCLIP, horovodrun, run
from tests.runs import assert_same_run, records, weight_distance


def test_a_profiled_run_is_the_same_run_and_tells_its_time(training, tmp_path, caplog):
    from tensorboard.backend.event_processing import plugin_event_accumulator

    with caplog.at_level("INFO", "hvdclip"):
        folder = training.here(tmp_path / "run", "--profile")
    assert_same_run(folder, training.reference())
    names = [x.get("name") for x in json.loads((folder / "trace.json").read_text())["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == 3 and "aten::addmm" in names
    curves = plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
    for phase in PHASES:
        assert len(curves.Tensors(f"time/{phase}")) == 30
        assert f"{phase} " in caplog.text.partition("in steps:")[2]


def test_compiled_towers_give_the_same_run(training, tmp_path):
    flags, graphs = ("--steps", 4, "--warmup", 1, "--batch-size", 25), []

    def without_kernels(graph, inputs):  # Building them would take a minute and a half.
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=without_kernels):
        folder = training.here(tmp_path / "run", *flags, "--torchcompile")
    assert len(graphs) >= 2
    assert_same_run(folder, training.reference("fp64", *flags))


def test_float16_gradients_stay_near_the_run_but_leave_it(training, tmp_path):
    folder, reference = tmp_path / "run", training.reference("fp32")
    run(*horovodrun(2), *HVDCLIP, *training.words(folder, "--fp16-allreduce", precision="fp32"))
    first, exact = (records(x)[0]["grad_norm"] for x in (folder, reference))
    assert first == pytest.approx(exact, rel=1e-3) and first != pytest.approx(exact, rel=1e-6)
    assert weight_distance(folder, reference) < 1e-2


def test_running_out_of_memory_names_a_batch_size_that_works(training, tmp_path, monkeypatch):
    encode = TrainStep._encode

    def on_a_small_device(self, micro_batch, key):
        if len(micro_batch.ids) > 25:
            raise torch.OutOfMemoryError
        return encode(self, micro_batch, key)

    reference, folder = training.reference(), tmp_path / "run"
    monkeypatch.setattr(TrainStep, "_encode", on_a_small_device)
    advice = "--batch-size 25 --global-batch-size 50"
    with pytest.raises(UserError, match=advice):
        training.here(folder)
    assert_same_run(training.here(tmp_path / "smaller", *advice.split()), reference)
