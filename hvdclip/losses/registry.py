"""Losses by name."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from hvdclip.config.loss import LossConfig
from hvdclip.config.plugins import import_installed_plugins, load_plugin
from hvdclip.errors import UserError, unknown_name
from hvdclip.losses.base import INPUTS, LabelRange, Loss, LossSignature
from hvdclip.losses.clip import ClipLoss
from hvdclip.losses.dense import DenseLoss, read_signature
from hvdclip.losses.infonce import InfoNCELoss
from hvdclip.losses.pairs import ContrastiveLoss, CosineSimilarityLoss, OnlineContrastiveLoss
from hvdclip.losses.siglip import SigLipLoss
from hvdclip.losses.tokens import TokenLoss

Definition = TypeVar("Definition", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Entry:
    definition: Callable[..., Any]
    takes: tuple[str, ...] = ()
    labels: LabelRange | None = None


_LOSSES = {
    "clip": _Entry(ClipLoss),
    "siglip": _Entry(SigLipLoss),
    "infonce": _Entry(InfoNCELoss),
    "cosine_similarity": _Entry(CosineSimilarityLoss),
    "contrastive": _Entry(ContrastiveLoss),
    "online_contrastive": _Entry(OnlineContrastiveLoss),
    "loss_scale": _Entry(TokenLoss),
}


def register_loss(
    name: str, *, takes: Sequence[str] = (), label_range: tuple[float, float] | None = None
) -> Callable[[Definition], Definition]:
    """Name a function or a class that computes a loss in one process on the whole batch.

    `takes` names its arguments for the trainer, where their own names do not.
    """
    if not isinstance(name, str):
        raise UserError('register_loss needs a name. Write @register_loss("my_loss").')
    for unknown in set(takes) - set(INPUTS):
        raise unknown_name("loss input", unknown, INPUTS)

    def register(definition: Definition) -> Definition:
        # A notebook cell or a reloaded module defines the same loss again.
        if name in _LOSSES and _origin(_LOSSES[name].definition) != _origin(definition):
            taken = _origin(_LOSSES[name].definition)
            raise UserError(f"the loss name {name!r} is taken by {taken}. Choose another.")
        labels = None if label_range is None else LabelRange(*label_range)
        _LOSSES[name] = _Entry(definition, tuple(takes), labels)
        return definition

    return register


@contextlib.contextmanager
def registered(name: str, loss: Any) -> Iterator[None]:
    """Within the block, `name` stands for a function, a class or a module that is already built."""
    if not callable(loss):
        raise UserError(f"the loss is a {type(loss).__name__}, but must be a name or a callable.")
    _LOSSES[name] = _entry_of(loss)
    try:
        yield
    finally:
        del _LOSSES[name]


def get_loss(name: str, *, group: Any = None, **options: Any) -> Loss:
    """A registered loss or `package.module:Name`, exact over `group`, built with `options`."""
    entry = _find(name)
    definition, is_class = entry.definition, isinstance(entry.definition, type)
    dense: Any
    try:
        inspect.signature(definition).bind_partial(**options)
        if isinstance(definition, nn.Module) and not options:
            dense = copy.copy(definition)  # The caller's own keeps its group.
        else:
            dense = definition(**options) if is_class else functools.partial(definition, **options)
    except TypeError as error:
        raise UserError(f"cannot build the loss {name!r}: {error}. Check its options.") from error
    if isinstance(dense, Loss) and type(dense).forward.__module__.startswith(__package__):
        dense.group = group
        return dense
    if isinstance(dense, Loss) and not entry.takes:  # A subclass with terms of its own.
        return DenseLoss(dense, dense.takes, group)
    required, optional = (entry.takes, ()) if entry.takes else read_signature(dense)
    return DenseLoss(dense, LossSignature(required, optional, entry.labels), group)


def configured_loss(config: LossConfig, default: str = "clip") -> Loss:
    """The loss that the flags of `hvdclip train` name."""
    return get_loss(config.name(default), **config.options())


def option_names(name: str) -> set[str]:
    """The arguments of that loss which no trainer fills."""
    return set(inspect.signature(_find(name).definition).parameters) - set(INPUTS)


def _find(name: str) -> _Entry:
    if ":" not in name:
        import_installed_plugins()
        if name not in _LOSSES:
            raise unknown_name("loss", name, [*_LOSSES, "package.module:Class"])
        return _LOSSES[name]
    return _entry_of(load_plugin("loss", name))


def _entry_of(definition: Callable[..., Any]) -> _Entry:
    return next((x for x in _LOSSES.values() if x.definition is definition), _Entry(definition))


def _origin(definition: Callable[..., Any]) -> str:
    return f"{definition.__module__}:{getattr(definition, '__qualname__', definition)}"
