"""The workload of a user's own module."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from hvdclip.assembly.custom_data import start_loader, start_training_loader
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.setup import RunSetup, refuse_flags
from hvdclip.assembly.workload import Workload
from hvdclip.config.training import TrainConfig
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.loader import Collate
from hvdclip.distributed.trees import copy_to_cpu
from hvdclip.elastic.replicas import checksum
from hvdclip.errors import UserError
from hvdclip.evaluation.validation import custom_evaluators
from hvdclip.losses.registry import configured_loss
from hvdclip.models.compute import Compute
from hvdclip.models.custom import CustomModel
from hvdclip.training.objectives.contract import ModuleContract
from hvdclip.training.objectives.custom import CustomObjective

_MODALITY = "custom"


def build_workload(
    setup: RunSetup, objects: CustomObjects, compute: Compute, cleanup: contextlib.ExitStack
) -> Workload:
    config, module = setup.config, objects.model
    assert module is not None
    _refuse_what_does_not_apply(config, objects)
    cleanup.callback(module.train, module.training)
    model = CustomModel(module, configured_loss(config.loss).takes.required)
    model.configure_training(config.towers)
    compute.place(module)
    objective = CustomObjective(model, config.loss)
    compute.place(objective.network)

    def collate(items: Any) -> Collate:
        return Collate(objects.collate_fn or getattr(items, "collate_fn", None) or default_collate)

    dataset = CustomDataset(objects.train_data, config.data.train_data, _MODALITY)
    data, digests = start_training_loader(dataset, collate(dataset.items), config, cleanup)
    contract = ModuleContract(objective, compute, data.loader, len(dataset))
    depends_on_cuts = contract.check(cuts_are_fixed=config.batch.fixed_micro_batches)
    evaluators = []
    if objects.val_data is not None:
        held_out = CustomDataset(objects.val_data, str(config.validation.val_data), _MODALITY)
        load = collate(held_out.items if hasattr(held_out.items, "collate_fn") else dataset.items)
        loader = start_loader(held_out, load, config.reading.workers, cleanup)
        evaluators = custom_evaluators(config.validation, loader, objective, compute)
    start: dict[str, Tensor] = copy_to_cpu(module.state_dict())
    return Workload(
        model=model,
        objective=objective,
        data=data,
        evaluators=evaluators,
        identity={
            "model_files": {},
            "items": digests,
            "shapes": {name: list(x.shape) for name, x in start.items()},
            "start_weights": f"{checksum(start) % 2**64:016x}",
        },
        depends_on_cuts=depends_on_cuts,
        initial_weights=lambda: start,
        given_weights=lambda: start,
        other_modules={"loss_parameters": model.own},
        check_replicas=contract.check_replicas,
    )


def _refuse_what_does_not_apply(config: TrainConfig, objects: CustomObjects) -> None:
    for flag, spec, given in [
        ("--train-data", config.data.train_data, objects.train_data),
        ("--val-data", config.validation.val_data, objects.val_data),
    ]:
        if spec and given is None:
            raise UserError(
                f"{flag} {spec} names files, but hvdclip cannot know how a module of your own "
                "wants them prepared. Give a Dataset, or package.module:function that returns one."
            )
    for part, kept in [
        (config.model, ["model"]),
        (config.towers, ["torchcompile"]),
        (config.data, ["train_data", "train_num_samples", "shuffle_block"]),
        (config.reading, ["workers", "max_bad_fraction"]),
        (config.loss, ["loss", "loss_options", "siglip", "mlp_loss", "kappa"]),
        (config.validation, ["val_data", "val_frequency", "eval_by_steps", "eval_batch_size"]),
    ]:
        refuse_flags(part, but=kept, because="a module of your own")
