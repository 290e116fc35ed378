"""Finds a job's run folder, and the settings that hold there."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdclip.config.parsing import build, flags_of, flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.errors import UserError
from hvdclip.models.compute import Compute, default_precision
from hvdclip.runs.amendments import was_amended_by
from hvdclip.training.defaults import current_defaults, defaults_of
from hvdclip.training.resume.identity import run_folder, with_defaults
from hvdclip.training.resume.origin import Origin, find_origin


@dataclass(frozen=True)
class RunSetup:
    path: Path
    origin: Origin | None
    """What the job continues or branches from."""
    config: TrainConfig
    given: Mapping[str, Any]
    """The flags that the user set."""
    defaults: dict[str, Any]
    """Those that the run began with."""

    @classmethod
    def find(cls, given: Mapping[str, Any], command: str | None) -> RunSetup:
        """`command` is the digest of one that amends."""
        path = run_folder(given)
        run = build(TrainConfig, given).run
        origin = find_origin(path, run.resume)
        if run.amend and origin is None:
            why = "" if run.name else " Without --name, other settings give a run another name."
            raise UserError(
                f"--amend has no run to change, since none has begun in {path}.{why} Name the run "
                "with --resume RUN --amend and only the flags that change, or leave out --amend "
                "to start a new one."
            )
        if origin and was_amended_by(origin.identity, command):
            given = {**given, "amend": False}
        defaults = defaults_of(origin.identity) if origin else current_defaults()
        return cls(path, origin, with_defaults(given, defaults), given, defaults)

    def with_defaults(self, more: Mapping[str, Any]) -> RunSetup:
        defaults = self.defaults | dict(more)
        return replace(self, config=with_defaults(self.given, defaults), defaults=defaults)

    def computing_on(self, compute: Compute) -> RunSetup:
        """A new run's default precision follows its first device, and is then the run's own."""
        config = replace(self.config.compute, precision=compute.precision)
        default = self.defaults["precision"] or default_precision(compute.device)
        defaults = self.defaults | {"precision": default}
        return replace(self, config=replace(self.config, compute=config), defaults=defaults)


def refuse_flags(config: Any, *, but: Collection[str] = (), because: str) -> None:
    """No flag is ignored in silence. Refuses each one of `config` that is not at its default."""
    values = flat_values(config)
    for flag in flags_of(type(config)):
        default = list(flag.default) if isinstance(flag.default, tuple) else flag.default
        if flag.name not in but and values[flag.name] != default:
            raise UserError(f"{flag.spelling} does nothing with {because}. Leave it out.")
