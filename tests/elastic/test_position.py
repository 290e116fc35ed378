"""The progress by which the launcher tells bad luck from a crash loop."""

import contextlib

import pytest

from hvdclip.elastic import calls
from hvdclip.elastic.lifecycle import Left
from hvdclip.elastic.position import Position


@pytest.mark.parametrize("error", [None, Left("drained"), ZeroDivisionError()])
def test_only_a_call_that_has_ended_for_all_counts_as_done(monkeypatch, error):
    """Past that, no step of the other workers would ever count as progress again."""
    monkeypatch.setattr(calls, "position", position := Position())
    monkeypatch.setattr(calls.environment, "starter", lambda: calls.environment.Starter.LAUNCHER)
    log, end = calls.CallLog(), position.end_of_call
    with contextlib.suppress(Left, ZeroDivisionError), log.recording("first"):
        position.step = 7
        if error:
            raise error
    assert position.progress == (7 if error else end)
    with log.recording("second"):
        position.step = 2
        assert position.progress == end + 2
