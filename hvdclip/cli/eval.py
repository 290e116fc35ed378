"""Evaluate a model on one task or on a suite of them, alone or as one worker of a job.

Example:
  hvdclip eval --model logs/vit-b --task zeroshot --data imagenet/val --output zeroshot.json
  horovodrun -np 8 hvdclip eval --model logs/vit-b --suite suite.yaml --output suite.json
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.cli.arguments import parse
from hvdclip.config.evaluation import EvalCommand
from hvdclip.errors import UserError


def read_config(words: Sequence[str]) -> EvalCommand:
    return parse("eval", __doc__, EvalCommand, words)


def main(words: Sequence[str]) -> int:
    config = read_config(words)
    from hvdclip.evaluation.registry import find_task
    from hvdclip.evaluation.suite import Entry, evaluate, read_suite

    if config.suite:
        entries = read_suite(config.suite, config.settings)
    else:
        entries = [Entry(find_task(str(config.task)), config.settings)]
        if not isinstance(config.settings, entries[0].task.config_class):
            raise UserError(f"--task {config.task} has flags of its own. Use `hvdclip probe`.")
    evaluate(entries, config.encoder, config.output, as_suite=bool(config.suite))
    return 0
