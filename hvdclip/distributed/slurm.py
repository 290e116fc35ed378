"""Asks Slurm about jobs and nodes, through its commands."""

from __future__ import annotations

import functools
import os
import re
import subprocess

from hvdclip.errors import UserError

_SECONDS = 60


def ask(*command: str) -> str:
    # The user's own defaults for squeue would filter its answer.
    env = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"cannot run Slurm's {command[0]}: {error}. Check that it works.") from None
    if result.returncode != 0:
        said = (result.stderr or result.stdout).strip()[-300:]
        raise UserError(f"`{' '.join(command)}` failed ({said}). Check that Slurm answers.")
    return result.stdout


@functools.cache
def node_names(nodes: str) -> list[str]:
    """Of a list such as gpu[01-04,07]. It does not involve the controller."""
    return ask("scontrol", "show", "hostnames", nodes).split()


def node_addresses(nodes: str) -> dict[str, str]:
    """A node's name need not be one that resolves."""
    listing = ask("scontrol", "--oneliner", "show", "node", nodes)
    return dict(re.findall(r"^NodeName=(\S+).* NodeAddr=(\S+)", listing, re.MULTILINE))


def gpus_by_node(job: str) -> dict[str, int]:
    """How many GPUs the job has on each of its nodes."""
    details = ask("scontrol", "--details", "show", "job", job)
    found: dict[str, int] = {}
    for nodes, resources in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details, re.M):
        # As in gpu:a100:4(IDX:0-3), with one such entry for each type.
        counts = re.findall(r"(?:^|,)(?:gres[:/])?gpu(?::[^:(,]+)?:(\d+)(?=\(|,|$)", resources)
        found |= dict.fromkeys(node_names(nodes), sum(map(int, counts)))
    return found
