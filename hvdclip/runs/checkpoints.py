"""The checkpoint format: written aside, synced, renamed, and checked before use."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from hvdclip.atomic import atomic_path, flush_to_disk
from hvdclip.distributed import trees
from hvdclip.errors import JobStop, UserError
from hvdclip.runs.files import read_versioned
from hvdclip.runs.layout import best_path, checkpoint_folders, start_path, step_of, version_for

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
WEIGHTS = "model.safetensors"
AVERAGE = "ema.safetensors"
# The entries of a state that have files of their own. Only the first is always there.
_MODEL_FILES = {"model": WEIGHTS, "ema": AVERAGE, "lora": "lora.safetensors"}
ARCHITECTURE = "architecture"
_REST = "state.safetensors"
MANIFEST = "state.json"


class Damaged(Exception):
    """A checkpoint is torn, or differs from its checksums."""


@dataclass(frozen=True)
class Content:
    state: dict[str, Any]
    """`ElasticState.state_dict()`, with the weights under "model"."""
    metadata: dict[str, Any]
    """For `state.json`: the step, the model's library, the run's identity."""
    save_architecture: Callable[[Path], None]


def write(path: Path, content: Content, still_wanted: Callable[[], None]) -> None:
    """Raises OSError and leaves nothing behind. `still_wanted` may raise to prevent publishing."""
    with atomic_path(path, before_rename=still_wanted) as aside:
        for folder in (path.parent, aside, aside / ARCHITECTURE):
            folder.mkdir(exist_ok=True)  # Never the run folder, which may only be away.
        content.save_architecture(aside / ARCHITECTURE)
        rest = dict(content.state)
        for name in _MODEL_FILES.keys() & rest:
            save_tensors(aside / _MODEL_FILES[name], rest.pop(name), {"format": "pt"})
        skeleton, tensors = trees.flatten(rest)
        numbered = {str(number): tensor for number, tensor in enumerate(tensors)}
        save_tensors(aside / _REST, numbered, {"skeleton": json.dumps(skeleton)})
        files = sorted(x for x in aside.rglob("*") if x.is_file())
        checksums = {x.relative_to(aside).as_posix(): _sha256(x) for x in files}
        version = version_for(content.metadata.get("run") or {})
        manifest = {"format_version": version, **content.metadata, "checksums": checksums}
        (aside / MANIFEST).write_text(json.dumps(manifest, indent=2))
    flush_to_disk(path.parent)


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    separate, seen = {}, set()
    for name, tensor in tensors.items():  # safetensors refuses tied weights.
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    try:
        safetensors.torch.save_file(separate, path, metadata)
    except safetensors.SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise OSError(str(error)) from None
    # It creates the file for its owner alone.
    path.chmod(path.parent.stat().st_mode & 0o666)


def verify(path: Path, *, weights_only: bool = False) -> dict[str, Any]:
    """The content of `state.json`, once every file has matched it."""
    try:
        manifest = read_versioned(path / MANIFEST, FORMAT_VERSION)
        checksums = manifest["checksums"]
        for name in sorted({WEIGHTS, _REST, *checksums} - ({_REST} if weights_only else set())):
            if _sha256(path / name) != checksums[name]:
                raise Damaged(f"{name} fails its checksum")
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from None
    except OSError as error:  # The storage is at fault, and the checkpoint may be intact.
        raise JobStop(f"cannot read {error.filename or path}: {error.strerror}.") from None
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{MANIFEST} is unreadable") from None
    return manifest


def newest_intact(run: Path, *, weights_only: bool = False) -> tuple[Path, dict[str, Any]] | None:
    for path in reversed(checkpoint_folders(run)):
        try:
            return path, verify(path, weights_only=weights_only)
        except Damaged as damage:
            log.warning("the checkpoint %s is damaged (%s); trying the one before", path, damage)
    return None


def find(path: Path, *, weights_only: bool = False) -> tuple[Path, dict[str, Any]]:
    """The checkpoint that a user means by `path`: itself, or a run's newest intact one."""
    if (path / MANIFEST).exists() or re.fullmatch(r"step_\d+", path.name):
        try:
            return path.resolve(), verify(path, weights_only=weights_only)
        except Damaged as damage:
            raise UserError(f"the checkpoint {path} is damaged: {damage}. Use another.") from None
    if (found := newest_intact(path, weights_only=weights_only)) is None:
        raise UserError(f"{path} holds no intact checkpoint. Give a run folder or a step_* in one.")
    return found


def read_weights(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path / WEIGHTS)


def read_models(path: Path) -> dict[str, dict[str, Tensor]]:
    """The weights under "model", and what `--ema-decay` and LoRA add under "ema" and "lora"."""
    listed = read_versioned(path / MANIFEST, FORMAT_VERSION)["checksums"]
    files = {name: path / file for name, file in _MODEL_FILES.items() if file in listed}
    return {name: safetensors.torch.load_file(file) for name, file in files.items()}


def read_state(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path / _REST, "pt") as file:
        # Copied, or the optimiser would keep the file mapped after it is pruned.
        tensors = [file.get_tensor(str(number)).clone() for number in range(len(file.keys()))]
        rest = trees.unflatten(json.loads(file.metadata()["skeleton"]), tensors)
    return read_models(path) | rest


def prune(run: Path, keep: int) -> None:
    """Keep the `keep` newest, and the one that `best` points to."""
    best = best_path(run).resolve()
    for path in checkpoint_folders(run)[:-keep] if keep else []:
        if path.resolve() != best:
            doomed = path.rename(path.with_name(f".{path.name}.pruned"))
            shutil.rmtree(doomed, ignore_errors=True)


def discard_start(run: Path) -> None:
    """For a job that begins at step 0, perhaps with another model than the last that did."""
    best_path(run).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(start_path(run))


def set_aside_after(run: Path, step: int) -> None:
    """Rename the damaged checkpoints past `step`, which would block and outlive new ones.

    Raises OSError for one that is intact, and so was only away when it was judged.
    """
    for path in checkpoint_folders(run):
        if step_of(path) > step:
            with contextlib.suppress(Damaged):
                verify(path)
                raise OSError(f"{path.name} comes and goes")
            damaged = path.with_name(f"{path.name}.damaged")
            shutil.rmtree(damaged, ignore_errors=True)
            path.rename(damaged)


def _sha256(path: Path) -> str:
    """`hashlib.file_digest` needs Python 3.11."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
