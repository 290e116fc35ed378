"""Writes a dataset's features as NumPy files, a chunk at a time."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from hvdclip.atomic import flush_to_disk
from hvdclip.config.evaluation import EmbedCommand
from hvdclip.elastic.job import run_shared
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.embed_folder import FILES, SUMMARY
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.table import Features
from hvdclip.runs.files import retry_on_outage
from hvdclip.training.file_counts import file_counts_of_the_job

log = logging.getLogger(__name__)

_ASIDE = ".unfinished-"


def embed(config: EmbedCommand) -> dict[str, Any]:
    """Every worker of the job calls it, and each gets what `embedding.json` holds.

    After a reset, rank 0 writes again from the cache.
    """
    folder = Path(config.output)
    results.check_writable(folder, folder=True)
    with file_counts_of_the_job() as file_counts:
        encoder = Encoder.build(
            config.model, config.encoder, config.reading.workers, file_counts, choice=config.weights
        )
        encoder, dataset = encoder.open(config.data, config.reading, config.split)
    info = dataset.info
    summary = {
        "format_version": results.FORMAT_VERSION,
        **encoder.describe(),
        "data": config.data,
        "features": config.features,
        "classes": list(info.classes),
        "encoder": vars(encoder.provenance(config.features, config.reading)),
    }
    with_captions = config.captions and encoder.model.has_text_tower

    def job(work: SharedWork) -> dict[str, Any]:
        def on_rank_0(action: Callable[..., Any], *arguments: Any) -> Any:
            return work.group.run_on_rank0(functools.partial(action, *arguments), "embed")

        for note in encoder.model.notes if work.group.rank == 0 else ():
            log.warning("%s", note)
        results.make_folder(work, folder)
        with contextlib.closing(
            _Writer(folder, bool(info.classes) and not info.multi_label)
        ) as out:
            on_rank_0(retry_on_outage, folder, out.start)
            for chunk in encoder.stream(work, dataset, config.features):
                texts = [x for sample in chunk.samples for x in sample.texts if with_captions]
                vectors = encoder.embed_texts(work, texts, config.features) if texts else None
                on_rank_0(out.add, chunk, vectors)
            return json.loads(on_rank_0(out.finish, summary))

    return run_shared(job)


class _Writer:
    """Files grow in a hidden folder, and replace an earlier embedding once all are complete."""

    def __init__(self, folder: Path, single_labels: bool) -> None:
        self._folder, self._single_labels = folder, single_labels
        self._aside: Path | None = None
        self._shapes: dict[str, list[int]] = {}
        self._sizes: dict[str, int] = {}
        self._samples = self._bad = 0

    def start(self) -> None:
        folder = self._folder
        ours = (folder / SUMMARY).exists() or any(folder.glob(f"{_ASIDE}*"))
        if taken := [name for name in FILES if (folder / name).exists() and not ours]:
            raise UserError(f"{folder} already holds a {taken[0]}. Choose another --output.")
        left_behind = list(folder.glob(f"{_ASIDE}*"))
        self._aside = Path(tempfile.mkdtemp(prefix=_ASIDE, dir=folder))
        for path in left_behind:
            shutil.rmtree(path, ignore_errors=True)

    def add(self, chunk: Features, text_vectors: Tensor | None) -> None:
        samples = chunk.samples
        self._add_lines("bad_samples.jsonl", [vars(x) for x in chunk.bad])
        lines = [
            {"id": id_, "key": x.key, "labels": x.labels, "texts": x.texts}
            | ({"text": x.content} if isinstance(x.content, str) else {})
            for id_, x in zip(chunk.ids, samples, strict=True)
        ]
        self._add_lines("samples.jsonl", lines)
        if samples:
            self._append("features", chunk.vectors.numpy())
            self._append("ids", np.array(chunk.ids, dtype=np.int64))
        if samples and self._single_labels:
            self._append("labels", np.array([x.labels[0] for x in samples], dtype=np.int64))
        if text_vectors is not None:
            rows = self._samples + np.arange(len(samples), dtype=np.int64)
            self._append("text_features", text_vectors.numpy())
            self._append("text_rows", rows.repeat([len(x.texts) for x in samples]))
        self._samples, self._bad = self._samples + len(samples), self._bad + len(chunk.bad)

    def finish(self, summary: dict[str, Any]) -> str:
        """Returns the JSON of the summary, with the counts added."""
        for name in (SUMMARY, *FILES):
            retry_on_outage(self._folder, functools.partial(self._replace, name))
        counts = {"samples": self._samples, "bad_samples": self._bad, "shapes": self._shapes}
        results.write_json(self._folder / SUMMARY, summary | counts)
        if self._bad:
            log.warning(f"left out {self._bad:,} bad sample(s); bad_samples.jsonl names each.")
        print(f"Wrote the features of {self._samples:,} samples to {self._folder}", flush=True)
        return json.dumps(summary | counts)

    def close(self) -> None:
        if self._aside is not None:
            shutil.rmtree(self._aside, ignore_errors=True)

    def _replace(self, name: str) -> None:
        """An earlier file of this name gives way to ours, or to none."""
        assert self._aside is not None
        if name in self._sizes:
            flush_to_disk(self._aside / name)
            (self._aside / name).replace(self._folder / name)
        else:
            (self._folder / name).unlink(missing_ok=True)
            self._aside.stat()  # Or it was missing only because the storage is away.

    def _add_lines(self, name: str, records: list[dict[str, Any]]) -> None:
        self._extend(name, b"", "".join(json.dumps(record) + "\n" for record in records).encode())

    def _append(self, name: str, rows: np.ndarray) -> None:
        shape = self._shapes.setdefault(name, [0, *rows.shape[1:]])
        shape[0] += len(rows)
        # NumPy pads the header so that the first axis can grow in place.
        header = io.BytesIO()
        fields = {"descr": rows.dtype.str, "fortran_order": False, "shape": tuple(shape)}
        npy.write_array_header_1_0(header, fields)
        self._extend(f"{name}.npy", header.getvalue(), np.ascontiguousarray(rows).data)

    def _extend(self, name: str, header: bytes, content: bytes | memoryview) -> None:
        assert self._aside is not None
        path, end = self._aside / name, self._sizes.get(name)

        def write() -> int:
            with path.open("wb" if end is None else "r+b") as file:
                file.write(header)
                file.seek(end or len(header))
                file.write(content)
                return file.tell()

        self._sizes[name] = retry_on_outage(self._folder, write)
