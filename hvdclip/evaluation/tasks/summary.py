"""A task's output as a result in CLIP_benchmark's shape, and results as a table."""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.data.sample import BadRecord
from hvdclip.evaluation import comparison
from hvdclip.evaluation.features.encoder import describe_bad
from hvdclip.evaluation.results import FORMAT_VERSION, Result
from hvdclip.evaluation.tasks.base import Task, TaskOutput

_BAD_SAMPLES_LISTED = 100


def as_result(task: Task, scored: TaskOutput) -> Result:
    model = task.encoder.describe()
    notes = model.pop("notes") + scored.notes
    return {
        "format_version": FORMAT_VERSION,
        "dataset": task.dataset_name,
        **model,
        "task": task.kind,
        "metrics": scored.metrics,
        "language": task.config.language,
        "precision": task.encoder.compute.precision,
        "samples": scored.samples,
        "bad_samples": len(scored.bad),
        "first_bad_samples": [vars(x) for x in scored.bad[:_BAD_SAMPLES_LISTED]],
        "notes": notes,
        **scored.metadata,
        "details": scored.details,
    }


def warnings(result: Result) -> list[str]:
    first = [describe_bad(BadRecord(**x)) for x in result["first_bad_samples"][:1]]
    bad = [f"left out {result['bad_samples']:,} bad sample(s). The first is {x}" for x in first]
    return [f"{result['dataset']}: {x}" for x in (*bad, *result["notes"])]


def table(headlines: Sequence[Sequence[str]], results: Sequence[Result]) -> str:
    """For the results of one model. Each shows the metrics of its headline, or all."""
    rows = [["dataset", "task", "samples", "metric", "value", "95% interval"]]
    for headline, result in zip(headlines, results, strict=True):
        first = [result["dataset"][-60:], result["task"], f"{result['samples']:,}"]
        scores = comparison.scores_of(result)
        shown = [[x, f"{scores[x].value:.4f}", scores[x].interval] for x in headline or scores]
        if result.get("strength"):
            shown.append(["strength", f"{result['strength']:.4g}", ""])
        for cells in shown or [["", "", ""]]:
            rows.append([*first, *cells])
            first = ["", "", ""]
    has_intervals = any(row[-1] for row in rows[1:])
    return comparison.aligned(rows if has_intervals else [row[:-1] for row in rows])
