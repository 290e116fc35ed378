"""Train a contrastive model, alone or as one worker of a job. The same command continues its run.

Example:
  horovodrun -np 8 hvdclip train --model ViT-B-32 --train-data 'shards/{00000..00331}.tar' \\
      --global-batch-size 4096 --batch-size 256 --epochs 32 --precision amp_bf16 --name vit-b
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hvdclip.cli.arguments import parse
from hvdclip.config.open_clip_flags import ADVICE
from hvdclip.config.training import TrainConfig


def read_config(words: Sequence[str]) -> TrainConfig:
    return parse("train", __doc__, TrainConfig, words, ADVICE)


def main(words: Sequence[str]) -> int:
    config = read_config(words)
    from hvdclip.data.loader import Loader
    from hvdclip.data.opening import open_training_source
    from hvdclip.evaluation.validation import build_evaluators
    from hvdclip.models.builder import build_model
    from hvdclip.models.compute import Compute
    from hvdclip.models.modalities import other_modalities, reader_of
    from hvdclip.training.adamw import with_presets
    from hvdclip.training.evaluators import check_best_metric
    from hvdclip.training.identity import run_folder
    from hvdclip.training.loop import Trainer
    from hvdclip.training.objective_choice import build_objective
    from hvdclip.training.opening import check_before_joining

    run = run_folder(config)
    compute = Compute.claim(config.compute)
    model = build_model(config.model, config.loss, seed=config.batch.seed)
    config = replace(config, optimizer=with_presets(config.optimizer, model.vit_width))
    others = other_modalities(model, texts=False)
    source = open_training_source(config.data, config.reading, model.a.modality, others)
    check_before_joining(run, config, source)
    model.configure_training(config.towers)
    compute.place(model.network)
    reader = reader_of(model, source.info.modality, replace(config.reading, views=1))
    objective = build_objective(config.loss, reader, source)
    evaluators = build_evaluators(config.validation, model, compute, config.reading, objective)
    check_best_metric(config.run.best_metric, evaluators)
    prepare, on_gpu = reader.a.preparation(config.data.aug_cfg), compute.device.type == "cuda"

    def initial_weights() -> dict[str, Any]:
        fresh = build_model(config.model, config.loss, seed=config.batch.seed)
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
            model=model,
            objective=objective,
            source=source,
            loader=loader,
            compute=compute,
            initial_weights=initial_weights,
            evaluators=evaluators,
        ).train()
    return 0
