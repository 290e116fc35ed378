"""The small files that describe a dataset, as CLIP_benchmark names them."""

from __future__ import annotations

import contextlib
import logging
import posixpath
from dataclasses import dataclass

from hvdclip.config.data import ReadConfig
from hvdclip.data.class_names import ClassFile
from hvdclip.data.formats.sidecars import Sidecars
from hvdclip.data.formats.splits import split_of
from hvdclip.data.io.storage import Storage
from hvdclip.textfiles import NotText, decode_text, encoding_warning, split_lines

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Companions:
    classes: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()
    task: str = ""
    benchmark: bool = False

    def sidecars(self, config: ReadConfig) -> Sidecars:
        captions, labels = (config.roles().get(x, ()) for x in ("caption", "label"))
        return Sidecars(
            caption_key=next(iter(captions), None),
            label_key=next(iter(labels), None),
            encoding=config.encoding,
            caption_per_line=self.benchmark,
            multi_hot=self.task == "multilabel",
        )


def read_list(storage: Storage, path: str, encoding: str | None = None) -> tuple[str, ...]:
    """The file's entries, or none where there is no such file."""
    file = storage.find(path)
    if file is None or file.is_folder:
        return ()
    raw = storage.read_range(file, 0, file.size)
    with contextlib.suppress(NotText):  # The data's encoding need not be this file's.
        if "\0" not in (text := decode_text(raw, "utf-8")):
            return tuple(split_lines(text))
    if not encoding and (warning := encoding_warning(raw, path)):
        log.warning("%s", warning)
    return tuple(split_lines(decode_text(raw, encoding, path)))


def find_companions(storage: Storage, folder: str, encoding: str | None = None) -> Companions:
    """Those in the data's folder or, where that is one split of several, in the folder above."""
    above, name = posixpath.split(folder)
    folders = [folder, above] if split_of(name) else [folder]

    def read(name: str) -> tuple[str, ...]:
        return next(
            filter(None, (read_list(storage, f"{x}/{name}", encoding) for x in folders)), ()
        )

    paths = (f"{x}/classnames.txt" for x in folders)
    class_files = (ClassFile.of(path, read_list(storage, path, encoding)) for path in paths)
    task = "".join(read("dataset_type.txt")).lower()
    return Companions(
        classes=next(filter(None, class_files), ()),
        templates=read("zeroshot_classification_templates.txt"),
        task=task,
        benchmark=bool(task or read_list(storage, f"{folder}/nshards.txt")),
    )
