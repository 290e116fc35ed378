"""Run train, eval, another worker's command or a script as an elastic job, replacing lost workers.

Example:
  hvdclip launch -np 4 -- train --config run.yaml
  hvdclip launch -np 16 --min-np 8 -H node1:8,node2:8 -- train --config run.yaml
  hvdclip launch --backend ray -np 8 --max-np 32 -- train --config run.yaml
  hvdclip launch -np 4 -- python script.py
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path

from hvdclip.cache import cache_folder
from hvdclip.cli import train
from hvdclip.cli.arguments import parse, split_at_command
from hvdclip.cli.main import WORKER_COMMANDS
from hvdclip.config.launcher import LaunchConfig
from hvdclip.errors import JobStop, UserError
from hvdclip.launcher.command import is_python, worker_arguments


def main(words: Sequence[str]) -> int:
    own, command = split_at_command("launch", words, WORKER_COMMANDS)
    config = parse("launch", __doc__, LaunchConfig, own)
    # A missing script or a mistyped flag is found here, before any worker has started.
    arguments = worker_arguments(command)
    if not is_python(command[0]):
        importlib.import_module(f"hvdclip.cli.{command[0]}").read_config(command[1:])
    from hvdclip.elastic.environment import RUN_EXISTS
    from hvdclip.launcher.supervisor import Launcher
    from hvdclip.runs.layout import IDENTITY
    from hvdclip.runs.lease import remove_if_unused
    from hvdclip.training.resume.identity import run_folder

    run = run_folder(train.read_flags(command[1:])) if command[0] == "train" else None
    logs = Path(config.worker_logs or (run / "workers" if run else cache_folder("logs")))
    is_new = run is not None and not run.exists()
    env = {RUN_EXISTS: "1"} if run and (run / IDENTITY).exists() else {}
    try:
        Launcher(config, arguments, logs, env, run).run()
    except JobStop as stop:
        if run and is_new and stop.exit_code == UserError.exit_code:
            remove_if_unused(run)
        raise
    return 0
