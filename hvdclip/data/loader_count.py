"""How many loader processes a worker starts."""

from __future__ import annotations

from hvdclip.elastic.environment import own_cores

_MOST = 16
# Where the model computes on the same cores, a loader feeds several of them.
_CORES_A_LOADER = 4


def count_loaders(given: int | None, *, model_on_cpu: bool) -> int:
    """`given` is `--workers`."""
    if given is not None:
        return given
    cores = own_cores()
    return max(1, min(_MOST, cores // _CORES_A_LOADER if model_on_cpu else cores - 1))
