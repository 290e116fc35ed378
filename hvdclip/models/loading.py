"""What all builders need to read a user's model."""

from __future__ import annotations

import contextlib
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from hvdclip.errors import UserError


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """Model libraries report a user's bad file or name with any kind of exception."""
    try:
        yield
    except UserError:
        raise
    except pickle.UnpicklingError:
        raise UserError(
            f"{action}: it is not a file of plain tensors, and hvdclip unpickles nothing else. "
            "Save its state_dict alone, or as safetensors."
        ) from None
    except Exception as error:
        cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        raise UserError(f"{action}: {cause}. Check --model and --pretrained.") from None


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Every worker would draw its bars, and list weights that the builders check themselves."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def read_weights(path: Path) -> dict[str, Tensor]:
    """From safetensors, or from a torch file of plain tensors, perhaps under `state_dict`."""
    if not path.is_file():
        raise UserError(f"--pretrained {path} is no file. Check the path.")
    with explaining(f"cannot read {path}"):
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
        weights = content.get("state_dict", content)
        return {name.removeprefix("module."): tensor for name, tensor in weights.items()}


def hub_file(name: str, file: str) -> Path | None:
    """A file of the folder or the Hugging Face model `name`, if it has one."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    if name.startswith(("/", ".", "~")):
        raise UserError(f"--model hf:{name} is no folder here. Check the path.")
    from transformers.utils import cached_file

    with explaining(f"cannot fetch {file} of {name}"):
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def hub_json(name: str, file: str, kind: type = dict) -> Any:
    """The content of such a file, which is of this `kind`; empty where there is none."""
    if (path := hub_file(name, file)) is None:
        return kind()
    with explaining(f"cannot read {path}"):
        if not isinstance(content := json.loads(path.read_bytes()), kind):
            raise ValueError(f"it holds no JSON {'list' if kind is list else 'object'}")
    return content
