"""A job on a real Ray cluster, whose nodes are network namespaces."""

import contextlib
import json
import secrets
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, require, run
from tests.launcher.namespaces import HOSTS, HUB, inside, kill_all_in, namespaces
from tests.launcher.test_launcher import assert_all_gone
from tests.runs import assert_same_run, last_checkpoint, records, worker_hosts, worker_pids

RAY = Path(sys.executable).with_name("ray")
ENV = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ADDRESS": f"{HUB}:6379"}
ENV |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# Ray's own default takes a minute to give a node up.
HEALTH = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
HEALTH |= {"health_check_timeout_ms": 3000, "health_check_failure_threshold": 3}


class Cluster:
    def __init__(self, spaces, stack):
        self.spaces, self._stack = spaces, stack
        self.head = inside(spaces[HUB])
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # Short, for its sockets' sake.
        head = f"--head --include-dashboard=false --temp-dir={folder} --num-cpus=0".split()
        self._start(HUB, "head", *head, f"--system-config={json.dumps(HEALTH)}")

    def add(self, number):
        """A node with one pretended GPU."""
        words = [f"--address={ENV['RAY_ADDRESS']}", "--num-cpus=1", "--num-gpus=1"]
        self._start(HOSTS[number - 1], f"n{number}", *words)

    def remove(self, number):
        kill_all_in(self.spaces[HOSTS[number - 1]])

    def status(self):
        return " ".join(run(*self.head, RAY, "status", env=ENV, fresh=True).split())

    def _start(self, address, name, *words):
        start = f"start --block --disable-usage-stats --node-ip-address={address}".split()
        command = [*inside(self.spaces[address], name), RAY, *start, *words]
        env = ENV | {"PYTHONUNBUFFERED": 1, "CUDA_VISIBLE_DEVICES": "7"}
        node = self._stack.enter_context(
            Job(*command, "--object-store-memory=80000000", env=env, fresh=True)
        )
        node.wait_until(lambda: "Ray runtime started" in node.output)


@pytest.fixture
def cluster():
    require("ray")
    with namespaces() as spaces, contextlib.ExitStack() as stack:
        yield Cluster(spaces, stack)


def test_a_kill_a_node_that_goes_and_one_that_comes(cluster, training, tmp_path):
    folder, gates = tmp_path / "run", {step: tmp_path / f"gate{step}" for step in (8, 16)}
    plan = [fault("update", gate, rank=0, step=step) for step, gate in gates.items()]
    plan.append(fault("encode", rank=1, step=3))
    faults = Faults(tmp_path / "faults", *plan, full_size=2, full_until=16)
    cluster.add(1)
    cluster.add(2)
    launch = [
        *cluster.head,
        *HVDCLIP,
        *["launch", "--backend", "ray", "-np", "2", "--max-np", "3", "--"],
    ]
    with Job(*launch, *training.words(folder), env=ENV | faults.env, fresh=True) as job:
        job.wait_until(lambda: faults.fired(0))
        assert sorted(worker_hosts(folder)) == ["n1", "n2"]
        for pid in worker_pids(folder):
            assert psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] == "7", "the node's own"
        job.wait_until(lambda: "{'GPU': 1.0}: 1+ pending" in cluster.status(), "a request for more")
        cluster.remove(1)
        gates[8].touch()
        job.wait_until(lambda: worker_hosts(folder) == ["n2"])
        cluster.add(3)
        job.wait_until(lambda: faults.fired(1))
        assert worker_hosts(folder) == ["n2", "n3"]
        assert "going to 1" in run(*HVDCLIP, "scale", folder, 1)
        gates[16].touch()
        output = job.finish()
    assert not faults.unfired() and "Traceback" not in output and worker_hosts(folder) == ["n2"]
    assert len(records(folder, "events", "recovered")) == 2
    assert not records(folder, "events", "resumed")
    assert_same_run(folder, training.reference())

    folder, gate = tmp_path / "orphaned", tmp_path / "gate"
    faults = Faults(tmp_path / "more faults", fault("update", gate, rank=0, step=3))
    launch = [*cluster.head, *HVDCLIP, "launch", "-np", 1, "--"]
    submitted = {"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}  # As `ray job submit` sets it.
    with Job(*launch, *training.words(folder), env=ENV | faults.env | submitted, fresh=True) as job:
        job.wait_until(lambda: faults.fired(0))
        shell = psutil.Process(worker_pids(folder)[0]).parents()[1]
        relay = shell.parent()
        job.process.kill()
        assert not psutil.wait_procs([relay], 60)[1], "Ray ends the launcher's actors"
        time.sleep(1)
        gate.touch()
    assert_all_gone(folder)
    assert last_checkpoint(folder).name == "step_00000003", "its worker has saved"
