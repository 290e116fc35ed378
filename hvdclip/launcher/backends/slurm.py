"""Runs workers on the nodes of this Slurm job, and of jobs that lend it theirs, with srun."""

from __future__ import annotations

import functools
import os
import re
import shutil
from dataclasses import dataclass

from hvdclip.config.launcher import LaunchConfig
from hvdclip.distributed import slurm
from hvdclip.distributed.network import is_local, listening_address
from hvdclip.errors import UserError
from hvdclip.launcher.backends.base import (
    BOOT,
    Backend,
    Connection,
    ProcessConnection,
    Slot,
    numbered,
)
from hvdclip.launcher.hosts import Discovery

_SECONDS_BETWEEN_LOOKS = 10
# srun takes these for options, and they describe the whole job, or another job than the step's.
_OF_THE_JOB = re.compile(r"(SLURM_(?!CONF$|CONF_SERVER$|JWT$)|SRUN_).*|CUDA_VISIBLE_DEVICES")


def is_the_plain_choice(config: LaunchConfig) -> bool:
    """Not for one of several tasks, which each want their own node, nor for -np on one node."""
    is_a_task = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    is_all_here = os.environ.get("SLURM_JOB_NUM_NODES") == "1" and "SLURMD_NODENAME" in os.environ
    in_a_job = "SLURM_JOB_ID" in os.environ and shutil.which("srun") is not None
    return in_a_job and not is_a_task and not (is_all_here and config.num_proc)


@dataclass(frozen=True)
class _Node:
    job: str
    address: str
    gpus: int


class SlurmBackend(Backend):
    def __init__(self, config: LaunchConfig) -> None:
        if "SLURM_JOB_ID" not in os.environ:
            raise UserError("--backend slurm runs within a Slurm job. Use sbatch or salloc.")
        self._config, self._job = config, os.environ["SLURM_JOB_ID"]
        self._nodes: dict[str, _Node] = {}
        self._describe = functools.cache(_describe)
        self._is_local = functools.cache(is_local)
        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        self._slots_without_gpus = -(-(config.num_proc or 1) // nodes)
        self._discovery = Discovery(self._look, _SECONDS_BETWEEN_LOOKS)
        if (slots := len(self.slots())) < (config.num_proc or 0):
            self.close()
            raise UserError(
                f"Slurm job {self._job} has only {slots} slot(s). Lower -np, or raise --slots."
            )

    def slots(self) -> list[Slot]:
        return numbered(self._discovery.hosts)

    def listening_address(self, interface: str | None) -> str:
        return listening_address([x.address for x in self._nodes.values()], interface)

    def is_remote(self, host: str) -> bool:
        return not self._is_local(self._nodes[host].address)

    def connect(self, host: str) -> Connection:
        """One step on each node, so that Slurm can end that of a lost node alone."""
        node = self._nodes[host]
        is_here = (node.job, host) == (self._job, os.environ.get("SLURMD_NODENAME"))
        if is_here and "SLURM_STEP_ID" not in os.environ:
            # A batch script has all of its node. And srun answers SIGTERM by killing its step, so
            # when every process is signalled, these workers are the ones that live to save.
            return ProcessConnection(BOOT)
        step = f"--jobid={node.job} --nodelist={host} --nodes=1 --ntasks=1 --job-name=hvdclip"
        # All that the job has on the node, whatever other steps use.
        whole = "--overlap --whole --mem=0 --cpu-bind=none"
        whole += f" --gres=gpu:{node.gpus}" if node.gpus else ""
        plain = "--mpi=none --export=ALL --chdir=/"
        env = {name: x for name, x in os.environ.items() if not _OF_THE_JOB.fullmatch(name)}
        return ProcessConnection(["srun", *f"{step} {whole} {plain}".split(), *BOOT], env)

    def close(self) -> None:
        self._discovery.stop()

    def _look(self) -> dict[str, int]:
        listing = slurm.ask("squeue", "--me", "--all", "--noheader", "--format=%A|%T|%N|%j")
        jobs = [line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3]
        own = [(job, nodes) for job, _, nodes, _ in jobs if job == self._job and nodes]
        if not own:
            raise UserError(f"Slurm job {self._job} has no nodes. Start hvdclip in a running job.")
        lent = [
            (job, nodes)
            for job, state, nodes, name in jobs
            if (state, name) == ("RUNNING", f"hvdclip-{self._job}")
        ]
        found: dict[str, _Node] = {}
        for job, nodes in own + sorted(lent):
            # Two jobs' GPUs on one node would need two steps there, so the first job has it.
            found |= {k: x for k, x in self._describe(job, nodes).items() if k not in found}
        self._nodes = self._nodes | found
        slots = self._config.discovery.slots
        return {name: slots or x.gpus or self._slots_without_gpus for name, x in found.items()}


def _describe(job: str, nodes: str) -> dict[str, _Node]:
    gpus, addresses = slurm.gpus_by_node(job), slurm.node_addresses(nodes)
    return {x: _Node(job, addresses.get(x, x), gpus.get(x, 0)) for x in slurm.node_names(nodes)}
