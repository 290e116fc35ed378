"""Keyed hashes and permutations, computed for any position in constant time.

Stored runs depend on every constant here.
"""

from __future__ import annotations

import hashlib

import numpy as np

_ROUNDS = 8


def key_of(*parts: int | str) -> int:
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draw(positions: np.ndarray, below: int, key: int) -> np.ndarray:
    """A number in [0, below) for each position."""
    return (_mix(positions.astype(np.uint64) ^ np.uint64(key)) % np.uint64(below)).astype(np.int64)


def permute(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """Where a permutation of [0, size) sends these positions.

    A Feistel network permutes the next power of two, and is applied again to whatever lands
    outside: less than twice on average.
    """
    bits = max(4, (size - 1).bit_length())
    keys = _mix(np.uint64(key) + np.arange(_ROUNDS, dtype=np.uint64))
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], bits, keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = (np.uint64((1 << n) - 1) for n in (bits // 2, bits - bits // 2))
    high, low = values >> low_bits, values & low_mask
    for first, second in keys.reshape(-1, 2):
        high = (high + _mix(low ^ first)) & high_mask
        low = (low + _mix(high ^ second)) & low_mask
    return (high << low_bits) | low
