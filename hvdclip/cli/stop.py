"""Make a run's job save and stop, and wait until it has. The job's own command continues it.

It works from any machine that can write the run folder.

Example:
  hvdclip stop logs/vit-b
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from hvdclip.cli.arguments import parse
from hvdclip.config.launcher import StopConfig
from hvdclip.errors import JobStop
from hvdclip.runs import layout, lease, requests

_SECONDS_TO_SAVE = 3600


def main(words: Sequence[str]) -> int:
    run = Path(parse("stop", __doc__, StopConfig, words).run)
    requests.ask(run, requests.Request())
    print("The job saves and stops after its current step.", flush=True)
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while lease.is_held(run):
        if time.monotonic() > deadline:
            raise JobStop(f"the job of {run} has not stopped within an hour. Look at its log.")
        time.sleep(0.2)
    saved = layout.checkpoint_folders(run)
    print(f"Stopped. The last checkpoint is {saved[-1]}." if saved else "Stopped before any save.")
    return 0
