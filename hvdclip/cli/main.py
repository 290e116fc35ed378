"""Picks the command, and turns every deliberate stop into one message and an exit code."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from hvdclip.cli.exiting import exit_with, ignoring_a_closed_stdout
from hvdclip.elastic import environment, job, stopping
from hvdclip.elastic.stderr_logging import log_to_stderr
from hvdclip.errors import JobStop, unknown_name

# Each command is the module of its name here. Its docstring is its help, and its
# `main(words) -> int` imports nothing heavy until the flags have been parsed.
COMMANDS = {
    "install-horovod": "Build Horovod against the installed torch.",
    "doctor": "Show what is installed, and test collective operations.",
    "demo": "Train on digits with two workers, and kill one on the way.",
    "launch": "Run train, eval, another worker's command or a script as an elastic job.",
    "drill": "Check on your own model and data that faults change nothing.",
    "report": "Write one HTML page about runs, or compare results.",
    "status": "Show a run's progress, workers and faults.",
    "stop": "Make a run's job save and stop.",
    "scale": "Change the number of workers of a run's job.",
    "check": "Decode a dataset, and report its contents and bad samples.",
    "train": "Train a contrastive model, alone or as one worker of a job.",
    "replay": "Compute steps of a --bitwise run again, and show their worst samples.",
    "eval": "Run zero-shot classification, retrieval, or a suite of tasks.",
    "probe": "Fit and test linear probes, on one model or several.",
    "embed": "Write a dataset's features as .npy files.",
    "mine": "Find hard negatives for pairs of texts.",
    "predict": "Label new data with a probe's head.",
    "search": "Find the samples of an embed folder that are nearest to a text or a file.",
    "export": "Write a model for open_clip, transformers, sentence-transformers or ONNX.",
}


# Every worker of a job runs these.
WORKER_COMMANDS = ("train", "replay", "eval", "probe", "embed", "mine", "predict")


def main(words: Sequence[str]) -> int:
    """Run one command in this process. A `JobStop` is raised, not printed."""
    if not words or words[0] in ("-h", "--help"):
        print(_overview())
        return 0 if words else 2
    if words[0] == "--version":
        from importlib.metadata import version

        print("hvdclip", version("hvdclip"))
        return 0
    if words[0] not in COMMANDS:
        raise unknown_name("command", words[0], COMMANDS)
    module = importlib.import_module(f"hvdclip.cli.{words[0].replace('-', '_')}")
    return module.main(words[1:])


def run() -> NoReturn:
    """The program."""
    # The collector would spend seconds on the objects that importing torch creates. A job turns
    # it back on when it starts its work.
    gc.set_threshold(500_000)
    # Some versions of transformers read this once, on import. See `models.remote_code`.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    environment.shorten_spinning()
    words = sys.argv[1:]
    is_work = words and words[0] in WORKER_COMMANDS and not {"-h", "--help"} & set(words)
    with log_to_stderr(), ignoring_a_closed_stdout():
        try:
            code = _work(words) if is_work else main(words)
        except JobStop as stop:
            code = stopping.announce(stop)
        except KeyboardInterrupt:
            code = 130
    exit_with(code)


def _work(words: Sequence[str]) -> int:
    job.become_worker(is_one_call=True)
    with job.refusing_early_exit():
        main(words)
    return stopping.announce_finish()


def _overview() -> str:
    lines = [f"  {name:<17}{summary}" for name, summary in COMMANDS.items()]
    example = "Example:\n  hvdclip train --model tiny --train-data pairs.csv --epochs 1"
    ending = "`hvdclip COMMAND --help` lists a command's flags."
    return "\n".join(["usage: hvdclip COMMAND [flags]", "", *lines, "", example, "", ending])
