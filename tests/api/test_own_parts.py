"""A user's own module, dataset, loss, optimiser and callbacks get all that the trainer has."""

import csv
import errno
import functools
import math
import os

import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import hvdclip
from hvdclip import outages
from hvdclip.cli.main import main
from hvdclip.data.randomness import seed_generators
from hvdclip.errors import JobStop
from tests.api import parts
from tests.api.parts import Pairs, Towers, assert_same_weights, sgd, train, train_densely
from tests.runs import assert_same_run, records

adamw = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.2)


def losses(run):
    return [x["loss"] for x in records(run.path)]


@pytest.mark.parametrize(("workers", "batch_size"), [(0, 10), (1, 1), (3, 4)])
def test_it_trains_as_one_dense_loop(tmp_path, workers, batch_size):
    model, dense = Towers(), Towers()
    run = train(tmp_path, model, lr=0.01, workers=workers, batch_size=batch_size)
    assert losses(run) == pytest.approx(train_densely(dense, Pairs(), adamw), abs=1e-10)
    assert_same_weights(model, dense)
    assert (run.path, run.step) == (tmp_path / "run", parts.STEPS)
    loaded = Towers(seed=1).double()
    loaded.load_state_dict(load_file(run.checkpoint / "model.safetensors"))
    assert_same_weights(loaded, dense)
    assert all(x.grad is None for x in model.parameters())


def test_a_run_continues_and_a_finished_one_gives_its_weights(tmp_path, caplog):
    unbroken = train(tmp_path, reference := Towers(), name="unbroken", optimizer=sgd)
    assert train(tmp_path, optimizer=sgd, stop_at_step=4).step == 4
    for _ in range(2):
        run = train(tmp_path, model := Towers(seed=1), optimizer=sgd)
        assert_same_weights(model, reference)
    assert_same_run(run.path, unbroken.path)
    assert caplog.text.count("began from other ones") == 2


def margin_loss(a, b, logit_scale, margin=0.2):
    scores = logit_scale * a @ b.T
    return F.relu(scores - scores.diag()[:, None] + margin).mean()


@pytest.mark.parametrize(
    ("loss", "dense"),
    [
        (margin_loss, margin_loss),
        (functools.partial(margin_loss, margin=3), functools.partial(margin_loss, margin=3)),
        (hvdclip.ClipLoss(), parts.clip_loss),
        (open_clip.ClipLoss(), parts.clip_loss),
    ],
)
def test_its_own_loss_and_optimiser(tmp_path, loss, dense):
    model, expected = Towers(), Towers()
    train(tmp_path, model, loss=loss, optimizer=sgd)
    train_densely(expected, Pairs(), sgd, dense)
    assert_same_weights(model, expected)


def test_each_group_of_an_optimiser_follows_the_schedule(tmp_path):
    model, seen = Towers(), []

    def by_tower(_):
        groups = [{"params": model.a.parameters(), "lr": 0.01}]
        groups += [{"params": [*model.b.parameters(), *model.rare.parameters()]}]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        optimizer.register_step_pre_hook(
            lambda x, *_: seen.append([g["lr"] for g in x.param_groups])
        )
        return optimizer

    run = train(tmp_path, model, optimizer=by_tower, warmup=4)
    assert seen[2] == pytest.approx([0.005, 0.05, 0.05]) and records(run.path)[2]["lr"] == 0.05
    assert records(run.path)[-1]["logit_scale"] != records(run.path)[0]["logit_scale"]


class Keywords(Towers):
    def __init__(self):
        super().__init__()
        self.logit_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x, y, words):
        assert words == ["word"] * len(x)
        return {"a": self.a(x), "b": self.b(y), "negatives": self.rare(y).view(len(x), 1, 4)}


class Named(Pairs):
    def collate_fn(self, items):
        x, y, _ = torch.utils.data.default_collate(items)
        return {"x": x, "y": y, "words": ["word"] * len(items)}


def test_keywords_in_and_a_dict_of_the_losss_inputs_out(tmp_path):
    options = {"loss": "infonce", "loss_options": {"temperature": 0.5}}
    cut = train(tmp_path, Keywords(), Named(), batch_size=3, **options)
    assert_same_run(cut.path, train(tmp_path, Keywords(), Named(), name="one", **options).path)
    model, items = Keywords().double(), Named()
    ids = parts.Sampler(items, seed=0, batch_size=parts.BATCH).batch(0, 0)
    batch = items.collate_fn([parts.keyed_item(items, 0, x) for x in ids])
    out = model(batch["x"].double(), batch["y"].double(), batch["words"])
    candidates = F.normalize(torch.cat([out["b"], out["negatives"][:, 0]]))
    expected = F.cross_entropy(F.normalize(out["a"]) @ candidates.T / 0.5, torch.arange(len(ids)))
    assert losses(cut)[0] == pytest.approx(expected.item(), abs=1e-10)


def test_the_modules_own_scale_or_siglips(tmp_path):
    model = Towers()
    model.logit_scale = nn.Parameter(torch.tensor(1.0))
    assert records(train(tmp_path, model).path)[0]["logit_scale"] == pytest.approx(math.e)
    assert model.logit_scale != 1
    run = train(tmp_path, name="siglip", siglip=True)
    assert records(run.path)[0]["logit_scale"] == pytest.approx(10)
    assert load_file(run.checkpoint / "model.safetensors").keys() == Towers().state_dict().keys()


def test_dropout_is_replayed_and_keyed(tmp_path):
    def with_dropout():
        model = Towers()
        model.a.insert(1, nn.Dropout(0.5))
        return model

    flags = {"fixed_micro_batches": True, "optimizer": sgd}
    one = train(tmp_path, with_dropout(), name="one", workers=0, **flags)
    train(tmp_path, with_dropout(), stop_at_step=3, workers=2, **flags)
    assert_same_run(train(tmp_path, with_dropout(), workers=2, **flags).path, one.path)


def test_a_frozen_tower_stays_in_eval_mode_and_a_complex_buffer_intact(tmp_path):
    def locked():
        model = Towers()
        model.a.insert(1, nn.BatchNorm1d(8))
        model.a.requires_grad_(False).eval()
        model.register_buffer("phases", torch.tensor([1j]))
        return model

    model, dense = locked(), locked()
    train(tmp_path, model, optimizer=sgd, val_data=Pairs(), callbacks=[lambda _: model.eval()])
    train_densely(dense, Pairs(), sgd)
    assert_same_weights(model, dense)
    assert model.training and not model.a[1].training and model.phases == 1j


def test_a_loss_that_needs_a_full_batch_on_a_split_with_its_collate_fn(tmp_path):
    def hardest(a, b):
        return (a @ b.T).topk(6).values.mean() - (a * b).sum(1).mean()

    class Unlisted(Keywords):
        def forward(self, x, y, words):
            return self.a(x), self.b(y)

    assert train(tmp_path, Unlisted(), torch.utils.data.Subset(Named(), range(30)), loss=hardest)


class Flawed(Pairs):
    def __getitem__(self, index):
        if index == 7:
            raise OSError("image file is truncated")
        return None if index == 11 else super().__getitem__(index)


def test_bad_samples_are_left_out_named_and_limited(tmp_path):
    with pytest.raises(hvdclip.UserError, match=r"over --max-bad-fraction.*<Flawed>, item"):
        train(tmp_path, train_data=Flawed(), optimizer=sgd, max_bad_fraction=0.01)
    run = train(tmp_path, model := Towers(), Flawed(), optimizer=sgd, max_bad_fraction=0.5)
    train_densely(dense := Towers(), Pairs(), sgd, bad=(7, 11))
    assert_same_weights(model, dense)
    reasons = {x["id"]: x["reason"] for x in records(run.path, "events", "bad_sample")}
    assert "truncated (test_own_parts.py, line" in reasons[7] and "None" in reasons[11]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), FileNotFoundError(2, "gone")])
def test_an_outage_is_waited_for_and_makes_no_sample_bad(tmp_path, monkeypatch, error):
    mark = tmp_path / "outage"

    class Mounted(Pairs):
        def __getitem__(self, index):
            if mark.exists() and (left := int(mark.read_text())):
                mark.write_text(str(left - 1))
                raise error
            return super().__getitem__(index)

    def begin(reads):
        return lambda record: record["step"] == 2 and mark.write_text(str(reads))

    reference = train(tmp_path, name="reference")
    run = train(tmp_path, train_data=Mounted(), workers=0, callbacks=[begin(8)])
    assert mark.read_text() == "0"
    assert_same_run(run.path, reference.path)
    monkeypatch.setenv(outages.TIMEOUT_VARIABLE, "0")
    with pytest.raises(JobStop, match=r"could not read <Mounted>.* is saved"):
        train(tmp_path, train_data=Mounted(), name="long", workers=0, callbacks=[begin(10**6)])
    assert not records(tmp_path / "long", "events", "bad_sample")


def test_a_non_finite_item_is_named(tmp_path):
    data = Pairs()
    data.x[14] = torch.nan
    with pytest.raises(JobStop, match="first side's embedding is not finite for <Pairs>, item 14"):
        train(tmp_path, train_data=data)


def test_validation_callbacks_and_the_report(tmp_path):
    class Watcher:
        def __init__(self):
            self.results = []

        def on_evaluation(self, record):
            self.results.append(record)

    model, held_out, steps, watcher = Towers(), Pairs(15, seed=1), [], Watcher()
    flags = {"lr": 0.01, "callbacks": [steps.append, watcher], "best_metric": "val_loss"}
    run = train(tmp_path, model, val_data=held_out, **flags)
    assert steps == records(run.path) and watcher.results == records(run.path, "results")
    assert [x["step"] for x in watcher.results] == [0, 4, 8, 9]
    assert_same_run(run.path, train(tmp_path, name="plain", lr=0.01).path)

    items = []
    for index in range(15):
        seed_generators("item", None, None, index)
        items.append(held_out[index])
    x, y, is_rare = torch.utils.data.default_collate(items)
    a, b = map(F.normalize, model(x.double(), y.double(), is_rare))
    metrics = watcher.results[-1]["metrics"]
    assert metrics["a_to_b_R@1"] == ((a @ b.T).argmax(1) == torch.arange(15)).double().mean()
    assert metrics["b_to_a_R@1"] == ((a @ b.T).argmax(0) == torch.arange(15)).double().mean()
    assert (run.path / "checkpoints/best").is_symlink()
    assert main(["report", str(run.path)]) == main(["status", str(run.path)]) == 0
    page = (run.path / "report.html").read_text()
    assert "val_loss" in page and "&lt;Towers&gt;" in page


def test_the_command_line_names_them(tmp_path):
    words = "--model tests.api.parts:Towers --train-data tests.api.parts:Pairs --steps 9 --warmup 0"
    words += " --optimizer tests.api.parts:sgd --global-batch-size 10 --lr-scheduler const"
    words += (
        " --val-data tests.api.parts:Pairs --precision fp64 --name cli --callbacks builtins:repr"
    )
    assert main(["train", *words.split(), "--logs", str(tmp_path)]) == 0
    assert_same_run(tmp_path / "cli", train(tmp_path, optimizer=sgd).path)
    assert main(["train", "--config", str(tmp_path / "cli/config.yaml")]) == 0
    with pytest.raises(hvdclip.UserError, match="load_state_dict"):
        hvdclip.evaluate(model=tmp_path / "cli", task="retrieval", data="pairs.csv")


@pytest.mark.parametrize("form", [os.fspath, Image.open, lambda path: path.read_bytes()])
def test_a_dataset_for_a_built_in_model_trains_as_its_table_does(training, tmp_path, form):
    rows = list(csv.reader(training.data.read_text().splitlines()))[1:]

    class Captioned:
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            return form(training.data.parent / rows[index][0]), rows[index][1]

    flags = {"logs": tmp_path, "steps": 3, "batch_size": 8, "precision": "fp64"}
    own = hvdclip.train(training.model, Captioned(), val_data=Captioned(), **flags)
    table = hvdclip.train(training.model, training.data, val_data=training.data, **flags)
    assert_same_run(own.path, table.path)
    ours, theirs = (records(x.path, "results")[0]["metrics"] for x in (own, table))
    assert ours["val_loss"] == pytest.approx(theirs["val_loss"], abs=1e-10)
    assert ours["a_to_b_R@10"] == theirs["image_to_text_R@10"]


def test_an_open_clip_module_with_its_own_preprocessing(training, tmp_path):
    model, _, preprocess = open_clip.create_model_and_transforms(training.model)
    tokens = open_clip.get_tokenizer(training.model)(["a", "b", "c", "d"])
    images = [preprocess(Image.new("RGB", (32, 32), (60 * n, 0, 0))) for n in range(4)]
    expected = open_clip.ClipLoss()(*model(torch.stack(images), tokens))
    data = list(zip(images, tokens, strict=True))
    run = hvdclip.train(model, data, logs=tmp_path, steps=1, global_batch_size=4, batch_size=3)
    assert losses(run) == pytest.approx([expected.item()], rel=1e-5)
