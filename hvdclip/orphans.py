"""Lets a child process end with its parent, whatever it is doing at that moment."""

from __future__ import annotations

import ctypes

_PR_SET_PDEATHSIG = 1


def signal_when_orphaned(number: int) -> None:
    """The kernel sends it when the thread that forked this process ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
