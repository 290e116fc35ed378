"""The bitwise run that these tests train, and how to tell that two runs have the same bits."""

import hashlib

import torch

from hvdclip.runs.checkpoints import read_state
from tests.runs import last_checkpoint, records

# Five micro-batches, of which the last is short.
BITWISE = "--bitwise", "--batch-size", 12, "--check-every-steps", 5
OF_THE_STEP = "step", "loss", "grad_norm", "grad_digest", "rescaled", "batch_digest", "logit_scale"


def sha256(run):
    return hashlib.sha256((last_checkpoint(run) / "model.safetensors").read_bytes()).hexdigest()


def assert_same_bits(run, reference):
    found, expected = ([[x[k] for k in OF_THE_STEP] for x in records(y)] for y in (run, reference))
    assert found == expected and all(x["grad_digest"] for x in records(run))
    assert sha256(run) == sha256(reference)
    ours, theirs = (read_state(last_checkpoint(x))["optimizer"]["state"] for x in (run, reference))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
