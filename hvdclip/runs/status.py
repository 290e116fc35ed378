"""A run's state at a glance, from its folder alone."""

from __future__ import annotations

import datetime
import itertools
import time
from collections import Counter
from pathlib import Path
from typing import Any

from hvdclip.runs import layout, lease


def read_status(run: Path) -> dict[str, Any]:
    identity = layout.read_identity(run)
    lines = itertools.islice(layout.read_backwards(run / "metrics.jsonl"), 50)
    recent = [x for x in (layout.parse_record(line) for _, line in lines) if x]
    last = recent[0] if recent else {"step": 0}
    counts: Counter[str] = Counter()
    newest: dict[str, layout.Record] = {}
    for event in layout.read_records(run, "events"):
        counts[event["event"]] += 1
        counts["steps_redone"] += event.get("steps_redone", 0)
        newest[event["event"]] = event
    finished = newest.get("finished", {}).get("step") == identity["steps"]
    pace = sum(sum(x["seconds"].values()) for x in recent) / len(recent) if recent else None
    checkpoints = layout.checkpoint_folders(run)
    return {
        "run": str(run),
        "state": "finished" if finished else "running" if lease.is_held(run) else "stopped",
        "step": last["step"],
        "steps": identity["steps"],
        "loss": last.get("loss"),
        "last_step_time": last.get("time"),
        "samples_per_second": pace and identity["global_batch_size"] / pace,
        "seconds_left": pace and pace * (identity["steps"] - last["step"]),
        "workers": newest.get("workers", {}).get("workers", []),
        "recoveries": counts["recovered"],
        "repairs": counts["repaired"],
        "resumes": counts["resumed"],
        "steps_redone": counts["steps_redone"],
        "bad_samples": counts["bad_sample"],
        "last_checkpoint": str(checkpoints[-1]) if checkpoints else None,
        "results": {x["name"]: x["metrics"] for x in layout.read_records(run, "results")},
    }


def describe_status(status: dict[str, Any]) -> str:
    progress = f"step {status['step']:,} of {status['steps']:,}"
    if status["loss"] is not None:
        progress += f", loss {status['loss']:.4f}, {status['samples_per_second']:,.0f} samples/s"
    if status["last_step_time"] and status["state"] != "finished":
        ago = time.time() - status["last_step_time"]
        progress += f", {_span(status['seconds_left'])} left; last step {_span(ago)} ago"
    hosts = Counter(worker["host"] for worker in status["workers"])
    rows = {
        "run": f"{status['run']} ({status['state']})",
        "progress": progress,
        "workers": ", ".join(f"{count} on {host}" for host, count in hosts.items()) or "none yet",
        "faults": f"{status['recoveries']} recovered, {status['resumes']} resumed, "
        f"{status['steps_redone']} step(s) redone, {status['bad_samples']} bad sample(s)",
        "checkpoint": status["last_checkpoint"] or "none yet",
    }
    if status["repairs"]:
        rows["repairs"] = f"workers differed {status['repairs']} time(s); events.jsonl says which"
    for name, metrics in status["results"].items():
        rows[name] = ", ".join(f"{k} {v:.4g}" for k, v in metrics.items() if isinstance(v, float))
    width = max(11, *map(len, rows))
    return "\n".join(f"{name:<{width}} {text}" for name, text in rows.items())


def _span(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=max(0, round(seconds)))
