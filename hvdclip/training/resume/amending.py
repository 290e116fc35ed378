"""Compares a job with the run that it continues, and records what `--amend` changes."""

from __future__ import annotations

import contextlib
import re
from dataclasses import asdict, replace
from typing import Any

from hvdclip.config.parsing import flags_of, read_settings
from hvdclip.config.training import TrainConfig
from hvdclip.errors import UserError
from hvdclip.runs import layout
from hvdclip.runs.amendments import Amendment, amendments_of, was_amended_by
from hvdclip.training.defaults import defaults_of
from hvdclip.training.plan import Planner, TrainingPlan
from hvdclip.training.resume.amendable import (
    AMENDABLE_FLAGS,
    ORDER_FLAGS,
    SCHEDULE_FLAGS,
    SOURCE_FLAGS,
)
from hvdclip.training.resume.identity import Identity, differences, other_arithmetic
from hvdclip.training.resume.origin import Origin
from hvdclip.training.resume.stages import data_differs, last_stage, stage_at
from hvdclip.training.schedule import Carryover, Schedule

_LEARNING_RATE = re.compile(r"\blr=([^,;)]+)")
_OF_A_STAGE = (
    "amendable_flags",
    "data",
    "samples",
    "items",
    "files",
    "steps",
    "steps_per_epoch",
    "arithmetic",
)


def with_length(identity: Identity, plan: TrainingPlan) -> Identity:
    return identity | {
        "global_batch_size": plan.global_batch_size,
        "steps": plan.steps,
        "steps_per_epoch": plan.sampler.steps_per_epoch,
    }


def continue_from(
    origin: Origin, identity: Identity, planner: Planner, batch_size: int | None, *, amend: bool
) -> Identity:
    """With the run's length and its amendments, which gain one if this job changes anything.

    `batch_size` is the global one, if the user gave it.
    """
    stored = origin.identity
    batch_size = batch_size or stored["global_batch_size"]
    fixed = differences(_as_if_amended(stored, identity), identity)
    if batch_size != stored["global_batch_size"]:
        was = stored["global_batch_size"]
        fixed.append(f"--global-batch-size was {was}, and is {batch_size} now")
    if fixed:
        limit = "--amend changes only the learning rate, the schedule, the length and the data. "
        raise _refusal(origin, fixed, f"{limit * amend}Undo that")
    plan = planner(batch_size).after(last_stage(stored).carryover)
    changes, amendments = differences(stored, identity), amendments_of(stored)
    may_grow = not (amend or plan.schedule.depends_on_total) and plan.steps >= origin.step
    if plan.steps != stored["steps"] and not may_grow:
        changes.append(f"the step count was {stored['steps']}, and is {plan.steps} now")
    if changes and was_amended_by(stored, identity.get("command")):
        remedy = "This command has made its amendment already. Undo that, or amend again with "
        raise _refusal(
            origin, changes, f"{remedy}other flags, such as with or without --train-data"
        )
    if changes and not amend:
        raise _refusal(origin, changes, "Undo that, add --amend to change it on purpose")
    if changes:
        amendment, plan = _amend(origin, identity, plan)
        amendments = [*amendments, amendment]
    return with_length(identity, plan) | ({"amendments": amendments} if amendments else {})


def _refusal(origin: Origin, changes: list[str], remedies: str) -> UserError:
    stored, path = origin.identity, origin.path
    weights = "" if "shapes" in stored else f" from its weights: --model {path}"
    is_amended_run = amendments_of(stored) and (path / layout.IDENTITY).exists()
    hint = f" The run has been amended, and `--resume {path}` alone continues it as it is now."
    return UserError(
        f"this would not continue the run in {path}: {'; '.join(changes)}. {remedies}, or start a "
        f"new run{weights} with a new --name, and without --resume.{hint if is_amended_run else ''}"
    )


def _as_if_amended(stored: Identity, current: Identity) -> Identity:
    """Whatever still differs from `current` is beyond an amendment."""
    flags = {x: current["amendable_flags"][x] for x in (*SCHEDULE_FLAGS, *ORDER_FLAGS)}
    amended: Identity = stored | {"settings": stored["settings"] | flags, "arithmetic": {}}
    if data_differs(stored, current):  # The trial batch is another too, so it says nothing.
        amended = {name: x for name, x in amended.items() if name not in ("items", "trial")}
        amended["data"] = current["data"]
    old, new = (_with_relative_rates(x.get("optimizer", "")) for x in (stored, current))
    return amended | ({"optimizer": current.get("optimizer")} if old == new else {})


def _with_relative_rates(optimizer: str) -> str:
    """The peak may change, but each group must keep its share of it."""
    peak = max(map(float, _LEARNING_RATE.findall(optimizer)), default=1)
    return _LEARNING_RATE.sub(lambda found: f"lr={float(found[1]) / peak:.9g}", optimizer)


def _amend(origin: Origin, current: Identity, plan: TrainingPlan) -> tuple[Amendment, TrainingPlan]:
    step, stored = origin.step, _completed(origin, current, plan)
    if not (pending := stage_at(stored, step)).is_last:
        raise UserError(
            f"{origin.path} has fallen back to step {step:,}, before its amendment at step "
            f"{pending.end:,}. Continue it up to there with --stop-at-step before you amend it "
            "again, or amend a branch from one of its checkpoints."
        )
    stage = stage_at(stored, step - 1)  # That of the last update in the checkpoint.
    old, same_batches = stage.schedule(), stage.has_batches_of(current)
    carryover = stage.carryover if same_batches else Carryover(step, origin.epochs_begun)
    plan = plan.after(replace(carryover, warmup_steps=_ended_warmup(old, plan.schedule, step)))
    changes = _changes(stored, with_length(current, plan))
    only_length = changes.keys() <= {"steps", "epochs"}
    if plan.steps < step or (plan.steps == step and not only_length):
        cut = " New data begins a new epoch." * (not same_batches)
        raise UserError(
            f"{origin.path} has done {step:,} steps and begun {origin.epochs_begun:,} epoch(s), so "
            f"the amendment would have no step to apply to.{cut} Raise --steps or --epochs."
        )
    return {
        "step": step,
        "changes": changes,
        "lr_before": old.lr(step),
        "lr_after": plan.schedule.lr(step),
        "command": current.get("command"),
        "carryover": asdict(plan.schedule.carryover),
        "before": {name: stored[name] for name in _OF_A_STAGE if name in stored},
    }, plan


def _ended_warmup(old: Schedule, new: Schedule, step: int) -> int | None:
    """A warm-up that is a fraction of the run must not come back when the run grows."""
    is_same_fraction = 0 < new.config.warmup < 1 and new.config.warmup == old.config.warmup
    return old.warmup if is_same_fraction and step >= max(1, old.warmup) else None


def _changes(stored: Identity, current: Identity) -> dict[str, dict[str, Any]]:
    old, new = (
        x["amendable_flags"] | {"steps": x["steps"], "samples": x["samples"]}
        for x in (stored, current)
    )
    names = [x for x in (*SCHEDULE_FLAGS, "epochs", "steps", *ORDER_FLAGS) if old[x] != new[x]]
    if data_differs(stored, current):  # Its content may have changed at the same path.
        names += [x for x in (*SOURCE_FLAGS, "samples") if old[x] != new[x] or x == "train_data"]
    changes = {name: {"old": old[name], "new": new[name]} for name in names}
    if other := other_arithmetic(stored, current):
        was, now = (", ".join(f"{name} {x[side]}" for name, x in other) for side in (0, 1))
        changes["arithmetic"] = {"old": was, "new": now}
    return changes


def _completed(origin: Origin, current: Identity, plan: TrainingPlan) -> Identity:
    """The identity of `origin`, with the entries that earlier releases did not record."""
    stored = origin.identity
    if "amendable_flags" in stored:
        return stored
    flags = {x.name: x.default for x in flags_of(TrainConfig)} | {"train_data": None}
    with contextlib.suppress(UserError):  # A checkpoint may have been copied out of its run.
        run = origin.path if origin.path != origin.checkpoint else origin.path.parents[1]
        flags |= read_settings(TrainConfig, run / layout.CONFIG)
    flags |= defaults_of(stored) | stored["settings"]
    flags = {k: list(x) if isinstance(x := flags[k], tuple) else x for k in AMENDABLE_FLAGS}
    stored = stored | {"amendable_flags": flags}
    epoch = (flags["train_num_samples"] or stored["samples"]) // stored["global_batch_size"]
    is_same = last_stage(stored).has_batches_of(current)
    return stored | {"steps_per_epoch": plan.sampler.steps_per_epoch if is_same else max(1, epoch)}
