"""Which weights an export holds, and how to say so."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from hvdclip.config.export import ExportConfig
from hvdclip.config.weights import WeightChoice
from hvdclip.config.yaml_files import read_yaml
from hvdclip.errors import UserError
from hvdclip.models.registry import is_run
from hvdclip.models.steps import best_step, choose_steps, has_checkpoints, path_of_step
from hvdclip.runs import checkpoints

_EXPORTS = Path("exports")


@dataclass(frozen=True)
class Source:
    choice: WeightChoice
    checkpoint: Path | None = None
    """Chosen once, since the run may still be training."""
    step: int | None = None
    best: int | None = None
    """The step of the run's best checkpoint."""
    is_best_by_average: bool = False
    """Its `--best-metric` scores the averaged weights."""

    @classmethod
    def find(cls, config: ExportConfig) -> Source:
        path = Path(config.run)
        if config.checkpoint:
            if not has_checkpoints(config.run):
                raise UserError(
                    f"{path} is no run folder with checkpoints. Leave out --checkpoint."
                )
            path = path_of_step(path, *choose_steps(config.run, [config.checkpoint]))
        elif not is_run(config.run):
            return cls(config.weights)
        path, manifest = checkpoints.find(path, weights_only=True)
        run = path.parents[1]
        return cls(config.weights, path, manifest["step"], best_step(run), _judges_average(run))

    def describe(self) -> str:
        """Such as "the weights of step 100"."""
        text = "the averaged weights (EMA)" if self.choice.ema else "the weights"
        if self.step is not None:
            text += f" of step {self.step:,}" + ", from before training" * (self.step == 0)
        if (alpha := self.choice.interpolate) is not None:
            text = (
                f"a mix (WiSE-FT) of {1 - alpha:g} of the starting weights and {alpha:g} of {text}"
            )
        return text

    def about_the_best(self) -> str:
        if self.best is None:
            return ""
        judged = " That metric scores the averaged weights." * self.is_best_by_average
        if self.best == self.step:
            return f"That step is the run's best by its --best-metric.{judged}"
        return f"The run's best step by its --best-metric is {self.best:,}.{judged}"


def _judges_average(run: Path) -> bool:
    """A checkpoint may have been copied out of its run."""
    try:
        settings = read_yaml(run / "config.yaml", "the run's settings")
        return bool(settings["ema_decay"]) and settings["best_metric"].startswith("ema/")
    except (UserError, KeyError, TypeError, AttributeError):
        return False


def default_output(config: ExportConfig, source: Source) -> Path:
    """By the flags alone, so that a script can know it."""
    given = Path(config.run).resolve().name
    if source.checkpoint and not has_checkpoints(config.run):
        given = f"{source.checkpoint.parents[1].name}-{source.step}"
    name = re.sub(r"[^\w.]+", "-", given)[-100:].strip("-.") or "model"
    words = [name, config.checkpoint, *source.choice.words(), config.format]
    return _EXPORTS / "-".join(filter(None, words))
