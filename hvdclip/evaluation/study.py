"""Runs tasks on models, checkpoints and numbers of shots, all in one elastic job."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdclip.config.evaluation import ProbeConfig, TaskConfig
from hvdclip.config.model import EncoderConfig
from hvdclip.config.parsing import flat_values
from hvdclip.data.description import printable
from hvdclip.data.index.cache import digest_of
from hvdclip.data.sample import BadRecord
from hvdclip.distributed import timeouts
from hvdclip.elastic.job import run_shared
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import comparison, results
from hvdclip.evaluation.candidates import Candidate, LoadedCandidate, Plan, Planned, plan_of
from hvdclip.evaluation.features.source import require_agreement
from hvdclip.evaluation.result_file import StudyFile, several
from hvdclip.evaluation.results import Result
from hvdclip.evaluation.suite import Entry
from hvdclip.evaluation.tasks import summary
from hvdclip.evaluation.tasks.base import Task
from hvdclip.training.file_counts import file_counts_of_the_job

log = logging.getLogger(__name__)

# An entry's number, and a candidate's place among those of that entry.
_Place = tuple[int, int]


def evaluate(
    entries: Sequence[Entry],
    settings: EncoderConfig,
    output: str | None,
    csv: str | None,
    *,
    as_suite: bool = False,
) -> dict[str, Any]:
    """Every worker of the job calls it. Rank 0 prints the table, and writes what it returns."""
    if output:
        results.check_writable(Path(output))
    if output and output.lower().endswith(".csv"):
        log.warning("--output %s will hold JSON. For a table, give --csv.", output)
    if csv:
        results.check_writable(Path(csv), flag="--csv", inputs=[output])
        comparison.refuse_to_replace_data(Path(csv))
    study = _Study(entries, settings, Path(output) if output else None, as_suite)
    return run_shared(functools.partial(study.run, csv=Path(csv) if csv else None))


class _Study:
    def __init__(
        self, entries: Sequence[Entry], settings: EncoderConfig, path: Path | None, as_suite: bool
    ) -> None:
        """It builds each model and opens all data, so a mistake in the last entry costs no work."""
        self._entries, self._path = entries, path
        self._plan: Plan = [_explained(entry) for entry in entries]
        self._is_sweep = len({x.models for x in entries}) > 1 or any(map(_sweeps, entries))
        self._is_list = as_suite or self._is_sweep
        self._headlines: dict[int, Sequence[str]] = {}
        self._variants: dict[int, int] = {}
        self._warned: set[str] = set()
        with file_counts_of_the_job() as file_counts:
            self._loaded = LoadedCandidate(entries, settings, file_counts)
            # One checkpoint stands for its run. In this order the first to be used stays loaded.
            by_model = (itertools.groupby(chosen, lambda x: x[0]) for chosen in self._plan)
            firsts = [[next(steps) for _, steps in models] for models in by_model]
            for candidate, places in reversed(self._by_candidate(firsts).items()):
                for number, _ in places:
                    self._check(candidate, number)

    def _check(self, candidate: Candidate, number: int) -> None:
        task, variants = self._loaded.task(candidate, number)
        self._headlines[number], self._variants[number] = task.headline, len(variants)

    def _by_candidate(self, plan: Plan) -> dict[Candidate, list[_Place]]:
        places = defaultdict(list)
        for number, (entry, chosen) in enumerate(zip(self._entries, plan, strict=True)):
            for place, planned in enumerate(chosen):
                places[Candidate.of(entry, *planned)].append((number, place))
        return places

    def run(self, work: SharedWork, csv: Path | None) -> dict[str, Any]:
        """Again after each reset. It goes model by model, and lists the results entry by entry."""
        # A run that is still training may show a later worker other checkpoints.
        plan = work.once("study.plan", lambda: work.group.run_on_rank0(lambda: self._plan, "plan"))
        for path in filter(None, (self._path, csv)):
            results.make_folder(work, path.resolve().parent)
        self._file = StudyFile(self._path) if self._path and self._is_list else None
        self._total = sum(len(x) * self._variants[number] for number, x in enumerate(plan))
        self._done: dict[_Place, list[Result]] = {}
        for candidate, places in self._by_candidate(plan).items():
            for place in places:
                stage = functools.partial(self._run_entry, work, candidate, place)
                self._done[place] = work.once(f"study.{place}", stage)
        done = self._results()
        content = several(done) if self._is_list else done[0]
        # Until the table is out, no worker may take the job for finished.
        work.group.run_on_rank0(lambda: self._publish(content, csv), "results.write")
        return json.loads(json.dumps(content))

    def _results(self) -> list[Result]:
        return [result for place in sorted(self._done) for result in self._done[place]]

    def _run_entry(self, work: SharedWork, candidate: Candidate, place: _Place) -> list[Result]:
        with timeouts.longer(timeouts.SLOW_WORK_FACTOR):  # Some worker may have to load the model.
            task, variants = self._loaded.task(candidate, place[0])
            require_agreement(work, task.encoder.weights, "study.model")
        outputs = [self._output_of(x, candidate, place[0]) for x in variants]
        kept = work.group.run_on_rank0(
            lambda: list(map(self._kept, variants, outputs)), "study.kept"
        )
        done = self._done[place] = []
        with contextlib.nullcontext() if all(kept) else task.holding_features(work):
            for number, (variant, output) in enumerate(zip(variants, outputs, strict=True)):
                stage = functools.partial(self._run_task, work, variant, output)
                done.append(kept[number] or work.once(f"study.{place}.{number}", stage))
                note = functools.partial(self._note, done[-1], is_new=not kept[number])
                work.group.run_on_rank0(note, "study.note")
        return done

    def _run_task(self, work: SharedWork, task: Task, output: Path | None) -> Result:
        outcome = task.run(work, output)
        digest = task.digest() if self._is_list else None
        return summary.as_result(task, outcome) | ({"digest": digest} if digest else {})

    def _kept(self, task: Task, output: Path | None) -> Result | None:
        """What an earlier job made of the same weights, data and settings."""
        found = self._file.earlier(task.digest()) if self._file else None
        if found is None or output is None or not task.has_saved(output):
            return None
        bad = [BadRecord(**x) for x in found["first_bad_samples"]]
        if found["bad_samples"] > len(bad) or (bad and task.can_use_any(bad)):
            return None
        names = (found[key] for key in ("head_file", "tower_file") if key in found)
        return found if all(x.startswith(f"{output.stem}.") for x in names) else None

    def _output_of(self, task: Task, candidate: Candidate, number: int) -> Path | None:
        """What a task's files are named after. In a sweep, adding a model renames none."""
        if self._path is None or not self._is_list:
            return self._path
        if not self._is_sweep:
            return self._path.with_suffix(f".{number + 1}.json")
        model, shots = task.encoder.describe(), getattr(task.config, "shots", ("all",))[0]
        words = [re.sub(r"[^A-Za-z0-9]+", "-", Path(model["model"]).name)[-40:].strip("-")]
        words += [f"step{model['step']}"] if "step" in model else []
        words += candidate.choice.words()
        words += [f"width{model['width']}"] if "width" in model else []
        words += [f"{shots}shot"] if shots != "all" else []
        settings = flat_values(task.config) | {"workers": None}
        key = digest_of(repr(candidate), task.kind, settings)[:8]
        return self._path.with_suffix(f".{'-'.join([*words, key])}.json")

    def _note(self, result: Result, *, is_new: bool) -> None:
        done = self._results()
        if self._file and is_new and len(done) < self._total:
            self._file.write_unfinished(done, self._total)
        for warning in summary.warnings(result):
            if warning not in self._warned:
                log.warning("%s", printable(warning))
                self._warned.add(warning)
        if self._is_sweep or not is_new:
            row = comparison.row_of(result)
            step = row.step is not None and f"step {row.step}"
            parts = [row.model, step, row.settings, row.shots and f"shots {row.shots}"]
            what = printable(", ".join([*map(str, filter(None, parts)), row.dataset]))
            how = "done" if is_new else f"kept from {self._path}"
            log.info("Result %d of %d %s: %s", len(done), self._total, how, what)

    def _publish(self, content: dict[str, Any], csv: Path | None) -> None:
        done = self._results()
        if self._path:
            results.write_json(self._path, content)
        if csv:
            results.publish(csv, comparison.as_csv(comparison.compare(done)))
        if self._is_sweep:
            print(comparison.as_text(comparison.compare(done)), flush=True)
        else:
            print(summary.table([x for _, x in sorted(self._headlines.items())], done), flush=True)


def _explained(entry: Entry) -> list[Planned]:
    try:
        return plan_of(entry)
    except UserError as error:
        raise UserError(f"{entry.origin}{error}") from None


def _sweeps(entry: Entry) -> bool:
    """By the flags alone, so that the shape of the result does not depend on a run's state."""
    shots = entry.config.shots if isinstance(entry.config, ProbeConfig) else ()
    lists = entry.models.model, entry.models.weights.interpolate, shots
    widths = entry.config.matryoshka_dims if isinstance(entry.config, TaskConfig) else ()
    return bool(entry.models.checkpoints or widths) or any(len(x) > 1 for x in lists)
