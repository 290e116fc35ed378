"""Every loss on one worker's share of the reference inputs, with what the whole batch must give."""

import functools
import itertools
import json
from pathlib import Path

import torch
from torch import nn

import hvdclip
from hvdclip.losses.distillation import DistillationLoss
from hvdclip.losses.matryoshka import mean_over_widths
from tests.losses import dense

REFERENCE = json.loads((Path(__file__).parents[1] / "reference-values.json").read_text())
COUNTS = REFERENCE["inputs"]["ragged_counts"]
IDS = [0, 1, 0, 2, 1, 3, 0, 4, 0, 2, 5, 6, 1, 7]
# The first two differ in a bit that no float holds. The fourth pair has one negative left.
PAIR_IDS = [2**62, 2**62 + 1, -5, 2**62, 9, 2**62], [1, 3, 3, 3, 4, 5]
WIDTHS = 3, 2


@hvdclip.register_loss("test_users_own")
class UsersOwn(nn.Module):
    """Couples all rows, has a parameter, and calls a loss that would look for the job itself."""

    def forward(self, a, b, logit_scale, negative_counts):
        spread = ((a - a.mean(0)) @ b.T).square().mean(1) * torch.tensor(negative_counts)
        return self.weight * spread.max() + hvdclip.ClipLoss()(a, b, logit_scale)


def inputs():
    values = REFERENCE["inputs"] | {"bias": -3.0, "weight": 0.7}
    whole = ("token_labels", "binary", "ragged_counts")
    return {
        name: torch.tensor(x) if name in whole else torch.tensor(x, dtype=float).requires_grad_()
        for name, x in values.items()
    }


def teacher(x, rows):
    """It is narrower than the student."""
    return x["a_mlp"][rows, :3], x["b_mlp"][rows, :3], 31.0


def calls(x, start, stop, group):
    """By name, each loss on pairs `start` to `stop` of the six."""
    get = functools.partial(hvdclip.get_loss, group=group)
    own, twice = slice(start, stop), slice(2 * start, 2 * stop)
    ragged = slice(sum(COUNTS[:start]), sum(COUNTS[:stop]))
    sentences = slice(start // 3, stop // 3)
    a, b, scale = x["a"][own], x["b"][own], x["scale"]
    clap = (a, b, scale, x["scale_t"], x["a_mlp"][own], x["b_mlp"][own])
    even, uneven = (a, b, x["negatives"][twice]), (a, b, x["ragged_negatives"][ragged], COUNTS[own])
    tokens = [x[f"token_{name}"][sentences] for name in ("logits", "labels", "weights")]
    ids = (IDS[own], IDS[6:][ragged])
    infonce = functools.partial(get, "infonce", temperature=0.05)
    logits, one_hot, multi_hot = x["logits"][twice], x["one_hot"][twice], x["multi_hot"][twice]
    both = {"a_ids": PAIR_IDS[0][own], "b_ids": torch.tensor(PAIR_IDS[1])[own]}
    captions = {"b_ids": both["b_ids"]} if len(a) else {}  # Without rows, none need be passed.
    vectors = {"a": a, "b": b, "negatives": uneven[2]}
    users = get("test_users_own")
    users.dense.weight = x["weight"]
    return {
        "clip": lambda: get("clip")(a, b, scale),
        "clip_mlp": lambda: get("clip", mlp_loss=True)(*clap),
        "clip_mlp_kappa_0.5": lambda: get("clip", mlp_loss=True, weight_loss_kappa=0.5)(*clap),
        "clip_kappa_0.5": lambda: get("clip", weight_loss_kappa=0.5)(a, b, scale),
        "infonce": lambda: infonce()(*even),
        "infonce_masked": lambda: infonce(mask_fake_negatives=True)(*even),
        "infonce_own_negatives": lambda: infonce(in_batch=False)(*even),
        "infonce_ragged": lambda: infonce()(*uneven),
        "infonce_ragged_own_negatives": lambda: infonce(in_batch=False)(*uneven),
        "cosine_similarity": lambda: get("cosine_similarity")(a, b, x["scores"][own].detach()),
        "contrastive": lambda: get("contrastive")(a, b, x["binary"][own]),
        "online_contrastive": lambda: get("online_contrastive")(a, b, x["binary"][own]),
        "loss_scale": lambda: get("loss_scale")(*tokens),
        "loss_scale_of_8_items": lambda: get("loss_scale")(*tokens, num_items_in_batch=8),
        "lp_bce": lambda: hvdclip.LPLoss("bce", group=group)(logits, multi_hot.detach()),
        "lp_ce": lambda: hvdclip.LPLoss("ce", group=group)(logits, one_hot.detach()),
        "lp_mse": lambda: hvdclip.LPLoss("mse", group=group)(logits, multi_hot.detach()),
        "siglip": lambda: get("siglip")(a, b, scale, x["bias"]),
        "duplicates": lambda: infonce()(*uneven, *ids),
        "own_duplicates": lambda: infonce(in_batch=False, mask_fake_negatives=True)(*uneven, *ids),
        "refilled": lambda: infonce(hard_negatives=5)(*uneven, *ids),
        "users_own": lambda: users(a, b, scale.reshape(1), COUNTS[own]),
        "unaggregated": lambda: get("clip", aggregate=False)(a, b, scale),
        "clip_ids": lambda: get("clip")(a, b, scale, **both),
        "clip_b_ids": lambda: get("clip")(a, b, scale, **captions),
        "clap_ids": lambda: get("clip", mlp_loss=True, weight_loss_kappa=0.5)(*clap, **both),
        "unaggregated_ids": lambda: get("clip", aggregate=False)(a, b, scale, **both),
        "siglip_ids": lambda: get("siglip")(a, b, scale, x["bias"], **both),
        "distillation": lambda: DistillationLoss(group)(a, b, scale, *teacher(x, own)),
        "matryoshka": lambda: mean_over_widths(
            lambda cut: infonce()(*cut.values(), COUNTS[own]), vectors, WIDTHS
        ),
    }


def expected(name, cuts):
    """The loss and its gradients by input, from the reference file or else a dense version."""
    if name in REFERENCE["losses"]:
        case = REFERENCE["losses"][name]
        return case["loss"], {k: torch.tensor(g, dtype=float) for k, g in case["grad"].items()}
    x = inputs()
    a, b, scale = x["a"], x["b"], x["scale"]
    ragged = (a, b, x["ragged_negatives"], COUNTS, 0.05)
    alone = calls(x, 0, 6, hvdclip.single_process_group())
    shares = [slice(*ends) for ends in itertools.pairwise(cuts) if ends[0] < ends[1]]
    by_a, by_b = ([dense.kappa_weights(side, 0.5)] * 2 for side in (a, b))
    loss = {
        "clip_ids": lambda: dense.clip(a, b, scale, ids=PAIR_IDS),
        "clip_b_ids": lambda: dense.clip(a, b, scale, ids=PAIR_IDS[1:]),
        "clap_ids": lambda: (
            dense.clip(a, x["b_mlp"], scale, *by_a, PAIR_IDS) / 2
            + dense.clip(x["a_mlp"], b, x["scale_t"], *by_b, PAIR_IDS) / 2
        ),
        "unaggregated_ids": lambda: sum(
            dense.clip(a[s], b[s], scale, ids=[ids[s] for ids in PAIR_IDS]) * len(a[s]) / 6
            for s in shares
        ),
        "siglip_ids": lambda: dense.siglip(a, b, scale, x["bias"], PAIR_IDS),
        "distillation": lambda: dense.distillation(a, b, scale, *teacher(x, slice(6))),
        "matryoshka": lambda: dense.matryoshka(
            lambda *cut: dense.infonce(*cut, *ragged[3:]), ragged[:3], WIDTHS
        ),
        "siglip": lambda: dense.siglip(a, b, scale, x["bias"]),
        "duplicates": lambda: dense.infonce(*ragged, ids=IDS),
        "own_duplicates": lambda: dense.infonce(*ragged, in_batch=False, mask=True, ids=IDS),
        "unaggregated": lambda: sum(dense.clip(a[s], b[s], scale) * len(a[s]) / 6 for s in shares),
        "refilled": alone["refilled"],
        "users_own": alone["users_own"],
    }[name]()
    loss.backward()
    return loss.item(), {k: v.grad for k, v in x.items() if v.grad is not None}


NAMES = list(calls(inputs(), 0, 6, None))
