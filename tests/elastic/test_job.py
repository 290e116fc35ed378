"""Calls in a lone process, which each leave it as it was."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hvdclip.elastic.job import as_worker, run_call
from hvdclip.elastic.lifecycle import TRANSITIONS, Lifecycle, Phase
from hvdclip.elastic.pausing import pause
from hvdclip.elastic.state import PickleFreeState
from hvdclip.elastic.stderr_logging import log_to_stderr
from hvdclip.errors import UserError
from hvdclip.runs import lease
from tests.jobs import HVDCLIP


def process_state():
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    collector = gc.get_threshold(), gc.get_freeze_count()
    return handlers, collector, dict(os.environ), set(threading.enumerate())


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    gc.unfreeze()
    before = process_state()
    yield
    assert call(lambda: 7) == 7, "the next call works"
    after = process_state()
    after[2]["PYTEST_CURRENT_TEST"] = before[2]["PYTEST_CURRENT_TEST"]
    assert after == before


def call(function):
    with as_worker():
        return run_call(PickleFreeState(), lambda _: function())


def test_a_call_sets_the_process_up_and_an_inner_one_changes_nothing():
    def outer():
        inside = process_state()
        assert call(lambda: 1) == 1 and process_state()[::2] == inside[::2]
        return inside

    outside, inside = process_state(), call(outer)
    assert all(x != y for x, y in zip(outside[:3], inside[:3], strict=True))


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_waits_for_the_save(number, raised, caplog):
    saves = []

    def work():
        os.kill(os.getpid(), number)
        pause(before_leaving=lambda: saves.append(None))

    with pytest.raises(raised) as caught:
        call(work)
    assert saves and "stopped by a signal" in caplog.text
    assert getattr(caught.value, "code", 143) == 143
    with pytest.raises(raised):  # One that comes after the last step is not lost.
        call(lambda: os.kill(os.getpid(), number))
    with pytest.raises(raised), as_worker():  # Before the first, there is nothing to save.
        os.kill(os.getpid(), number)
        pytest.fail("the set-up went on")


def test_errors_come_out_as_they_are_but_an_exit_with_0_does_not():
    def mistake():
        raise UserError("a planned mistake")

    with pytest.raises(UserError, match="planned"):
        call(mistake)
    with pytest.raises(RuntimeError, match="before the work was done"):
        call(sys.exit)


def test_any_thread_may_call_but_only_one_at_a_time():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call, lambda: 1).result() == 1
        with pytest.raises(UserError, match="one call at a time"):
            call(lambda: thread.submit(call, lambda: 1).result())


def test_the_lease_that_a_failed_call_kept_does_not_refuse_the_next(tmp_path):
    workers = [lease.describe_this_process()]
    lease.Lease(tmp_path, "first", lease.take(tmp_path, "first", workers), renews=True).drop()
    assert lease.take(tmp_path, "second", workers) == 2


def test_a_member_never_becomes_a_joiner_again():
    worker = Lifecycle()
    for phase in (Phase.JOINING, Phase.IDLE, Phase.WORKING, Phase.REGROUPING):
        worker.enter(phase)
    with pytest.raises(RuntimeError, match="from REGROUPING to JOINING"):
        worker.enter(Phase.JOINING)
    assert worker.is_member and TRANSITIONS.keys() == set(Phase)


def test_our_log_handler_gives_way_to_the_programs(monkeypatch, capsys):
    log = logging.getLogger("hvdclip")
    with log_to_stderr():
        assert not log.handlers, "pytest has given the root logger one"
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    with log_to_stderr(), log_to_stderr():
        log.info("once")
    assert capsys.readouterr().err == "once\n"
    assert (log.handlers, log.level, log.propagate) == ([], logging.NOTSET, True)


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_a_reader_that_has_gone_is_no_error(words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as stdout:
        ended = subprocess.run(
            [*HVDCLIP, *words], stdout=stdout, stderr=subprocess.PIPE, timeout=60
        )
    assert (ended.returncode, ended.stderr) == (0, b"")
