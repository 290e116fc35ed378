"""What keeps a regroup cheap in a large job."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from hvdclip.config.launcher import LaunchConfig
from hvdclip.launcher.supervisor import Launcher
from tests.jobs import horovodrun, job_environment, require, run


@pytest.mark.parametrize("controller", ["gloo", "mpi"])
def test_a_state_passes_only_through_its_receivers(controller):
    output = run(*horovodrun(5, controller), sys.executable, "-m", "tests.elastic.relay")
    assert output.count("holds") == 5


def test_a_group_forms_with_five_requests_from_each_worker(tmp_path, monkeypatch):
    require("horovod")
    from hvdclip.elastic.store_server import StoreHandler

    scopes, parse = Counter(), StoreHandler.parse_request

    def counting(handler):
        scopes[handler.raw_requestline.split(b"/")[1].decode()] += 1
        return parse(handler)

    monkeypatch.setattr(StoreHandler, "parse_request", counting)
    config = LaunchConfig(num_proc=6, backend="local", warm_start=True)
    arguments = ["-m", "hvdclip.launcher.collective_check", "cpu"]
    Launcher(config, arguments, tmp_path, job_environment({}, fresh=False)).run()
    del scopes["hvdclip_heartbeat"], scopes["hvdclip_stop"]
    assert scopes.total() == 5 * 6, scopes


def test_a_meeting_hands_out_addresses_until_it_is_called_off():
    require("horovod")
    from hvdclip.elastic.store_server import Meeting

    meeting = Meeting("abc")
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(meeting.arrive, "abc")) == [b"met"] * 3
        for name in "abc":
            meeting.give_addresses(name, "".join(name + x for x in "abc" if x != name).encode())
        assert [meeting.addresses_for(x) for x in "abc"] == [b"baca", b"abcb", b"acbc"]
        meeting = Meeting("ab")
        waiting = [pool.submit(meeting.arrive, "a"), pool.submit(meeting.addresses_for, "a")]
        meeting.call_off()
        assert [x.result(5) for x in waiting] == [None, None]
