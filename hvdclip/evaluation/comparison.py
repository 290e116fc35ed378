"""Results side by side: the rows that the terminal, the CSV file and the report all show."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdclip import spreadsheets
from hvdclip.config.model import FORCED_SIZES
from hvdclip.data.description import printable
from hvdclip.errors import UserError
from hvdclip.evaluation.metrics import intervals
from hvdclip.evaluation.results import Result

# A table shows the first of these sets of metrics that its results have, or else their first ones.
_HEADLINES = (
    ("lp_acc1", "knn_acc1"),
    ("map", "knn_map"),
    ("acc1", "mean_per_class_recall"),
    ("image_to_text_R@1", "text_to_image_R@1", "image_to_text_R@5", "text_to_image_R@5"),
    ("nDCG@10", "R@1"),
)
_MOST_METRICS = 4
# Shown where they differ among a dataset's results, or only among those of one model.
_SETTINGS = (
    *("protocol", "features", "head", "loss", "epochs", "lr", "finetune_epochs", "strength", "knn"),
    *("train_dataset", "val_dataset", "folds", "samples", "seeds", "language", "precision"),
)
_OWN_SETTINGS = ("pooling", "interpolate_from", "interpolate_pretrained")
# Always shown, since each makes another model of the one that is named.
_VARIANTS = ("ema", "interpolate", "width", *FORCED_SIZES)
_COLUMNS = ("dataset", "task", "model", "step", "shots", "settings", "samples")


@dataclass(frozen=True)
class Score:
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def interval(self) -> str:
        return "" if self.low is None else f"[{self.low:.4f}, {self.high:.4f}]"


@dataclass(frozen=True)
class Row:
    dataset: str
    task: str
    model: str
    step: int | None
    shots: int | str | None
    """A number or "all" for a probe."""
    settings: str
    samples: int | None
    scores: dict[str, Score]
    methods: list[str]
    """Of its intervals."""


@dataclass(frozen=True)
class Table:
    dataset: str
    task: str
    metrics: Sequence[str]
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        """The fields that say which result a row is."""
        others = ("step", "shots", "settings")
        return [
            "model",
            *(x for x in others if any(getattr(y, x) not in (None, "") for y in self.rows)),
        ]

    @property
    def methods(self) -> str:
        return "; ".join(dict.fromkeys(method for row in self.rows for method in row.methods))


def headline_of(metrics: Sequence[str]) -> tuple[str, ...]:
    known = next((x for x in _HEADLINES if x[0] in metrics), metrics[:_MOST_METRICS])
    return tuple(name for name in known if name in metrics)


def scores_of(result: Result) -> dict[str, Score]:
    scores = {name: Score(float(x)) for name, x in result["metrics"].items() if x is not None}
    for found in _intervals_of(result):
        low, high = float(found["low"]), float(found["high"])
        scores[found["metric"]] = replace(scores[found["metric"]], low=low, high=high)
    return scores


def _intervals_of(result: Result) -> Iterator[dict[str, Any]]:
    yield from filter(None, map(result.get, ("confidence_interval", "knn_confidence_interval")))
    is_zero_shot = result["task"] == "zeroshot_classification"
    if is_zero_shot and "acc1" in result["metrics"] and result.get("samples"):
        accuracy = result["metrics"]["acc1"]
        yield {"metric": "acc1"} | intervals.of_accuracy(accuracy, result["samples"])


def compare(results: Sequence[Result]) -> list[Table]:
    """One table for each dataset and task, in the order of the results."""
    groups = defaultdict(list)
    for result in results:
        groups[str(result["dataset"]), str(result["task"])].append(result)
    tables = []
    for (dataset, task), group in groups.items():
        rows, rounds = [], defaultdict[Any, list[set[Any]]](lambda: [set()])
        for result, settings in zip(group, _differing_settings(group), strict=True):
            # Results that differ in something unlisted are numbered, a whole series at a time.
            row = row_of(result, settings)
            series, point = rounds[row.model, row.settings], (row.step, row.shots)
            if point in series[-1]:
                series.append(set())
            series[-1].add(point)
            repeat = f"#{len(series)}" * (len(series) > 1)
            rows.append(replace(row, settings=f"{row.settings} {repeat}".strip()))
        metrics = list(dict.fromkeys(name for row in rows for name in row.scores))
        tables.append(Table(dataset, task, headline_of(metrics), rows))
    return tables


def row_of(result: Result, settings: str = "") -> Row:
    model, step = _model_of(result)
    shots = result.get("shots")
    variant = [x if result[x] is True else f"{x}={result[x]}" for x in _VARIANTS if x in result]
    return Row(
        dataset=str(result["dataset"]),
        task=str(result["task"]),
        model=model,
        step=step,
        shots=int(shots) if shots else "all" if result["task"] == "linear_probe" else None,
        settings=" ".join([*variant, settings]).strip(),
        samples=int(result["samples"]) if "samples" in result else None,
        scores=scores_of(result),
        methods=[str(x["method"]) for x in _intervals_of(result)],
    )


def _model_of(result: Result) -> tuple[str, int | None]:
    """The checkpoints of a run are one model, however each was named."""
    name, step = str(result["model"]).rstrip("/"), result.get("step")
    if found := re.fullmatch(r"(.+)/checkpoints/(?:best|start|step_([0-9]{1,18}))", name):
        step = found[2] if step is None else step
        name = name if step is None else found[1]
    weights = f" ({result['pretrained']})" if result.get("pretrained") else ""
    return name + weights, None if step is None else int(step)


def _differing_settings(group: Sequence[Result]) -> list[str]:
    flat = [result | (result.get("training") or {}) for result in group]
    for result in flat:
        runs = result.get("runs") or [{}]
        result["seeds"] = len({run.get("seed") for run in runs})
        if runs[0].get("sweep"):  # A strength that a search found is no setting.
            result["strength"] = None
        for role in ("train", "val"):
            result.setdefault(f"{role}_dataset", result.get(f"{role}_data"))
    models, shown = [_model_of(x)[0] for x in flat], [list[str]() for _ in flat]
    for name in (*_SETTINGS, *_OWN_SETTINGS):
        scopes, values = models if name in _OWN_SETTINGS else [""] * len(flat), defaultdict(set)
        for scope, result in zip(scopes, flat, strict=True):
            values[scope].add(str(result.get(name)))
        for scope, result, words in zip(scopes, flat, shown, strict=True):
            if len(values[scope]) > 1 and result.get(name):
                words.append(f"{name}={result[name]}")
    return [" ".join(words) for words in shown]


def as_text(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        columns = table.columns
        lines = [[*columns, *table.metrics]]
        for row in table.rows:
            names = ("" if (cell := getattr(row, x)) is None else str(cell) for x in columns)
            scores = map(row.scores.get, table.metrics)
            lines.append([*names, *(f"{x.value:.4f} {x.interval}" if x else "" for x in scores)])
        title = f"{table.dataset}: {table.task}"
        title += f", with 95% intervals ({table.methods})" if table.methods else ""
        blocks.append(f"{printable(title)}\n{aligned(lines)}")
    return "\n\n".join(blocks)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def refuse_to_replace_data(path: Path) -> None:
    """A mistyped name may be that of a table of data or labels."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if not re.match(rb"\W*dataset\W+task\W+model", file.read(64)):
                    raise UserError(f"{path} holds something else. Remove it, or choose another.")


def as_csv(tables: Sequence[Table]) -> bytes:
    """A row for each result, with every metric, and NAME_low and NAME_high for an interval."""
    rows = [row for table in tables for row in table.rows]
    records = [{name: getattr(row, name) for name in _COLUMNS} for row in rows]
    for record, row in zip(records, rows, strict=True):
        for name, score in row.scores.items():
            name = f"metric_{name}" if name in _COLUMNS else name
            ends = (
                {} if score.low is None else {f"{name}_low": score.low, f"{name}_high": score.high}
            )
            record |= {name: score.value} | ends
    header = list(dict.fromkeys(name for record in records for name in record))
    return spreadsheets.as_csv([header, *(map(record.get, header) for record in records)])
