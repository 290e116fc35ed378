"""`hvdclip replay`, and the drill's comparison of bits."""

import json
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import hvdclip
from hvdclip.cli.drill import describe
from hvdclip.cli.main import main
from hvdclip.errors import JobStop, UserError
from hvdclip.launcher.drill.verdict import compare
from hvdclip.losses.by_sample import collecting_sample_losses
from hvdclip.training.step import Step
from tests.api import parts
from tests.bitwise.runs import BITWISE, sha256
from tests.datasets import write_pairs
from tests.evaluation.labelled import command
from tests.launcher.test_drill import start_of
from tests.runs import records

SHORT = *BITWISE, "--steps", 8, "--save-every-steps", 3, "--keep-checkpoints", 2


@pytest.fixture(scope="module")
def run(training):
    return training.reference("amp_bf16", *SHORT)


def files_of(run):
    return {x: x.stat().st_mtime_ns for x in [run, *run.rglob("*")]}


def test_it_begins_at_the_last_checkpoint_before_the_step_and_writes_nothing(run, capsys):
    before = files_of(run)
    for words, steps in [((8,), "Steps 7 to 8 have"), ((6,), "Steps 1 to 6 have")]:
        command("replay", run, "--step", *words, "--samples", 2)
        lines = capsys.readouterr().out.splitlines()
        assert lines[0].startswith(steps) and len(lines) == 6
        assert "pairs.csv, line " in lines[-1] and "thing" in lines[-1]
    assert files_of(run) == before


def test_a_changed_digest_or_a_missing_line_is_no_success(run, tmp_path):
    copy, lines = shutil.copytree(run, tmp_path / "run"), records(run)
    lines[6]["grad_digest"] = "0" * 16
    del lines[2]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    with pytest.raises(JobStop, match="step 7 is the first that differs"):
        command("replay", copy, "--step", 8)
    with pytest.raises(UserError, match="no intact line for step 3"):
        command("replay", copy, "--step", 4)


def test_mistakes(run, training, tmp_path):
    for words, message in [
        ((run, "--step", 9), "has recorded 8 step"),
        ((run, "--step", 3, "--from-step", 3), "must be below --step"),
        ((training.reference(), "--step", 1), "was trained without --bitwise"),
        ((tmp_path, "--step", 1), "is not a run folder"),
    ]:
        with pytest.raises(UserError, match=message):
            command("replay", *words)


def test_across_an_amendment_and_from_a_branch_point(training, tmp_path):
    folder = training.here(tmp_path / "run", *SHORT, "--stop-at-step", 3, "--keep-checkpoints", 1)
    command("train", "--resume", folder, "--name", "branch", "--stop-at-step", 5)
    assert hvdclip.replay(tmp_path / "branch", step=5)["from_step"] == 3
    other = write_pairs(tmp_path / "other", 60)
    command("train", "--resume", folder, "--amend", "--lr", 1e-4, "--train-data", other)
    for step, data in [(2, training.data), (5, other)]:
        found = hvdclip.replay(folder, step=step)
        assert (found["from_step"], found["samples"][0]["file"]) == (0, str(data))


def test_own_objects_and_the_losses_of_the_samples(tmp_path):
    run = parts.train(tmp_path, bitwise=True, optimizer=parts.sgd)
    own = {"train_data": parts.Pairs(), "optimizer": parts.sgd}
    with pytest.raises(UserError, match=r"hvdclip\.replay"):
        main(["replay", str(run.path), "--step", "4"])
    samples = hvdclip.replay(run, step=4, samples=99, model=parts.Towers(seed=5), **own)["samples"]
    losses = [x["loss"] for x in samples]
    assert losses == sorted(losses, reverse=True) and len(losses) == parts.BATCH
    assert sum(losses) / parts.BATCH == pytest.approx(records(run.path)[3]["loss"], rel=1e-12)
    first = hvdclip.replay(run, step=1, samples=99, model=parts.Towers(), **own)["samples"]
    items = [parts.keyed_item(parts.Pairs(), 0, x["id"]) for x in first]
    x, y, is_rare = torch.utils.data.default_collate(items)
    a, b = map(F.normalize, parts.Towers().double()(x.double(), y.double(), is_rare))
    logits = a @ b.T / 0.07
    dense = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal() / 2
    assert [x["loss"] for x in first] == pytest.approx(dense.tolist(), rel=1e-6)


def test_a_loss_of_ones_own_ranks_by_the_gradient(tmp_path):
    def loss(a, b, logit_scale):
        return parts.clip_loss(a, b, logit_scale)

    run = parts.train(tmp_path, bitwise=True, loss=loss, steps=2)
    found = hvdclip.replay(run, step=2, model=parts.Towers(), train_data=parts.Pairs(), loss=loss)
    norms = [x["gradient"] for x in found["samples"] if x["loss"] is None]
    assert norms == sorted(norms, reverse=True) and len(set(norms)) == parts.BATCH


@pytest.mark.parametrize("name", ["siglip", "infonce", "cosine_similarity", "contrastive"])
def test_a_loss_is_the_mean_of_those_of_its_samples(name):
    a, b = F.normalize(torch.randn(2, 7, 4, generator=torch.Generator()).double(), dim=-1)
    offered = {"a": a, "b": b, "logit_scale": 3.0, "logit_bias": -1.0, "labels": [0, 1] * 3 + [1]}
    loss = hvdclip.get_loss(name)
    with collecting_sample_losses() as found:
        value = loss(*loss.takes.pick(offered))
    assert [x.shape for x in found] == [(7,)] and found[0].mean() == pytest.approx(float(value))


def test_the_drill_sees_in_bfloat16_an_update_that_is_off_by_a_thousandth(run, training, tmp_path):
    update, rates = Step._update, []

    def nearly(step, parameters, norm, lr):
        rates.append(lr)
        update(step, parameters, norm, lr * (1.001 if len(rates) == 4 else 1))

    with mock.patch.object(Step, "_update", nearly):
        broken = training.here(tmp_path / "broken", *SHORT, precision="amp_bf16")
    verdict = compare(run, broken, [], start_of(training), run)
    assert verdict.bits.first_other_step == 5 and "FAILS: the runs differ in" in describe(verdict)
    text = describe(compare(run, run, [], start_of(training), run))
    assert "holds, bit for bit" in text and sha256(run) in text
