"""How each kind of object in an `ElasticState` is remembered and put back."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdclip.distributed.horovod.names import HorovodInternalError
from hvdclip.distributed.horovod.optimizer import drop_gradients, guard_sums
from hvdclip.elastic import environment
from hvdclip.elastic.handlers import users_handler
from hvdclip.elastic.values import independent_copy


class Part:
    """Anything with `state_dict`. Its small state is all of it, and each commit copies that."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject

    def full(self) -> Any:
        return self.subject.state_dict()

    def load_full(self, state: Any) -> None:
        self.subject.load_state_dict(state)

    def small(self) -> Any:
        """What may change between two optimiser steps."""
        return self.full()

    def load_small(self, state: Any) -> None:
        self.load_full(state)

    def reload(self) -> None:
        """On the source of a sync: a sampler shares its samples out anew only as it loads."""
        self.load_small(independent_copy(self.small()))

    def read(self, *, full: bool) -> Any:
        return self.full() if full else self.small()

    def replicated(self, full: Any) -> dict[str, Tensor]:
        """The tensors of a full state that are not in the small one, and must be alike on all."""
        return {}

    def drop_unfinished_step(self) -> None:
        pass

    def detach(self) -> None:
        """Another object has taken the subject's place."""


class ModulePart(Part):
    def __init__(self, subject: nn.Module, frozen: Collection[str] = ()) -> None:
        """Every worker has the `frozen` entries of its `state_dict` already."""
        super().__init__(subject)
        self._frozen = frozen
        saved = subject.state_dict().keys()
        self._names = [name for name, _ in subject.named_buffers() if name in saved]
        owners = {f"{name}._extra_state".lstrip("."): x for name, x in subject.named_modules()}
        self._with_extra_state = {name: x for name, x in owners.items() if name in saved}

    def full(self) -> Any:
        state = super().full()
        for name in self._frozen:
            del state[name]
        return state

    def load_full(self, state: Any) -> None:
        own = self.subject.state_dict() if self._frozen else {}
        super().load_full({name: own[name] for name in self._frozen} | state if own else state)

    def small(self) -> dict[str, Any]:
        extra = {name: x.get_extra_state() for name, x in self._with_extra_state.items()}
        return {name: self.subject.get_buffer(name) for name in self._names} | extra

    @torch.no_grad()
    def load_small(self, state: dict[str, Any]) -> None:
        for name in self._names:
            self.subject.get_buffer(name).copy_(state[name])
        for name, module in self._with_extra_state.items():
            module.set_extra_state(state[name])

    def replicated(self, full: Any) -> dict[str, Tensor]:
        small = dict(self.subject.named_buffers(remove_duplicate=False)) | self._with_extra_state
        return {k: x for k, x in full.items() if isinstance(x, Tensor) and k not in small}

    def drop_unfinished_step(self) -> None:
        self.subject.zero_grad()


class ScalerPart(Part):
    def load_full(self, state: Any) -> None:
        if state:  # A disabled scaler's is empty.
            super().load_full(state)

    def drop_unfinished_step(self) -> None:
        # Stopped after `unscale_`, it would refuse the next one.
        getattr(self.subject, "_per_optimizer_states", {}).clear()


class OptimizerPart(Part):
    """Counts steps, since the weights can be trusted after a failure only if there was none."""

    def __init__(self, subject: Optimizer, *, one_step_a_commit: bool) -> None:
        super().__init__(subject)
        self.stepped = False
        self.stepping = False
        self.one_step_a_commit = one_step_a_commit
        # Horovod's optimiser runs both hooks twice: around its own step and around the real one.
        self._hooks = [
            subject.register_step_pre_hook(self._before_step),
            subject.register_step_post_hook(self._after_step),
        ]
        if environment.is_elastic():
            guard_sums(subject)

    def _before_step(self, *_: Any) -> None:
        if self.stepped and self.one_step_a_commit:
            raise RuntimeError(
                "a second optimiser step without state.commit(): a failure now could not be rolled "
                "back. Commit after every step, or pass copy_weights=True to ElasticState."
            )
        self.stepping = True

    def _after_step(self, *_: Any) -> None:
        self.stepped, self.stepping = True, False

    def small(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in x.items() if k != "params"} for x in self.subject.param_groups]

    def load_small(self, state: list[dict[str, Any]]) -> None:
        for group, settings in zip(self.subject.param_groups, state, strict=True):
            group.update(settings)

    def replicated(self, full: Any) -> dict[str, Tensor]:
        return {
            f"{number}.{name}": value
            for number, values in full["state"].items()
            for name, value in values.items()
            if isinstance(value, Tensor)
        }

    def drop_unfinished_step(self) -> None:
        drop_gradients(self.subject)
        # Inside a step, only the allreduce raises this, and it comes before any weight moves.
        if isinstance(sys.exc_info()[1], HorovodInternalError):
            self.stepping = False

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()


class ValuePart(Part):
    """A plain attribute of the state, such as a number or a list."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(owner)
        self._name = name

    def full(self) -> Any:
        return getattr(self.subject, self._name)

    def reload(self) -> None:
        """The program may hold the same list or dict under another name."""

    def load_full(self, state: Any) -> None:
        own = self.full()
        if isinstance(own, nn.Parameter) and isinstance(state, Tensor):  # An optimiser holds it.
            own.detach().copy_(state)
        elif isinstance(own, Tensor) and isinstance(state, Tensor):
            vars(self.subject)[self._name] = state.to(own.device)
        else:
            vars(self.subject)[self._name] = state


class HandlerPart(Part):
    """An object with a user's own Horovod handler, which saves, restores and syncs it."""

    def __init__(self, handler: Any) -> None:
        super().__init__(handler.value)
        self.handler = handler
        if isinstance(handler.value, Optimizer) and environment.is_elastic():
            guard_sums(handler.value)

    def full(self) -> Any:
        value = self.handler.value
        return value.state_dict() if _has_state_dict(value) else value

    def load_full(self, state: Any) -> None:
        if _has_state_dict(self.handler.value):
            self.handler.value.load_state_dict(state)
        else:
            self.handler.set_value(state)

    def drop_unfinished_step(self) -> None:
        if isinstance(self.handler.value, Optimizer):
            drop_gradients(self.handler.value)


def part_for(owner: Any, name: str, *, copy_weights: bool, frozen: Collection[str] = ()) -> Part:
    subject = getattr(owner, name)
    if (handler := users_handler(subject)) is not None:
        return HandlerPart(handler)
    if isinstance(subject, nn.Module):
        return ModulePart(subject, frozen if name == "model" else ())
    if isinstance(subject, Optimizer):
        return OptimizerPart(subject, one_step_a_commit=not copy_weights)
    if isinstance(subject, torch.amp.GradScaler):
        return ScalerPart(subject)
    return Part(subject) if _has_state_dict(subject) else ValuePart(owner, name)


def _has_state_dict(subject: Any) -> bool:
    return hasattr(subject, "state_dict") and hasattr(subject, "load_state_dict")
