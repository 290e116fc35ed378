"""Limits are read from trees laid out as the kernel's."""

import os
import threading

import psutil
import pytest

from hvdclip import cgroups
from hvdclip.runs import checkpoints, writer

MB = 2**20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n".replace("HERE", str(tmp_path)))

    return write


def test_version_2_with_the_limits_on_an_ancestor(machine):
    machine(
        {
            "cgroup": "0::/job/step",
            "mountinfo": "30 25 0:26 / HERE/tree rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
            "tree/job/cpu.max": "250000 100000",
            "tree/job/memory.max": 100 * MB,
            "tree/job/memory.current": 90 * MB,
            "tree/job/memory.stat": f"anon 1\nactive_file {5 * MB}\ninactive_file {15 * MB}",
            "tree/job/step/cpu.max": "max 100000",
            "tree/job/step/memory.max": "max",
            "tree/job/step/memory.current": MB,
        }
    )
    assert (cgroups.usable_cores(), cgroups.available_memory()) == (3, 30 * MB)


def test_version_1_in_a_container_that_sees_only_its_own_cgroup(machine):
    machine(
        {
            "cgroup": "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/",
            "mountinfo": "1 0 0:1 /docker/a HERE/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
            "2 0 0:2 /docker/a HERE/memory ro - cgroup cgroup rw,memory",
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 100 * MB,
            "memory/memory.usage_in_bytes": 90 * MB,
            "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {15 * MB}",
        }
    )
    assert (cgroups.usable_cores(), cgroups.available_memory()) == (1, 25 * MB)
    machine({"cpu/cpu.cfs_quota_us": -1})
    assert cgroups.usable_cores() == 64


def test_without_cgroups_the_machine_counts(machine):
    assert cgroups.usable_cores() == 64
    assert cgroups.available_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.5)


def test_a_checkpoint_that_cannot_be_copied_is_written_at_once(training, tmp_path, monkeypatch):
    threads, write = [], checkpoints.write

    def note_and_write(*arguments):
        threads.append(threading.current_thread())
        write(*arguments)

    monkeypatch.setattr(checkpoints, "write", note_and_write)
    monkeypatch.setattr(writer, "available_memory", iter([2**40, 1000]).__next__)
    training.here(tmp_path / "run", "--stop-at-step", 3, "--save-every-steps", 1)
    assert [x is threading.main_thread() for x in threads] == [False, True, True]
