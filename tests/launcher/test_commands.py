"""The doctor, the demo, and the files under launch/ and docker/."""

import re
import sys

import pytest
import yaml

from hvdclip.cli.arguments import parse, split_at_command
from hvdclip.config.launcher import LaunchConfig
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, ROOT, horovodrun, require, run


def test_doctor():
    require("horovod")
    assert "Two workers gathered and summed correctly" in run(*HVDCLIP, "doctor")


def test_the_doctors_check_on_one_worker_and_with_a_wrong_sum(tmp_path):
    check = [sys.executable, "-m", "hvdclip.launcher.collective_check", "cpu"]
    assert "One worker gathered and summed correctly" in run(*horovodrun(1), *check)
    place = "hvdclip.distributed.horovod.group:HorovodGroup.gather"
    faults = Faults(tmp_path, *(fault(place, "skip_fused_sums", rank=x) for x in (0, 1)))
    output = run(*HVDCLIP, "doctor", env=faults.env, code=3)
    assert not faults.unfired() and output.count("got a wrong fused sum") == 1


def test_discovery_from_a_file(tmp_path):
    (tmp_path / "hosts").write_text("\ufeffa:2\r\n# none\n\nb slots=4 # x\n")
    assert run(ROOT / "launch/discovery/file.sh", tmp_path / "hosts").split() == ["a:2", "b:4"]


@pytest.mark.parametrize("file", ["docker/compose.yaml", "launch/kubernetes/mpijob.yaml"])
def test_the_manifests_launch_with_flags_that_exist(file):
    manifest = yaml.safe_load((ROOT / file).read_text())
    if "services" in manifest:
        words = manifest["services"]["launcher"]["command"]
    else:
        pod = manifest["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]
        words = pod["containers"][0]["args"]
    own, command = split_at_command("launch", words[2:], ["train"])
    assert parse("launch", None, LaunchConfig, own).ssh.ssh_port == 2222 and command[0] == "train"


def test_the_demo(tmp_path):
    require("horovod")
    output = run(*HVDCLIP, "demo", cwd=tmp_path, timeout=550)
    assert "Rank 0 was killed" in output and list(tmp_path.glob("logs/demo-*/report.html"))
    first, second = re.findall(r"\b[0-9a-f]{64}\b", output)
    assert first == second and output.rstrip().endswith("The two runs have the same bits.")
    accuracies = re.search(r"Held-out accuracy: (.*)% zero-shot, (.*)% with", output).groups()
    assert min(map(float, accuracies)) >= 90
