"""Batches from one source at a time, each source with its own loss and prompts."""

import logging

import pytest
import torch

import hvdclip
from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig
from hvdclip.config.sources import split_by_source
from hvdclip.data.opening import open_training_dataset
from hvdclip.data.sampler import Sampler
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from tests.evaluation.labelled import command
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, run
from tests.losses import dense
from tests.runs import assert_same_run, records
from tests.text.encoders import write_encoder, write_tables

LOSSES = "infonce::contrastive::siglip"
QUERIES, DOCUMENTS = ["query:", "", "ban "], ["passage: ", "", ""]
PROMPTS = {"source_query_prompts": QUERIES, "source_document_prompts": DOCUMENTS}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    tables = write_tables(tmp_path_factory.mktemp("sources"), 17)
    return "::".join(str(tables[x]) for x in ("ragged", "binary", "pairs"))


@pytest.fixture
def train(encoder, data, tmp_path):
    def train(model=f"hf:{encoder}", **flags):
        usual = {
            "global_batch_size": 8,
            "batch_size": 3,
            "epochs": 1,
            "precision": "fp64",
            "workers": 0,
        }
        usual |= {"single_source_batches": True, "source_losses": LOSSES, "report_to": "none"}
        return hvdclip.train(model, data, logs=tmp_path, name="run", **usual | flags).path

    return train


def test_each_step_has_the_loss_and_the_prompts_of_its_source(train, data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hvdclip")
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    name = f"hf:{write_encoder(tmp_path / 'plain', **rates)}"
    flags = {flag: "::".join(prompts) for flag, prompts in PROMPTS.items()}
    flags |= {
        "loss_options": {"margin": 0.9},
        "mask_duplicates": True,
        "val_data": data.split("::")[0],
    }
    trained = train(name, lr=1e-30, query_prompt="unused ", **flags)
    assert "with the loss infonce, temperature=0.05, the query prompt 'query:'" in caplog.text
    assert "val_loss" in records(trained, "results")[-1]["metrics"]

    model = build_model(ModelConfig(model=name), LossConfig(loss="siglip"))
    network = model.network.double()
    config = TrainDataConfig(train_data=data, single_source_batches=True)
    dataset = open_training_dataset(config, ReadConfig(), "text")
    sampler, seen = Sampler(dataset, seed=0, batch_size=8), []

    def embed(prompt, texts):
        return model.b.embed(model.b.collate([prompt + x for x in texts]))

    for number, step in enumerate(records(trained)):
        ids = sampler.batch(0, number)
        rows, source = [dataset.read(x) for x in ids], ids[0] // 17
        a = embed(QUERIES[source], [x.content for x in rows])
        texts = [x.texts[0] for x in rows] + [y for x in rows for y in x.negatives]
        b, negatives = embed(DOCUMENTS[source], texts).tensor_split([8])
        if source == 0:
            loss = dense.infonce(a, b, negatives, [len(x.negatives) for x in rows], 0.05)
        elif source == 1:
            d, is_match = 1 - (a * b).sum(1), torch.tensor([x.score == 1 for x in rows])
            loss = torch.where(is_match, d, (0.9 - d).relu()).square().mean() / 2
        else:
            loss = dense.siglip(a, b, *model.loss_arguments().values())
        grads = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
        wanted = loss.item(), torch.cat([x.flatten() for x in grads]).norm().item()
        assert (step["loss"], step["grad_norm"]) == pytest.approx(wanted, rel=1e-9)
        seen.append(source)
    assert sorted(seen) == [0, 0, 1, 1, 2, 2]


def test_a_resume_a_kill_and_a_worker_without_rows_change_nothing(encoder, data, tmp_path):
    def words(name):
        flags = f"--model hf:{encoder} --train-data {data} --single-source-batches "
        flags += f"--source-losses {LOSSES} --source-query-prompts query:::::ban --epochs 2 "
        flags += f"--distill-model hf:{encoder} --matryoshka-dims 4 --mask-duplicates --warmup 0 "
        flags += "--global-batch-size 8 --batch-size 4 --fixed-micro-batches --precision fp64 "
        flags += f"--lr 3e-3 --report-to none --save-frequency 0 --logs {tmp_path} --name {name}"
        return ["train", *flags.split()]

    command(*words("alone"))
    command(*words("elastic"), "--stop-at-step", 1)
    faults = Faults(tmp_path / "faults", fault("loss", rank=1, step=8))
    run(*elastic_horovodrun(3), *HVDCLIP, *words("elastic"), env=faults.env)
    assert not faults.unfired()
    assert {x["world_size"] for x in records(tmp_path / "elastic")} == {1, 2, 3}
    assert_same_run(tmp_path / "elastic", tmp_path / "alone")


def test_a_prompt_may_be_empty_or_end_in_a_colon():
    assert split_by_source("a:::b::::c:::::m.n:F::") == ["a:", "b", "", "c:", "", "m.n:F", ""]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"single_source_batches": False}, "Add --single-source-batches"),
        ({"source_query_prompts": "a::b"}, r"has 2 value\(s\), but --train-data has 3"),
        ({"source_losses": "infonce::::clip"}, "must name the loss of every dataset"),
        ({"loss": "clip"}, "leave out --loss"),
        ({"loss_options": {"margins": 1}}, "has the option margins"),
        ({"source_losses": "infonce::clip::clip"}, "binary.jsonl.* takes every pair for a match"),
    ],
)
def test_a_mistake_is_refused_before_the_run_begins(train, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(**flags)
    assert not (tmp_path / "run").exists()
