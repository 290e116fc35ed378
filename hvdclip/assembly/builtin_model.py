"""The workload of a model that hvdclip builds from `--model`."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace

from hvdclip.assembly import starting_model
from hvdclip.assembly.custom_data import held_out_datasets, open_loader, start_training_loader
from hvdclip.assembly.labelled_data import caption_training_data, check_prompt_files
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.sources import build_objectives
from hvdclip.assembly.teacher import load_teacher
from hvdclip.assembly.transforms import training_transform
from hvdclip.assembly.workload import Workload
from hvdclip.config.training import TrainConfig
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.loader import Decode
from hvdclip.data.dataset import Dataset
from hvdclip.data.loader import Loader
from hvdclip.data.loader_count import count_loaders
from hvdclip.data.opening import open_training_dataset
from hvdclip.elastic import environment
from hvdclip.errors import UserError
from hvdclip.evaluation.validation import build_evaluators, custom_evaluators
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.models.modalities import other_modalities, reader_of
from hvdclip.training.callbacks.duplicates import DuplicateAdvice
from hvdclip.training.file_counts import TRAINING, FileCounts
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.by_source import SourceObjective
from hvdclip.training.objectives.distilled import DistilledObjective
from hvdclip.training.objectives.trace import depends_on_cuts
from hvdclip.training.resume.origin import identify_model_files
from hvdclip.training.train_data import TrainData


def build_workload(
    setup: RunSetup,
    model: TwoTowerModel,
    objects: CustomObjects,
    compute: Compute,
    cleanup: contextlib.ExitStack,
) -> Workload:
    config, origin = setup.config, setup.origin
    if objects.collate_fn is not None:
        raise UserError("collate_fn is for a module of your own, as this model collates by itself.")
    # The flag is about the files that were missing when the user gave it.
    allow_missing = config.data.allow_missing_files and not environment.job_has_begun()
    counts = origin.file_counts() if origin else {}
    if allow_missing and config.run.amend:  # What is left of the training data is new data.
        counts = {name: x for name, x in counts.items() if name != TRAINING}
    file_counts = FileCounts(counts, allow_missing=allow_missing)
    opened = _open_training_data(config, objects, model, file_counts)
    dataset = caption_training_data(config, opened)
    reader = reader_of(model, dataset.info.modality, replace(config.reading, views=1))
    by_source, objective = build_objectives(config, model, dataset)
    evaluators, widths = [], config.loss.matryoshka_dims
    for name, held_out in held_out_datasets(config, objects, dataset.info.modality).items():
        load = Decode(reader.a.transform())
        loader = open_loader(held_out, load, config, cleanup)
        evaluators += custom_evaluators(
            config.validation, name, loader, objective, compute, widths=widths
        )
    evaluators += build_evaluators(
        config.validation,
        model,
        compute,
        config.reading,
        objective,
        file_counts,
        own_sets=objects.val_data,
        widths=widths,
    )
    check_prompt_files(config, opened, evaluators)
    teacher = load_teacher(setup, dataset.info.modality, compute)
    taught = [
        DistilledObjective(x, teacher.teacher, config.loss) if teacher else x for x in by_source
    ]
    trained = SourceObjective(taught) if len(taught) > 1 else taught[0]
    data, digests = _start_loading(config, dataset, reader, trained, compute, cleanup)

    def open_other_data(other: TrainConfig) -> TrainData:
        files = _open_training_data(
            other, CustomObjects(), model, FileCounts({}, allow_missing=None)
        )
        captioned = caption_training_data(other, files)
        return _start_loading(other, captioned, reader, trained, compute, cleanup)[0]

    identity = {"model_files": identify_model_files(origin, config), "files": file_counts.counts}
    identity = teacher.added_to(identity) if teacher else identity
    return Workload(
        model=model,
        objective=trained,
        data=data,
        evaluators=evaluators,
        identity=identity | ({"items": digests} if digests else {}),
        depends_on_cuts=depends_on_cuts(model.network),
        initial_weights=lambda: starting_model.initial_weights(setup),
        given_weights=lambda: starting_model.given_weights(setup),
        callbacks=[DuplicateAdvice(data, [x.unmasked_sides() for x in by_source])],
        check_replicas=teacher.check_replicas if teacher else None,
        open_other_data=open_other_data,
    )


def _open_training_data(
    config: TrainConfig, objects: CustomObjects, model: TwoTowerModel, file_counts: FileCounts
) -> Dataset:
    spec, modality = config.data.train_data, model.a.modality
    if objects.train_data is not None:
        return CustomDataset(objects.train_data, spec, config.reading.modality or modality)
    others = other_modalities(model, texts=False)
    opener = functools.partial(open_training_dataset, config.data, config.reading, modality, others)
    return file_counts.open(TRAINING, spec, opener)


def _start_loading(
    config: TrainConfig,
    dataset: Dataset,
    reader: TwoTowerModel,
    objective: Objective,
    compute: Compute,
    cleanup: contextlib.ExitStack,
) -> tuple[TrainData, dict[str, str]]:
    transform, sides = training_transform(reader.a, config.data), objective.side_transforms
    if isinstance(dataset, CustomDataset):
        own = open_loader(dataset, Decode(transform, sides), config, cleanup)
        return start_training_loader(own, config, objective, compute)
    workers = count_loaders(config.reading.workers, model_on_cpu=compute.device.type == "cpu")
    loader = Loader(
        dataset,
        transform,
        workers=workers,
        hard_negatives=config.loss.hard_negatives,
        side_transforms=sides,
    )
    return TrainData.start(dataset, cleanup.enter_context(loader), objective, compute), {}
