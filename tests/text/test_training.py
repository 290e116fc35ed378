"""Text-text training with every loss, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from tests.evaluation.labelled import command
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, run
from tests.runs import assert_same_run, records, weight_distance
from tests.text.encoders import triplets, write_encoder, write_lines


def words(model, data, folder, *more):
    flags = ["--model", f"hf:{model}", "--train-data", data, "--precision", "fp64", "--lr", 3e-3]
    flags += ["--global-batch-size", 48, "--steps", 8, "--warmup", 0, "--save-frequency", 0]
    return [
        "train",
        *flags,
        "--report-to",
        "none",
        "--logs",
        folder.parent,
        "--name",
        folder.name,
        *more,
    ]


@pytest.fixture(scope="module")
def without_dropout(tmp_path_factory):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return write_encoder(tmp_path_factory.mktemp("plain"), **rates)


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        ("ragged", "--hard-negatives 2 --mask-duplicates --grad-checkpointing"),
        ("ragged", "--loss-options in_batch=false temperature=0.1"),
        ("ragged", "--loss tests.text.encoders:Triplet --loss-options margin=0.3"),
        ("ragged", "--siglip --hard-negatives 0"),
        ("pairs", "--loss clip"),
        ("binary", "--loss cosine_similarity"),
        ("binary", "--loss contrastive"),
        ("binary", "--loss online_contrastive"),
    ],
)
def test_every_loss_learns_the_same_in_micro_batches(
    without_dropout, tables, tmp_path, table, flags
):
    for size in (48, 19):
        more = [*flags.split(), "--batch-size", size, "--steps", 3]
        command(*words(without_dropout, tables[table], tmp_path / str(size), *more))
    assert_same_run(tmp_path / "19", tmp_path / "48")
    losses = [x["loss"] for x in records(tmp_path / "19")]
    assert losses[-1] < losses[0]
    restored = build_model(ModelConfig(model=str(tmp_path / "19")))
    assert ("logit_bias" in restored.loss_parameters()) == ("siglip" in flags)


def test_the_first_step_is_that_of_a_dense_loss_on_the_plain_encoder(
    without_dropout, tables, tmp_path
):
    import transformers

    more = ["--batch-size", 5, "--query-prompt", "query: ", "--stop-at-step", 1]
    command(*words(without_dropout, tables["ragged"], tmp_path / "run", *more))
    network = transformers.AutoModel.from_pretrained(without_dropout).double()
    tokenizer = transformers.AutoTokenizer.from_pretrained(without_dropout)

    def embed(texts):
        states = (network(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts)
        return F.normalize(torch.stack([x.mean(0) for x in states]))

    anchors, positives, negatives = zip(*triplets(48), strict=True)
    candidates = embed([*positives, *(text for texts in negatives for text in texts)])
    logits = embed(f"query: {text}" for text in anchors) @ candidates.T / 0.05
    loss = F.cross_entropy(logits, torch.arange(48))
    loss.backward()
    norm = torch.cat([x.grad.flatten() for x in network.parameters() if x.grad is not None]).norm()
    (step,) = records(tmp_path / "run")
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-9)


def test_dropout_and_ragged_negatives_agree_on_one_and_three_workers(encoder, tables, tmp_path):
    def flags(name, size=7):
        more = ["--global-batch-size", 24, "--batch-size", size, "--fixed-micro-batches"]
        more += ["--val-data", tables["ragged"], "--val-frequency", 2]
        return words(encoder, tables["ragged"], tmp_path / name, *more)

    command(*flags("one"))
    command(*flags("other cuts", 8))
    faults = Faults(tmp_path / "faults", fault("loss", rank=0, step=7))
    run(*elastic_horovodrun(3), *HVDCLIP, *flags("three"), env=faults.env)
    assert not faults.unfired()
    assert [x["world_size"] for x in records(tmp_path / "three")] == [3] * 6 + [2] * 2
    assert_same_run(tmp_path / "three", tmp_path / "one")
    assert weight_distance(tmp_path / "other cuts", tmp_path / "one") > 1e-4
    ours, theirs = (records(tmp_path / name, "results")[-1]["metrics"] for name in ("three", "one"))
    assert ours == pytest.approx(theirs, abs=1e-7)
    assert {"val_loss", "nDCG@10", "mean_pos", "mean_neg", "margin"} <= set(ours)


def test_scored_pairs_validate_a_run_on_matching_ones(encoder, tables, tmp_path, caplog):
    more = ["--val-data", tables["scored"], "--best-metric", "spearman_cosine", "--steps", 1]
    command(*words(encoder, tables["pairs"], tmp_path / "run", *more))
    assert len(records(tmp_path / "run", "results")[0]["metrics"]) == 8
    assert "there is no val_loss" in caplog.text


def test_a_run_under_autocast_continues_and_is_reported(encoder, tables, tmp_path):
    more = ["--val-data", tables["ragged"], "--precision", "amp_bf16", "--steps", 2]
    flags = words(encoder, tables["ragged"], tmp_path / "run", *more)
    command(*flags, "--stop-at-step", 1)
    command(*flags)
    assert [x["step"] for x in records(tmp_path / "run")] == [1, 2]
    command("report", tmp_path / "run", "--output", tmp_path / "report.html")
    retrievals = records(tmp_path / "run", "results")[-1]["details"]["retrievals"]
    query = retrievals["query_to_document"]["best"][0]["query"]
    assert query["text"] == list(triplets(48))[query["id"]][0]
    assert query["text"] in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("scored", "--loss cosine_similarity", r"scored.jsonl, line 3 has the label 2.*-1 and 1"),
        ("scored", "--loss contrastive", "line 3 has the label 2.*0 or 1"),
        ("binary", "", "binary.jsonl, line 2 has the label 0.*every pair for a match"),
        ("pairs", "--loss online_contrastive", "pairs.jsonl, line 1 has no label"),
        ("pairs", "--hard-negatives 2", "line 1 has no negatives"),
        ("ragged", "--siglip", "ragged.jsonl, line 2 has negatives"),
        ("ragged", "--loss loss_scale", "takes token_logits"),
        ("ragged", "--loss-options hard_negatives=2", "give --hard-negatives"),
        ("ragged", "--loss nowhere.losses:Mine", "cannot load the loss"),
        ("ragged", "--lock-text", "nothing is left to train"),
        ("ragged", "--model tiny", "no column of image files"),
    ],
)
def test_a_misfit_is_refused_with_its_row(encoder, tables, tmp_path, table, flags, message):
    with pytest.raises(UserError, match=message):
        command(*words(encoder, tables[table], tmp_path / "run", *flags.split()))
    assert not (tmp_path / "run").exists()


def test_a_row_without_a_positive_is_exit_2(encoder, tmp_path):
    def message(text):
        return [{"role": "user", "content": text}]

    rows = [{"messages": message(a), "positive_messages": [message(b)]} for a, b, _ in triplets(60)]
    rows[41]["positive_messages"] = []
    data = write_lines(tmp_path / "swift.jsonl", rows)
    output = run(*HVDCLIP, *words(encoder, data, tmp_path / "run"), code=2)
    _defaults, message = output.splitlines()
    assert "swift.jsonl, line 42: it has no positive" in message
