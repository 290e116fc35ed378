"""The balancer's decisions, for simulated workers whose busy times follow a formula."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdclip.errors import JobStop
from hvdclip.training.balancer import Balancer, Report
from hvdclip.training.batch_stats import _require_partition
from hvdclip.training.shares import even_shares, micro_batches, own_rows


class Cluster:
    """A row takes 1 ms, and a third more if it is encoded twice."""

    def __init__(self, total, size, limit=None, *, fixed=False, overhead=0, may_move=True):
        self.limit, self.overhead, self.may_move = limit or total, overhead, may_move
        self.balancer = Balancer(total, size, self.limit if fixed else 1)
        self.ordered = [[self.balancer.shares_at(0)] for _ in range(size)]
        self.busy, self.used, self.named = [0] * size, [], []

    def run(self, steps, speeds, *, noise=0.0, ahead=lambda rank: 2, disturbed=False):
        draws = random.Random(len(self.used))
        for step in range(len(self.used), len(self.used) + steps):
            for rank, orders in enumerate(self.ordered):
                while len(orders) <= step + ahead(rank):
                    orders.append(self.balancer.shares_at(len(orders)))
            reports = [
                Report(busy, 333, disturbed, len(orders), self.limit, self.may_move, 5_000_000)
                for busy, orders in zip(self.busy, self.ordered, strict=True)
            ]
            self.balancer.observe(step, reports)
            shares = [orders[step][rank] for rank, orders in enumerate(self.ordered)]
            self.busy = [
                round(1000 * self.cost(rows) / speed * draws.uniform(1 - noise, 1 + noise))
                for rows, speed in zip(shares, speeds, strict=True)
            ]
            self.used.append(shares)
            if self.named[-1:] != [set(self.balancer.slow)]:
                self.named.append(set(self.balancer.slow))
        return self.used[-1]

    def cost(self, rows):
        return rows and self.overhead + rows + max(0, rows - self.limit) / 3


@settings(max_examples=100)
@given(st.integers(1, 3000), st.integers(1, 400), st.integers(2, 9), st.booleans(), st.randoms())
def test_the_shares_in_use_always_partition_the_batch(total, limit, size, fixed, draws):
    cluster = Cluster(total, size, limit, fixed=fixed, overhead=draws.choice([0, 500]))
    for _ in range(4):
        speeds = [draws.choice([1, 1, 0.5, 0.1, 0.001]) / 100 for _ in range(size)]
        ahead = [draws.randint(2, 9) for _ in range(size)]
        cluster.run(25, speeds, noise=0.3, ahead=ahead.__getitem__)
    for shares in set(map(tuple, cluster.used)):
        pieces = [x for rank in range(size) for x in micro_batches(own_rows(shares, rank), limit)]
        assert [row for piece in pieces for row in piece] == list(range(total))
        assert pieces == micro_batches(range(total), limit) or not fixed
        assert shares[0] > 0 and (min(shares) > 0 or fixed or total < size)


@pytest.mark.parametrize("shares", [[[0, 5], [4, 5]], [[0, 5], [5, 4]], [[1, 5], [6, 4]]])
def test_workers_that_disagree_about_the_shares_stop(shares):
    _require_partition([[0, 4], [0, 0], [4, 6]], 10)
    with pytest.raises(JobStop, match="do not make up the batch"):
        _require_partition(shares, 10)


def test_noise_hiccups_and_checkpoints_change_nothing():
    cluster = Cluster(1001, 4)
    for _ in range(20):
        cluster.run(37, [1, 0.9, 1, 0.8], noise=0.25)
        cluster.run(1, [1, 1, 0.001, 1])
        cluster.run(20, [0.2, 1, 1, 1], disturbed=True)
    assert cluster.named == [set()] and all(x == even_shares(1001, 4) for x in cluster.used)


def test_a_short_last_micro_batch_is_not_taken_for_slowness():
    cluster = Cluster(130, 3, 64, fixed=True, overhead=20)
    assert cluster.run(500, [1, 1, 1]) == [64, 64, 2] and cluster.named == [set()]


@pytest.mark.parametrize(("limit", "rows"), [(1000, 200), (500, 219)])
def test_all_end_together_even_if_the_fast_one_must_encode_twice(limit, rows):
    cluster = Cluster(1000, 2, limit)
    assert cluster.run(30, [1, 0.25]) == pytest.approx([1000 - rows, rows], abs=1)
    assert cluster.balancer.slow == {1: pytest.approx(0.25, abs=0.001)}


def test_fixed_costs_are_made_up_for():
    cluster = Cluster(1000, 2, overhead=100)
    cluster.run(60, [1, 0.25])
    assert cluster.busy[1] == pytest.approx(cluster.busy[0], rel=0.1)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 20),
        ({"overhead": 100}, 60),
        ({"overhead": 5000}, 20),
        ({"limit": 250, "fixed": True}, 2500),
    ],
)
def test_a_worker_that_recovers_gets_its_rows_back(options, steps):
    cluster = Cluster(1000, 4, **options)
    assert cluster.run(60, [1, 1, 0.1, 1], noise=0.1)[2] < 40
    assert cluster.run(steps, [1, 1, 1, 1], noise=0.1) == [250] * 4
    assert cluster.named == [set(), {2}, set()]


def test_a_worker_that_stays_slow_is_named_once_and_seldom_tried():
    cluster = Cluster(1000, 4)
    cluster.run(5000, [1, 0.25, 1, 1], noise=0.1)
    assert cluster.named == [set(), {1}]
    assert 10 < cluster.used.count([250] * 4) < 100


def test_where_rows_may_not_move_a_slow_worker_is_only_named():
    cluster = Cluster(1000, 2, may_move=False)
    cluster.run(30, [1, 0.25])
    cluster.run(30, [1, 1])
    assert cluster.named == [set(), {1}, set()] and all(x == [500, 500] for x in cluster.used)
