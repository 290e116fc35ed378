"""Waits for storage that is away."""

from __future__ import annotations

import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from hvdclip.clock import AwakeClock, seconds_from

Result = TypeVar("Result")

TIMEOUT_VARIABLE = "HVDCLIP_STORAGE_TIMEOUT"
_FEWEST_ATTEMPTS = 6
_LONGEST_PAUSE = 2
_SECONDS_BEFORE_WARNING = 3
_jitter = random.Random()

log = logging.getLogger(__name__)


def storage_timeout() -> float:
    return seconds_from(TIMEOUT_VARIABLE, 120)


def wait_out(attempt: Callable[[], Result], may_pass: Callable[[Exception], bool]) -> Result:
    """Calls `attempt` until it returns. Raises an error that cannot pass, or the last one."""
    waited, has_warned = AwakeClock(longest_gap=60), False
    for number in itertools.count(1):
        try:
            return attempt()
        except Exception as error:
            if not may_pass(error) or (number >= _FEWEST_ATTEMPTS and waited() > storage_timeout()):
                raise
            if waited() > _SECONDS_BEFORE_WARNING and not has_warned:
                log.warning("waiting up to %g s for the storage: %s", storage_timeout(), error)
                has_warned = True
        time.sleep(min(0.005 * 2 ** min(number, 10), _LONGEST_PAUSE) * _jitter.uniform(0.75, 1.25))
    raise AssertionError
