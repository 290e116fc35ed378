"""The stages of an amended run: which settings and data hold at which steps.

A job meets a stage other than the last only if it starts from a checkpoint that is older than an
amendment. It then takes those steps as they were first taken.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hvdclip.config.parsing import build
from hvdclip.config.training import ScheduleConfig
from hvdclip.runs.amendments import amendments_of
from hvdclip.training.resume.amendable import ORDER_FLAGS
from hvdclip.training.schedule import Carryover, Schedule


@dataclass(frozen=True)
class Stage:
    identity: Mapping[str, Any]
    """At least those entries of a run's identity that an amendment can change."""
    carryover: Carryover
    end: float
    """The step after which the next stage holds."""

    @property
    def is_last(self) -> bool:
        return self.end == math.inf

    @property
    def flags(self) -> dict[str, Any]:
        return self.identity["amendable_flags"]

    def schedule(self, stop_at_step: int | None = None) -> Schedule:
        length = {"steps": self.identity["steps"], "epochs": None, "stop_at_step": stop_at_step}
        config = build(ScheduleConfig, self.flags | length)
        return Schedule(config, self.flags["lr"], self.identity["steps_per_epoch"], self.carryover)

    def has_batches_of(self, other: Mapping[str, Any]) -> bool:
        """Whether the identity `other` has the same samples in the same order."""
        flags = other["amendable_flags"]
        same_order = all(self.flags[x] == flags[x] for x in ORDER_FLAGS)
        return same_order and not data_differs(self.identity, other)


def data_differs(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    old, new = (x.get("items", {}) for x in (stored, current))
    return stored["data"] != current["data"] or any(new.get(k, x) != x for k, x in old.items())


def stage_at(identity: Mapping[str, Any], step: float) -> Stage:
    """That of the update which follows `step` finished ones."""
    carryover = Carryover()
    for amendment in amendments_of(identity):
        if step < amendment["step"]:
            return Stage(amendment["before"], carryover, amendment["step"])
        carryover = Carryover(**amendment["carryover"])
    return Stage(identity, carryover, math.inf)


def last_stage(identity: Mapping[str, Any]) -> Stage:
    return stage_at(identity, math.inf)
