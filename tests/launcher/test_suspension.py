"""Suspended jobs go on, workers that lose their launcher save, and only the end gives 0."""

import contextlib
import os
import signal
import time

import psutil

from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, elastic_horovodrun, horovodrun, run
from tests.launcher.test_launcher import assert_all_gone, launch
from tests.runs import assert_same_run, last_checkpoint, records, steps_done, worker_pids

HEARTBEAT_TIMEOUT = 3
GLOO_TIMEOUT = 30


class GatedJob(Job):
    """Rank 0 waits in each of `steps` until it is let through."""

    def __init__(self, start, training, folder, steps, **options):
        self.folder = folder
        self._gates = {x: folder.with_name(f"{folder.name}.{x}") for x in steps}
        plan = [fault("update", gate, rank=0, step=x) for x, gate in self._gates.items()]
        self._faults = Faults(folder.with_name(f"{folder.name}.faults"), *plan)
        super().__init__(*start, *training.words(folder), env=self._faults.env, **options)

    def reach(self, step):
        self.wait_until(lambda: self._faults.fired(list(self._gates).index(step)))

    def let_through(self, step):
        self._gates[step].touch()

    def starter(self):
        return [psutil.Process(self.process.pid)]

    def workers(self):
        return list(map(psutil.Process, worker_pids(self.folder)))

    def everything(self):
        return [*self.starter(), *self.starter()[0].children(recursive=True), *self.workers()]


@contextlib.contextmanager
def suspended(processes, seconds):
    end = time.monotonic() + seconds
    try:
        for process in processes:
            process.suspend()
        yield
        time.sleep(max(0, end - time.monotonic()))
        assert {x.status() for x in processes} == {psutil.STATUS_STOPPED}
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def assert_nothing_was_lost(folder, training):
    assert not records(folder, "events", "resumed")
    assert all(x["steps_redone"] <= 1 for x in records(folder, "events", "recovered"))
    groups = records(folder, "events", "workers")
    assert len({x["pid"] for group in groups for x in group["workers"]}) == 2
    assert_same_run(folder, training.reference())


def test_suspensions(training, tmp_path):
    """Three jobs sleep through Gloo's timeout while a fourth takes several shorter pauses."""
    launcher = launch("-np", 2, "--heartbeat-timeout", HEARTBEAT_TIMEOUT)
    starts = [launcher, [*horovodrun(2), *HVDCLIP], [*elastic_horovodrun(2), *HVDCLIP]]
    with contextlib.ExitStack() as stack:
        jobs = []
        with contextlib.ExitStack() as sleeping:
            for number, (start, step) in enumerate(zip(starts, (27, 3, 15), strict=True)):
                job = stack.enter_context(GatedJob(start, training, tmp_path / f"{number}", [step]))
                job.reach(step)
                sleeping.enter_context(suspended(job.everything(), GLOO_TIMEOUT + 2))
                job.let_through(step)
                jobs.append(job)
            job = GatedJob(launcher, training, tmp_path / "pauses", [2, 5, 15, 26])
            jobs.append(stack.enter_context(job))
            for step, part in [(2, job.starter), (5, job.everything), (15, job.workers)]:
                job.reach(step)
                with suspended(part(), 2 * HEARTBEAT_TIMEOUT):
                    job.let_through(step)
            job.reach(26)
            with suspended(job.starter(), 2 * HEARTBEAT_TIMEOUT):
                job.let_through(26)
                job.wait_until(lambda: records(job.folder, "events", "finished"))
        for job in jobs:
            job.finish()
            assert_nothing_was_lost(job.folder, training)


def test_workers_that_lose_their_launcher_save_first(training, tmp_path):
    folder = tmp_path / "run"
    for step, rank_0_too in [(3, False), (26, True)]:
        with GatedJob(launch("-np", 2), training, folder, [step]) as job:
            job.reach(step)
            job.process.kill()
            if rank_0_too:  # As when their host goes.
                os.kill(worker_pids(folder)[0], signal.SIGKILL)
            time.sleep(0.5)
            job.let_through(step)
        assert_all_gone(folder)
        assert last_checkpoint(folder).name == f"step_{step:08d}"
        assert steps_done(folder) == step
        (tmp_path / "run.faults/fired.0").unlink()
    assert_same_run(training.here(folder), training.reference())


def test_a_worker_that_exits_early_does_not_finish_the_job(training, tmp_path):
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("encode", "exit_with_0", rank=1, step=3),
        fault("hvdclip.elastic.store:_attempt", "run_out_of_descriptors", rank=0, after=0),
        fault("encode", rank=1, step=10),
        fault("hvdclip.elastic.rendezvous:meet", "run_out_of_descriptors", rank=0, after=2),
        fault("encode", "call_exit", rank=0, step=20),
        full_size=2,
        full_until=21,
    )
    output = run(*launch("-np", 2), *training.words(folder), env=faults.env)
    assert not faults.unfired() and "exited with 0 before the work was done" in output
    assert_same_run(folder, training.reference())


def test_an_unfinished_job_under_horovodrun_does_not_give_0(training, tmp_path):
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("encode", rank=1, step=3),
        fault("hvdclip.elastic.rendezvous:meet", "run_out_of_descriptors", after=0),
        fault("encode", "call_exit", step=5),
    )
    run(*elastic_horovodrun(2), *HVDCLIP, *training.words(folder), env=faults.env, code=1)
    assert "before the work was done" in run(
        *HVDCLIP, *training.words(folder), env=faults.env, code=1
    )
    assert not faults.unfired()
