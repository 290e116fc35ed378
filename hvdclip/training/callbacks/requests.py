"""Lets `hvdclip stop` and `hvdclip scale` reach the job."""

from __future__ import annotations

from pathlib import Path

from hvdclip.elastic import heartbeat, lifecycle
from hvdclip.elastic.environment import starter
from hvdclip.errors import UserError
from hvdclip.runs.requests import Request, RequestWatcher
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.plan import TrainingPlan


class RequestListener(Callback):
    def __init__(self, run: Path) -> None:
        self._run = run
        self._watcher: RequestWatcher | None = None

    def begin(self, plan: TrainingPlan) -> None:
        if starter().is_launcher:
            heartbeat.announce_run(self._run)
        else:
            self._watcher = RequestWatcher(lambda: self._run, _answer)

    def end(self) -> None:
        if self._watcher is not None:
            self._watcher.close()


def _answer(request: Request) -> None:
    if request.workers is not None:
        raise UserError(
            "only a job that `hvdclip launch` started can be resized. Stop this one, and start it "
            "again with other workers."
        )
    lifecycle.lifecycle.ask(lifecycle.Request.STOP)
