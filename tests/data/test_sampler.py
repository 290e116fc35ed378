import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdclip.data.interleaving import interleave
from hvdclip.data.mixture import Mixture
from hvdclip.data.permutation import permute
from hvdclip.data.sampler import Sampler
from hvdclip.errors import UserError
from tests.data.files import Counting


def one_pass(order, epoch=0):
    return np.stack([order.batch(epoch, step) for step in range(order.steps_per_epoch)])


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_a_permutation_takes_every_value_once(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_small_permutations_are_uniform():
    firsts = [
        tuple(permute(np.arange(3), 3, key * 0x9E3779B97F4A7C15 % 2**64)) for key in range(600)
    ]
    counts = np.unique(firsts, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and counts.min() > 65


@given(st.integers(400, 20_000), st.sampled_from([200, 256, 399]), st.sampled_from([1, 2, 5]))
def test_an_epoch_repeats_no_sample(size, batch, block):
    ids = one_pass(Sampler(Counting(size), seed=1, batch_size=batch, block=block))
    assert ids.dtype == np.int64 and ids.min() >= 0 and ids.max() < size
    assert len(np.unique(ids)) == size - size % batch


def test_stored_runs_keep_their_order():
    def first(source, **options):
        order = Sampler(source, seed=7, batch_size=4, **options)
        return [order.batch(0, 0).tolist(), order.batch(3, order.steps_per_epoch - 1).tolist()]

    found = [
        first(Counting(1000)),
        first(Counting(1000), epoch_samples=90),
        first(Counting(2**21)),
        first(Counting(10**9)),
        first(Mixture([Counting(100), Counting(1000)], [2.5, 0.3])),
        first(Mixture([Counting(10**6), Counting(10**8)], [2.5, 0.3])),
    ]
    assert found == [
        [[853, 96, 794, 504], [319, 912, 935, 957]],
        [[853, 96, 794, 504], [867, 157, 725, 14]],
        [[2050130, 826987, 1692750, 707440], [143904, 2022965, 437338, 2075749]],
        [
            [193058415, 961210849, 413571304, 811306732],
            [747703639, 992641224, 698812929, 485472854],
        ],
        [[84, 96, 630, 415], [1074, 75, 680, 34]],
        [[55802784, 13780506, 84773395, 8435632], [1032575, 33537707, 37449551, 6384553]],
    ]


@pytest.mark.parametrize("block", [1, 4])
def test_the_samples_left_over_differ_each_epoch(block):
    order = Sampler(Counting(8195), seed=0, batch_size=128, block=block)
    left = [frozenset(range(8195)) - set(one_pass(order, epoch).flat) for epoch in range(3)]
    assert len(set(left)) == 3 and not frozenset.intersection(*left)


def test_short_and_long_epochs_run_on_through_the_same_batches():
    whole = Sampler(Counting(103), seed=2, batch_size=10)
    expected = np.concatenate([one_pass(whole, epoch) for epoch in range(6)])
    for samples, epochs in [(35, 20), (150, 4)]:
        order = Sampler(Counting(103), seed=2, batch_size=10, epoch_samples=samples)
        assert (np.concatenate([one_pass(order, x) for x in range(epochs)]) == expected).all()


@pytest.mark.parametrize("size", [60_000, 10**9])
def test_data_sorted_by_class_gives_mixed_batches(size):
    order = Sampler(Counting(size), seed=0, batch_size=256)
    counts = np.stack(
        [np.bincount(order.batch(0, x) * 10 // size, minlength=10) for x in range(99)]
    )
    assert counts.min() >= 8
    assert counts.std() == pytest.approx((256 * 0.1 * 0.9) ** 0.5, rel=0.25)


def test_large_data_is_read_in_blocks_steadily_and_each_by_one_worker():
    order = Sampler(Counting(10**9), seed=0, batch_size=512)
    blocks = np.stack([order.batch(0, step) for step in range(1000, 1400)]) // 64
    assert all(len(set(batch)) == 512 for batch in blocks)
    shares = [set(share.flat) for share in np.array_split(blocks, 3, axis=1)]
    assert sum(map(len, shares)) == len(set(blocks.flat)) <= blocks.size // 64 + 1024
    seen = set(blocks[:10].flat)
    for batch in blocks[10:]:
        assert len(set(batch) - seen) < 32
        seen.update(batch)


@pytest.mark.parametrize("block", [1, 8])
def test_factors_set_how_often_each_source_is_seen(block):
    mixture = Mixture([Counting(100), Counting(301), Counting(50)], [2.5, 0.5, 0], block)
    order = Sampler(mixture, seed=0, batch_size=100)
    passes = [np.bincount(one_pass(order, epoch).flat, minlength=451) for epoch in range(20)]
    for counts in passes:
        assert set(counts[:100]) == {2, 3} and counts[:100].sum() == 250
        assert set(counts[100:401]) == {0, 1} and not counts[401:].any()
    assert sum(passes)[100:401].all()


def by_source(sizes, factors=None, block=None):
    return Mixture(list(map(Counting, sizes)), factors, block, single_source_batches=True)


@pytest.mark.parametrize("block", [1, 8])
def test_single_source_batches_use_each_source_up_evenly(block):
    order = Sampler(by_source([203, 1001, 3, 4], [2, 1, 0, 1], block), seed=0, batch_size=4)
    passes = [one_pass(order, epoch) for epoch in range(2)]
    for ids in passes:
        sources = np.searchsorted([203, 1204, 1207], ids, side="right")
        assert (sources == sources[:, :1]).all()
        assert np.bincount(sources[:, 0]).tolist() == [101, 250, 0, 1]
        assert np.bincount(ids[ids < 203]).max() == 2 and np.bincount(ids[ids >= 203]).max() == 1
        assert all(abs((part == 0).sum() - 101 / 4) < 4 for part in np.split(sources[:, 0], 4))
    assert (passes[0] // 203 != passes[1] // 203).any()


@given(st.lists(st.integers(0, 60), min_size=1, max_size=5), st.integers(0, 2**64 - 1))
def test_interleaved_sequences_keep_their_order(lengths, key):
    merged = [interleave(x, lengths, key) for x in range(sum(lengths))]
    for number, length in enumerate(lengths):
        assert [x for owner, x in merged if owner == number] == list(range(length))


def test_single_source_batches_are_those_of_stored_runs():
    order = Sampler(by_source([10**9, 10**9]), seed=7, batch_size=2)
    assert [order.batch(1, 10**8 + x).tolist() for x in range(3)] == [
        [426547320, 803581238],
        [1705572027, 1360411917],
        [397153362, 225778019],
    ]


def test_less_than_one_batch_is_refused():
    with pytest.raises(UserError, match="7 samples, fewer than one batch of 8"):
        Sampler(Counting(7), seed=0, batch_size=8)
    with pytest.raises(UserError, match="dataset 2 of --train-data gives 7 samples"):
        Sampler(by_source([100, 7]), seed=0, batch_size=8)
    with pytest.raises(UserError, match="--train-num-samples is 5"):
        Sampler(Counting(100), seed=0, batch_size=8, epoch_samples=5)
