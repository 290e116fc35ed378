"""The one path from data to features: shared among workers, elastic and cached.

Batches are cut at multiples of the batch size at any worker count, so each sample is encoded once
and among the same neighbours. Every worker must call each method that takes a `SharedWork`.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.data import ReadConfig
from hvdclip.config.model import FORCED_SIZES, EncoderConfig, ModelConfig
from hvdclip.config.weights import OWN_WEIGHTS, WeightChoice
from hvdclip.data.batch import LoadedBatch, ReadyBatch, Transform
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.loader import Loader
from hvdclip.data.loader_count import count_loaders
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.opening import open_dataset
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.data_outage import require_same_files
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.built_from import BuiltFrom
from hvdclip.evaluation.features.cache import FeatureCache, model_digest
from hvdclip.evaluation.features.fingerprint import parameter_digest, trial_features
from hvdclip.evaluation.features.halving import RowLimit
from hvdclip.evaluation.features.held import HeldFeatures
from hvdclip.evaluation.features.provenance import RECORDED_OPTIONS, Provenance
from hvdclip.evaluation.features.source import require_agreement
from hvdclip.evaluation.features.table import Features, Parcel, join_columns
from hvdclip.evaluation.features.widths import narrowed
from hvdclip.models.base import Collated, Tower, TwoTowerModel
from hvdclip.models.chosen_weights import build_chosen
from hvdclip.models.compute import Compute
from hvdclip.models.modalities import other_modalities, reader_of
from hvdclip.models.transfer import segment_pin
from hvdclip.training.file_counts import FileCounts

log = logging.getLogger(__name__)

# About this many rows make one file of the cache, and are all that `stream` holds at once.
CHUNK_ROWS = 1 << 16
_SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Pass:
    """Another use of the model than its first tower's vectors, such as a loss or a caption."""

    name: str
    collate: Callable[[LoadedBatch], Any]
    """It runs in a loader process."""
    encode: Callable[[Any], Any]
    """Of a collated batch, or a part of one. It is called without gradients, under autocast."""
    join: Callable[[list[Any]], dict[str, Tensor]] = join_columns
    """Likewise: new tensors with one row a sample, from the encoded parts of a batch."""
    transform: Transform | None = None
    """Takes the place of the first tower's own."""
    send: Callable[[Any], Any] = lambda batch: batch
    """Goes before `encode`, while the device still works on the batch before."""

    @classmethod
    def of_tower(
        cls, name: str, tower: Tower, compute: Compute, encode: Callable[[Collated], Parcel]
    ) -> Pass:
        """`encode` takes what the tower collates, on the device."""
        return cls(name, lambda rows: tower.collate(rows.inputs), encode, send=compute.send)


@dataclass(frozen=True)
class Encoder:
    """`model` is in eval mode at each call. `weights` tells its weights from any others."""

    model: TwoTowerModel
    compute: Compute
    batch_size: int
    loaders: int | None
    """`--workers`."""
    weights: str
    cache: FeatureCache | None = None
    max_bad_fraction: float = 1
    file_counts: FileCounts | None = None
    built_from: BuiltFrom | None = None
    """None for a model that is being trained."""
    own_tower: Tower | None = None
    """The model's first tower, where `model` has another in its place."""
    opened: dict[Any, Dataset] = field(default_factory=dict)
    """Encoders that share it open each dataset once."""
    width: int | None = None
    """It gives only so many values of each vector. They are encoded, cached and held whole."""
    held: HeldFeatures = field(default_factory=HeldFeatures)
    _limits: dict[tuple[str, str], RowLimit] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        config: ModelConfig,
        settings: EncoderConfig,
        loaders: int | None,
        file_counts: FileCounts | None = None,
        step: int | None = None,
        choice: WeightChoice = OWN_WEIGHTS,
    ) -> Encoder:
        """`step` chooses among the checkpoints of a run."""
        compute, built_from = Compute.claim(settings.compute), BuiltFrom.find(config, step, choice)
        model = build_chosen(built_from.pinned, built_from.choice)
        weights = model_digest(model)
        compute.place(model.network)
        model.network.eval()
        cache = FeatureCache(settings.feature_cache_gb) if settings.feature_cache_gb else None
        parts = model, compute, settings.batch_size, loaders, weights, cache
        return cls(*parts, file_counts=file_counts, built_from=built_from, own_tower=model.a)

    def open(self, spec: str, config: ReadConfig, split: str | None) -> tuple[Encoder, Dataset]:
        """Data of any modality that the model can read, and the encoder that reads it."""
        own, others = self.model.a.modality, other_modalities(self.model, texts=True)
        opener = functools.partial(
            open_dataset, spec, config, split=split, modality=own, others=others
        )
        if (key := (spec, repr(config), split, own, *others)) not in self.opened:
            counts = self.file_counts
            self.opened[key] = counts.open(f"{split} {spec}", spec, opener) if counts else opener()
        return self.reading(self.opened[key].info.modality, config), self.opened[key]

    def reading(self, modality: str, config: ReadConfig) -> Encoder:
        model = reader_of(self.model, modality, config)
        return replace(self, model=model, max_bad_fraction=config.max_bad_fraction)

    def describe(self) -> dict[str, Any]:
        assert self.built_from is not None
        given, tower = self.built_from.given, self.model.a
        known = {"step": self.built_from.step, "pooling": tower.pooling or given.pooling}
        known |= {"width": self.width, **{x: getattr(given, x) for x in FORCED_SIZES}}
        return {
            "model": given.model,
            "pretrained": given.pretrained,
            **{name: x for name, x in known.items() if x is not None},
            **self.built_from.choice.given(),
            "modality": tower.modality,
            "notes": list(self.model.notes),
        }

    def provenance(self, features: str, reading: ReadConfig) -> Provenance:
        assert self.built_from is not None
        config = self.built_from.pinned
        return Provenance(
            config.model,
            {k: x for k in RECORDED_OPTIONS if (x := getattr(config, k)) is not None},
            features,
            self.model.a.modality,
            reading.frames,
            reading.views,
            os.getcwd(),
            parameter_digest(self.model.network),
            trial_features(self.own_tower or self.model.a, self.compute),
            self.built_from.choice.given(),
        )

    def digest(self, dataset: Dataset) -> str:
        info, transform = dataset.info, repr(self.model.a.transform())
        return self._key(transform, info.fingerprint, info.classes, sorted(info.missing_files))

    def can_use_any(self, dataset: Dataset, bad: Sequence[BadRecord]) -> bool:
        """Whether one of these has been mended. They may include another dataset's."""
        own = [x.id for x in bad if x.id < len(dataset) and dataset.locate(x.id) == (x.file, x.row)]
        return _can_use_any(dataset, self.model.a.transform(), own)

    def open_loader(
        self, dataset: Dataset, transform: Transform | None = None, batch_size: int | None = None
    ) -> Loader:
        """With `batch_size`, it has no more processes than the data has batches."""
        workers = count_loaders(self.loaders, model_on_cpu=self.compute.device.type == "cpu")
        workers = min(workers, -(-len(dataset) // (batch_size or 1)))
        return Loader(dataset, transform or self.model.a.transform(), workers=workers)

    def extract(
        self, work: SharedWork, dataset: Dataset, how: str | Pass = "projected"
    ) -> Features:
        """`how` is "projected" for unit vectors, "pooled" for those before the projection."""
        return Features.join(self.stream(work, dataset, how))

    def stream(self, work: SharedWork, dataset: Dataset, how: str | Pass) -> Iterator[Features]:
        """The same, a chunk at a time."""
        if isinstance(how, str):
            tower, name = self.model.a, how
            how = Pass.of_tower(name, tower, self.compute, lambda x: self._vectors(tower, x, name))
        data = how.name, repr(self.model.a.transform()), dataset.info.fingerprint
        require_same_files(work.group, dataset.info.missing_files)
        bad, first_bad, progress = 0, list[BadRecord](), _Progress(work, len(dataset))
        transform = how.transform or self.model.a.transform()
        with contextlib.ExitStack() as stack:

            @functools.cache
            def loader() -> Loader:
                opened = stack.enter_context(self.open_loader(dataset, transform, self.batch_size))
                collate = functools.partial(_collate, how)
                opened.collate_with(collate, segment_pin(self.compute.device))
                return opened

            for batches in self._chunks(len(dataset)):
                parcel = self._fetch_or_compute(
                    work,
                    self._key(*data, batches[0].start),
                    batches,
                    lambda mine: self._encode_rows(loader(), mine, how, progress),
                    join=_join_parcels,
                    is_current=lambda parcel: _is_current(parcel, dataset, transform),
                )
                features = Features.from_parcel(parcel)
                if "vectors" in features.columns:
                    self._refuse_non_finite_samples(features, dataset)
                    features.columns["vectors"] = narrowed(features.vectors, self.width)
                bad, first_bad = bad + len(features.bad), first_bad or features.bad[:1]
                self._refuse_too_many_bad(bad, len(dataset), first_bad)
                yield features

    def _refuse_too_many_bad(self, bad: int, total: int, first: list[BadRecord]) -> None:
        if bad == total:
            count, remedy = f"none of the {total:,} samples can be used", ""
        elif bad > self.max_bad_fraction * total:
            count = f"{bad:,} of {total:,} samples are bad, over --max-bad-fraction"
            count, remedy = f"{count} {self.max_bad_fraction:g}", " Mend them, or raise the limit."
        else:
            return
        raise UserError(
            f"{count}. The first is {describe_bad(first[0])} `hvdclip check` lists them all."
            + remedy
        )

    def _refuse_non_finite_samples(self, features: Features, dataset: Dataset) -> None:
        def describe(row: int) -> str:
            return ", ".join(dataset.locate(features.ids[row]))

        _refuse_non_finite(features.vectors, self.model.a, describe)

    def embed_texts(self, work: SharedWork, texts: Sequence[str], how: str = "projected") -> Tensor:
        """[len(texts), d] from the second tower. Equal texts are encoded once."""
        # Texts of like length share a batch, which is cut to its longest.
        distinct = sorted(set(texts), key=lambda text: (len(text), text))

        encode = functools.partial(self._encode_texts, distinct, how)
        parts = []
        for batches in self._chunks(len(distinct)):
            key = self._key("texts", how, distinct[batches[0].start : batches[-1].stop])
            parts.append(self._fetch_or_compute(work, key, batches, encode, join=join_columns))
        vectors = join_columns(parts)["vectors"]
        _refuse_non_finite(vectors, self.model.b, lambda row: repr(distinct[row][:200]))
        places = {text: place for place, text in enumerate(distinct)}
        return narrowed(vectors, self.width)[[places[text] for text in texts]]

    def embed_alone(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors from the second tower, on this worker alone and not cached."""
        batches = [x for chunk in self._chunks(len(texts)) for x in chunk]
        vectors = join_columns(list(self._encode_texts(texts, "projected", batches)))["vectors"]
        _refuse_non_finite(vectors, self.model.b, lambda row: repr(texts[row][:200]))
        return narrowed(vectors, self.width)

    def _key(self, *parts: object) -> str:
        return digest_of(self.weights, self.compute.precision, self.batch_size, *parts)

    def _chunks(self, count: int) -> list[list[range]]:
        size, step = self.batch_size, max(1, CHUNK_ROWS // self.batch_size)
        batches = [range(start, min(start + size, count)) for start in range(0, count, size)]
        return [batches[start : start + step] for start in range(0, len(batches), step)]

    def _fetch_or_compute(
        self,
        work: SharedWork,
        key: str,
        batches: list[range],
        encode: Callable[[list[range]], Iterator[Parcel]],
        *,
        join: Callable[[list[Parcel]], Parcel],
        is_current: Callable[[Parcel], bool] = bool,
    ) -> Parcel:
        group, cache = work.group, self.cache
        require_agreement(work, key, "features.key")

        def fetch_or_compute() -> Parcel:
            if cache and (parcel := cache.fetch(group, key, is_current)) is not None:
                return parcel
            parts = work.map(key, len(batches), lambda mine: encode([batches[x] for x in mine]))
            parcel = join(parts)
            if cache and cache.store(group, key, parcel):
                work.forget(key)
            return parcel

        return self.held.get(key, fetch_or_compute)

    def _encode_rows(
        self, loader: Loader, batches: list[range], how: Pass, progress: _Progress
    ) -> Iterator[Parcel]:
        def send(ready: ReadyBatch) -> tuple[Parcel, Any]:
            if not ready.ids:
                return Features([], [], ready.bad, {}).parcel(), None
            rows, batch = ready.batch
            # A view would keep the whole batch's shared memory.
            return {name: x.clone() for name, x in rows.items()}, how.send(batch)

        def encode(rows: Parcel, batch: Any) -> tuple[Parcel, Any]:
            with torch.no_grad(), self.compute.autocast():
                return rows, None if batch is None else how.encode(batch)

        def encode_all(parts: list[range]) -> Generator[tuple[Parcel, Any], None, None]:
            with contextlib.closing(loader.stream(parts)) as stream:
                sent = next(arrivals := map(send, stream), None)
                while sent is not None:
                    # The next copy starts before the caller waits for this result.
                    encoded, sent = encode(*sent), next(arrivals, None)
                    yield encoded

        def join(parts: list[tuple[Parcel, Any]]) -> Parcel:
            with torch.no_grad(), self.compute.autocast():
                encoded = [x for _, x in parts if x is not None]
                columns = {k: x.cpu() for k, x in how.join(encoded).items()} if encoded else {}
            return columns | _join_parcels([rows for rows, _ in parts])

        parcels = self._limit(self.model.a, how.name).run(batches, encode_all, join)
        for batch, parcel in zip(batches, parcels, strict=True):
            progress.reached(batch.stop)
            yield parcel

    def _encode_texts(
        self, texts: Sequence[str], how: str, batches: list[range]
    ) -> Iterator[Parcel]:
        tower = self.model.b

        def encode_all(parts: list[range]) -> Generator[Parcel, None, None]:
            for rows in parts:
                packed = self.compute.send(tower.collate(texts[rows.start : rows.stop]))
                with torch.no_grad(), self.compute.autocast():
                    columns = self._vectors(tower, packed, how)
                yield {name: x.cpu() for name, x in columns.items()}

        return self._limit(tower, how).run(batches, encode_all, join_columns)

    def _vectors(self, tower: Tower, packed: Collated, how: str) -> Parcel:
        vectors = tower.features(packed, projected=how == "projected")
        return {"vectors": vectors.to(self.compute.dtype)}

    def _limit(self, tower: Tower, use: str) -> RowLimit:
        return self._limits.setdefault((tower.modality, use), RowLimit(self.batch_size))


class _Progress:
    def __init__(self, work: SharedWork, total: int) -> None:
        self._speaks, self._total, self._spoken = work.group.rank == 0, total, time.monotonic()

    def reached(self, count: int) -> None:
        if self._speaks and time.monotonic() - self._spoken > _SECONDS_BETWEEN_LINES:
            self._spoken = time.monotonic()
            log.info(f"Encoded {count:,} of {self._total:,} samples.")


def _collate(how: Pass, rows: LoadedBatch) -> tuple[Parcel, Any]:
    return Features(rows.ids, rows.samples, rows.bad, {}).parcel(), how.collate(rows)


def _join_parcels(parcels: list[Parcel]) -> Parcel:
    if len(parcels) == 1:
        return parcels[0]
    return Features.join(map(Features.from_parcel, parcels)).parcel()


def describe_bad(record: BadRecord) -> str:
    return f"{record.file}, {record.row}: {record.reason}"


def _is_current(parcel: Parcel, dataset: Dataset, transform: Transform) -> bool:
    """The fingerprint covers neither the ids of texts, nor whether a missing file has come."""
    features = Features.from_parcel(parcel)
    if find_modality(dataset.info.modality).is_text:
        stored = zip(features.ids, features.samples, strict=True)
        if any(dataset.read(index).key != sample.key for index, sample in stored):
            return False
    return not _can_use_any(dataset, transform, [record.id for record in features.bad])


def _can_use_any(dataset: Dataset, transform: Transform, ids: list[int]) -> bool:
    with Loader(dataset, transform, workers=0) as loader:
        return bool(ids and loader.submit(ids).result().ids)


def _refuse_non_finite(vectors: Tensor, tower: Tower, describe: Callable[[int], str]) -> None:
    broken = (~vectors.flatten(1).sum(1).isfinite()).nonzero().flatten().tolist()
    if broken:
        raise UserError(
            f"the {tower.modality} tower gives non-finite features for {len(broken):,} of "
            f"{len(vectors):,} inputs, first for {describe(broken[0])}. Check that input and the "
            "weights, or try --precision fp32."
        )
