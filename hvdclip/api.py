"""`train`, `evaluate` and the other calls of a worker, for Python and the command line.

Each takes its command's flags as keywords, and imports nothing heavy until they are checked.
Every worker of a job must make the same calls in the same order.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdclip.config.evaluation import EmbedCommand, EvalCommand, ProbeCommand
from hvdclip.config.held_out_objects import split_val_data
from hvdclip.config.inference import PredictCommand
from hvdclip.config.keywords import is_text, name_of, read_keywords
from hvdclip.config.mining import MineCommand
from hvdclip.config.open_clip_flags import ADVICE
from hvdclip.config.parsing import build
from hvdclip.config.plugins import names_plugin
from hvdclip.config.replay import ReplayCommand
from hvdclip.config.training import TrainConfig
from hvdclip.elastic.environment import announced_rank
from hvdclip.elastic.job import as_worker
from hvdclip.elastic.stderr_logging import log_to_stderr
from hvdclip.errors import UserError
from hvdclip.runs.amendments import digest_of_command
from hvdclip.training.resume.stored_flags import complete_command, flags_to_replay
from hvdclip.training.resume.working_folder import working_in

log = logging.getLogger(__name__)

_IS_WORKING = ContextVar("is_working", default=False)


@dataclass(frozen=True)
class Run:
    """A run folder. It can stand wherever a path can, such as in `evaluate(model=run)`."""

    path: Path
    step: int
    """How many steps are done."""
    checkpoint: Path
    """The folder of that step, which holds `model.safetensors`."""
    rank: int
    """This worker's, as the call ended. It is 0 in a lone process."""

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    model: Any = None,
    train_data: Any = None,
    *,
    val_data: Any = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loss: Any = None,
    optimizer: Any = None,
    callbacks: Sequence[Any] = (),
    **flags: Any,
) -> Run:
    """Train a model, or continue the run that the same call began.

    `model` is any `--model` text, or an `nn.Module`, which is trained in place. `train_data` and
    `val_data` are texts too, or anything with `__len__` and `__getitem__`. `loss` is a name or a
    callable, and `optimizer` a function from parameter groups to an optimiser. A callback is a
    function of each step's record, or an object with `on_step` or `on_evaluation`.

    `val_data` and `zeroshot_data` also take a mapping of named sets, which are scored separately.

    `train(resume=run)` continues a run with its own settings, and `amend=True` lets the call change
    its learning rate, schedule, length or data.
    """
    own, texts = _objects_and_texts(model, train_data, loss, optimizer)
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    texts["callbacks"] = [x for x in listed if is_text(x)] or None
    given = read_keywords(TrainConfig, flags | texts, ADVICE)
    is_own_module = "model" in own or names_plugin(given.get("model", ""))
    val_data, held_out = split_val_data(val_data, for_own_module=is_own_module)
    given |= read_keywords(TrainConfig, {"val_data": val_data})
    command, digest = complete_command(given), digest_of_command(given)
    with working_in(command.working_folder):
        given = command.flags
        name = build(TrainConfig, given).run.name
    with _working(f"hvdclip.train(name={name!r})"), working_in(command.working_folder):
        from hvdclip.assembly import training
        from hvdclip.assembly.objects import CustomObjects, precision_of
        from hvdclip.launcher.drill.orders import DrillOrders
        from hvdclip.runs.layout import checkpoint_path

        if command.working_folder is not None:
            log.info("Working in %s, where the run's relative paths start.", command.working_folder)
        naming = _naming(given, own.pop("loss", None))
        others = [x for x in listed if not is_text(x)]
        objects = CustomObjects(**own, val_data=held_out, collate_fn=collate_fn, callbacks=others)
        given = precision_of(objects.model) | given
        drill = DrillOrders.from_environment()
        with naming:
            given = drill.applied_to(given)
            path, step = training.train(given, objects, drill.callbacks(), digest)
    drill.end_script()
    return Run(path, step, checkpoint_path(path, step), announced_rank())


def replay(
    run: str | os.PathLike[str],
    *,
    model: Any = None,
    train_data: Any = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loss: Any = None,
    optimizer: Any = None,
    **flags: Any,
) -> dict[str, Any]:
    """Compute the steps of a `bitwise=True` run up to `step` again. Raises if any bit differs.

    Give it those objects of your own that `train` was given. A module is left with the weights
    after that step. The result holds the step's `samples` with the highest losses.
    """
    config = build(ReplayCommand, read_keywords(ReplayCommand, flags | {"run": run}))
    own, texts = _objects_and_texts(model, train_data, loss, optimizer)
    given = read_keywords(TrainConfig, texts | {"device": config.device})
    command = flags_to_replay(Path(config.run), given)
    with _working("hvdclip.replay"), working_in(command.working_folder):
        from hvdclip.assembly import replay
        from hvdclip.assembly.objects import CustomObjects

        with _naming(command.flags, own.pop("loss", None)):
            return replay.replay(config, command.flags, CustomObjects(**own, collate_fn=collate_fn))


def evaluate(**flags: Any) -> dict[str, Any]:
    """Run one `task` on `data`, or a `suite`. Returns what the JSON file of `output` holds."""
    config = build(EvalCommand, read_keywords(EvalCommand, flags))
    with _working("hvdclip.evaluate"):
        from hvdclip.evaluation import study, suite
        from hvdclip.evaluation.registry import find_task

        if config.suite:
            entries = suite.read_suite(config.suite, config.settings, config.models)
        else:
            entries = [suite.Entry(find_task(str(config.task)), config.settings, config.models)]
            if not isinstance(config.settings, entries[0].task.config_class):
                raise UserError(f"--task {config.task} has flags of its own. Use `hvdclip probe`.")
        files = config.output, config.csv
        return study.evaluate(entries, config.encoder, *files, as_suite=bool(config.suite))


def probe(**flags: Any) -> dict[str, Any]:
    """Fit classifiers on features. Returns what the JSON file of `output` holds.

    With several models or `shots`, or with `checkpoints`, the results stand under "results".
    """
    config = build(ProbeCommand, read_keywords(ProbeCommand, flags))
    with _working("hvdclip.probe"):
        from hvdclip.evaluation import study, suite
        from hvdclip.evaluation.probe.task import Probe

        entry = suite.Entry(Probe, config.settings, config.models)
        return study.evaluate([entry], config.encoder, config.output, config.csv)


def predict(config: PredictCommand) -> None:
    """For the command line. A program uses `load_head`."""
    with _working("hvdclip predict"):
        from hvdclip.inference import prediction

        prediction.predict(config)


def embed(**flags: Any) -> dict[str, Any]:
    """Write the features of `data` into the folder `output`. Returns its `embedding.json`."""
    config = build(EmbedCommand, read_keywords(EmbedCommand, flags))
    with _working("hvdclip.embed"):
        from hvdclip.evaluation.features import embedding

        return embedding.embed(config)


def mine(**flags: Any) -> dict[str, Any]:
    """Write the pairs of `data` with hard negatives to `output`. Returns how many there are."""
    config = build(MineCommand, read_keywords(MineCommand, flags))
    with _working("hvdclip.mine"):
        from hvdclip.inference.mining import job

        return job.mine(config)


def _objects_and_texts(*given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the model, the data, the loss and the optimiser: the user's objects, and the flags."""
    parts = dict(zip(("model", "train_data", "loss", "optimizer"), given, strict=True))
    own = {name: x for name, x in parts.items() if x is not None and not is_text(x)}
    return own, parts | {name: name_of(x) for name, x in own.items()}


def _naming(flags: Mapping[str, Any], loss: Any) -> contextlib.AbstractContextManager[None]:
    """Within it, the flag `loss` stands for that object, if there is one."""
    from hvdclip.losses.registry import registered

    return contextlib.nullcontext() if loss is None else registered(flags["loss"], loss)


@contextlib.contextmanager
def _working(call: str) -> Iterator[None]:
    """The caller's process is a worker within the block, and afterwards as it was before."""
    if _IS_WORKING.get():  # Only one worker would make it, and wait for the others for ever.
        raise UserError(
            f"{call} was called from within another call, such as from a callback. Use val_data "
            "or zeroshot_data to evaluate during training, or make the calls one after another."
        )
    with log_to_stderr(), as_worker(call), contextlib.ExitStack() as undo:
        undo.callback(_IS_WORKING.reset, _IS_WORKING.set(True))
        import torch

        from hvdclip.data.randomness import generators_restored

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        with generators_restored(), torch.enable_grad():
            yield
