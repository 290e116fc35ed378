"""A batch that runs out of memory is encoded in parts, with the same result."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

import hvdclip
from hvdclip.errors import UserError
from hvdclip.models.open_clip.towers import ImageTower, TextTower
from tests.evaluation.labelled import rows_of, write_table
from tests.runs import records


@contextlib.contextmanager
def room_for(rows):
    """Gives the row counts that were refused. Training's own passes have room."""
    refused = []

    def limited(tower, name):
        encode = tower.encode

        def encode_if_small(self, packed, **options):
            if len(packed[name]) > rows and not torch.is_grad_enabled():
                refused.append(len(packed[name]))
                raise torch.OutOfMemoryError
            return encode(self, packed, **options)

        return mock.patch.object(tower, "encode", encode_if_small)

    with limited(ImageTower, "pixels"), limited(TextTower, "rows"):
        yield refused


def test_embed_halves_once_for_all_batches_and_keeps_the_bad_samples(model, data, tmp_path):
    header, *rows = rows_of(data / "test.csv")
    (broken := tmp_path / "broken.png").write_bytes(b"no image")
    rows[4:8] = [[broken, *row[1:]] for row in rows[4:8]]
    flags = {"model": model, "data": write_table(tmp_path / "table.csv", [header, *rows])}
    flags |= {"batch_size": 16, "precision": "fp64", "feature_cache_gb": 0, "max_bad_fraction": 1}
    hvdclip.embed(**flags, output=tmp_path / "whole")
    with room_for(3) as refused:
        hvdclip.embed(**flags, output=tmp_path / "parts")
    assert refused == [12, 4, 4, 16, 8, 4]  # The images, and then the texts.
    for name in ("features.npy", "ids.npy", "labels.npy"):
        parts, whole = (np.load(tmp_path / x / name) for x in ("parts", "whole"))
        np.testing.assert_allclose(parts, whole, atol=1e-6)
    bad = [(tmp_path / x / "bad_samples.jsonl").read_text() for x in ("parts", "whole")]
    assert bad[0] == bad[1] and bad[0].count("\n") == 4
    with room_for(0), pytest.raises(UserError, match="even with one sample"):
        hvdclip.evaluate(**flags, task="zeroshot", output=tmp_path / "none.json")


def test_the_validation_loss_is_still_that_of_whole_batches(training, tmp_path):
    flags = "--val-data", training.data, "--eval-batch-size", 100, "--steps", 1, "--batch-size", 50
    flags += ("--no-eval-at-start",)
    (whole,) = records(training.here(tmp_path / "whole", *flags), "results")
    with room_for(50) as refused:
        (parts,) = records(training.here(tmp_path / "parts", *flags), "results")
    assert len(refused) == 2
    for name in ("val_loss", "image_to_text_R@10"):
        assert parts["metrics"][name] == pytest.approx(whole["metrics"][name], rel=1e-9)
