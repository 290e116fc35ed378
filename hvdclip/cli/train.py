"""Train a contrastive model, alone or as one worker of a job.

To continue an interrupted run, give the same command again, or only --resume RUN. To change its
learning rate, schedule, length or data, add --amend.

Example:
  horovodrun -np 8 hvdclip train --model ViT-B-32 --train-data 'shards/{00000..00331}.tar' \\
      --global-batch-size 4096 --batch-size 256 --epochs 32 --precision amp_bf16 --name vit-b
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdclip import api
from hvdclip.cli.arguments import given_values
from hvdclip.config.open_clip_flags import ADVICE
from hvdclip.config.parsing import build
from hvdclip.config.training import TrainConfig
from hvdclip.training.resume.stored_flags import complete_command
from hvdclip.training.resume.working_folder import working_in


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """With those that `--resume RUN` stands for."""
    return complete_command(_given(words)).flags


def read_config(words: Sequence[str]) -> TrainConfig:
    """With the defaults of a new run."""
    command = complete_command(_given(words))
    with working_in(command.working_folder):  # A plugin may lie there.
        return build(TrainConfig, command.flags)


def main(words: Sequence[str]) -> int:
    api.train(**_given(words))
    return 0


def _given(words: Sequence[str]) -> dict[str, Any]:
    return given_values("train", __doc__, TrainConfig, words, ADVICE)
