"""Train a contrastive model, alone or as one worker of a job. The same command continues its run.

Example:
  horovodrun -np 8 hvdclip train --model ViT-B-32 --train-data 'shards/{00000..00331}.tar' \\
      --global-batch-size 4096 --batch-size 256 --epochs 32 --precision amp_bf16 --name vit-b
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hvdclip.cli.arguments import given_values
from hvdclip.config.open_clip_flags import ADVICE
from hvdclip.config.parsing import build
from hvdclip.config.training import OptimizerConfig, TrainConfig


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    return given_values("train", __doc__, TrainConfig, words, ADVICE)


def read_config(words: Sequence[str]) -> TrainConfig:
    """With the defaults of a new run."""
    return build(TrainConfig, read_flags(words))


def main(words: Sequence[str]) -> int:
    given = read_flags(words)
    resume = build(TrainConfig, given).run.resume
    from hvdclip.data.loader import Loader
    from hvdclip.data.opening import open_training_dataset
    from hvdclip.elastic import environment
    from hvdclip.evaluation.validation import build_evaluators
    from hvdclip.models.base import TwoTowerModel
    from hvdclip.models.compute import Compute
    from hvdclip.models.modalities import other_modalities, reader_of
    from hvdclip.models.registry import build_model
    from hvdclip.training.adamw import with_presets
    from hvdclip.training.defaults import FIRST_PRESETS, current_defaults, defaults_of
    from hvdclip.training.evaluators import check_best_metric
    from hvdclip.training.file_counts import TRAINING, FileCounts
    from hvdclip.training.objectives.choice import build_objective
    from hvdclip.training.resume.identity import identify, run_folder, with_defaults
    from hvdclip.training.resume.opening import check_before_joining
    from hvdclip.training.resume.origin import Origin, find_origin, identify_model_files
    from hvdclip.training.trainer import Trainer

    run = run_folder(given)
    origin = find_origin(run, resume)
    defaults = defaults_of(origin.identity) if origin else current_defaults()
    config = with_defaults(given, defaults)
    compute = Compute.claim(config.compute)

    def build_from(origin: Origin | None) -> TwoTowerModel:
        chosen = origin.model_config(config.model) if origin else config.model
        return build_model(chosen, config.loss, seed=config.batch.seed)

    model = build_from(origin)
    config = replace(config, optimizer=with_presets(config.optimizer, model.vit_width))
    presets = with_presets(OptimizerConfig(), model.vit_width)
    defaults |= {x: getattr(presets, x) for x in FIRST_PRESETS if defaults[x] is None}
    modalities = model.a.modality, other_modalities(model, texts=False)
    open_data = functools.partial(open_training_dataset, config.data, config.reading, *modalities)
    before = origin.file_counts() if origin else {}
    # The flag is about the files that were missing when the user gave it.
    allow_missing = config.data.allow_missing_files and not environment.job_has_begun()
    file_counts = FileCounts(before, allow_missing=allow_missing)
    source = file_counts.open(TRAINING, config.data.train_data, open_data)
    identity = identify(config, source, defaults, identify_model_files(origin, config))
    check_before_joining(run, config, source, identity, origin)
    model.configure_training(config.towers)
    compute.place(model.network)
    reader = reader_of(model, source.info.modality, replace(config.reading, views=1))
    objective = build_objective(config.loss, reader, source)
    evaluators = build_evaluators(
        config.validation, model, compute, config.reading, objective, file_counts
    )
    check_best_metric(config.run.best_metric, evaluators)
    prepare, on_gpu = reader.a.transform(config.data.aug_cfg), compute.device.type == "cuda"

    def weights_from(origin: Origin | None) -> dict[str, Any]:
        fresh = build_from(origin)
        fresh.configure_training(config.towers)
        return fresh.network.state_dict()

    with Loader(
        source,
        prepare,
        workers=config.reading.workers,
        processes=on_gpu,
        hard_negatives=config.loss.hard_negatives,
    ) as loader:
        Trainer(
            run,
            config,
            identity=identity | {"files": file_counts.counts},
            run_exists=origin is not None and origin.path == run,
            model=model,
            objective=objective,
            source=source,
            loader=loader,
            compute=compute,
            initial_weights=lambda: weights_from(find_origin(run, resume)),
            given_weights=lambda: weights_from(None),
            evaluators=evaluators,
        ).train()
    return 0
