"""What all builders need to read a user's model."""

from __future__ import annotations

import contextlib
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
