"""Jobs under a real Slurm. Each must end as the unbroken run."""

import shlex
import sys
import time

import psutil
import pytest

from tests.faults import Faults, fault
from tests.jobs import HVDCLIP
from tests.launcher.slurm_cluster import slurm_cluster
from tests.runs import assert_same_run, last_checkpoint, records, worker_hosts, worker_pids

HEARTBEAT_TIMEOUT = 8


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster("scancel --full --signal=KILL --user=root", code=None)


def test_a_kill_the_time_limit_a_lost_node_a_lent_one_a_suspension_and_preemption(
    slurm, training, tmp_path
):
    folder, output = tmp_path / "run", tmp_path / "slurm.out"
    gates = {step: tmp_path / f"gate{step}" for step in (8, 12, 20, 25)}
    plan = [fault("update", gate, rank=0, step=step) for step, gate in gates.items()]
    plan.append(fault("encode", rank=1, step=3))
    faults = Faults(tmp_path / "faults", *plan, full_size=3, full_until=20)
    env = faults.env | {"VENV": sys.prefix}
    env["LAUNCH_FLAGS"] = f"--slots 1 --heartbeat-timeout {HEARTBEAT_TIMEOUT}"
    sbatch = f"sbatch --parsable -N3 --gpus-per-node=1 --time=60 --output={output}"
    job = slurm(sbatch, "launch/slurm/train.sbatch", *training.words(folder)[1:], env=env)

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, output.read_text() + slurm("scontrol show job")
            time.sleep(0.2)

    def reach(step):
        wait_until(lambda: faults.fired(list(gates).index(step)))

    def state():
        return slurm(f"squeue -h -t all -j {job} -o %T")

    reach(8)
    assert len(records(folder, "events", "recovered")) == 1, "the kill"
    slurm(f"scontrol update job={job} TimeLimit=5")  # That is within the script's warning time.
    wait_until(lambda: "Saving and stopping" in output.read_text())
    gates[8].touch()
    wait_until(lambda: state() == "PENDING")
    slurm(f"scontrol update job={job} TimeLimit=60")

    reach(12)
    assert sorted(worker_hosts(folder)) == ["n1", "n2", "n3"]
    slurm("scontrol update node=n3 state=down reason=test")
    gates[12].touch()
    wait_until(lambda: sorted(worker_hosts(folder)) == ["n1", "n2"])
    slurm("scontrol update node=n3 state=resume")
    lend = f"sbatch --parsable -w n3 --gpus-per-node=1 -J hvdclip-{job} -o /dev/null"
    lender = slurm(lend, "--wrap", "sleep infinity")

    reach(20)
    assert sorted(worker_hosts(folder)) == ["n1", "n2", "n3"]
    assert slurm(f"squeue -h -s -j {lender} -o %j").split().count("hvdclip") == 1
    of_the_job = {"SLURM_JOB_ID": job, "TMPDIR": tmp_path}
    assert slurm(f"launch/discovery/slurm.sh hvdclip-{job}", env=of_the_job) == "n1\nn2\nn3"
    pids = worker_pids(folder)
    slurm(f"scontrol suspend {job},{lender}")
    wait_until(lambda: all(psutil.Process(x).status() == psutil.STATUS_STOPPED for x in pids))
    gates[20].touch()
    time.sleep(HEARTBEAT_TIMEOUT + 1)
    slurm(f"scontrol resume {job},{lender}")

    reach(25)
    assert worker_pids(folder) == pids
    slurm("sbatch -p urgent -N3 --exclusive -o /dev/null --wrap true")
    wait_until(lambda: output.read_text().count("Saving and stopping") == 2)
    gates[25].touch()
    wait_until(lambda: state() == "PENDING")
    slurm(f"scancel {lender}")
    wait_until(lambda: state() == "COMPLETED")

    resumed = records(folder, "events", "resumed")
    assert [(x["step"], x["steps_redone"]) for x in resumed] == [(8, 0), (25, 0)]
    assert not faults.unfired()
    assert_same_run(folder, training.reference())


def test_a_job_saves_when_every_one_of_its_processes_is_signalled(slurm, training, tmp_path):
    """The backend is chosen by itself here, and has a worker for each GPU."""
    folder, gate = tmp_path / "run", tmp_path / "gate"
    faults = Faults(tmp_path / "faults", fault("update", gate, rank=0, step=3))
    command = shlex.join([*HVDCLIP, "launch", "--", *training.words(folder)])
    sbatch = ["sbatch", "--wait", "-N2", "--gpus=3", "-o", tmp_path / "slurm.out"]
    with slurm.job(*sbatch, "--wrap", f"exec {command}", env=faults.env) as job:
        job.wait_until(lambda: faults.fired(0))
        assert sorted(worker_hosts(folder)) == ["n1", "n1", "n2"]
        launcher = psutil.Process(worker_pids(folder)[worker_hosts(folder).index("n1")]).parents()[
            1
        ]
        processes = [launcher, *launcher.children(recursive=True)]
        assert "srun" in [x.name() for x in processes]
        for process in processes:
            process.terminate()
        job.wait_until(lambda: "on n2 was" in (tmp_path / "slurm.out").read_text())
        gate.touch()
        job.finish(143)
    assert last_checkpoint(folder).name == "step_00000003"


@pytest.mark.parametrize("flags", ["-N2 -n3 --mpi=none", "-N1 -n2 --mpi=pmi2"])
def test_plain_srun(slurm, training, tmp_path, flags):
    slurm(f"srun {flags}", *HVDCLIP, *training.words(tmp_path / "run"))
    assert len(worker_hosts(tmp_path / "run")) == int(flags[6])
    assert_same_run(tmp_path / "run", training.reference())


def test_each_task_of_srun_takes_its_own_gpu(slurm):
    """Slurm's pretended GPUs are in CUDA_VISIBLE_DEVICES, as real ones would be."""
    program = (
        "import os, time\n"
        "from hvdclip.elastic import environment as e, srun; srun.connect_tasks()\n"
        "seen = os.environ['CUDA_VISIBLE_DEVICES'].split(',')\n"
        "print(os.uname()[1], seen[0 if e.gpu_is_chosen(len(seen)) else e.local_slot()])\n"
        "time.sleep(2 * (e.announced_rank() == 0))"
    )
    for gpus in ("--gpus-per-node=2", "--gpus-per-task=1", "--gres=gpu:2 --gpu-bind=single:1"):
        output = slurm(
            f"srun -N2 --ntasks-per-node=2 -w n1,n2 {gpus}", sys.executable, "-c", program
        )
        assert sorted(output.splitlines()) == ["n1 0", "n1 1", "n2 0", "n2 1"], gpus
