"""The agent on each host, and the choice of a backend."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from hvdclip.config.launcher import LaunchConfig
from hvdclip.launcher.backends.registry import choose_backend
from tests.faults import Faults, fault
from tests.jobs import Job, require, run
from tests.launcher.test_launcher import assert_all_gone, launch
from tests.runs import assert_same_run, records, worker_pids

SCRIPT = """
import os, random, sys
was_warm = "torch" in sys.modules
import numpy, torch
print("found", was_warm, torch.get_num_threads(), os.environ["HVDCLIP_SLOT"], end=" ")
print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())
"""
# As much of CUDA's driver as a library needs to spoil forks.
DRIVER = """
static int started;
int cuInit(int flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { return started ? 0 : 3; }
"""


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_script_is_forked_warm_only_on_request(tmp_path, is_warm):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = ["--warm-start"] * is_warm
    output = run(*launch("-np", 2, *flags), "python", "script.py", cwd=tmp_path, fresh=not is_warm)
    found = sorted(x.split()[1:] for x in output.splitlines() if x.startswith("found"))
    assert [x[:3] for x in found] == [[str(is_warm), "1", slot] for slot in "01"]
    assert len({draw for x in found for draw in x[3:]}) == 6, "each has random numbers of its own"


def test_an_agent_whose_imports_start_cuda_forks_no_warm_workers(tmp_path):
    require("cc")
    build = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "driver.so", "-xc", "-"]
    subprocess.run(build, input=DRIVER.encode(), cwd=tmp_path, check=True)
    (tmp_path / "careful.py").write_text("import ctypes; driver = ctypes.CDLL('./driver.so')")
    (tmp_path / "eager.py").write_text("import careful; careful.driver.cuInit(0)")
    program = """import sys
from hvdclip.launcher.agent.worker import WorkerStarter
starter = WorkerStarter(sys.argv[1:])
starter.warm_up({"interface": "lo", "share_of_cores": 1, "env": {}})
print(starter._is_warm)"""
    env = {"HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1"}
    for module, is_warm in [("careful", True), ("eager", False), ("missing", False)]:
        assert run(sys.executable, "-c", program, module, env=env, cwd=tmp_path) == f"{is_warm}\n"


def test_replacements_fork_from_the_agent_and_a_dead_agent_is_replaced(training, tmp_path):
    folder, gate = tmp_path / "run", tmp_path / "gate"
    plan = [fault("encode", rank=1, step=2), fault("update", gate, rank=0, step=8)]
    faults = Faults(tmp_path / "faults", *plan, full_size=2, full_until=8)
    words = training.words(folder, "--save-every-steps", 5)
    with Job(*launch("-np", 2), *words, env=faults.env) as job:
        job.wait_until(lambda: faults.fired(1))
        (agent,) = {psutil.Process(x).parent() for x in worker_pids(folder)}
        assert all(psutil.Process(x).cmdline() == agent.cmdline() for x in worker_pids(folder))
        limits = agent.rlimit(psutil.RLIMIT_NOFILE)
        agent.rlimit(psutil.RLIMIT_NOFILE, (agent.num_fds() - 2, limits[1]))
        os.kill(worker_pids(folder)[1], signal.SIGKILL)
        job.wait_until(lambda: "failed: cannot fork" in job.output)
        assert psutil.pid_exists(worker_pids(folder)[0])
        agent.kill()
        assert "was lost" in job.finish()
    assert not faults.unfired()
    assert [x["step"] for x in records(folder, "events", "resumed")] == [5]
    assert_same_run(folder, training.reference())
    assert_all_gone(folder)


def test_an_agent_that_can_no_longer_start_ends_the_job(training, tmp_path):
    folder, site = tmp_path / "run", tmp_path / "site"
    site.mkdir()
    faults = Faults(tmp_path / "faults", fault("update", tmp_path / "never", step=2))
    with Job(
        *launch("-np", 1), *training.words(folder), env=faults.env | {"PYTHONPATH": site}
    ) as job:
        job.wait_until(lambda: faults.fired(0))
        (site / "sitecustomize.py").write_text("raise SystemExit('a broken environment')")
        psutil.Process(worker_pids(folder)[0]).parent().kill()
        assert "keep failing" in (output := job.finish(3)) and "a broken environment" in output


@pytest.mark.parametrize(
    ("variables", "flags", "backend"),
    [
        ("", {"num_proc": 2}, "local"),
        ("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=2 SLURMD_NODENAME=a", {"num_proc": 2}, "slurm"),
        ("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1 SLURMD_NODENAME=a", {"num_proc": 2}, "local"),
        ("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1 SLURMD_NODENAME=a", {}, "slurm"),
        ("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1", {"num_proc": 2}, "slurm"),  # salloc's login node.
        ("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2", {"num_proc": 2}, "local"),
        ("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=2", {"backend": "local"}, "local"),
        ("RAY_JOB_CONFIG_JSON_ENV_VAR={}", {"num_proc": 2}, "ray"),
        ("RAY_ADDRESS=auto", {"num_proc": 2}, "local"),
    ],
)
def test_the_backend_is_chosen_where_that_is_plain(monkeypatch, variables, flags, backend):
    require("srun")
    for name in [x for x in os.environ if x.startswith(("SLURM", "RAY"))]:
        monkeypatch.delenv(name)
    for setting in variables.split():
        monkeypatch.setenv(*setting.split("="))
    assert choose_backend(LaunchConfig(**flags)) == backend
