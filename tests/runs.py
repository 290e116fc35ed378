"""The run that most tests train, and how to tell that two runs are the same."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file

from hvdclip.cli.main import main
from tests.datasets import write_model, write_pairs

SETTINGS = "--global-batch-size 50 --steps 30 --lr 5e-4 --warmup 5 --grad-clip-norm 1"
TOLERANCE = {"fp64": 1e-9, "fp32": 1e-4}


class Training:
    def __init__(self, folder):
        self.folder = folder
        self.data = write_pairs(folder / "pairs")
        self.model = write_model(folder / "model")
        self.reference = functools.cache(self._reference)

    def words(self, run, *more, precision="fp64"):
        """A train command. Flags in `more` override the usual ones."""
        usual = ["--model", self.model, "--train-data", self.data, *SETTINGS.split()]
        own = ["--precision", precision, "--logs", run.parent, "--name", run.name]
        return [str(word) for word in ["train", *usual, "--save-frequency", 0, *own, *more]]

    def here(self, run, *more, **options):
        """Train in the test's own process."""
        assert main(self.words(run, *more, **options)) == 0
        return run

    def _reference(self, precision="fp64", *more):
        name = f"reference-{abs(hash((precision, more)))}"
        return self.here(self.folder / name, *more, precision=precision)


def records(run, kind="metrics", event=None):
    """Every whole line, parsed strictly."""
    path = run / f"{kind}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    found = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [x for x in found if event is None or x["event"] == event]


def steps_done(run):
    return len(records(run))


def worker_pids(run):
    return [worker["pid"] for worker in records(run, "events", "workers")[-1]["workers"]]


def worker_hosts(run):
    return [worker["host"] for worker in records(run, "events", "workers")[-1]["workers"]]


def last_checkpoint(run):
    return sorted(run.glob("checkpoints/step_????????"))[-1]


def weight_distance(run, reference):
    """Relative L2, without batch norm's running statistics."""
    ours, theirs = (load_file(last_checkpoint(x) / "model.safetensors") for x in (run, reference))
    assert ours.keys() == theirs.keys()
    names = [x for x in ours if not x.endswith(("running_mean", "running_var", "batches_tracked"))]
    ours, theirs = (
        torch.cat([x[name].double().flatten() for name in names]) for x in (ours, theirs)
    )
    return float((ours - theirs).norm() / theirs.norm())


def assert_same_run(run, reference, precision="fp64"):
    found, expected = records(run), records(reference)
    assert [x["step"] for x in found] == list(range(1, len(expected) + 1))
    for name in ("batch_digest", "samples", "epoch", "lr"):
        assert [x[name] for x in found] == [x[name] for x in expected], name
    for name in ("loss", "grad_norm", "logit_scale"):
        ours, theirs = (
            {x["step"]: x[name] for x in run if x[name] is not None} for run in (found, expected)
        )
        assert ours == pytest.approx(theirs, rel=TOLERANCE[precision] * 10), name
        assert ours or name == "logit_scale", f"no step has a {name}"
    assert last_checkpoint(run).name == last_checkpoint(reference).name
    assert weight_distance(run, reference) <= TOLERANCE[precision]
    assert len(records(run, "events", "finished")) == 1


def assert_one_curve(run):
    """As TensorBoard's own reader sees the run."""
    from tensorboard.backend.event_processing import plugin_event_accumulator
    from tensorboard.util.tensor_util import make_ndarray

    reader = plugin_event_accumulator.EventAccumulator(str(run / "tensorboard")).Reload()
    points = [(x.step, float(make_ndarray(x.tensor_proto))) for x in reader.Tensors("train/loss")]
    assert points == [(x["step"], pytest.approx(x["loss"], rel=1e-6)) for x in records(run)]
