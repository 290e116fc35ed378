"""Evaluation at Matryoshka's widths equals that of a model whose projections are cut."""

from unittest import mock

import pytest
import torch

import hvdclip
from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.models.registry import build_model
from hvdclip.runs import layout
from tests.datasets import write_model
from tests.runs import records

SUITE = """
- {task: zeroshot, data: test.csv, templates: templates.txt}
- {task: retrieval, data: captions.csv}
- {task: retrieval, data: beir}
"""


def test_each_width_scores_like_a_cut_model_and_nothing_is_encoded_twice(
    trained, data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(data)
    (tmp_path / "suite.yaml").write_text(SUITE)
    weights = build_model(ModelConfig(model=str(trained))).network.state_dict()
    weights |= {x: weights[x][:, :5] for x in ("visual.proj", "text_projection")}
    torch.save(weights, tmp_path / "cut.pt")
    flags = {"suite": tmp_path / "suite.yaml", "precision": "fp64", "feature_cache_gb": 0}
    with mock.patch.object(Encoder, "_vectors", autospec=True, side_effect=Encoder._vectors) as spy:
        narrow = write_model(tmp_path / "cut", embed_dim=5)
        cut = hvdclip.evaluate(model=narrow, pretrained=tmp_path / "cut.pt", workers=0, **flags)
        once = spy.call_count
        found = hvdclip.evaluate(model=trained, matryoshka_dims=[9, 5], workers=0, **flags)
        assert spy.call_count == 2 * once + 3  # Each entry tries one text, to learn the width.
    found = found["results"]
    assert [x.get("width") for x in found] == [None, 9, 5] * 3
    for whole, ours, theirs in zip(found[::3], found[2::3], cut["results"], strict=True):
        assert whole["metrics"] != ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-9)
    assert capsys.readouterr().out.count("width=5") == 3
    with pytest.raises(UserError, match="has 17, but the model's vectors have 16"):
        hvdclip.evaluate(model=trained, matryoshka_dims=17, **flags)


def test_training_reports_each_width_and_can_keep_the_best_at_one(model, data, tmp_path):
    test, templates = data / "test.csv", data / "templates.txt"
    best = "held/dim4_text_to_image_mean_rank"
    flags = {"precision": "fp64", "workers": 0, "templates": templates}
    run = hvdclip.train(
        *(model, data / "train.csv"),
        **{"val_data": {"held": test}, "zeroshot_data": test, "best_metric": best},
        **{"epochs": 2, "global_batch_size": 50, "lr": 3e-3, "report_to": "none"},
        **flags | {"logs": tmp_path, "matryoshka_dims": 4},
    ).path
    results = records(run, "results")
    last = results[-2]["metrics"] | results[-1]["metrics"]
    assert "held/val_loss" in last and "held/dim4_val_loss" not in last
    for task, name, start in [
        ("zeroshot", "acc1", "dim4_zeroshot_"),
        ("retrieval", "text_to_image_mean_rank", "held/dim4_"),
    ]:
        _, after = hvdclip.evaluate(model=run, task=task, data=test, matryoshka_dims=4, **flags)[
            "results"
        ]
        assert last[start + name] == after["metrics"][name]
    lowest = min((x["metrics"][best], x["step"]) for x in results if best in x["metrics"])
    assert (run / "checkpoints/best").resolve() == layout.checkpoint_path(run, lowest[1])


class Identity(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, y):
        return x * self.scale, y


def test_a_users_own_module_is_validated_at_each_width(tmp_path):
    a, noise = torch.randn(2, 32, 8, generator=torch.Generator().manual_seed(0))
    pairs = torch.utils.data.TensorDataset(a, a + noise)
    flags = {"steps": 1, "global_batch_size": 8, "workers": 0, "report_to": "none"}
    run = hvdclip.train(
        Identity(), pairs, val_data=pairs, logs=tmp_path, matryoshka_dims=4, **flags
    ).path
    metrics = records(run, "results")[-1]["metrics"]
    for start, width in [("", 8), ("dim4_", 4)]:
        x, y = (torch.nn.functional.normalize(side[:, :width]) for side in pairs.tensors)
        ranks = (x @ y.T >= (x @ y.T).diag()[:, None]).sum(1)
        assert metrics[f"{start}a_to_b_mean_rank"] == ranks.double().mean()
