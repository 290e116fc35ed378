"""Finds slow workers from their busy times, and decides the shares of the coming steps.

It reads no clock and no setting of its own worker. All workers feed it the same integers, so all
reach the same shares without a further message.

A worker that encodes n rows, at most m at once, does the work n + r · max(0, n − m), where r is the
relative cost of encoding a row again for gradient caching. Its speed is its work over its busy
time. Fixed costs make a worker with few rows seem slower than it is. That is as it should be for
the shares, which settle where all are busy equally long, but it can hide a recovery. So even
shares are tried again when a slow worker gains much speed, and also from time to time.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_high, median_low
from typing import NamedTuple

from hvdclip.training.shares import balanced_shares, even_shares

_FEWEST_STEPS = 5
_SLOW_BELOW, _HEALTHY_ABOVE = 2 / 3, 0.8
_NOTABLE_CHANGE, _GREAT_GAIN = 1.1, 1.5
_WINDOWS_BETWEEN_TRIALS = 50


class Report(NamedTuple):
    """What one worker tells the others in each step."""

    busy: int
    """Microseconds in the step before, or 0 if it had no rows."""
    replay_cost: int
    """Thousandths: r in that step."""
    is_disturbed: int
    """That step says nothing about any worker's speed."""
    first_open_step: int
    """The first step whose data it has not yet ordered."""
    batch_size: int
    may_move_rows: int
    window: int
    """Microseconds for which a worker must be slow."""


class Balancer:
    """For one group of workers. Steps are counted by how many are finished before them."""

    def __init__(self, total: int, size: int, unit: int) -> None:
        self._total, self._unit = total, unit
        self._even = even_shares(total, size, unit)
        self.slow: dict[int, float] = {}
        """By rank, their speeds relative to the typical healthy worker."""
        self.shares = self._even
        """The latest decision, which may not yet be in force."""
        self._earlier_shares, self._switch = self._even, 0
        self._window: list[Sequence[Report]] = []
        self._window_time = self._time_to_trial = 0

    def shares_at(self, step: int) -> list[int]:
        return self.shares if step >= self._switch else self._earlier_shares

    def observe(self, step: int, reports: Sequence[Report]) -> None:
        """Call it during `step`, with all workers' reports by rank."""
        if step <= self._switch or any(x.is_disturbed for x in reports):
            return
        self._window.append(reports)
        self._window_time += max(x.busy for x in reports)
        if len(self._window) < _FEWEST_STEPS or self._window_time < reports[0].window:
            return
        replay_cost = median_low([x.replay_cost for y in self._window for x in y if x.busy] or [0])
        self._judge(self._speeds(replay_cost))
        shares = self._choose_shares(reports, replay_cost)
        self._window, self._window_time = [], 0
        if shares != self.shares:
            self._earlier_shares, self.shares = self.shares, shares
            self._switch = max(x.first_open_step for x in reports)

    def _speeds(self, replay_cost: int) -> dict[int, list[tuple[float, float]]]:
        """By rank and step: its speed, and the most that can be said for it."""
        found: dict[int, list[tuple[float, float]]] = {}
        for reports in self._window:
            rates = {
                rank: _work(rows, x.batch_size, replay_cost) / x.busy
                for rank, (rows, x) in enumerate(zip(self.shares, reports, strict=True))
                if rows and x.busy
            }
            if not (healthy := rates.keys() - self.slow.keys()):
                continue
            typical_rate = median_high(rates[rank] for rank in healthy)
            typical_busy = median_low(reports[rank].busy for rank in healthy)
            for rank, rate in rates.items():
                speed = at_best = rate / typical_rate
                # An even share can be a short one. One who keeps up with it holds nobody back.
                if self.shares[rank] >= self._even[rank]:
                    at_best = max(speed, typical_busy / reports[rank].busy)
                found.setdefault(rank, []).append((speed, at_best))
        return found

    def _judge(self, speeds: dict[int, list[tuple[float, float]]]) -> None:
        for rank, steps in speeds.items():
            if len(steps) < _FEWEST_STEPS:
                continue
            speed, at_best = median_high(x for x, _ in steps), sorted(x for _, x in steps)
            if rank not in self.slow:
                if at_best[len(steps) * 3 // 4] < _SLOW_BELOW:
                    self.slow[rank] = speed
            elif median_low(at_best) > _HEALTHY_ABOVE:
                del self.slow[rank]
            elif max(speed / self.slow[rank], self.slow[rank] / speed) > _NOTABLE_CHANGE:
                if speed > _GREAT_GAIN * self.slow[rank]:
                    self._time_to_trial = 0
                self.slow[rank] = speed

    def _choose_shares(self, reports: Sequence[Report], replay_cost: int) -> list[int]:
        if self.shares == self._even:
            self._time_to_trial = _WINDOWS_BETWEEN_TRIALS * self._window_time
        else:
            self._time_to_trial -= self._window_time
        if not self.slow or self._time_to_trial <= 0 or not all(x.may_move_rows for x in reports):
            return self._even

        def seconds(rank: int, rows: int) -> float:
            return _work(rows, reports[rank].batch_size, replay_cost) / self.slow.get(rank, 1)

        # One row keeps a worker measured, but a whole micro-batch may be too much for it. Rank 0
        # needs one all the same, since checkpoints take its running statistics of batch norm.
        least = [int(x > 0 and (self._unit == 1 or not r)) for r, x in enumerate(self._even)]
        return balanced_shares(self._total, least, seconds, self._unit)


def _work(rows: int, batch_size: int, replay_cost: int) -> int:
    return 1000 * rows + replay_cost * max(0, rows - batch_size)
