"""Each use of Horovod's private names does what it is there for, and stands in one module."""

import json
import re
import signal
import sys
import threading

import pytest

from hvdclip.distributed.horovod import internals
from hvdclip.elastic import stopping, store
from hvdclip.launcher.roster import Roster
from tests.jobs import ROOT, horovodrun, require, run


def test_no_other_module_uses_them_or_a_mock():
    home = ROOT / "hvdclip/distributed/horovod/internals.py"
    names = "_basics|_handle_map|find_port|_handles|_requires_update|_allreduce_grad_async"
    names += "|_grad_accs|_synchronized|_host_manager|_host_assignments|_get_value|_put_value"
    pattern = re.compile(rf"\b({names}|unittest)\b")
    users = [x for x in ROOT.glob("hvdclip/**/*.py") if pattern.search(x.read_text())]
    assert users == [home]


def test_the_notification_server_listens_on_one_address():
    require("horovod")
    from horovod.runner.elastic.worker import WorkerNotificationService

    with internals.servers_listening_on("127.0.0.1"):
        service = WorkerNotificationService(b"key", "lo", None)
    address = service._server.server_address[0]
    service.shutdown()
    assert address == "127.0.0.1"


@pytest.fixture
def driver(monkeypatch):
    require("horovod")
    from hvdclip.launcher.driver import Driver

    before = set(threading.enumerate())
    driver = Driver(Roster(beat_seconds=1), "127.0.0.1")
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1")
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_PORT", str(driver.port))
    yield driver
    driver.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_the_driver_ranks_by_seniority_and_takes_a_group_that_is_all_new(driver):
    for names, ranked in [("a", "a"), ("ba", "ab"), ("cb", "bc"), ("d", "d")]:
        driver.assign(names)
        assert [driver.get_slot_info(x, 0).rank for x in ranked] == list(range(len(ranked)))


def test_the_store_answers_our_keys_itself_and_keeps_the_others(driver):
    store.put("hvdclip_meeting", "key", "value")
    store.put(stopping.SCOPE, "nobody", '[2, "a stop"]')
    assert store.get("hvdclip_meeting", "key") == "value"
    assert store.get(stopping.SCOPE, "nobody") is None
    assert store.get("hvdclip_launcher", "generation") == "0"


def test_those_that_need_a_running_horovod():
    output = run(*horovodrun(2), sys.executable, "-m", "tests.elastic.private_names")
    assert output.count("all hold") == 2


def test_a_death_within_a_sum_gives_every_survivor_an_error():
    """Without our patch, about one death in six aborts a survivor, or gives it a wrong sum."""
    require("horovod")
    output = run(sys.executable, "-m", "tests.elastic.dying_sums")
    assert json.loads(output.splitlines()[-1]) == [{f"{-signal.SIGALRM}": 20}, {"0": 20}, {"0": 20}]
