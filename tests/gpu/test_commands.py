"""Train, resume, eval, probe and embed on the device, against the CPU in float64."""

import collections
import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hvdclip.training.gradient_cache import GradientCache
from hvdclip.training.step import TrainStep
from hvdclip.training.trainer import Trainer
from tests.api import parts
from tests.bitwise.runs import assert_same_bits
from tests.data.files import sound, tone
from tests.datasets import write_model, write_pairs
from tests.evaluation.labelled import command, read_result, write_data
from tests.fine_tuning.conftest import with_weights
from tests.gpu import device
from tests.gpu.models import KINDS, Cases
from tests.jobs import require
from tests.models.backbones import write_backbone
from tests.models.folders import write_sounds
from tests.multitask.corpus import write_coca, write_corpus
from tests.runs import assert_same_run, last_checkpoint, records, weight_distance
from tests.text.encoders import write_encoder, write_tables

# Of a first step's loss and gradient norm, and of a unit vector. cuDNN's float32 is TF32.
TOLERANCE = {"fp64": 1e-6, "fp32": 5e-3, "amp": 0.05, "amp_bf16": 0.25}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return Cases(tmp_path_factory.mktemp("cases"))


def commands(case, folder, on, precision):
    """Two steps of two micro-batches. On a GPU, the second has a loader in one precision."""
    loaders = int(device.KIND == "cuda" and precision == "amp_bf16")
    compute = ["--device", on, "--precision", precision, *case.reading.split(), "--workers"]
    train = ["train", "--model", case.model, "--train-data", case.pairs, *case.flags.split()]
    train += ["--global-batch-size", 8, "--batch-size", 4, "--steps", 2, "--warmup", 0]
    train += ["--lr", 1e-4, "--grad-clip-norm", 1, "--report-to", "none"]
    train += ["--logs", folder, "--name", "run", *compute]
    judge = ["--model", folder / "run", "--feature-cache-gb", 0, *compute]
    evaluate = ["eval", "--task", case.task, "--data", case.pairs, "--output", folder / "eval.json"]
    probe = ["probe", "--train-data", case.labelled, "--test-data", case.held_out]
    probe += [*case.probe.split(), "--output", folder / "probe.json"]
    return [
        [*train, 0, "--stop-at-step", 1],
        [*train, loaders],
        [*evaluate, *judge, 0],
        [*probe, *judge, 0],
        ["embed", "--data", case.pairs, "--output", folder / "embed", *judge, 0],
    ]


def run_commands(lines):
    """For each command, the simulated device's operations, and the waits of its last step."""
    if not device.SIMULATED:
        return [command(*words) for words in lines]
    from tests.gpu.simulation import operations, waits

    step, attempt, in_step = Trainer._step, TrainStep._first_pass, collections.Counter()

    def counted_step(*arguments):
        waits.clear()
        record = step(*arguments)
        in_step.update(waits)
        return record

    def counted_attempt(*arguments):
        if any(line.startswith("hvdclip.training.step") for line in waits):
            waits.clear()  # An overflow redoes the step.
        return attempt(*arguments)

    reports = []
    with (
        mock.patch.object(Trainer, "_step", counted_step),
        mock.patch.object(TrainStep, "_first_pass", counted_attempt),
    ):
        for words in lines:
            operations.clear(), in_step.clear()
            command(*words)
            reports.append({"operations": operations.total(), "waits": dict(in_step)})
    return reports


def softmax_keeping_float64():
    """transformers' CLAP takes its softmax in float32, which each device rounds in its own way."""
    softmax = torch.nn.functional.softmax

    def exact(x, *arguments, dtype=None, **options):
        return softmax(x, *arguments, dtype=None if x.dtype == torch.float64 else dtype, **options)

    return mock.patch.object(torch.nn.functional, "softmax", exact)


def run_exactly(lines):
    with softmax_keeping_float64():
        return run_commands(lines)


def vectors(folder):
    arrays = [np.load(x) for x in sorted(folder.glob("embed/**/*.npy"))]
    return np.concatenate([x for x in arrays if x.dtype.kind == "f" and x.ndim == 2])


def precisions_of(kind):
    """The simulated device is slow, so there the kinds take the reduced precisions in turn."""
    exact, *reduced = TOLERANCE
    return [exact, reduced[-1 - KINDS.index(kind) % 3]] if device.SIMULATED else list(TOLERANCE)


def distances(folder, cpu):
    """Of a run on the device from that on the CPU. The loss and norm are the first step's."""
    found, wanted = records(folder / "run"), records(cpu / "run")
    assert [x["batch_digest"] for x in found] == [x["batch_digest"] for x in wanted]
    assert [x["step"] for x in records(folder / "run", "events", "resumed")] == [1]
    errors = {name: abs(found[0][name] / wanted[0][name] - 1) for name in ("loss", "grad_norm")}
    errors["vectors"] = float(np.linalg.norm(vectors(folder) - vectors(cpu), axis=1).max())
    errors["weights"] = weight_distance(folder / "run", cpu / "run")
    for task in ("eval", "probe"):
        ours, theirs = (read_result(x / f"{task}.json")["metrics"] for x in (folder, cpu))
        assert ours.keys() == theirs.keys()
        errors |= {f"{task} {name}": abs(ours[name] - theirs[name]) for name in ours}
    return errors


def limits(precision, names):
    """Two steps of AdamW move a weight by 2e-4 at most, whatever its gradient. Rounding can change
    a rank, so only exact metrics are compared."""
    if precision == "fp64":
        return dict.fromkeys(names, TOLERANCE[precision]) | {"weights": 1e-8}
    return dict.fromkeys(["loss", "grad_norm", "vectors"], TOLERANCE[precision]) | {"weights": 2e-2}


@pytest.mark.parametrize("kind", KINDS)
def test_every_command(cases, tmp_path, kind, record_property):
    case, cpu, precisions = getattr(cases, kind)(), tmp_path / "cpu", precisions_of(kind)
    lines = [x for name in precisions for x in commands(case, tmp_path / name, device.NAME, name)]
    with (
        device.calling(run_exactly, lines[: len(lines) // 2]) as first_half,
        device.calling(run_exactly, lines[len(lines) // 2 :]) as second_half,
        softmax_keeping_float64(),
    ):
        for words in commands(case, cpu, "cpu", "fp64")[1:]:
            command(*words)
        reports = first_half() + second_half()
    errors = {precision: distances(tmp_path / precision, cpu) for precision in precisions}
    for name in ("grad_norm", "vectors"):
        figures = ", ".join(f"{precision} {x[name]:.0e}" for precision, x in errors.items())
        record_property("figure", f"{name} within {figures}")
    too_far = [
        f"{precision} {name} {found[name]:.1e}"
        for precision, found in errors.items()
        for name, limit in limits(precision, found).items()
        if not found[name] < limit
    ]
    assert not too_far, ", ".join(too_far)
    if device.SIMULATED:
        assert all(report["operations"] > 100 for report in reports), "it must have run there"
        for precision, resumed in zip(precisions, reports[1::5], strict=True):
            assert sum(resumed["waits"].values()) == 1, (precision, resumed["waits"])


def with_dropout(folder):
    model, data = write_encoder(folder / "text"), write_tables(folder, 18)["pairs"]
    train = ["train", "--model", f"hf:{model}", "--train-data", data, "--device", device.NAME]
    train += ["--global-batch-size", 8, "--batch-size", 4, "--steps", 2, "--warmup", 0]
    return [*train, "--workers", 0, "--report-to", "none", "--logs", folder]


def test_bitwise_runs_keep_their_bits_through_a_resume_and_a_replay(tmp_path):
    train = [*with_dropout(tmp_path), "--bitwise", "--precision", "amp_bf16", "--name"]
    lines = [[*train, "whole"], [*train, "resumed", "--stop-at-step", 1]]
    lines += [[*train, "resumed", "--graph-memory-mb", 0]]
    device.call(run_commands, [*lines, ["replay", tmp_path / "whole", "--step", 2]])
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")


def test_dropout_draws_the_same_after_a_resume(tmp_path):
    train = [*with_dropout(tmp_path), "--precision", "fp64"]
    runs = [["unbroken"], ["resumed", "--stop-at-step", 1], ["resumed"]]
    device.call(run_commands, [[*train, "--name", *more] for more in runs])
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_fine_tuning_with_every_part(tmp_path):
    data, model = write_pairs(tmp_path, 24), with_weights(write_model(tmp_path / "model"))
    train = ["train", "--model", model, "--train-data", data, "--precision", "fp64", "--steps", 2]
    train += ["--global-batch-size", 8, "--batch-size", 4, "--warmup", 0, "--lr", 1e-2]
    train += ["--lora-rank", 2, "--ema-decay", 0.5, "--mask-duplicates", "--matryoshka-dims", 8]
    train += ["--distill-model", model, "--workers", 0, "--report-to", "none", "--logs", tmp_path]
    command(*train, "--device", "cpu", "--name", "cpu")
    train += ["--device", device.NAME, "--name", "device"]
    reports = device.call(run_commands, [[*train, "--stop-at-step", 1], train])
    assert_same_run(tmp_path / "device", tmp_path / "cpu")
    averages = (last_checkpoint(tmp_path / x) / "ema.safetensors" for x in ("device", "cpu"))
    torch.testing.assert_close(*map(load_file, averages), rtol=0, atol=1e-8)
    assert not device.SIMULATED or sum(reports[1]["waits"].values()) == 1, reports[1]["waits"]


def test_mining(tmp_path):
    model, data = write_encoder(tmp_path / "text"), write_tables(tmp_path, 18)["pairs"]
    mine = ["mine", "--model", f"hf:{model}", "--data", data, "--precision", "fp64"]
    mine += ["--negatives", 2, "--feature-cache-gb", 0, "--workers", 0]
    cpu, other = tmp_path / "cpu.jsonl", tmp_path / "device.jsonl"
    command(*mine, "--device", "cpu", "--output", cpu)
    reports = device.call(run_commands, [[*mine, "--device", device.NAME, "--output", other]])
    assert not device.SIMULATED or reports[0]["operations"] > 10
    assert other.read_text() == cpu.read_text()


def train_own_module(logs, on):
    for stop in (4, None):
        flags = {"stop_at_step": stop, "val_data": parts.Pairs(15), "lr": 0.01}
        parts.train(logs, device=on, **flags)


def test_a_users_own_module_and_dataset(tmp_path):
    train_own_module(tmp_path / "cpu", "cpu")
    device.call(train_own_module, tmp_path / "device", device.NAME)
    assert_same_run(tmp_path / "device/run", tmp_path / "cpu/run")


def second_pass_errors(lines):
    """How far each micro-batch's features are from those of its first pass."""
    encode, first, errors = GradientCache._encode, {}, []

    def compared(cache, micro_batch):
        encoded, key = encode(cache, micro_batch), cache.key
        for name, features in encoded.features.items():
            found = features.detach().cpu().double()
            if (wanted := first.setdefault((key, micro_batch.start, name), found)) is not found:
                errors.append(float((found - wanted).norm()))
        return encoded

    with mock.patch.object(GradientCache, "_encode", compared):
        for words in lines:
            first.clear()
            command(*words)
    return errors


def test_dropout_draws_the_same_in_a_second_pass(tmp_path):
    """Attention has a kernel for each type, and may choose another once it needs a gradient."""
    train = with_dropout(tmp_path)
    lines = [[*train, "--precision", x, "--name", x] for x in ("fp32", "amp_bf16")]
    errors = device.call(second_pass_errors, lines)
    assert len(errors) >= 4 and max(errors) < 1e-6


def test_every_task_and_validation_with_loader_processes(tmp_path):
    require("av", "pycocoevalcap")
    corpus, coca = write_corpus(tmp_path), write_coca(tmp_path / "coca")
    stills, tables = corpus / "stills.csv", write_tables(tmp_path, 18)
    suites = {
        coca: [
            {"task": "vqa", "data": corpus / "questions.json"},
            {"task": "caption", "data": corpus / "captions.json", "beams": 2},
            {"task": "zeroshot", "data": corpus / "videos.csv", "frames": 2, "views": 2},
        ],
        f"hf:{write_encoder(tmp_path / 'text')}": [{"task": "sts", "data": tables["scored"]}],
    }
    lines = {on: [] for on in ("cpu", "device")}
    for on, name in zip(lines, ("cpu", device.NAME), strict=True):
        compute = ["--device", name, "--precision", "fp64", "--workers", 2]
        compute += ["--max-bad-fraction", 0.1]
        for number, (model, tasks) in enumerate(suites.items()):
            (suite := tmp_path / f"{number}.yaml").write_text(json.dumps(tasks, default=str))
            words = ["eval", "--model", model, "--suite", suite, "--feature-cache-gb", 0, *compute]
            lines[on].append([*words, "--output", tmp_path / f"{on}.{number}.json"])
        train = ["train", "--model", coca, "--train-data", stills, "--steps", 1, "--warmup", 0]
        train += ["--global-batch-size", 8, "--val-data", stills, "--report-to", "none"]
        lines[on].append([*train, "--logs", tmp_path, "--name", on, *compute])
    for words in lines["cpu"]:
        command(*words)
    device.call(run_commands, lines["device"])

    def metrics(on):
        suite_results = (read_result(tmp_path / f"{on}.{x}.json")["results"] for x in (0, 1))
        results = [*(x for part in suite_results for x in part), *records(tmp_path / on, "results")]
        return [x["metrics"] for x in results]

    assert len(metrics("cpu")) == 6
    assert metrics("device") == [pytest.approx(x, abs=1e-6) for x in metrics("cpu")]


def test_a_study_of_single_towers_and_the_uses_of_a_head(tmp_path):
    write_data(tmp_path), write_backbone(tmp_path / "dinov2", "dinov2")
    write_backbone(tmp_path / "wav2vec2", "wav2vec2")
    model, sounds = write_model(tmp_path / "clip"), write_sounds(tmp_path / "sounds", count=8)
    images = tmp_path / "pictures"

    def lines(on, folder):
        probe = ["probe", "--train-data", images, "--test-data", images, "--strength", 1]
        study = ["--model", tmp_path / "dinov2", model, "--shots", 1, "all"]
        predict = ["predict", "--head", tmp_path / "cpu/head.json", "--data", images]
        audio = ["embed", "--model", tmp_path / "wav2vec2", "--data", sounds / "train"]
        encoding = [
            [*probe, *study, "--output", folder / "study.json"],
            [*probe, "--model", tmp_path / "dinov2", "--output", folder / "head.json"],
            [*predict, "--output", folder / "labels.csv"],
            [*audio, "--output", folder / "embed"],
            ["check", tmp_path / "test.csv", "--model", model],
        ]
        flags = ["--device", on, "--precision", "fp64"]
        search = ["search", tmp_path / "cpu/embed", tmp_path / "query.wav", *flags]
        return [*([*x, *flags, "--workers", 0, "--feature-cache-gb", 0] for x in encoding), search]

    (tmp_path / "query.wav").write_bytes(sound(tone(8000, 0.5), 8000))
    cpu, other = tmp_path / "cpu", tmp_path / "device"
    for words in lines("cpu", cpu):
        command(*words)
    reports = device.call(run_commands, lines(device.NAME, other))
    assert not device.SIMULATED or all(report["operations"] > 10 for report in reports)
    results = (read_result(x / "study.json")["results"] for x in (other, cpu))
    for ours, theirs in zip(*results, strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-6)
    assert (other / "labels.csv").read_text() == (cpu / "labels.csv").read_text()
    assert np.abs(vectors(other) - vectors(cpu)).max() < 1e-6
