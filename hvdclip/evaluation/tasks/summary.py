"""A task's output as a result in CLIP_benchmark's shape, and results as a table."""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.config.model import ModelConfig
from hvdclip.evaluation.results import FORMAT_VERSION, Result
from hvdclip.evaluation.tasks.base import Task, TaskOutput

_BAD_SAMPLES_LISTED = 100


def as_result(task: Task, scored: TaskOutput, model: ModelConfig) -> Result:
    return {
        "format_version": FORMAT_VERSION,
        "dataset": task.dataset_name,
        "model": model.model,
        "pretrained": model.pretrained,
        "task": task.kind,
        "metrics": scored.metrics,
        "language": task.config.language,
        "modality": task.encoder.model.a.modality,
        "precision": task.encoder.compute.precision,
        "samples": scored.samples,
        "bad_samples": len(scored.bad),
        "first_bad_samples": [vars(x) for x in scored.bad[:_BAD_SAMPLES_LISTED]],
        "notes": scored.notes,
        **scored.metadata,
        "details": scored.details,
    }


def table(tasks: Sequence[Task], results: Sequence[Result]) -> str:
    rows = [["dataset", "task", "samples", "metric", "value"]]
    for task, result in zip(tasks, results, strict=True):
        first = [task.dataset_name[-60:], task.kind, f"{result['samples']:,}"]
        shown = {name: result["metrics"][name] for name in task.headline or result["metrics"]}
        if result.get("strength"):
            shown["strength"] = result["strength"]
        if not shown:
            rows.append([*first, "", ""])
        for name, value in shown.items():
            rows.append([*first, name, f"{value:.4g}" if name == "strength" else f"{value:.4f}"])
            first = ["", "", ""]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )
