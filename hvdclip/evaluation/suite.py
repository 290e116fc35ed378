"""Runs one or more tasks in one job, on one model."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdclip.config import parsing
from hvdclip.config.evaluation import DatasetConfig, EncoderConfig, TaskConfig
from hvdclip.elastic.job import run_shared
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.registry import find_task
from hvdclip.evaluation.tasks import summary
from hvdclip.evaluation.tasks.base import Task
from hvdclip.training.file_counts import file_counts_of_the_job

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_EXAMPLE = "Write `tasks:` and under it entries such as `- {task: zeroshot, data: PATH}`."


@dataclass(frozen=True)
class Entry:
    task: type[Task]
    config: DatasetConfig
    origin: str = ""
    """Prefixes a message about it."""


def read_suite(path: str, defaults: TaskConfig) -> list[Entry]:
    """An entry's keys are the flags of its task. Those that it lacks come from `defaults`."""
    content = parsing.read_yaml(path, "the suite")
    if isinstance(content, dict):
        if (version := content.pop("format_version", None)) not in (None, str(_FORMAT_VERSION)):
            raise UserError(
                f"{path} has format version {version}, and this hvdclip reads {_FORMAT_VERSION}. "
                "Upgrade hvdclip."
            )
        if set(content) != {"tasks"}:
            raise UserError(f"{path} has the keys {', '.join(map(str, content))}. {_EXAMPLE}")
        content = content["tasks"]
    if not content or not isinstance(content, list):
        raise UserError(f"{path} lists no tasks. {_EXAMPLE}")
    entries, shared = [], parsing.flat_values(defaults)
    for number, raw in enumerate(content, start=1):
        origin = f"{path}, entry {number}: "
        try:
            if not isinstance(raw, dict) or not isinstance(raw.get("task"), str):
                raise UserError(f"it names no task. {_EXAMPLE}")
            task = find_task(raw["task"])
            settings = {key: value for key, value in raw.items() if key != "task"}
            values = shared | parsing.convert_values(task.config_class, settings)
            entries.append(Entry(task, parsing.build(task.config_class, values), origin))
        except UserError as error:
            raise UserError(f"{origin}{error}") from None
    return entries


def evaluate(
    entries: Sequence[Entry], config: EncoderConfig, output: str | None, *, as_suite: bool = False
) -> dict[str, Any]:
    """Every worker of the job calls it. Rank 0 prints the table, and writes what it returns.

    All data is opened first, so a mistake in the last entry costs no work. The file is written
    again after each task, so a failure keeps those before it.
    """
    path = None if output is None else Path(output)
    if path is not None:
        results.check_writable(path)
    with file_counts_of_the_job() as file_counts:
        encoder = Encoder.build(config, entries[0].config.reading.workers, file_counts)
        tasks = [_build(entry, encoder) for entry in entries]

    def run_task(work: SharedWork, number: int) -> results.Result:
        task = tasks[number]
        beside = path.with_suffix(f".{number + 1}.json") if path and as_suite else path
        outcome = task.run(work, beside)
        for warning in outcome.warnings() if work.group.rank == 0 else ():
            log.warning("%s: %s", task.dataset_name, warning)
        return summary.as_result(task, outcome, config.model)

    def job(work: SharedWork) -> dict[str, Any]:
        done: list[results.Result] = []
        if path is not None:
            results.make_folder(work, path.resolve().parent)
        for number in range(len(tasks)):
            done.append(work.once(f"task.{number}", functools.partial(run_task, work, number)))
            suite = {"format_version": results.FORMAT_VERSION, "results": done}
            content = suite if as_suite else done[0]
            if path is not None:
                write = functools.partial(results.write_json, path, content)
                work.group.run_on_rank0(write, "results.write")
        # Until the table is out, no worker may take the job for finished.
        work.group.run_on_rank0(
            lambda: print(summary.table(tasks, done), flush=True), "results.print"
        )
        return json.loads(json.dumps(content))

    return run_shared(job)


def _build(entry: Entry, encoder: Encoder) -> Task:
    try:
        return entry.task(entry.config, encoder)
    except UserError as error:
        raise UserError(f"{entry.origin}{error}") from None
