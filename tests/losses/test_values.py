"""Values and gradients in one process, against the reference file and dense versions."""

from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.profiler import ProfilerActivity, profile

import hvdclip
from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import SingleProcess
from hvdclip.losses import tiles
from hvdclip.losses.distillation import DistillationLoss
from hvdclip.losses.refill import choose_negatives
from tests.gpu.device import require_cuda_without_a_driver
from tests.losses import cases, dense, worker

tilings = st.builds(tiles.Tiling, st.integers(1, 9), st.sampled_from([0, 10_000]))
seeds = st.integers(0, 1000)


def assert_same(ours, theirs, leaves, tolerance=1e-10):
    options = {"allow_unused": True, "materialize_grads": True}
    got = [ours.double(), *torch.autograd.grad(ours, leaves, **options)]
    wanted = [theirs.double(), *torch.autograd.grad(theirs, leaves, **options)]
    for x, y in zip(got, wanted, strict=True):
        assert (x - y).norm() <= tolerance * max(1, y.norm())


def test_every_reference_loss_matches():
    assert set(cases.REFERENCE["losses"]) <= set(cases.NAMES)
    worker.check_losses(current_group(), (0, 6), None)
    worker.check_metrics(current_group(), (0, 6))


@given(st.integers(1, 20), st.integers(1, 6), tilings, st.floats(0, 100), seeds)
def test_two_tower_losses_at_any_tile_edge(rows, width, tiling, scale, seed):
    a, b = dense.unit_rows(rows, width, seed), dense.unit_rows(rows, width, seed + 1)
    scale, bias = (torch.tensor(x, dtype=float, requires_grad=True) for x in (scale, -10))
    weights = dense.kappa_weights(b, 0.1), dense.kappa_weights(a, 0.1)
    with mock.patch.object(tiles, "CPU_TILING", tiling):
        for ours, theirs in [
            (hvdclip.ClipLoss()(a, b, scale), dense.clip(a, b, scale)),
            (
                hvdclip.ClipLoss(weight_loss_kappa=0.1)(a, b, scale),
                dense.clip(a, b, scale, *weights),
            ),
            (hvdclip.SigLipLoss()(a, b, scale, bias), dense.siglip(a, b, scale, bias)),
        ]:
            assert_same(ours, theirs, [a, b, scale, bias])


@given(
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([-100, 1, 30, 70, 100, 600, 1e4]),
    st.sampled_from([0, 0.01]),
    tilings,
    seeds,
)
def test_clip_with_logits_of_any_range(dtype, scale, kappa, tiling, seed):
    """The first row and the last column lie far below the others, whose lengths differ."""
    a, b = (dense.unit_rows(12, 3, seed + x).detach() + 1 for x in (0, 1))
    a[0] *= -1
    b[-1] *= -0.5
    # With so few digits, the logits are exact in float32.
    a, b = ((x * 4).round().div(8).to(dtype).requires_grad_() for x in (a, b))
    wide = a.double(), b.double()
    weights = [dense.kappa_weights(x, kappa) for x in wide[::-1]] if kappa else []
    with mock.patch.object(tiles, "CPU_TILING", tiling):
        ours = hvdclip.ClipLoss(weight_loss_kappa=kappa)(a, b, scale)
    tolerance = 1e-10 if dtype == torch.float64 else 1e-6 * max(abs(scale), 20)
    assert_same(ours, dense.clip(*wide, scale, *weights), [a, b], tolerance)


@given(
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([-100, 1, 30, 70, 100, 600, 1e4]),
    st.sampled_from([1, 2, 5, 50]),
    tilings,
    seeds,
)
def test_duplicates_and_a_teacher_with_logits_of_any_range(dtype, scale, kinds, tiling, seed):
    """The first positive lies far below the rest. With one kind of id, no negative is left."""
    a, b, *teacher = (dense.unit_rows(12, 3, seed + x).detach() for x in range(4))
    a[0], b[0] = 1, -1
    a, b = ((x * 4).round().div(8).to(dtype).requires_grad_() for x in (a, b))
    ids = torch.randint(kinds, (2, 12), generator=torch.Generator().manual_seed(seed))
    given, wide = {"a_ids": ids[0], "b_ids": ids[1]}, (a.double(), b.double(), scale)
    tolerance = 1e-10 if dtype == torch.float64 else 2e-6 * max(abs(scale), 20)
    with mock.patch.object(tiles, "CPU_TILING", tiling):
        for ours, theirs in [
            (hvdclip.ClipLoss()(a, b, scale, **given), dense.clip(*wide, ids=ids)),
            (hvdclip.SigLipLoss()(a, b, scale, -3, **given), dense.siglip(*wide, -3, ids)),
            (DistillationLoss()(a, b, scale, *teacher, 9), dense.distillation(*wide, *teacher, 9)),
        ]:
            assert_same(ours, theirs, [a, b], tolerance)


def test_a_positive_far_below_its_duplicates_has_no_gradient():
    a, b = torch.tensor([[1.0, 0], [0, 1]], requires_grad=True), -torch.eye(2)
    loss = hvdclip.ClipLoss()(a, b, 100, b_ids=[7, 7])
    assert loss == 0 and torch.autograd.grad(loss, a)[0].abs().max() < 1e-15


@pytest.mark.parametrize("scale", [30, 80])
def test_a_tiny_clip_loss_keeps_its_digits_in_float32(scale):
    a = dense.unit_rows(20, 16 if scale == 30 else 12, 0, torch.float32)
    ours, theirs = hvdclip.ClipLoss()(a, a, scale), dense.clip(a.double(), a.double(), scale)
    assert theirs < 1e-5
    assert_same(ours / theirs.item(), theirs / theirs.item(), [a], 1e-4)


@pytest.mark.parametrize(("scale", "powers"), [(14, 2), (1000, 4)])
def test_rows_and_columns_share_their_powers_where_the_range_allows(scale, powers):
    a, b = (dense.unit_rows(64, 4, seed, torch.float32) for seed in (0, 1))
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        hvdclip.ClipLoss()(a, b, scale)
    shapes = [x.input_shapes[0] for x in trace.events() if x.name.startswith("aten::exp")]
    assert shapes.count([64, 64]) == powers


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), tilings, st.randoms(), seeds)
def test_infonce_in_every_mode(counts, tiling, random, seed):
    sizes = [len(counts), len(counts), sum(counts)]
    leaves = [dense.unit_rows(rows, 3, seed + at) for at, rows in enumerate(sizes)]
    ids = [random.randrange(5) for _ in range(len(counts) + sum(counts))]
    with mock.patch.object(tiles, "CPU_TILING", tiling):
        for mode in [(True, False), (True, True), (False, False), (False, True)]:
            loss = hvdclip.InfoNCELoss(0.01, *mode)
            assert_same(loss(*leaves, counts), dense.infonce(*leaves, counts, 0.01, *mode), leaves)
            ours = loss(*leaves, counts, ids[: len(counts)], ids[len(counts) :])
            assert_same(ours, dense.infonce(*leaves, counts, 0.01, *mode, ids), leaves)


@given(st.lists(st.integers(0, 1), min_size=1, max_size=6), seeds)
def test_online_contrastive_with_few_of_a_class(labels, seed):
    a, b = dense.unit_rows(len(labels), 2, seed), dense.unit_rows(len(labels), 2, seed + 1)
    ours = hvdclip.get_loss("online_contrastive")(a, b, labels)
    assert_same(ours, dense.online_contrastive(a, b, torch.tensor(labels)), [a, b])


@given(st.sampled_from([torch.float32, torch.bfloat16]), st.booleans(), st.floats(1, 100), seeds)
def test_low_precision_inputs_are_summed_in_float32(dtype, autocast, scale, seed):
    a, b = dense.unit_rows(40, 8, seed, dtype), dense.unit_rows(40, 8, seed + 1, dtype)
    wide = a.double(), b.double()
    with (
        mock.patch.object(tiles, "CPU_TILING", tiles.Tiling(16, 0)),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
    ):
        losses = hvdclip.ClipLoss()(a, b, scale), hvdclip.SigLipLoss()(a, b, scale, -10)
        losses += (hvdclip.InfoNCELoss(1 / scale)(a, b),)
    wanted = dense.clip(*wide, scale), dense.siglip(*wide, scale, -10)
    wanted += (dense.infonce(*wide, wide[1][:0], [0] * 40, 1 / scale),)
    for ours, theirs in zip(losses, wanted, strict=True):
        assert ours.dtype == torch.float32
        assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
        assert_same(ours, theirs, [a, b], 1e-4 if dtype == torch.float32 else 1e-2)


def test_a_loss_scale_rescues_small_float16_gradients():
    a, b = dense.unit_rows(8, 4, 0, torch.float16), dense.unit_rows(8, 4, 1, torch.float16)

    (wanted,) = torch.autograd.grad(2.0**24 * dense.clip(a.double(), b.double(), 1e-7), a)
    (got,) = torch.autograd.grad(2.0**24 * hvdclip.ClipLoss()(a, b, 1e-7), a)
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_feature_shows_in_the_loss(bad):
    a, b = dense.unit_rows(5, 4, 0).detach(), dense.unit_rows(5, 4, 1)
    a[2, 1] = bad
    assert not hvdclip.ClipLoss()(a, b, 10).isfinite()
    assert not hvdclip.ClipLoss()(a[2:3], b[2:3], 10).isfinite()
    assert not hvdclip.ClipLoss()(a[2:3], -b[2:3], 10).isfinite()
    assert not hvdclip.SigLipLoss()(a, b, 10, 0).isfinite()
    assert not hvdclip.InfoNCELoss(mask_fake_negatives=True)(a, b).isfinite()


@pytest.mark.parametrize(("kept_cells", "products"), [(0, 4), (64 * 64, 3)])
def test_matrix_products_and_largest_tensor(kept_cells, products):
    a, b = dense.unit_rows(64, 4, 0), dense.unit_rows(64, 4, 1)
    with (
        mock.patch.object(tiles, "CPU_TILING", tiles.Tiling(32, kept_cells)),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace,
    ):
        hvdclip.ClipLoss()(a, b, 10.0).backward()
    assert sum(x.name in ("aten::mm", "aten::addmm_") for x in trace.events()) == 4 * products
    assert max(x.self_cpu_memory_usage for x in trace.events()) == 32 * 32 * 8


class CountsOnTheHost(SingleProcess):
    def gather_integers(self, numbers, name):
        return [list(numbers)]

    def gather_values(self, value, name):
        return [value]


def test_no_loss_reads_a_number_back_from_its_device():
    """Fake tensors have a device but no values, so reading one or mixing devices raises."""
    require_cuda_without_a_driver()
    group = CountsOnTheHost()
    with FakeTensorMode():
        a = torch.empty(6, 4, device="cuda", requires_grad=True)
        scale, labels = a.sum(), a.new_zeros(6, dtype=torch.int64)
        calls = [
            (hvdclip.ClipLoss(group, weight_loss_kappa=1), a, a, scale),
            (hvdclip.SigLipLoss(group), a, a, scale, -10),
            (hvdclip.InfoNCELoss(1, True, True, group=group), a, a, a, None, labels, labels),
            (hvdclip.InfoNCELoss(1, False, True, group=group), a, a, a[:0]),
            (hvdclip.InfoNCELoss(1, True, group=group), a, a, a, labels),
            (hvdclip.InfoNCELoss(1, False, group=group), a, a, a, labels),
            (hvdclip.get_loss("online_contrastive", group=group), a, a, labels),
            (hvdclip.get_loss("loss_scale", group=group), a[None], labels[None]),
            (hvdclip.LPLoss("bce", group=group), a, labels),
        ]
        for loss, *arguments in calls:
            assert loss(*arguments).requires_grad


def test_hard_negatives_are_cut_or_refilled_from_the_rows_own():
    assert choose_negatives(5, 3, Random(1)) == [0, 1, 2]
    assert choose_negatives(0, 3, Random(1)) == []
    refills = {tuple(choose_negatives(2, 5, Random(key))) for key in range(20)}
    assert len(refills) > 1 and all(x[:2] == (0, 1) and set(x) == {0, 1} for x in refills)
    a, b, negatives = (dense.unit_rows(rows, 4, seed) for seed, rows in enumerate([3, 3, 4]))
    ours = hvdclip.InfoNCELoss(0.05, hard_negatives=2)(a, b, negatives, [3, 0, 1])
    theirs = dense.infonce(a, b, negatives[[0, 1, 3, 3]], [2, 0, 2], 0.05)
    assert_same(ours, theirs, [a, b, negatives])


def test_open_clips_losses_and_calls_give_the_same():
    from open_clip import loss as peer

    a, b = dense.unit_rows(7, 4, 0), dense.unit_rows(7, 4, 1)
    scale, bias = (torch.tensor(x, dtype=float, requires_grad=True) for x in (10, -10))
    leaves, settings = [a, b, scale, bias], {"cache_labels": True, "rank": 0, "world_size": 1}
    output = dict(
        zip(["image_features", "text_features", "logit_scale", "logit_bias"], leaves, strict=True)
    )
    for name in ("ClipLoss", "SigLipLoss"):
        ours, theirs = getattr(hvdclip, name)(**settings), getattr(peer, name)(**settings)
        # open_clip rounds its logits to float32.
        assert_same(ours(*leaves), theirs(*leaves), leaves, 1e-6)
        for result in (ours(*leaves, True), ours(**output, output_dict=True)):
            assert_same(result["contrastive_loss"], theirs(*leaves), leaves, 1e-6)


def test_claps_keywords():
    x = cases.inputs()
    loss = hvdclip.ClipLoss(local_loss=True, gather_with_grad=True, use_horovod=True, mlp_loss=True)
    value = loss(
        audio_features=x["a"],
        text_features=x["b"],
        logit_scale_a=x["scale"],
        logit_scale_t=x["scale_t"],
        audio_features_mlp=x["a_mlp"],
        text_features_mlp=x["b_mlp"],
    )
    assert value.item() == pytest.approx(cases.REFERENCE["losses"]["clip_mlp"]["loss"])
    with pytest.raises(TypeError, match="locl_loss"):
        hvdclip.ClipLoss(locl_loss=True)


def test_a_batch_without_counted_tokens_has_no_loss():
    logits = torch.ones(2, 3, 5, requires_grad=True)
    loss = hvdclip.get_loss("loss_scale")(logits, torch.full((2, 3), -100))
    loss.backward()
    assert loss == 0 and not logits.grad.any()
