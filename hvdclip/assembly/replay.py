"""Assembles a trainer that takes the steps of a `--bitwise` run again."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdclip.assembly.bitwise import flags_for
from hvdclip.assembly.earlier_stages import EarlierStages
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.parts import RunParts, build_parts
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.steps import prepare_step
from hvdclip.config.replay import ReplayCommand
from hvdclip.config.training import CheckpointConfig
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.dataset import Dataset
from hvdclip.distributed.discovery import current_group
from hvdclip.elastic.job import join, run_call
from hvdclip.errors import UserError
from hvdclip.runs import checkpoints, layout
from hvdclip.training.bad_samples import BadSampleLimit
from hvdclip.training.bitwise.replay import ReplayDirectory, ReplayStep
from hvdclip.training.callbacks.display import ProgressDisplay
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.job import TrainingJob
from hvdclip.training.resume.identity import Identity, differences
from hvdclip.training.resume.origin import Origin
from hvdclip.training.resume.stages import stage_at
from hvdclip.training.trainer import Trainer
from hvdclip.training.validator import Validator

log = logging.getLogger(__name__)


def replay(
    command: ReplayCommand, given: Mapping[str, Any], objects: CustomObjects
) -> dict[str, Any]:
    """`given` are the run's own flags. Every worker must call it."""
    given = {**given, "stop_at_step": command.step}
    setup = RunSetup.find(given, None)
    if not setup.config.batch.bitwise:
        raise UserError(
            f"{command.run} was trained without --bitwise, so it has no digests to compare with."
        )
    _require_step(setup.path, command)
    origin = _origin(setup.path, command)
    steps = range(origin.step + 1, command.step + 1)
    origin = replace(origin, identity=_with_arithmetic_of(steps, origin.identity, setup.path))
    given |= flags_for(origin.identity["arithmetic"], setup.config)
    setup = replace(RunSetup.find(given, None), origin=origin)
    records = _read_records(setup.path, steps)
    with contextlib.ExitStack() as cleanup:
        parts = build_parts(setup, objects, cleanup)
        if found := differences(origin.identity, parts.identity):
            raise UserError(
                f"this worker would not compute the bits of {command.run}: {'; '.join(found)}. "
                "Replay it with what the run had."
            )
        kind = functools.partial(ReplayStep, records=records, shown=command.samples)
        size, build_step = prepare_step(parts, bitwise_step=kind)
        join()
        cleanup.callback((step := build_step()).close)
        assert isinstance(step, ReplayStep) and origin.checkpoint is not None
        state = parts.state_for(step)
        directory = ReplayDirectory(state, origin.identity, origin.checkpoint)
        checkpointer = Checkpointer(
            CheckpointConfig(), state, directory, library="", save_architecture=lambda _: None
        )
        trainer = Trainer(
            state=state,
            data=parts.workload.data,
            train_step=step,
            directory=directory,
            checkpointer=checkpointer,
            validator=Validator([], state, checkpointer),
            bad_sample_limit=BadSampleLimit(1, len(parts.workload.data.dataset)),
            micro_batch_size=size,
            prefetch_budget=parts.budget,
            callbacks=[ProgressDisplay(setup.config.monitoring.log_every_n_steps)],
        )
        samples = _run(parts, trainer, step, origin.identity, records[command.step])
    shown = {name: records[command.step][name] for name in ("step", "loss", "grad_norm")}
    return {"from_step": origin.step, **shown, "samples": samples}


def _run(
    parts: RunParts, trainer: Trainer, step: ReplayStep, stored: Identity, last: layout.Record
) -> list[layout.Record]:
    earlier = EarlierStages(parts.setup, parts.workload, parts.identity)
    job = TrainingJob(
        trainer, parts.planner, parts.identity, parts.workload.check_replicas, earlier
    )

    def attempt(_: object) -> list[layout.Record]:
        job.run(group := current_group(sums_gradients=True))
        everyone = group.gather_values(step.highest, "replay.samples")  # A joiner has none.
        highest = next((x for x in everyone if x is not None), None)
        data, stage = parts.workload.data, stage_at(stored, last["step"] - 1)
        if not stage.is_last:
            data = earlier(stage, parts.planner(stored["global_batch_size"]))[1]
        return [x | _describe_sample(data.dataset, x["id"]) for x in highest or ()]

    return run_call(trainer.state, attempt)


def _describe_sample(dataset: Dataset, sample: int) -> layout.Record:
    file, row = dataset.locate(sample)
    texts = () if isinstance(dataset, CustomDataset) else dataset.read(sample).texts
    return {"file": file, "row": row, "text": texts[0] if texts else None}


def _require_step(run: Path, command: ReplayCommand) -> None:
    last = (layout.last_record(run, "metrics") or {"step": 0})["step"]
    if isinstance(last, int) and command.step > last:
        raise UserError(f"--step is {command.step}, but {command.run} has recorded {last} step(s).")


def _origin(run: Path, command: ReplayCommand) -> Origin:
    identity = layout.read_identity(run)
    latest = command.step - 1 if command.from_step is None else command.from_step
    branch_point = [Path(identity["branched_from"])] if "branched_from" in identity else []
    own = [x for x in layout.checkpoint_folders(run) if layout.step_of(x) <= latest]
    for path in [*reversed(own), layout.start_path(run), *branch_point]:
        try:
            if path.exists() and (manifest := checkpoints.verify(path))["step"] <= latest:
                return Origin.at(run, identity, path, manifest)
        except checkpoints.Damaged as damage:
            log.warning("the checkpoint %s is damaged (%s); trying the one before", path, damage)
    raise UserError(
        f"{command.run} has no intact checkpoint at or before step {latest}. Give a later step."
    )


def _read_records(run: Path, steps: range) -> dict[int, layout.Record]:
    kept = ("step", "loss", "grad_norm", "grad_digest", "batch_digest", "samples")
    numbered = (x for x in layout.read_records(run, "metrics") if isinstance(x["step"], int))
    records = itertools.takewhile(lambda x: x["step"] < steps.stop, numbered)
    found = {
        x["step"]: {name: x[name] for name in kept}
        for x in records
        if x["step"] in steps and x.keys() >= set(kept)
    }
    if missing := next((x for x in steps if x not in found), None):
        raise UserError(
            f"{run / 'metrics.jsonl'} has no intact line for step {missing}, so there is nothing "
            "to compare it with. Restore the file, or give a --step after a later checkpoint."
        )
    return found


def _with_arithmetic_of(steps: range, identity: Identity, run: Path) -> Identity:
    """An amendment may have changed it since."""
    first, last = (stage_at(identity, x - 1) for x in (steps[0], steps[-1]))
    if "arithmetic" not in first.identity:
        raise UserError(
            f"{run / layout.IDENTITY} does not record the arithmetic. Restore the file."
        )
    if first.identity["arithmetic"] != last.identity.get("arithmetic"):
        raise UserError(
            f"{run} changed its arithmetic between step {steps[0]} and step {steps[-1]}, so no "
            "worker can compute both. Replay steps on one side of that amendment."
        )
    return identity | {"arithmetic": first.identity["arithmetic"]}
