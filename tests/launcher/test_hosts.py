"""A job over ssh on three hosts, each a network namespace of this machine."""

import contextlib
import os
import shlex

import psutil
import pytest

from hvdclip.errors import UserError
from hvdclip.launcher.hosts import parse_hosts
from hvdclip.textfiles import read_text
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, ROOT, Job, require
from tests.launcher.namespaces import HOSTS, HUB, kill_all_in, namespaces, sh
from tests.runs import assert_same_run, records, worker_pids

AWKWARD = "two words, 'quotes', \"$HOME\", `id`, \\ and\na second line"


@pytest.fixture
def network(tmp_path):
    """Yields each address's namespace."""
    require("nft", "ssh", "/usr/sbin/sshd")
    with namespaces() as spaces, contextlib.ExitStack() as cleanup:
        sh(f"ssh-keygen -q -t ed25519 -N '' -f {tmp_path}/key")
        os.makedirs("/run/sshd", exist_ok=True)
        for host in HOSTS:
            env = {
                "SSH_ADDRESS": host,
                "SSH_AUTHORIZED_KEYS": tmp_path / "key.pub",
                "TMPDIR": tmp_path,
                "OF_THE_HOST": f"{spaces[host]} {AWKWARD}",
                "OF_BOTH": "the host's",
            }
            command = ["ip", "netns", "exec", spaces[host], ROOT / "docker/host.sh"]
            sshd = cleanup.enter_context(Job(*command, env=env, fresh=True))
            sshd.wait_until(lambda host=host: sh(f"ip netns exec {spaces[host]} ss -Htln"))
        yield spaces


def test_a_job_outlives_a_partition_and_a_lost_host(training, tmp_path, network):
    folder, gates = tmp_path / "run", [tmp_path / "gate1", tmp_path / "gate2"]
    plan = [fault("encode", gates[0], rank=0, step=5), fault("encode", gates[1], rank=0, step=18)]
    faults = Faults(tmp_path / "faults", *plan, full_size=3, full_until=17)
    launch = [
        *HVDCLIP,
        "launch",
        "-H",
        ",".join(HOSTS),
        "--heartbeat-timeout",
        4,
        "--ssh-port",
        2222,
    ]
    launch += ["--ssh-identity-file", tmp_path / "key", "--ssh-option"]
    launch += [f"UserKnownHostsFile={tmp_path}/known", "ConnectTimeout=2", "--"]

    def namespace_of_rank(rank):
        pid = records(folder, "events", "workers")[-1]["workers"][rank]["pid"]
        return sh(f"ip netns identify {pid}").strip()

    def sizes():
        return [x["world_size"] for x in records(folder)]

    inside = ["ip", "netns", "exec", network[HUB]]
    env = faults.env | {"OF_BOTH": "the launcher's"}
    with Job(*inside, *launch, *training.words(folder), env=env, fresh=True) as job:
        job.wait_until(lambda: faults.fired(0))
        assert {namespace_of_rank(rank) for rank in range(3)} == {network[x] for x in HOSTS}
        for rank, pid in enumerate(worker_pids(folder)):
            variables = psutil.Process(pid).environ()
            assert variables["OF_THE_HOST"] == f"{namespace_of_rank(rank)} {AWKWARD}"
            assert variables["OF_BOTH"] == "the launcher's"
        (listener,) = sh(f"{shlex.join(inside)} ss -Htln").splitlines()
        assert f" {HUB}:" in listener
        cut_off = f"ip netns exec {namespace_of_rank(0)} nft"
        sh(f"{cut_off} add table inet cut")
        for hook in ("input", "output"):
            chain = f"{hook} {{ type filter hook {hook} priority 0; policy drop; }}"
            sh(f"{cut_off} 'add chain inet cut {chain}'")
        gates[0].touch()
        job.wait_until(lambda: 2 in sizes(), "a step without the host that is cut off")
        sh(f"{cut_off} delete table inet cut")
        job.wait_until(lambda: faults.fired(1))
        assert sizes()[-1] == 3, "the host must be back"
        lost = namespace_of_rank(1)
        sh(f"ip -n {lost} link set eth0 down")
        kill_all_in(lost)
        gates[1].touch()
        output = job.finish()
    assert output.count("was silent for") == 2 and sizes()[-1] == 2
    assert_same_run(folder, training.reference())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_host_files_as_people_save_them(tmp_path, encoding):
    text = "# Büro\r\nnode1:2 \r\n\r\nnode2 slots=4  # MPI\r\nnode3\r\nnode4;8\r\n;\r\nnode3\t2"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    lines = read_text(tmp_path / "hosts", "the host file").split("\n")
    assert parse_hosts(lines, 1, "hosts") == {"node1": 2, "node2": 4, "node3": 3, "node4": 8}
    with pytest.raises(UserError, match=r"hosts, entry 9: 'host;slots' is not a host"):
        parse_hosts([*lines, "host;slots"], 1, "hosts")
