"""The model that a job begins with, ready to be trained."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor, nn

from hvdclip.assembly.setup import RunSetup, refuse_flags
from hvdclip.assembly.start_defaults import following_the_model
from hvdclip.config.training import TrainConfig
from hvdclip.elastic.environment import speaks_for_the_job
from hvdclip.elastic.replicas import checksum
from hvdclip.errors import UserError, unknown_name
from hvdclip.losses.registry import configured_loss
from hvdclip.models.base import TrainableModel, TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.models.custom import CustomModel
from hvdclip.models.lora import Adapters
from hvdclip.models.registry import build_model
from hvdclip.runs import checkpoints
from hvdclip.training.layer_rates import layer_lr_factors
from hvdclip.training.modes import enter_training, modes_restored
from hvdclip.training.resume.origin import Origin, find_origin

log = logging.getLogger(__name__)


Model = TypeVar("Model", bound=TrainableModel, covariant=True)


@dataclass(frozen=True)
class StartingModel(Generic[Model]):
    setup: RunSetup
    """With the defaults that follow from the model."""
    model: Model
    adapters: Adapters | None
    lr_factors: dict[Tensor, float]

    def identity(self) -> dict[str, str]:
        """No sync sends what LoRA leaves frozen, so the workers must have built it alike."""
        if self.adapters is None:
            return {}
        state = self.model.network.state_dict()
        frozen = {name: state[name] for name in self.adapters.frozen_keys()}
        return {"frozen_weights": f"{checksum(frozen) % 2**64:016x}"}


def from_flags(setup: RunSetup, compute: Compute) -> StartingModel[TwoTowerModel]:
    model = _build(setup.config, setup.origin)
    setup = following_the_model(setup, model).computing_on(compute)
    factors = layer_lr_factors(model, setup.config.layer_rates)
    adapters = _adapt(model, setup.config)
    notes = list(model.notes)
    if adapters and model.fine_tuning_lr is None:
        notes.append("the model's weights are random, and LoRA leaves them so. Add --pretrained.")
    for note in notes if speaks_for_the_job() else ():
        log.warning("%s", note)
    compute.place(model.network.train())
    if adapters:
        factors |= {x: factors.get(weight, 1) for x, weight in adapters.weight_of.items()}
        adapters.load_frozen(_stored_weights(setup.origin))
    return StartingModel(setup, model, adapters, factors)


def from_module(
    setup: RunSetup, module: nn.Module, compute: Compute, cleanup: contextlib.ExitStack
) -> StartingModel[CustomModel]:
    setup = setup.computing_on(compute)
    refuse_flags(setup.config.layer_rates, because="a module of your own")
    cleanup.enter_context(modes_restored(module))
    model = CustomModel(module, configured_loss(setup.config.loss).takes.required)
    model.configure_training(setup.config.towers)
    compute.place(module)
    # Horovod sends, and checkpoints restore, only contiguous tensors. The fused AdamW needs a
    # weight, its gradient and its moments laid out alike.
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    if in_eval := enter_training(module):
        log.info("These parts are in eval mode, and stay so: %s.", ", ".join(in_eval[:8]))
    if adapters := _adapt(model, setup.config):
        cleanup.callback(adapters.merge_and_remove)
        if replaced := adapters.load_frozen(_stored_weights(setup.origin)):
            log.info("The module's frozen weights are replaced by those saved in %s.", setup.path)
            # A call that is refused leaves the module as it was.
            cleanup.callback(lambda: adapters.add_nothing() and adapters.load_frozen(replaced))
    return StartingModel(setup, model, adapters, {})


def initial_weights(setup: RunSetup) -> dict[str, Tensor]:
    """Those that a job would begin with now, but for the frozen ones of a run with LoRA."""
    model = _build(setup.config, find_origin(setup.path, setup.config.run.resume))
    adapters = _adapt(model, setup.config)
    frozen = adapters.frozen_keys() if adapters else ()
    return {name: x for name, x in model.network.state_dict().items() if name not in frozen}


def given_weights(setup: RunSetup) -> dict[str, Tensor]:
    """Those of `--model`."""
    return _build(setup.config, None).network.state_dict()


def _adapt(model: TrainableModel, config: TrainConfig) -> Adapters | None:
    lora, network = config.lora, model.network
    if lora.lora_rank is None:
        return None
    whole = [x for part in model.new_parts() for x in part.parameters()]
    whole += model.loss_parameters().values()
    parameters = dict(network.named_parameters(remove_duplicate=False))
    for name in lora.lora_train_fully:
        if not (found := [x for k, x in parameters.items() if f"{k}.".startswith(f"{name}.")]):
            known = [*dict(network.named_modules()), *parameters]
            raise unknown_name("part for --lora-train-fully", name, filter(None, known))
        if not any(x.requires_grad for x in found):
            raise UserError(
                f"--lora-train-fully names {name}, which is locked. Unlock it, or leave it out."
            )
        whole += found
    alpha = lora.lora_alpha or lora.lora_rank
    return Adapters(
        network, rank=lora.lora_rank, alpha=alpha, seed=config.batch.seed, trained_fully=whole
    )


def _stored_weights(origin: Origin | None) -> dict[str, Tensor]:
    if origin is None or origin.checkpoint is None:
        return {}
    stored = checkpoints.read_models(origin.checkpoint)
    return stored["model"] | stored.get("lora", {})


def _build(config: TrainConfig, origin: Origin | None) -> TwoTowerModel:
    chosen = origin.model_config(config.model) if origin else config.model
    model = build_model(chosen, config.loss, seed=config.batch.seed)
    model.configure_training(config.towers)
    return model
