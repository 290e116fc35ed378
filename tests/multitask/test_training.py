"""Training on captions and on videos."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from hvdclip.config.data import ReadConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig
from hvdclip.data.loader import Loader
from hvdclip.data.opening import open_dataset
from hvdclip.distributed.group import SingleProcess
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from hvdclip.training.objectives import captions
from hvdclip.training.objectives.choice import build_objective
from tests.datasets import write_model
from tests.evaluation.labelled import command, read_result
from tests.jobs import HVDCLIP, horovodrun, run
from tests.multitask.corpus import write_coca
from tests.runs import assert_same_run, records

MODERN = {"text_arch": "modern", "embed_cls": False, "pool_type": "eos", "eos_id": 49407}


@pytest.mark.parametrize(
    ("tokens_at_once", "settings"),
    [(2048, {}), (7, {}), (2048, MODERN | {"decoder": {"text_arch": "modern"}})],
)
def test_the_objective_is_open_clips_own_forward_with_dense_losses(
    corpus, tmp_path, tokens_at_once, settings
):
    model = build_model(ModelConfig(model=write_coca(tmp_path, **settings)))
    network, source = model.network.double(), open_dataset(str(corpus / "stills.csv"), ReadConfig())
    objective = build_objective(LossConfig(coca_contrastive_loss_weight=0.5), model, source)
    rows = Loader(source, model.a.transform(), workers=0).submit(range(6)).result()
    batch = objective.collate(rows)
    with mock.patch.object(captions, "_TOKENS_AT_ONCE", tokens_at_once):
        encoded = objective.encode(batch)
    ours = objective.global_term(encoded.features | objective.arguments(), SingleProcess())
    ours = ours + encoded.sample_term / objective.count(batch)

    tokens = model.b.tokenizer([sample.texts[0] for sample in rows.samples])
    out = network(model.a._scale(batch["a"]["pixels"], torch.float64), tokens)
    scores = out["logit_scale"] * out["image_features"] @ out["text_features"].T
    contrastive = sum(F.cross_entropy(x, torch.arange(6)) for x in (scores, scores.T)) / 2
    token = F.cross_entropy(out["logits"][:, :-1].mT, tokens[:, 1:], ignore_index=0)
    theirs = 0.5 * contrastive + 2 * token
    found, wanted = ([x, *torch.autograd.grad(x, [*network.parameters()])] for x in (ours, theirs))
    torch.testing.assert_close(found, wanted, atol=1e-9, rtol=0)


def test_coca_ends_on_the_same_weights_on_one_and_three_workers(train, corpus, tmp_path):
    validation = ["--val-data", corpus / "captions.json", "--val-frequency", 9]
    command(*train(tmp_path / "one", *validation))
    run(*horovodrun(3), *HVDCLIP, *train(tmp_path / "three", *validation, "--batch-size", 3))
    assert {x["world_size"] for x in records(tmp_path / "three")} == {3}
    assert_same_run(tmp_path / "three", tmp_path / "one")
    losses = [records(tmp_path / x, "results")[0]["metrics"]["val_loss"] for x in ("one", "three")]
    assert losses[0] == pytest.approx(losses[1]) and losses[0] > 10, "it holds the token loss"


@pytest.mark.parametrize("with_decoder", [False, True])
def test_videos_train_the_same_in_micro_batches(train, corpus, tmp_path, with_decoder):
    flags = ["--train-data", corpus / "videos.csv", "--frames", 3, "--max-bad-fraction", 0.2]
    flags += ["--global-batch-size", 22, "--steps", 3, "--lr", 1e-3]
    flags += [] if with_decoder else ["--model", write_model(tmp_path / "clip")]
    command(*train(tmp_path / "whole", *flags, "--val-data", corpus / "videos.csv", "--views", 2))
    command(*train(tmp_path / "cut", *flags, "--batch-size", 8))
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert [x["samples"] for x in records(tmp_path / "cut")] == [20] * 3
    assert len(records(tmp_path / "cut", "events", "bad_sample")) == 6
    assert "video_to_text_R@1" in records(tmp_path / "whole", "results")[0]["metrics"]


def test_coca_trains_and_writes_under_autocast(train, corpus, tmp_path):
    command(*train(tmp_path / "run", "--precision", "amp_bf16", "--steps", 3, "--lock-image"))
    losses = [x["loss"] for x in records(tmp_path / "run")]
    assert losses[-1] < losses[0]
    flags = ["--task", "caption", "--beams", 2, "--max-tokens", 2, "--precision", "amp_bf16"]
    flags += ["--data", corpus / "stills.csv", "--output", tmp_path / "out.json"]
    command("eval", "--model", tmp_path / "run", *flags)
    assert len(read_result(tmp_path / "out.captions.json")) == 20


def test_a_caption_loss_that_cannot_work_is_refused(train, tmp_path):
    seeing = write_coca(tmp_path / "seeing", no_causal_mask=True)
    with pytest.raises(UserError, match="would learn to copy"):
        command(*train(tmp_path / "run", "--model", seeing))
    with pytest.raises(UserError, match="no caption decoder"):
        command(*train(tmp_path / "run", "--model", "tiny", "--coca-caption-loss-weight", 1))
