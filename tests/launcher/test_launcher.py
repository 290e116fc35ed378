"""`hvdclip launch` under every kind of fault. Each job must end as the unbroken run."""

import http.client
import json
import os
import pickle
import signal
import time
from base64 import b64encode

import psutil
import pytest

from hvdclip.cli.main import main
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, require, run
from tests.runs import (
    assert_one_curve,
    assert_same_run,
    last_checkpoint,
    records,
    steps_done,
    worker_pids,
)


def launch(*flags):
    require("horovod")
    return [*HVDCLIP, "launch", *flags, "--"]


def assert_all_gone(folder):
    pids = {x["pid"] for group in records(folder, "events", "workers") for x in group["workers"]}
    deadline = time.monotonic() + 10
    while alive := [
        x for x in psutil.process_iter(["status"]) if x.pid in pids and x.info["status"] != "zombie"
    ]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


def test_kills_at_every_point_of_a_step(training, tmp_path, capsys):
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("encode", rank=1, step=2),
        fault("loss", rank=0, step=5),
        fault("backward", rank=2, step=8),
        fault("synchronize", rank=0, step=11),
        fault("records", rank=0, step=14),  # Between the commit and its line.
        fault("checkpoint", rank=0, step=17),
        fault("update", rank=0, step=24),  # Two at once.
        fault("update", rank=1, step=24),
        full_size=3,
        full_until=23,
    )
    words = training.words(folder, "--save-every-steps", 17, "--batch-size", 10)
    output = run(*launch("-np", 3), *words, env=faults.env)
    assert not faults.unfired()
    assert_same_run(folder, training.reference())
    assert_one_curve(folder)
    recoveries = records(folder, "events", "recovered")
    assert len(recoveries) == 7 and all(x["steps_redone"] <= 1 for x in recoveries)
    assert not records(folder, "events", "resumed")
    made_up = [x["step"] for x in records(folder, "events", "checkpoint")]
    assert len(made_up) == 2 and 17 <= made_up[0] < 24, "the save that was due"
    assert not list(folder.glob("checkpoints/.*"))
    assert output.count("was ended by SIGKILL") == 8 and "Traceback" not in output
    assert len(list(folder.glob("workers/*/worker-*.log"))) >= 3
    assert_all_gone(folder)
    main(["status", str(folder), "--json"])
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["recoveries"]) == ("finished", 30, 7)


def test_faults_while_regrouping_a_freeze_and_a_drain(training, tmp_path):
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("encode", rank=2, step=2),
        fault("start", after=0),  # Its replacement dies at the start,
        fault("start", 4, after=1),  # the next is slower than the heartbeat's timeout,
        fault("sync", rank=0, after=2),  # and its source dies while sending.
        fault("sync", rank=2, after=3),  # Then a receiver dies.
        fault("encode", "SIGSTOP", rank=0, step=14, after=4),
        fault("connect", rank=1, after=5, step=20),  # While Gloo connects.
        fault("encode", "SIGTERM", rank=0, step=20, after=5),
        full_size=3,
        full_until=19,
    )
    output = run(
        *launch("-np", 3, "--heartbeat-timeout", 3), *training.words(folder), env=faults.env
    )
    assert not faults.unfired()
    assert_same_run(folder, training.reference())
    assert "was silent for" in output and "has left" in output
    assert "meeting again" in output and "SIGABRT" not in output
    assert not records(folder, "events", "resumed"), "the state must have lived through it all"
    assert 20 in [x["step"] for x in records(folder, "events", "checkpoint")], "the drain's save"
    assert not [
        x for x in records(folder, "events", "recovered") if x["step"] >= 20 and x["steps_redone"]
    ]
    assert_all_gone(folder)


def test_all_die_then_the_launcher_then_ctrl_c(training, tmp_path):
    folder, gates = tmp_path / "run", [tmp_path / "gate1", tmp_path / "gate2"]
    faults = Faults(
        tmp_path / "faults",
        fault("update", rank=0, step=8),
        fault("update", rank=1, step=8),
        fault("update", gates[0], rank=0, step=13),
        fault("update", gates[1], rank=0, step=20),
        step_seconds=0.1,
    )
    command = [*launch("-np", 2), *training.words(folder, "--save-every-steps", 5)]
    with Job(*command, env=faults.env, fresh=True) as job:
        job.wait_until(lambda: faults.fired(2))
        assert [x["step"] for x in records(folder, "events", "resumed")] == [5]
        check_exposure(psutil.Process(job.process.pid), tmp_path)
        os.kill(worker_pids(folder)[1], signal.SIGSTOP)
        job.process.kill()
        time.sleep(0.5)
        gates[0].touch()
    assert_all_gone(folder)
    assert last_checkpoint(folder).name == "step_00000013", "the frozen worker woke, and both saved"
    with Job(*command, env=faults.env, fresh=True) as job:
        job.wait_until(lambda: faults.fired(3))
        os.killpg(job.process.pid, signal.SIGINT)
        job.wait_until(lambda: "Saving and stopping" in job.output)
        gates[1].touch()
        assert job.finish(143).count("stopped by a signal") == 1
    assert last_checkpoint(folder).name == f"step_{steps_done(folder):08d}" != "step_00000030"
    assert_all_gone(folder)
    training.here(folder)
    assert_same_run(folder, training.reference())
    assert_one_curve(folder)


def check_exposure(launcher, scratch):
    processes = [launcher, *launcher.children(recursive=True)]
    listening = [x for p in processes for x in p.net_connections() if x.status == "LISTEN"]
    assert [x.laddr.ip for x in listening] == ["127.0.0.1"]

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(scratch / "unpickled"),)

    for method, path, body, status in [
        ("PUT", "/worker_addresses/worker0:0", b64encode(pickle.dumps(Payload())), 403),
        ("HEAD", "/setup.py", None, 405),
        ("PUT", "/hvdclip_stop/worker0", b'[2, "not from a worker"]', 200),  # And ignored.
    ]:
        connection = http.client.HTTPConnection(*listening[0].laddr, timeout=10)
        connection.request(method, path, body)
        assert connection.getresponse().status == status
    assert not (scratch / "unpickled").exists()


def test_a_drop_below_the_minimum_and_back(training, tmp_path):
    folder, hosts = tmp_path / "run", tmp_path / "hosts"
    hosts.write_text("localhost:2\n")
    slow = Faults(tmp_path / "faults", step_seconds=0.25)
    with Job(
        *launch("--hostfile", hosts, "--min-np", 2), *training.words(folder), env=slow.env
    ) as job:
        job.wait_until(lambda: steps_done(folder) >= 1)
        hosts.write_text("localhost:1\n")
        job.wait_until(lambda: "Waiting for workers: 1 of at least 2" in job.output)
        waiting_at = steps_done(folder)
        time.sleep(1)
        assert steps_done(folder) == waiting_at < 30
        hosts.write_text("localhost:2\n")
        job.finish()
    assert {x["world_size"] for x in records(folder)} == {2}
    assert not records(folder, "events", "recovered") + records(folder, "events", "resumed")
    assert_same_run(folder, training.reference())


def test_a_crash_loop_ends_with_the_first_real_error(training, tmp_path):
    faults = Faults(tmp_path / "faults", *[fault("encode", "raise", step=3)] * 9)
    output = run(*launch("-np", 1), *training.words(tmp_path / "run"), env=faults.env, code=3)
    assert 3 <= 9 - len(faults.unfired()) <= 4
    assert output.count("Traceback") == 1
    assert "a planned fault" in output.partition("keep failing")[2]


def test_a_stuck_worker_is_killed_though_its_heart_beats(training, tmp_path):
    folder = tmp_path / "run"
    faults = Faults(tmp_path / "faults", fault("encode", tmp_path / "never", rank=1, step=25))
    env = faults.env | {"HVDCLIP_COLLECTIVE_TIMEOUT": 3}
    output = run(*launch("-np", 2, "--heartbeat-timeout", 3), *training.words(folder), env=env)
    assert "kept the others waiting" in output
    assert_same_run(folder, training.reference())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-np 2", "end `hvdclip launch` with"),
        ("-np 2 --min-np 3 -- TRAIN", "in the order"),
        ("-np 3 -H localhost:2 -- TRAIN", "only 2 slot"),
        ("-H=-oProxyCommand=true -- TRAIN", "is not a host"),
        ("--hostfile nowhere -- TRAIN", "cannot read the host file"),
        ("--host-discovery-script false -- TRAIN", "failed with exit code 1"),
        ("-np 1 --network-interface nothing -- TRAIN", "unknown --network-interface"),
        ("-- TRAIN", "give the number of workers"),
        ("--backend ssh -np 2 -- TRAIN", "needs -H"),
        ("--backend slurm -H a -- TRAIN", "takes no list of hosts"),
        ("--backend slurm -- TRAIN", "runs within a Slurm job"),
        ("--backend ray -- TRAIN", "with -np or --max-np"),
        ("-np 2 --ray-resources GPU=2 -- TRAIN", "uses one GPU"),
        ("-np 2 --ray-resources GPU -- TRAIN", "Write NAME=AMOUNT"),
        ("-np 2 -- TRAIN --lrr 1", "Did you mean --lr"),
    ],
)
def test_mistakes_start_no_worker(training, tmp_path, flags, words):
    train = " ".join(training.words(tmp_path / "run"))
    assert words in run(*HVDCLIP, "launch", *flags.replace("TRAIN", train).split(), code=2)
    assert not (tmp_path / "run").exists()
