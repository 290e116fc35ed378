"""What surrounds the loop: each new group attaches to the run, and each stop saves it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from hvdclip.distributed.group import Group
from hvdclip.elastic.data_outage import DataDiffers, DataOutage, require_same_files
from hvdclip.elastic.environment import starter
from hvdclip.elastic.lifecycle import Left, lifecycle
from hvdclip.elastic.store import DriverLost
from hvdclip.errors import JobStop
from hvdclip.runs import checkpoints, layout
from hvdclip.runs.files import retry_on_outage
from hvdclip.runs.records import event
from hvdclip.training.bitwise.cross_check import Disagreement
from hvdclip.training.bitwise.faulty_workers import remove_or_stop
from hvdclip.training.plan import Planner, TrainingPlan
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.opening import Opening
from hvdclip.training.resume.stages import Stage, last_stage, stage_at
from hvdclip.training.state import trained_weights
from hvdclip.training.train_data import TrainData
from hvdclip.training.trainer import Trainer
from hvdclip.training.workers import describe_group, describe_reset, gather_workers

log = logging.getLogger(__name__)

# From an earlier stage of the run and the plan of its last, the plan and the data of the former.
Rebuilder = Callable[[Stage, TrainingPlan], tuple[TrainingPlan, TrainData]]


class TrainingJob:
    def __init__(
        self,
        trainer: Trainer,
        planner: Planner,
        identity: Identity,
        check_replicas: Callable[[Group], None] | None = None,
        rebuild: Rebuilder | None = None,
    ) -> None:
        """`identity` is this worker's own, from before it met the others. Each new group calls
        `check_replicas` before its first step. A run that can be amended needs `rebuild`."""
        self._rebuild = rebuild
        self._check_replicas = check_replicas or (lambda _: None)
        self._trainer, self._planner, self._identity = trainer, planner, identity
        self._state, self._directory = trainer.state, trainer.directory
        self._checkpointer = trainer.checkpointer
        for callback in trainer.callbacks:
            callback.prepare(trainer.state)

    def run(self, group: Group) -> int:
        """Returns the step reached. Every worker must call it, after each sync of the state."""
        if (finished := self._attach(group)) is not None:
            log.info(
                "%s is already finished. Choose another --name for a new run.", self._directory.path
            )
            return finished
        identity = self._state.progress.identity
        assert identity is not None
        plan = self._planner(identity["global_batch_size"]).after(last_stage(identity).carryover)
        try:
            self._checkpointer.pause(group)
            self._trainer.train_step.reset()
            self._check_replicas(group)
            self._fit_stages(group, identity, plan)
        except (DataOutage, DataDiffers) as stop:
            self._checkpointer.save(group)
            self._checkpointer.pause(group)
            raise type(stop)(f"{stop} {self._directory.describe_saved()}") from None
        except Disagreement as found:
            step = self._state.cursor.step
            remove_or_stop(found, group, step, self._directory, self._checkpointer)
        if self._state.cursor.step == plan.steps:
            self._directory.mark_finished(group)
        return self._state.cursor.step

    def load_weights(self, step: int) -> None:
        """For a worker that has not itself trained up to the `step` that the run has reached."""
        run = self._directory.path

        def read() -> dict[str, Tensor]:
            # A later call of the same script may have gone on with the run, and pruned that step.
            kept = [x for x in layout.checkpoint_folders(run) if layout.step_of(x) >= step]
            path = kept[0] if kept else layout.checkpoint_path(run, step)
            return trained_weights(checkpoints.read_models(path))

        self._state.load_weights(retry_on_outage(run, read))

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Gives the run folder up at the end of the block, having saved if the launcher is gone."""
        job_ends = not starter().uses_horovod  # A notebook outlives any error of its call.
        try:
            yield
            job_ends = True
        except DriverLost:
            self._checkpointer.save_alone()
            raise
        except JobStop as stop:
            job_ends = job_ends or not isinstance(stop, Left)
            raise
        finally:
            self._directory.close(job_ends=job_ends)

    def _fit_stages(self, group: Group, identity: Identity, last: TrainingPlan) -> None:
        cursor = self._state.cursor
        while not (stage := stage_at(identity, cursor.step)).is_last:
            assert self._rebuild is not None
            log.info("Up to step %d, the settings from before the amendment hold.", stage.end)
            self._fit(group, *self._rebuild(stage, last))
            if cursor.step < stage.end:
                return
        self._fit(group, last, self._trainer.data)

    def _fit(self, group: Group, plan: TrainingPlan, data: TrainData) -> None:
        state, first = self._state, plan.schedule.carryover.first_step
        cursor, progress = state.cursor, state.progress
        place = plan.place_of(cursor.step)
        if progress.data_since != first or place != (cursor.epoch, cursor.epoch_step):
            cursor.epoch, cursor.epoch_step = place  # New data begins a new epoch.
            progress.data_since, progress.bad_samples = first, 0
            state.save()
        limit = replace(
            self._trainer.bad_sample_limit,
            dataset_size=len(data.dataset),
            seen_before=first * plan.global_batch_size,
        )
        replace(self._trainer, data=data, bad_sample_limit=limit).fit(group, plan)

    def _attach(self, group: Group) -> int | None:
        """Returns the last step of a run that was finished before this job, and else None."""
        state, directory = self._state, self._directory
        directory.stop_writing()
        workers = gather_workers(group, state, self._identity)
        require_same_files(group, self._trainer.data.dataset.info.missing_files)
        directory.take_lease(group, [x["process"] for x in workers])
        if state.progress.identity is not None:
            history = describe_reset(workers, state.cursor.step)
        elif (opening := directory.open(group)).finished:
            return opening.identity["steps"]
        else:
            history = self._start_from(opening)
        history += describe_group(workers, state)
        self._checkpointer.saved_step = directory.start_writing(group, history)
        state.attempted, lifecycle.failed_at = state.cursor.step, None
        return None

    def _start_from(self, opening: Opening) -> list[layout.Record]:
        state = self._state
        if opening.starts_again:  # The model may be that of a checkpoint which is damaged.
            state.load_initial_weights()
        if opening.checkpoint is not None:
            self._checkpointer.load(Path(opening.checkpoint))
        state.progress.identity = opening.identity
        state.save()
        if not (opening.checkpoint or opening.steps_redone):
            return []
        log.info("Continuing from step %d.", state.cursor.step)
        return [event("resumed", state.cursor.step, steps_redone=opening.steps_redone)]
