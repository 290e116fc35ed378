"""Tries a user's own module on a few samples, for what would make its gradients wrong unnoticed."""

from __future__ import annotations

import contextlib
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.data.batch import BatchLoader
from hvdclip.data.randomness import seed_generators
from hvdclip.distributed.group import Group
from hvdclip.errors import UserError, describe_error
from hvdclip.models.compute import Compute
from hvdclip.models.custom import LOSS_PARAMETERS
from hvdclip.training.modes import eval_mode
from hvdclip.training.objectives.base import Batch
from hvdclip.training.objectives.custom import CustomObjective, call_forward, describe
from hvdclip.training.objectives.trace import (
    depends_on_cuts,
    leaves_of,
    load_some,
    running_statistics,
    trial_loss,
)

_SAMPLES, _BATCH_SIZE = 16, 4
# For unit vectors. A GPU's kernels may round to TF32, and differ with the batch size.
_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


@dataclass(frozen=True)
class Findings:
    depends_on_cuts: bool
    """In a usual way, such as by dropout."""
    accumulates_once: bool
    """One backward pass adds to each gradient once, so that it can be sent during that pass."""
    trial: dict[str, Any]
    """The loss and some features, by which a later job notices other code."""


class ModuleContract:
    """Its trials change no weight and no buffer."""

    def __init__(
        self, objective: CustomObjective, compute: Compute, loader: BatchLoader, samples: int
    ) -> None:
        self._objective, self._compute, self._loader = objective, compute, loader
        self._name, self._tolerance = objective.model.name, _TOLERANCE[compute.device.type]
        self._ids = load_some(loader, range(samples), _SAMPLES).ids
        self._batch = self._load(self._ids[:_BATCH_SIZE])

    def check(self, *, cuts_are_fixed: bool) -> Findings:
        with self._trial():
            self._check_returned_scale()
            self._check_buffers_stay()
            first = self._vectors(self._batch)
            with torch.enable_grad():
                features = self._features(self._batch)
                self._check_replay(first, _side_by_side(features))
                loss = self._checked_loss(features)
                accumulates_once = self._accumulates_once(features)
            is_usual = depends_on_cuts(self._objective.network) or self._draws(first)
        if not cuts_are_fixed:
            mode = eval_mode if is_usual else contextlib.nullcontext
            with self._trial(), mode(self._objective.network):
                self._check_samples_are_apart()
        values = torch.cat([loss.reshape(1), first[0, :4], first[0, -4:]]).nan_to_num(0, 0, 0)
        trial: dict[str, Any] = {
            "ids": self._ids[:_BATCH_SIZE],
            "device": _kind_of(self._compute.device),
        }
        trial |= {"values": values.tolist(), "tolerance": 10 * self._tolerance}
        return Findings(is_usual, accumulates_once, trial)

    def check_replicas(self, group: Group) -> None:
        """Every worker must call it, once their states are in sync."""
        if group.size > 1:
            with self._trial(), eval_mode(self._objective.network):
                vectors = self._vectors(self._batch).cpu()
            everyone = group.gather_values((self._ids, vectors), "contract.replicas")
            comparable = [x for ids, x in everyone if ids == everyone[0][0]]
            if not all(self._agree(x, comparable[0]) for x in comparable):
                raise UserError(
                    f"{self._name} gives different features on different workers, with the same "
                    "state_dict. Register all its tensors as parameters or persistent buffers, or "
                    "seed what it draws when it is built."
                )

    def _check_returned_scale(self) -> None:
        with self._explaining():
            outputs = call_forward(self._objective.model, self._on_device(self._batch))
        for name in outputs.keys() & LOSS_PARAMETERS:
            given, own = outputs[name], getattr(self._objective.model.network, name, None)
            allowed = [] if own is None or not isinstance(given, Tensor) else [own, own.exp()]
            if not any(self._agree(given, x) for x in allowed):
                raise UserError(
                    f"{self._name}.forward returned {describe(given)} where {name} stands, which "
                    f"the trainer takes from the module's attribute {name}. Return only the pair, "
                    "or a dict of the loss's inputs, such as a, b and negatives."
                )

    def _check_buffers_stay(self) -> None:
        module = self._objective.model.network
        statistics = set(running_statistics(module))
        before = {name: x.clone() for name, x in module.named_buffers() if x not in statistics}
        self._features(self._batch)
        for name, old in before.items():
            new = module.get_buffer(name)
            if new.shape != old.shape or not torch.allclose(new, old, 0, 0, equal_nan=True):
                raise UserError(
                    f"{self._name}.forward changes the buffer {name}, which would then depend on "
                    "the micro-batches and differ between workers. Change no state in forward."
                )

    def _check_replay(self, first: Tensor, second: Tensor) -> None:
        if not second.requires_grad:
            raise UserError(
                f"the features from {self._name}.forward have no gradient. Look for detach() or "
                "no_grad() in it, and let some parameters on their way require a gradient."
            )
        if not self._agree(first, second):
            raise UserError(
                f"{self._name}.forward gave other features when it was called again with the same "
                "inputs and seed, but gradient caching encodes a micro-batch twice. Change no "
                "state in forward, and draw only from the global random generators."
            )

    def _checked_loss(self, features: dict[str, Tensor]) -> Tensor:
        objective = self._objective
        first, second = self._loss(features), self._loss(features)
        if not torch.allclose(first, second, 1e-6, 0, equal_nan=True):
            raise UserError(
                f"the loss {objective.loss_name} gave two values for the same features and seed. "
                "Keep no state in it, since checkpoints and new workers would not have that."
            )
        for leaf in leaves_of([first, *features.values()]) - set(objective.network.parameters()):
            if isinstance(leaf, nn.Parameter):
                raise UserError(
                    f"the loss depends on a parameter of {list(leaf.shape)} that is not among "
                    f"{self._name}'s, and so would never be trained. Make it an attribute of the "
                    "module (layers go in an nn.ModuleList), or freeze it."
                )
        return first.detach()

    def _accumulates_once(self, features: dict[str, Tensor]) -> bool:
        """Not if the loss reads weights itself, or reentrant checkpoints share a layer."""
        objective, counts = self._objective, Counter[Tensor]()
        trained = {x for x in objective.network.parameters() if x.requires_grad}
        detached = {k: x.detach().requires_grad_(x.requires_grad) for k, x in features.items()}
        arguments = {k: x.detach() for k, x in objective.arguments().items()}
        if leaves_of([trial_loss(objective, detached | arguments)]) & trained:
            return False
        with contextlib.ExitStack() as undo, self._explaining():
            undo.callback(objective.network.zero_grad)
            for parameter in trained:
                hook = parameter.register_post_accumulate_grad_hook(lambda x: counts.update([x]))
                undo.callback(hook.remove)
            _side_by_side(features).sum().backward()
        return max(counts.values(), default=0) <= 1

    def _check_samples_are_apart(self) -> None:
        if self._draws(self._vectors(self._batch)):
            return
        for ids in _in_pieces(self._ids, _BATCH_SIZE):
            apart = torch.cat([self._vectors(self._load(x)) for x in _in_pieces(ids, 2)])
            if not self._agree(self._vectors(self._load(ids)), apart):
                raise UserError(
                    f"a sample's features from {self._name} depend on the other samples of its "
                    "micro-batch, so the run would depend on the number of workers. Mask any "
                    "padding and keep samples apart in forward and collate_fn, or pass "
                    "--fixed-micro-batches."
                )

    def _draws(self, vectors: Tensor) -> bool:
        return not self._agree(vectors, self._vectors(self._batch, seed=1))

    def _load(self, ids: Sequence[int]) -> Batch:
        return self._objective.collate(self._loader.submit(ids, seed=0, epoch=0).result())

    def _loss(self, features: dict[str, Tensor]) -> Tensor:
        self._compute.seed(seed_generators("trial", "loss"))
        return trial_loss(self._objective, features | self._objective.arguments())

    def _vectors(self, batch: Batch, seed: int = 0) -> Tensor:
        return _side_by_side(self._features(batch, seed))

    def _features(self, batch: Batch, seed: int = 0) -> dict[str, Tensor]:
        self._compute.seed(seed_generators("trial", seed))
        with self._explaining():
            return self._objective.encode(self._on_device(batch)).features

    def _on_device(self, batch: Batch) -> Batch:
        return self._objective.to_device(batch, self._compute)

    def _agree(self, one: Tensor, other: Tensor) -> bool:
        one, other = one.double().flatten(), other.double().flatten()
        return one.shape == other.shape and torch.allclose(one, other, 0, self._tolerance, True)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        statistics = {x: x.clone() for x in running_statistics(self._objective.network)}
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for buffer, before in statistics.items():
                buffer.copy_(before)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UserError(
                f"{self._name} failed on a trial batch, {describe(self._batch['inputs'])}: "
                f"{describe_error(error)}. A collated tuple is spread over the arguments of "
                "forward, and a dict is passed as keywords."
            ) from error


def _kind_of(device: torch.device) -> str:
    """Another kind draws other random numbers from the same seed."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def _side_by_side(features: dict[str, Tensor]) -> Tensor:
    return torch.cat([features["a"], features["b"]], dim=1)


def _in_pieces(ids: list[int], size: int) -> list[list[int]]:
    """A single sample that is left over joins the piece before it, as batch norm may need."""
    starts = range(0, max(1, len(ids) - 1), size)
    return [ids[start : len(ids) if start == starts[-1] else start + size] for start in starts]
