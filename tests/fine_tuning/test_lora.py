"""LoRA and the average of the weights, against dense loops and on every kind of model."""

import copy
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import hvdclip
from hvdclip.models.lora import Adapters
from hvdclip.training.average import WeightAverage
from hvdclip.training.loss_scaler import LossScaler
from hvdclip.training.state import TrainState
from tests.api import parts
from tests.datasets import write_model
from tests.fine_tuning.conftest import with_weights
from tests.models.folders import command, train
from tests.multitask.corpus import write_coca
from tests.runs import assert_same_run, last_checkpoint, records

RANK, ALPHA, DECAY = 2, 3, 0.7


class Attending(nn.Module):
    """Attention reads its weights, where the other layers are called."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.convolution, self.b = nn.Conv1d(1, 4, 3), nn.Linear(6, 4)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
            self.norm = nn.LayerNorm(4)

    def forward(self, x, y, _):
        tokens = self.convolution(x[:, None]).mT
        return self.attention(tokens, tokens, tokens)[0].mean(1), self.norm(self.b(y))


class DenseLora(nn.Module):
    """W + (alpha / rank) B A, written out. `first` gives each adapted weight's A."""

    def __init__(self, model, first):
        super().__init__()
        self.model, self.names = model.double().requires_grad_(False), list(first)
        self.model.norm.requires_grad_(True)
        self.down = nn.ParameterList(x.double() for x in first.values())
        self.up = nn.ParameterList(
            torch.zeros(len(model.get_parameter(x)), RANK).double() for x in first
        )

    def merged(self):
        weights = dict(self.model.named_parameters())
        for name, up, down in zip(self.names, self.up, self.down, strict=True):
            weights[name] = weights[name] + ALPHA / RANK * (up @ down).view_as(weights[name])
        return weights

    def forward(self, *batch):
        return torch.func.functional_call(self.model, self.merged(), batch)


def averaging(model):
    """A copy of the model, and an optimiser factory that keeps the average in that copy."""
    average = copy.deepcopy(model)

    def update(*_):
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = DECAY * mean.data + (1 - DECAY) * weight.data

    def build(groups):
        optimizer = parts.sgd(groups)
        optimizer.register_step_post_hook(update)
        return optimizer

    return average, build


def assert_close(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=1e-9)


def test_the_average_is_that_of_a_dense_loop(tmp_path):
    settings = {"optimizer": parts.sgd, "wd": 0, "ema_decay": DECAY}
    parts.train(tmp_path, stop_at_step=4, **settings)
    run = parts.train(tmp_path, **settings)
    dense = parts.Towers().double()
    average, optimizer = averaging(dense)
    parts.train_densely(dense, parts.Pairs(), optimizer)
    assert_close(load_file(run.checkpoint / "ema.safetensors"), average.state_dict())
    assert_close(load_file(run.checkpoint / "model.safetensors"), dense.state_dict())


def test_lora_is_that_of_a_dense_loop(tmp_path):
    settings = {"optimizer": parts.sgd, "wd": 0, "ema_decay": DECAY, "lora_train_fully": ["norm"]}
    settings |= {"lora_rank": RANK, "lora_alpha": ALPHA}
    # While B is zero, A has no gradient, so after one step it is still as it was drawn.
    first = parts.train(tmp_path, Attending(), stop_at_step=1, **settings).checkpoint
    drawn = {
        key.replace("parametrizations.", "").partition(".0.adapter")[0]: x
        for key, x in load_file(first / "lora.safetensors").items()
        if "lora_A" in key
    }
    attention = {"attention.in_proj_weight", "attention.out_proj.weight"}
    assert set(drawn) == {"convolution.weight", "b.weight", *attention}
    run = parts.train(tmp_path, model := Attending(), **settings)
    dense = DenseLora(Attending(), drawn)
    average, optimizer = averaging(dense)
    losses = parts.train_densely(dense, parts.Pairs(), optimizer)
    assert [x["loss"] for x in records(run.path)] == pytest.approx(losses, abs=1e-9)
    assert all(x.abs().max() > 1e-3 for x in dense.up)
    assert_close(load_file(run.checkpoint / "model.safetensors"), dense.merged())
    assert_close(load_file(run.checkpoint / "ema.safetensors"), average.merged())
    # The caller gets a plain module back. Repeating the call must not add the adapters again.
    for _ in range(2):
        assert_close(model.state_dict(), dense.merged())
        assert list(model.state_dict()) == list(Attending().state_dict())
        assert type(model.b) is nn.Linear and all(x.requires_grad for x in model.parameters())
        parts.train(tmp_path, model, **settings)


@pytest.mark.parametrize("kind", ["vit", "resnet", "coca", "siglip", "clap", "text", "timm"])
def test_every_kind_of_model_trains_resumes_and_exports(files, folder_of, sounds, tmp_path, kind):
    resnet = {"layers": [1, 1, 1, 1], "width": 8, "image_size": 32, "head_width": 64}
    model = {
        "vit": lambda: f"local-dir:{files}/vit",
        "resnet": lambda: with_weights(write_model(tmp_path / kind, resnet)),
        "coca": lambda: with_weights(write_coca(tmp_path / kind)),
        "text": lambda: f"hf:{files}/encoder",
        "timm": lambda: f"timm:test_resnet+hf:{folder_of('gpt2')}",
    }.get(kind, lambda: f"hf:{folder_of(kind)}")()
    data = {"clap": sounds / "train", "text": files / "pairs.jsonl"}.get(kind, files / "train.csv")
    flags = ["--lora-rank", RANK, "--lr", 1e-2, "--batch-size", 4, "--keep-checkpoints", 0]
    run = train(model, data, tmp_path / "run", *flags, "--stop-at-step", 1)
    first = load_file(last_checkpoint(run) / "model.safetensors")
    command("train", "--resume", run)
    assert_same_run(run, train(model, data, tmp_path / "whole", *flags))
    last = load_file(last_checkpoint(run) / "model.safetensors")
    moved = {key for key in last if not torch.equal(first[key], last[key])}
    assert not [x for x in last if "lora" in x or "parametrizations" in x]
    assert not [x for x in moved if "token_embedding" in x or "word_embeddings" in x or "wte" in x]
    attention = {x for x in last if re.search(r"(_proj|query|c_attn)[._]weight$", x)}
    assert attention <= moved and len(moved) >= 8, attention - moved
    command("export", run, "--output", tmp_path / "exported")


def test_a_merged_checkpoint_scores_as_the_adapters_did(files, tmp_path):
    """So does the average, and scoring it during training leaves the run as it is."""
    start = f"local-dir:{files}/vit", files / "train.csv"
    flags = ["--lora-rank", RANK, "--lr", 3e-2, "--steps", 6, "--precision", "fp64"]
    scored = ["--val-data", files / "test.csv", "--val-frequency", 3, "--eval-by-steps"]
    run = train(*start, tmp_path / "run", *flags, *scored, "--ema-decay", DECAY)
    assert_same_run(run, train(*start, tmp_path / "plain", *flags))
    during = {k: v for x in records(run, "results") for k, v in x["metrics"].items()}
    name = "image_to_text_mean_rank"
    assert during[name] != during[f"ema/{name}"]
    for prefix in ("", "ema/"):
        task = {"task": "retrieval", "data": files / "test.csv", "precision": "fp64"}
        after = hvdclip.evaluate(model=run, ema=bool(prefix), **task)["metrics"]
        assert after[name] == pytest.approx(during[prefix + name])


def test_a_branch_and_a_run_without_its_model_go_on_alike(files, tmp_path):
    model = shutil.copytree(files / "encoder", tmp_path / "encoder")
    flags = ["--lora-rank", RANK, "--ema-decay", DECAY, "--steps", 4, "--precision", "fp64"]
    start = f"hf:{model}", files / "pairs.jsonl"
    whole = train(*start, tmp_path / "whole", *flags)
    run = train(*start, tmp_path / "run", *flags, "--stop-at-step", 2)
    shutil.rmtree(model)
    command("train", "--resume", run, "--name", "branch"), command("train", "--resume", run)
    for file in ("model.safetensors", "ema.safetensors"):
        for other in (run, tmp_path / "branch"):
            assert_close(*(load_file(last_checkpoint(x) / file) for x in (other, whole)))


def state_of(model):
    adapters = Adapters(model, rank=RANK, alpha=ALPHA, seed=0, trained_fully=())
    trained = [x for x in model.parameters() if x.requires_grad]
    average, scaler = WeightAverage(model, DECAY), LossScaler(enabled=False)
    state = TrainState(model, parts.sgd(trained), scaler, model.state_dict, adapters, average)
    return state, average, trained


def test_only_the_adapters_are_sent_to_a_worker_that_joins():
    state, _, trained = state_of(Attending())
    sent = state.state_dict()["model"]
    assert len(sent) == len(trained) == 8 and all("lora_" in key for key in sent)


def test_a_save_while_the_average_is_being_scored_confuses_nothing():
    state, average, trained = state_of(Attending())
    for parameter in trained:
        parameter.data += 1
    average.update()
    expected = copy.deepcopy(state.for_checkpoint())
    with average.applied():
        found = state.for_checkpoint()
    for name in ("model", "lora", "ema", "average"):
        assert_close(found[name], expected[name])
    assert not torch.equal(found["model"]["b.weight"], found["ema"]["b.weight"])


def test_merging_changes_no_output():
    model = Attending().double()
    adapters = Adapters(model, rank=RANK, alpha=ALPHA, seed=0, trained_fully=())
    for parameter in adapters.weight_of:
        nn.init.normal_(parameter)
    batch, plain = (*torch.randn(2, 5, 6).double(), None), Attending().double().eval()
    before = plain(*batch)
    plain.load_state_dict(adapters.merged())
    with torch.no_grad():  # Attention then takes torch's fused path.
        torch.testing.assert_close(model.eval()(*batch), plain(*batch))
    assert F.l1_loss(before[0], plain(*batch)[0]) > 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora-alpha", 4], "Add --lora-rank"),
        (["--lora-rank", 2, "--lora-train-fully", "visual.prj"], "visual.proj"),
        (["--lora-rank", 2, "--lock-image", "--lock-text"], "Lock fewer layers"),
        (["--lora-rank", 2, "--lock-image", "--lora-train-fully", "visual.proj"], "is locked"),
        (["--lock-text", "--text-lr-factor", 2], "--text-lr-factor does nothing with --lock-text"),
    ],
)
def test_mistakes(files, tmp_path, flags, message):
    with pytest.raises(hvdclip.UserError, match=message):
        train(f"local-dir:{files}/vit", files / "train.csv", tmp_path / "run", *flags)
