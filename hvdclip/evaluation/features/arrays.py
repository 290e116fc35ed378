"""Reads features and labels as users save them with NumPy. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import re
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from hvdclip.errors import UserError
from hvdclip.textfiles import read_text, split_lines

SUFFIXES = (".npy", ".npz")
_FEATURES = re.compile(r"(?<![a-z])(features?|feats?|embeddings?|embs?|vectors|x)(?![a-z])", re.I)
_LABELS = ("labels", "label", "targets", "y", "Y")
_HEADERS = {*_LABELS, "target", "class", "category", "fold", "folds"}
_SPLITS = {"train": ("train",), "val": ("val", "valid"), "test": ("test",)}
_ROWS_AT_ONCE = 1 << 14
_MISSING = re.compile(r"n/?a|nan|null|none|-?inf(inity)?|[-?.]|#.*", re.I)
_MOST_WIDTH = 1 << 14  # The fit holds a matrix of width × width.
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read_vectors(path: Path, split: str, dtype: type[np.floating]) -> np.ndarray:
    """[n, d], all finite."""
    array = _load(path, _member(path, split))
    if array.ndim > 2 and array.size == array.shape[0] * max(array.shape[1:]):
        array = array.reshape(len(array), -1)  # Such as a ResNet's [n, d, 1, 1].
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
        raise UserError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}, but features are numbers "
            "with one row for each sample. Pool them to [samples, width]."
        )
    if array.shape[1] > _MOST_WIDTH:
        raise UserError(
            f"{path} has features of width {array.shape[1]:,}, and the limit is {_MOST_WIDTH:,}. "
            "Save them as [samples, width]."
        )
    with np.errstate(over="ignore"):
        vectors = np.ascontiguousarray(array, dtype)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        if not (usable := (abs(vectors[start : start + _ROWS_AT_ONCE]) < 1e15).all(1)).all():
            raise UserError(
                f"{path}, row {start + usable.argmin()} (counted from 0): a feature is not finite, "
                "or is over 1e15. Compute it again, or remove the row and its label."
            )
    return vectors


def labels_beside(path: Path, split: str) -> tuple[Path, str | None] | None:
    """The file, and the member of a .npz, whose name pairs with that of these features."""
    if member := _member(path, split):
        names = [x for x in _label_names(member) if x in _members(path)]
        if names:
            return path, names[0]
    names = [f"{x}{suffix}" for x in _label_names(path.stem) for suffix in (".npy", ".txt", ".csv")]
    return next(((file, None) for x in names if (file := path.with_name(x)).is_file()), None)


def read_labels(path: Path, member: str | None, rows: int) -> list[str] | np.ndarray:
    """A name for each row, or a mask [n, classes] where rows have several labels or none."""
    if path.suffix.lower() == ".npz" and member is None:
        raise UserError(f"{path} may hold several arrays. Save the labels with numpy.save.")
    array = _load(path, member) if path.suffix.lower() in SUFFIXES else _read_lines(path, rows)
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.ndim == 2 and array.dtype.kind in "fiub" and np.isin(array, (0, 1)).all():
        if not (array.sum(1) == 1).all():
            return array.astype(bool)
        array = array.argmax(1)
    if array.ndim != 1 or array.dtype.kind not in "fiubUSO":
        raise UserError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}. Save one number or name for "
            "each sample, or a row of 0 and 1 with a column for each class."
        )
    cells = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.tolist())
    names = [_name(str(x), path, row) for row, x in enumerate(cells)]
    refuse_missing_values(set(names), path)
    return names


def refuse_missing_values(names: Collection[str], origin: str | Path) -> None:
    """Among numbers, `NA` is no class or fold. Among words it may be one."""
    words = [x for x in names if not x.removeprefix("-").isdecimal()]
    if 0 < len(words) < len(names) and all(map(_MISSING.fullmatch, words)):
        raise UserError(
            f"{origin} has {min(words)!r} among its numbers, which looks like a missing value. "
            "Write a number in its place, or remove those samples."
        )


def _read_lines(path: Path, rows: int) -> np.ndarray:
    lines = split_lines(read_text(path, "the labels", max_mb=1024))
    if len(lines) == rows + 1 and lines[0].lower() in _HEADERS:
        lines = lines[1:]
    if lines and all(re.fullmatch(r"[-+.0-9e]+([,;\t ]+[-+.0-9e]+)+", x) for x in lines):
        with contextlib.suppress(ValueError):
            return np.loadtxt([re.sub(r"[,;]", " ", x) for x in lines], np.float32, ndmin=2)
        raise UserError(f"{path} has rows of unequal length. Write one label on each line.")
    if len(set(lines)) == len(lines) > 2 and all(re.search(r"[,;\t]", x) for x in lines):
        raise UserError(f"{path} has several columns. Write only the label, one on each line.")
    return np.array(lines, dtype=object)


def _name(cell: str, path: Path, row: int) -> str:
    """`3.0`, and `3.000e+00` as numpy.savetxt writes it, are 3."""
    if re.fullmatch(r"-?[0-9]{1,15}\.[0-9]+(e\+?[0-9]{1,2})?", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    if cell.strip() in ("", "nan"):
        raise UserError(
            f"{path}, row {row} (counted from 0): the label is empty. Give it one, or remove the "
            "row and its features."
        )
    return cell


def _label_names(name: str) -> list[str]:
    swapped = [_FEATURES.sub(x, name) for x in _LABELS] if _FEATURES.search(name) else []
    return [*swapped, f"{name}_labels", f"{name}-labels", f"{name}.labels"]


def _member(path: Path, split: str) -> str | None:
    if path.suffix.lower() != ".npz":
        return None
    members = _members(path)
    names = members if len(members) == 1 else [x for x in members if _FEATURES.search(x)]
    if len(names) > 1:
        names = [x for x in names if set(re.split(r"[\W_]", x.lower())) & set(_SPLITS[split])]
    if len(names) != 1:
        raise UserError(
            f"{path} holds the arrays {', '.join(members[:10])}, and which are the features is not "
            "clear. Save it with numpy.savez(FILE, features=..., labels=...)."
        )
    return names[0]


def _members(path: Path) -> list[str]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _load(path: Path, member: str | None) -> np.ndarray:
    with _reading(path), contextlib.ExitStack() as stack:
        if member is None:
            return np.lib.format.read_array(stack.enter_context(path.open("rb")))
        return stack.enter_context(np.load(path))[member]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}. Check the path.") from None
    except MemoryError:
        raise UserError(f"{path} is damaged, or does not fit in memory. Save it again.") from None
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} holds pickled Python objects, which hvdclip never loads. Save numbers or "
                "strings, as in numpy.save(FILE, numpy.array(list(values)))."
            ) from None
        raise UserError(
            f"{path} is damaged, or is not NumPy's. Save it again with numpy.save or numpy.savez."
        ) from None
