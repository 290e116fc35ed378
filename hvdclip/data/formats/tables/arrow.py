"""The rows of Parquet files, and of the Arrow files that Hugging Face's `datasets` saves."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from hvdclip.data.formats.tables.jsonl import NumberedRows
from hvdclip.data.io.retries import Changed, is_lasting
from hvdclip.errors import UserError

_BATCH = 256


class ArrowTable:
    def __init__(self, stream: BinaryIO, path: str, kind: str) -> None:
        """`kind` is Parquet or Arrow."""
        # Arrow's own allocator holds on to 40 MB that a read in small batches has no use for.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        self._stream, self._path, self._kind = stream, path, kind
        with self._reading():
            metadata = self._open()[0].metadata or {}
        self.class_names = _class_names(metadata.get(b"huggingface", b"{}"))

    def rows(self) -> NumberedRows:
        with self._reading():
            batches = self._open()[1]
            pieces = (x.slice(at, _BATCH) for x in batches for at in range(0, len(x), _BATCH))
            yield from enumerate((row for piece in pieces for row in piece.to_pylist()), 1)

    def _open(self) -> tuple[Any, Iterator[Any]]:
        """The schema and the batches."""
        import pyarrow.ipc
        import pyarrow.parquet

        self._stream.seek(0)
        is_file = self._stream.read(6) == b"ARROW1"
        self._stream.seek(0)
        if self._kind == "Parquet":
            table = pyarrow.parquet.ParquetFile(self._stream, buffer_size=1 << 20, pre_buffer=False)
            return table.schema_arrow, table.iter_batches(_BATCH, use_threads=False)
        if is_file:
            file = pyarrow.ipc.open_file(self._stream)
            return file.schema, map(file.get_batch, range(file.num_record_batches))
        reader = pyarrow.ipc.open_stream(self._stream)
        return reader.schema, iter(reader)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, Changed) or is_lasting(error):
                raise
            raise UserError(
                f"{self._path} is not an intact {self._kind} file ({error}). Copy it again."
            ) from None


def _class_names(metadata: bytes) -> dict[str, list[str]]:
    """Those of each `ClassLabel` column, and of each column of lists of them."""
    try:
        features = json.loads(metadata)["info"]["features"].items()
        inner = ((x, y.get("feature", y)) for x, y in features if isinstance(y, dict))
        return {name: list(map(str, x["names"])) for name, x in inner if "names" in x}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
