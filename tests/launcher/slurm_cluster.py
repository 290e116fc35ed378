"""A real Slurm with three nodes, each in its own network namespace, with two pretended GPUs."""

import contextlib
import shlex

from tests.jobs import ROOT, Job, require, run
from tests.launcher.namespaces import HOSTS, HUB, inside, namespaces

NODES = dict(zip(["n1", "n2", "n3"], HOSTS, strict=True))
_SETTINGS = """
ClusterName=test
SlurmctldHost=controller({hub})
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
ReturnToService=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmctldPidFile={folder}/controller.pid
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm:
    def __init__(self, folder, spaces):
        self.folder, self.spaces = folder, spaces
        self.env = {"SLURM_CONF": folder / "slurm.conf"}

    def job(self, *words, env=None, **options):
        """A command on the login node."""
        words = [*inside(self.spaces[HUB]), *words]
        return Job(*words, env=self.env | (env or {}), fresh=True, cwd=ROOT, **options)

    def __call__(self, command, *words, env=None, code=0):
        words = [*inside(self.spaces[HUB]), *shlex.split(command), *words]
        return run(*words, env=self.env | (env or {}), fresh=True, cwd=ROOT, code=code).strip()


@contextlib.contextmanager
def slurm_cluster(folder):
    require("/usr/sbin/slurmctld", "/usr/sbin/slurmd", "srun")
    nodes = [f"NodeName={name} NodeAddr={x} CPUs=2 Gres=gpu:2\n" for name, x in NODES.items()]
    (folder / "slurm.conf").write_text("".join(nodes) + _SETTINGS.format(hub=HUB, folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")
    with namespaces() as spaces, contextlib.ExitStack() as daemons:
        slurm = Slurm(folder, spaces)

        def start(address, name, *words):
            words = [*inside(spaces[address], name), *words, "-D"]
            return daemons.enter_context(Job(*words, env=slurm.env, fresh=True, timeout=40))

        start(HUB, "controller", "/usr/sbin/slurmctld", "-c")
        for name in NODES:
            (folder / f"spool-{name}").mkdir()
        for name, node in {k: start(x, k, "/usr/sbin/slurmd") for k, x in NODES.items()}.items():
            node.wait_until(lambda name=name: "State=IDLE " in slurm(f"scontrol show node {name}"))
        yield slurm
