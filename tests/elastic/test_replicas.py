import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdclip.distributed.trees import as_bytes
from hvdclip.elastic.replicas import DAMAGED, NEW, Election, checksum, distance, elect


@given(
    st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
    st.integers(1, 30_000),
    st.randoms(use_true_random=False),
)
def test_the_checksum_sees_any_bit_and_any_swap(dtype, size, random):
    generator = torch.Generator().manual_seed(size)
    tensor = torch.randn(size + 1, generator=generator).to(dtype)[1:]  # Not aligned.
    flipped, swapped = tensor.clone(), tensor.clone()
    as_bytes(flipped)[random.randrange(tensor.nbytes)] ^= 1 << random.randrange(8)
    places = [random.randrange(size) for _ in range(2)]
    swapped[places] = tensor[places[::-1]]
    for other in (tensor.clone(), flipped, swapped, -tensor):
        is_same = torch.equal(as_bytes(other), as_bytes(tensor))
        assert (checksum({"w": other}) == checksum({"w": tensor})) == is_same


@pytest.mark.parametrize(
    ("versions", "checksums", "expected"),
    [
        ([5, 5, NEW], [7, 7, 0], Election(5, 0, [2], [], [])),
        ([5, 5, 5], [8, 7, 7], Election(5, 1, [], [0], [])),
        ([4, 4, 5, 5], [7, 7, 8, 9], Election(5, 2, [0, 1], [3], [2, 3])),
        ([DAMAGED, 4], [0, 7], Election(4, 1, [0], [], [])),
        ([NEW, NEW], [0, 0], Election(NEW, 0, [1], [], [])),
        ([NEW, DAMAGED], [0, 0], Election(DAMAGED, 1, [0], [], [])),
    ],
)
def test_who_is_trusted(versions, checksums, expected):
    assert elect(versions, checksums) == expected


def test_the_rounding_of_unlike_devices_is_told_from_damage():
    weights = {"large": torch.ones(10_000), "small": torch.ones(3)}
    assert distance({k: x.nextafter(x + 1) for k, x in weights.items()}, weights)[1]
    damaged = weights | {"small": torch.full([3], 1.001)}
    assert distance(damaged, weights) == (pytest.approx(1e-3, rel=1e-3), False)
    assert distance(weights | {"small": torch.full([3], math.nan)}, weights) == (math.inf, False)
