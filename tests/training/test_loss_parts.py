"""Masking, Matryoshka and a teacher in the trainer, against dense losses on the whole batch."""

import copy
import logging
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hvdclip
from hvdclip.config.data import ReadConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import with_fast_resize
from hvdclip.data.opening import open_dataset
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from hvdclip.training.objectives.distilled import DistilledObjective
from tests.datasets import write_model, write_pairs
from tests.losses import dense
from tests.runs import assert_same_run, records
from tests.text.encoders import triplets, write_encoder, write_lines

ROWS = 12
USUAL = {
    "global_batch_size": ROWS,
    "batch_size": 5,
    "steps": 1,
    "lr": 1e-3,
    "warmup": 0,
    "precision": "fp64",
}
USUAL |= {"workers": 0, "report_to": "none", "save_frequency": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Twelve rows of nine files, one of which is a copy, and seven captions."""
    folder = tmp_path_factory.mktemp("parts")
    write_pairs(folder, 9)
    shutil.copy(folder / "0.png", folder / "8.png")
    rows = [{"file": f"{n % 9}.png", "caption": f"a thing, {n % 7}"} for n in range(ROWS)]
    write_lines(folder / "images.jsonl", rows)
    texts = [{"query": a, "response": b, "rejected_response": c} for a, b, c in triplets(ROWS)]
    write_lines(folder / "texts.jsonl", texts)
    write_model(folder / "student", text={"layers": 1})
    write_model(folder / "teacher", {"image_size": 24}, {"context_length": 9}, embed_dim=10)
    write_encoder(folder / "encoder", **NO_DROPOUT)
    write_encoder(folder / "wider", hidden_size=24)
    return folder


@pytest.fixture
def train(folder, tmp_path):
    def train(name="run", model=folder / "student", data=folder / "images.jsonl", **flags):
        model, data = (x if isinstance(x, nn.Module | list) else str(x) for x in (model, data))
        return hvdclip.train(model, data, logs=tmp_path, name=name, **USUAL | flags).path

    return train


def embed(name, data, loss=None):
    """The model, and its vectors for the rows as the first epoch has them."""
    model = build_model(ModelConfig(model=str(name)), loss)
    model.network.double().eval()
    transform = with_fast_resize(model.a.transform())
    with Loader(open_dataset(str(data), ReadConfig()), transform, workers=0) as loader:
        rows = loader.submit(range(ROWS), seed=0, epoch=0).result()
    texts = [x.texts[0] for x in rows.samples] + [y for x in rows.samples for y in x.negatives]
    a, b = model.a.embed(model.a.collate(rows.inputs)), model.b.embed(model.b.collate(texts))
    return model, a, b[:ROWS], b[ROWS:]


def assert_first_step(run, loss, network):
    loss.backward()
    norm = torch.cat([x.grad.flatten() for x in network.parameters() if x.grad is not None]).norm()
    step = records(run)[0]
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-9)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_all_three_give_the_dense_step_and_the_teacher_runs_once(
    folder, train, name, monkeypatch, caplog
):
    encode, taught = DistilledObjective.encode_targets, []

    def counted(objective, batch):
        network = objective._teacher._model.network
        if not taught:
            network.visual.ln_post.register_forward_hook(lambda *x: taught.append(len(x[2])))
            taught.append(0)
        return encode(objective, batch)

    monkeypatch.setattr(DistilledObjective, "encode_targets", counted)
    flags = {"distill_model": str(folder / "teacher"), "distill_weight": 0.7, "fast_path": False}
    flags |= {
        "mask_duplicates": True,
        "matryoshka_dims": [8, 3],
        "val_data": f"{folder}/images.jsonl",
    }
    run = train(loss=name, **flags)
    assert sum(taught) == 2 + ROWS, "The trial takes two rows, and validation none."
    assert "has random weights, so it has nothing to teach" in caplog.text

    model, a, b, _ = embed(folder / "student", folder / "images.jsonl", LossConfig(loss=name))
    teacher, *targets, _ = embed(folder / "teacher", folder / "images.jsonl")
    targets.append(teacher.network.logit_scale.exp())
    learned = list(model.loss_arguments().values())
    ids = [n % 9 % 8 for n in range(ROWS)], [n % 7 for n in range(ROWS)]

    def loss(a, b):
        own = getattr(dense, name)(a, b, *learned, ids=ids)
        return own + 0.7 * dense.distillation(a, b, learned[0], *targets)

    assert_first_step(run, dense.matryoshka(loss, [a, b], [8, 3]), model.network)


def test_text_encoders_distil_at_the_temperature_of_infonce(folder, train):
    student, teacher, data = f"hf:{folder}/encoder", f"hf:{folder}/wider", folder / "texts.jsonl"
    flags = {"distill_model": teacher, "matryoshka_dims": [4], "loss_options": {"temperature": 0.1}}
    run = train(model=student, data=data, **flags)
    (model, *vectors), (_, *targets, _) = embed(student, data), embed(teacher, data)
    counts = [len(x[2]) for x in triplets(ROWS)]

    def loss(a, b, negatives):
        own = dense.infonce(a, b, negatives, counts, 0.1)
        return own + dense.distillation(a, b, 10, *targets, 10)

    assert_first_step(run, dense.matryoshka(loss, vectors, [4]), model.network)


def test_a_run_keeps_its_teachers_checkpoint_and_refuses_another(folder, train, tmp_path, caplog):
    text = {"model": f"hf:{folder}/encoder", "data": folder / "texts.jsonl", "steps": 3}
    teacher = train("teacher", **text, stop_at_step=1)
    train("unbroken", **text, distill_model=str(teacher))
    assert "of an unfinished run" in caplog.text
    train(**text, distill_model=str(teacher), stop_at_step=1)
    train("teacher", **text)
    train(**text, distill_model=str(teacher), stop_at_step=2)
    moved = shutil.move(teacher / "checkpoints" / "step_00000001", tmp_path / "moved")
    with pytest.raises(UserError, match=r"not the one that it began with.*checkpoint of step 1"):
        train(**text, distill_model=str(teacher))
    assert_same_run(train(**text, distill_model=str(moved)), tmp_path / "unbroken")


class Towers(nn.Module):
    def __init__(self, returns_ids=True):
        super().__init__()
        self.a, self.b, self.returns_ids = nn.Linear(4, 6), nn.Linear(4, 6), returns_ids

    def forward(self, x, kind):
        return {"a": self.a(x), "b": self.b(x), "b_ids": kind if self.returns_ids else None}


def own_loss(a, b, logit_scale, b_ids=None):
    return dense.clip(a, b, logit_scale, ids=[b_ids])


@pytest.mark.parametrize("loss", ["clip", own_loss])
def test_a_users_module_gives_its_own_ids(train, loss):
    x, kinds, module = dense.unit_rows(ROWS, 4, 0).detach(), torch.arange(ROWS) % 5, Towers()
    module.double().logit_scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    start = {name: x.clone() for name, x in module.state_dict().items()}
    items, flags = list(zip(x, kinds, strict=True)), {"mask_duplicates": True, "loss": loss}
    run = train(model=module, data=items, matryoshka_dims=[2], **flags)
    module.load_state_dict(start)
    vectors, scale = [F.normalize(side(x)) for side in (module.a, module.b)], module.logit_scale
    wanted = dense.matryoshka(lambda a, b: own_loss(a, b, scale.exp(), kinds), vectors, [2])
    assert_first_step(run, wanted, module)
    with pytest.raises(UserError, match="cannot tell which of your samples are equal"):
        train("without", Towers(returns_ids=False), items, **flags)


class Wider(nn.Module):
    def __init__(self, seed=0, noise=0):
        super().__init__()
        self.noise = noise
        self.register_buffer("maps", dense.unit_rows(8, 9, seed).detach().view(2, 4, 9))
        self.register_buffer("logit_scale", torch.tensor(3.0))

    def forward(self, x, kind):
        return tuple(x.mul_(2).add_(self.noise * torch.randn_like(x)) @ self.maps)


def test_a_users_module_learns_from_another(train, monkeypatch):
    x, module = dense.unit_rows(ROWS, 4, 0).detach(), Towers(returns_ids=False).double()
    module.logit_scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    start, items = copy.deepcopy(module), [(row, 0) for row in x]
    flags = {"data": items, "distill_model": f"{__name__}:Wider", "steps": 2}
    run = train(model=module, stop_at_step=1, **flags)
    vectors = *(F.normalize(side(x)) for side in (start.a, start.b)), start.logit_scale.exp()
    taught = dense.distillation(*vectors, *F.normalize(x @ Wider().maps, dim=2), math.exp(3))
    assert_first_step(run, dense.clip(*vectors) + taught, start)
    for name, teacher, message in [
        ("run", Wider(seed=1), "not the one that it began with"),
        ("noisy", Wider(noise=1), "other vectors alone than in a batch"),
        ("unfit", nn.Linear(2, 2), "the teacher failed on a trial batch"),
        ("itself", module, "returns another module"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
            patch.setitem(globals(), "Wider", teacher)
            train(name, module, **flags)


def test_masking_is_advised_once_where_the_data_repeats(folder, train, caplog):
    caplog.set_level(logging.INFO, "hvdclip")
    train(steps=3, stop_at_step=2)
    train(steps=3)
    train("masked", mask_duplicates=True)
    train("distinct", f"hf:{folder}/encoder", folder / "texts.jsonl")
    (advice,) = [x for x in caplog.messages if "--mask-duplicates" in x]
    assert advice.startswith("10 of 12 rows") and "same file or caption" in advice


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"matryoshka_dims": [16, 8]}, "always trained. Give only widths below 16"),
        ({"matryoshka_dims": [8, 8]}, "a width twice"),
        ({"distill_weight": 2}, "--distill-weight needs a teacher"),
        ({"distill_model": "tiny", "distill_weight": 0}, "ignores the teacher"),
        ({"distill_model": "hf:{}/encoder"}, "reads texts, but the data holds images"),
        ({"distill_model": "hf:{}/nowhere"}, "the teacher: --distill-model hf:.* is no folder"),
        ({"distill_model": "mine.models:teacher"}, "cannot prepare the data"),
    ],
)
def test_a_mistake_is_refused_before_the_run_begins(folder, train, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(**{k: x.format(folder) if isinstance(x, str) else x for k, x in flags.items()})
    assert not (tmp_path / "run").exists()
