"""LoRA, an average, masking, Matryoshka widths and a teacher in one run, through a kill."""

import pytest
import torch
from safetensors.torch import load_file

from tests.datasets import write_model
from tests.faults import Faults, fault
from tests.fine_tuning.conftest import with_weights
from tests.jobs import HVDCLIP, elastic_horovodrun, run
from tests.runs import assert_same_run, last_checkpoint, records


def test_three_workers_with_a_kill_end_as_one_does(files, training, tmp_path):
    teacher = with_weights(write_model(tmp_path / "teacher", {"image_size": 24}, embed_dim=12))
    parts = {
        "lora": ["--lora-rank", 2],
        "ema": ["--ema-decay", 0.8],
        "masking": ["--mask-duplicates"],
        "widths": ["--matryoshka-dims", 8, 4],
        "teacher": ["--distill-model", teacher],
    }
    usual = ["--model", f"local-dir:{files}/vit", "--steps", 12, "--lr", 1e-2]
    flags = [*usual, *(x for words in parts.values() for x in words)]
    flags += ["--val-data", files / "test.csv", "--text-layer-decay", 0.5]
    one, three = training.here(tmp_path / "one", *flags), tmp_path / "three"
    # Rank 0 dies as the others update their weights and their average.
    faults = Faults(tmp_path / "faults", fault("update", rank=0, step=5))
    words = training.words(three, *flags, "--batch-size", 7)
    run(*elastic_horovodrun(3), *HVDCLIP, *words, env=faults.env)
    assert not faults.unfired()
    assert [x["world_size"] for x in records(three)][::11] == [3, 2]
    assert_same_run(three, one)

    def stored(folder, name):
        return load_file(last_checkpoint(folder) / f"{name}.safetensors")

    for name in ("model", "lora", "ema"):
        torch.testing.assert_close(stored(three, name), stored(one, name), rtol=0, atol=1e-9)
    start = load_file(one / "checkpoints/start/model.safetensors")
    key = "visual.transformer.resblocks.0.attn.in_proj_weight"
    weights = torch.stack(
        [x[key].flatten() for x in (start, stored(one, "model"), stored(one, "ema"))]
    )
    assert torch.pdist(weights).min() > 1e-3
    for found, expected in zip(records(three, "results"), records(one, "results"), strict=True):
        assert found["step"] == expected["step"]
        assert found["metrics"] == pytest.approx(expected["metrics"], abs=1e-6)

    for left_out in ("masking", "widths", "teacher"):
        others = [x for name, words in parts.items() if name != left_out for x in words]
        without = training.here(tmp_path / left_out, *usual, *others, "--stop-at-step", 1)
        assert abs(records(without)[0]["loss"] - records(one)[0]["loss"]) > 1e-3, left_out
