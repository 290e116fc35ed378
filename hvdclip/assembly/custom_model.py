"""The workload of a user's own module."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset, default_collate

from hvdclip.assembly.custom_data import held_out_datasets, open_loader, start_training_loader
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.setup import RunSetup, refuse_flags
from hvdclip.assembly.teacher import load_module_teacher, require_independent_rows
from hvdclip.assembly.workload import Workload
from hvdclip.config.named_values import by_name, spelled
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.loader import Collate
from hvdclip.distributed.group import Group
from hvdclip.distributed.trees import copy_to_cpu
from hvdclip.elastic.replicas import checksum
from hvdclip.errors import UserError
from hvdclip.evaluation.validation import custom_evaluators
from hvdclip.models.compute import Compute
from hvdclip.models.custom import CustomModel
from hvdclip.training.objectives.contract import ModuleContract
from hvdclip.training.objectives.custom import CustomObjective
from hvdclip.training.objectives.distilled import DistilledObjective

_MODALITY = "custom"
_LOSS_FLAGS = ("loss", "loss_options", "siglip", "mlp_loss", "kappa")
_LOSS_PARTS = ("mask_duplicates", "matryoshka_dims", "distill_model", "distill_weight")


def build_workload(
    setup: RunSetup,
    model: CustomModel,
    objects: CustomObjects,
    compute: Compute,
    cleanup: contextlib.ExitStack,
) -> Workload:
    config, module = setup.config, model.network
    objective = CustomObjective(model, config.loss)
    compute.place(objective.network)
    teacher = load_module_teacher(setup, module, compute)
    trained = DistilledObjective(objective, teacher.teacher, config.loss) if teacher else objective

    def collate(items: Any) -> Collate:
        return Collate(objects.collate_fn or _own_collate_fn(items) or default_collate)

    dataset = CustomDataset(objects.train_data, config.data.train_data, _MODALITY)
    loader = open_loader(dataset, collate(dataset.items), config, cleanup)
    data, digests = start_training_loader(loader, config, trained, compute)
    contract = ModuleContract(objective, compute, data.loader, len(dataset))
    findings = contract.check(cuts_are_fixed=config.batch.fixed_micro_batches)
    if teacher:
        require_independent_rows(trained, data.loader, len(dataset))
    evaluators = []
    for name, held_out in held_out_datasets(config, objects, _MODALITY).items():
        load = collate(held_out.items if _own_collate_fn(held_out.items) else dataset.items)
        loader = open_loader(held_out, load, config, cleanup)
        evaluators += custom_evaluators(
            config.validation, name, loader, objective, compute, widths=config.loss.matryoshka_dims
        )
    start: dict[str, Tensor] = copy_to_cpu(module.state_dict())
    identity = {
        "model_files": {},
        "items": digests,
        "shapes": _describe_shapes(module),
        "trial": findings.trial,
        "start_weights": f"{checksum(start) % 2**64:016x}",
    }

    def check_replicas(group: Group) -> None:
        contract.check_replicas(group)
        if teacher:
            teacher.check_replicas(group)

    return Workload(
        model=model,
        objective=trained,
        data=data,
        evaluators=evaluators,
        identity=teacher.added_to(identity) if teacher else identity,
        depends_on_cuts=findings.depends_on_cuts,
        overlap=findings.accumulates_once,
        initial_weights=lambda: start,
        given_weights=lambda: start,
        other_modules={"loss_parameters": model.own},
        check_replicas=check_replicas,
    )


def _own_collate_fn(items: Any) -> Any:
    """Also that of the dataset from which `random_split` or `ConcatDataset` took them."""
    if hasattr(items, "collate_fn") or not isinstance(items, Subset | ConcatDataset):
        return getattr(items, "collate_fn", None)
    return _own_collate_fn(items.dataset if isinstance(items, Subset) else items.datasets[0])


def _describe_shapes(module: nn.Module) -> dict[str, str]:
    frozen = {name for name, x in module.named_parameters() if not x.requires_grad}
    return {
        k: f"{list(x.shape)}{' frozen' * (k in frozen)}" for k, x in module.state_dict().items()
    }


def refuse_what_does_not_apply(setup: RunSetup, objects: CustomObjects) -> None:
    config, data_flags = setup.config, ["train_data", "train_num_samples", "shuffle_block"]
    if config.data.image_resize == setup.defaults["image_resize"]:  # An older run has another.
        data_flags.append("image_resize")
    held_out = by_name(config.validation.val_data).items()
    for flag, spec, given in [
        ("--train-data", config.data.train_data, objects.train_data),
        *(("--val-data", spelled(k, x), objects.val_data.get(k)) for k, x in held_out),
    ]:
        if given is None:
            raise UserError(
                f"{flag} {spec} names files, but hvdclip cannot know how a module of your own "
                "wants them prepared. Give a Dataset, or package.module:function that returns one."
            )
    for part, kept in [
        (config.model, ["model"]),
        (config.towers, ["torchcompile"]),
        (config.data, data_flags),
        (config.reading, ["workers", "max_bad_fraction"]),
        (config.loss, [*_LOSS_FLAGS, *_LOSS_PARTS]),
        (config.validation, ["val_data", "val_frequency", "eval_by_steps", "eval_batch_size"]),
    ]:
        refuse_flags(part, but=kept, because="a module of your own")
