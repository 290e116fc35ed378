"""Tries a user's own module on a few samples, for what would make its gradients wrong unnoticed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from hvdclip.data.batch import BatchLoader
from hvdclip.data.randomness import seed_generators
from hvdclip.distributed.group import Group
from hvdclip.errors import UserError, describe_error
from hvdclip.models.compute import Compute
from hvdclip.models.custom import LOSS_PARAMETERS
from hvdclip.training.objectives.base import Batch
from hvdclip.training.objectives.custom import CustomObjective, describe
from hvdclip.training.objectives.trace import depends_on_cuts, load_some

_SAMPLES = 4
# For unit vectors. A GPU's kernels may round to TF32, and differ with the batch size.
_TOLERANCE = {"cpu": 1e-4, "cuda": 1e-2}


class ModuleContract:
    """Its trials change no weight and no buffer."""

    def __init__(
        self, objective: CustomObjective, compute: Compute, loader: BatchLoader, samples: int
    ) -> None:
        self._objective, self._compute, self._loader = objective, compute, loader
        self._name = objective.model.name
        rows = load_some(loader, samples, _SAMPLES)
        self._ids, self._batch = rows.ids, objective.collate(rows)

    def check(self, *, cuts_are_fixed: bool) -> bool:
        """Returns whether the features depend on the cut in a usual way, such as by dropout."""
        with self._trial(training=True):
            self._check_returned_scale()
            first = self._features(self._batch)
            with torch.enable_grad():
                second = self._features(self._batch)
            self._check_replay(first, second)
            is_usual = depends_on_cuts(self._objective.network) or self._draws(first)
        if not cuts_are_fixed:
            with self._trial(training=not is_usual):
                self._check_samples_are_apart()
        return is_usual

    def check_replicas(self, group: Group) -> None:
        """Every worker must call it, once their states are in sync."""
        if group.size > 1:
            with self._trial(training=False):
                features = self._features(self._batch).cpu()
            everyone = group.gather_values((self._ids, features), "contract.replicas")
            comparable = [x for ids, x in everyone if ids == everyone[0][0]]
            if not all(self._agree(x, comparable[0]) for x in comparable):
                raise UserError(
                    f"{self._name} gives different features on different workers, with the same "
                    "state_dict. Register all its tensors as parameters or persistent buffers, or "
                    "seed what it draws when it is built."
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

    def _check_samples_are_apart(self) -> None:
        together, half = self._features(self._batch), len(self._ids) // 2
        if not half or self._draws(together):
            return
        pieces = [
            self._loader.submit(x, seed=0, epoch=0) for x in (self._ids[:half], self._ids[half:])
        ]
        apart = torch.cat([self._features(self._objective.collate(x.result())) for x in pieces])
        if not self._agree(together, apart):
            raise UserError(
                f"a sample's features from {self._name} depend on the other samples of its "
                "micro-batch, so the run would depend on the number of workers. Mask any padding "
                "and keep samples apart in forward and collate_fn, or pass --fixed-micro-batches."
            )

    def _check_returned_scale(self) -> None:
        with self._explaining():
            outputs = self._objective.call_forward(self._on_device(self._batch))
        model = self._objective.model
        for name in outputs.keys() & LOSS_PARAMETERS:
            given, own = outputs[name], getattr(model.network, name, None)
            allowed = [] if own is None or not isinstance(given, Tensor) else [own, own.exp()]
            if not any(self._agree(given, x) for x in allowed):
                raise UserError(
                    f"{self._name}.forward returned {describe(given)} where {name} stands, which "
                    f"the trainer takes from the module's attribute {name}. Return only the pair, "
                    "or a dict of the loss's inputs."
                )

    def _draws(self, features: Tensor) -> bool:
        return not self._agree(features, self._features(self._batch, seed=1))

    def _features(self, batch: Batch, seed: int = 0) -> Tensor:
        self._compute.seed(seed_generators("trial", seed))
        with self._explaining():
            features = self._objective.encode(self._on_device(batch)).features
        return torch.cat([features["a"], features["b"]], dim=1)

    def _on_device(self, batch: Batch) -> Batch:
        return self._objective.to_device(batch, self._compute)

    def _agree(self, one: Tensor, other: Tensor) -> bool:
        tolerance = _TOLERANCE[self._compute.device.type]
        one, other = one.double().flatten(), other.double().flatten()
        return one.shape == other.shape and torch.allclose(one, other, 0, tolerance, equal_nan=True)

    @contextlib.contextmanager
    def _trial(self, *, training: bool) -> Iterator[None]:
        network = self._objective.network
        buffers = {name: x.clone() for name, x in network.named_buffers()}
        network.train(training)
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            network.train()
            for name, before in buffers.items():
                network.get_buffer(name).detach().copy_(before)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UserError(
                f"{self._name}.forward failed on a trial batch, {describe(self._batch['inputs'])}: "
                f"{describe_error(error)}. A collated tuple is spread over its arguments, and a "
                "dict is passed as keywords."
            ) from error
