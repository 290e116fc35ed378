"""The flags that tune or measure speed, and what a run says about its time and memory."""

import json
import sys
import time

import pytest

from hvdclip.training.callbacks import loading
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.stopwatch import PHASES
from tests.api import parts
from tests.jobs import HVDCLIP, horovodrun, run
from tests.runs import assert_same_run, records, weight_distance

# Building the kernels would take minutes.
WITHOUT_KERNELS = """
import sys, torch
from hvdclip.cli.main import main

def backend(graph, inputs, **_):
    print("compiled a graph", flush=True)
    name = "aot_eager" if torch.is_grad_enabled() else "eager"
    return torch._dynamo.lookup_backend(name)(graph, inputs)

torch.compiler.set_stance(force_backend=backend)
sys.exit(main(sys.argv[1:]))
"""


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


def test_two_compiled_workers_give_the_same_run(training, tmp_path):
    """Each has micro-batches of 13 and 12 rows, whose blocks are computed again in backward."""
    short, folder = ("--steps", 4, "--warmup", 1), tmp_path / "run"
    flags = *short, "--batch-size", 13, "--torchcompile", "--grad-checkpointing"
    output = run(
        *horovodrun(2), sys.executable, "-c", WITHOUT_KERNELS, *training.words(folder, *flags)
    )
    assert output.count("compiled a graph") == 2 * 8
    assert_same_run(folder, training.reference("fp64", *short))


class SlowPairs(parts.Pairs):
    def __getitem__(self, index):
        time.sleep(0.002)
        return super().__getitem__(index)


def test_the_log_says_once_when_loading_is_the_limit(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(loading, "_NOTABLE_SECONDS", 0.05)
    monkeypatch.setenv("HVDCLIP_CORES", "8")
    with caplog.at_level("INFO", "hvdclip"):
        parts.train(tmp_path, train_data=SlowPairs(), steps=30, workers=0)
    assert caplog.text.count("Loading limits this run") == 1
    assert "Raise --workers from 0 to 7." in caplog.text


@pytest.mark.parametrize(
    ("waiting", "was_exceeded", "advice"),
    [(0.1, True, None), (0.5, False, "data. With --workers 1024"), (0.5, True, "--prefetch-mb")],
)
def test_the_advice_on_loading(caplog, waiting, was_exceeded, advice):
    callback = loading.LoadingAdvice(1024, PrefetchBudget(0, 0, was_exceeded))
    callback.begin(None)
    with caplog.at_level("INFO", "hvdclip"):
        for seconds in (100, 100, *[waiting] * 200):  # The loaders' start does not count.
            callback.on_step({"seconds": {"data": seconds, "encode": 1}})
    assert advice in caplog.text if advice else not caplog.text


def test_float16_gradients_stay_near_the_run_but_leave_it(training, tmp_path):
    folder, reference = tmp_path / "run", training.reference("fp32")
    run(*horovodrun(2), *HVDCLIP, *training.words(folder, "--fp16-allreduce", precision="fp32"))
    first, exact = (records(x)[0]["grad_norm"] for x in (folder, reference))
    assert first == pytest.approx(exact, rel=1e-3) and first != pytest.approx(exact, rel=1e-6)
    assert weight_distance(folder, reference) < 1e-2
