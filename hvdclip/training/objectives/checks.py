"""Whether a loss, a model and a data set fit together, found before any work starts."""

from __future__ import annotations

import contextlib

from hvdclip.config.loss import LossConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError
from hvdclip.losses.base import Loss, LossSignature
from hvdclip.models.base import TwoTowerModel

# What any model and any batch of pairs can give, or refuse by themselves.
_OFFERED = (
    *("a", "b", "a_mlp", "b_mlp", "negatives", "negative_counts"),
    *("a_ids", "b_ids", "positive_ids", "negative_ids", "sample_keys", "labels"),
)
_ROWS_SEARCHED = 10_000


def check_loss(name: str, loss: Loss, config: LossConfig, model: TwoTowerModel) -> None:
    offered = [*_OFFERED, *model.loss_parameters()]
    for missing in (x for x in loss.takes.required if x not in offered):
        remedy = "Leave out --mlp-loss." if config.mlp_loss else "Choose another --loss."
        raise UserError(
            f"the loss {name} takes {missing}, but this model gives only {', '.join(offered)}. "
            f"{remedy}"
        )
    if config.mask_duplicates:
        require_ids(name, loss.takes)
    if config.hard_negatives and "negatives" not in loss.takes:
        raise UserError(
            f"the loss {name} takes no negatives. Leave out --hard-negatives, or use infonce."
        )


def ids_taken(takes: LossSignature) -> list[str]:
    """The inputs by which a loss can be told of duplicates."""
    return [x for x in ("a_ids", "b_ids", "positive_ids") if x in takes]


def require_ids(name: str, takes: LossSignature) -> None:
    if not ids_taken(takes):
        raise UserError(
            f"the loss {name} takes no a_ids, b_ids or positive_ids. Leave out --mask-duplicates, "
            "or use clip, siglip or infonce."
        )


def check_data(
    name: str,
    takes: LossSignature,
    config: LossConfig,
    model: TwoTowerModel,
    dataset: Dataset,
    flag: str,
) -> None:
    info = dataset.info
    if info.modality != model.a.modality or not info.has_texts:
        partners = f"{find_modality(model.a.modality).roles[1]}s"
        raise UserError(
            f"the model trains on {model.a.modality} with {partners}, but the data "
            f"({info.layout}) is {info.modality}"
            f"{'' if info.has_texts else f' without {partners}'}. Check {flag}."
        )
    if "labels" in takes.required and not info.has_scores:
        raise UserError(
            f"{_place(dataset, 0)} has no label, which the loss {name} needs. Add a column named "
            f"score or label, or use --loss {model.default_loss}."
        )
    if not info.has_negatives and ("negatives" in takes.required or config.hard_negatives):
        raise UserError(
            f"{_place(dataset, 0)} has no negatives, and nor has any other row. Add them, or "
            f"{'leave out --hard-negatives' if config.hard_negatives else 'choose another --loss'}."
        )
    if info.has_negatives and "negatives" not in takes and config.hard_negatives != 0:
        raise UserError(
            f"{_place(dataset, _first_with_negatives(dataset))} has negatives, which the loss "
            f"{name} cannot use. Use --loss infonce, or --hard-negatives 0 to leave them out."
        )
    _check_labels(name, takes, dataset)


def _check_labels(name: str, takes: LossSignature, dataset: Dataset) -> None:
    if (labels := takes.labels) is not None:
        allowed = (labels.low, labels.high) if labels.ends_only else None
        row = dataset.first_score_outside(labels.low, labels.high, allowed=allowed)
        problem = f"needs labels {labels}. Rescale them, or choose another --loss."
    else:
        row = None if "labels" in takes else dataset.first_score_outside(1, 1)
        problem = (
            "takes every pair for a match. Use --loss cosine_similarity or contrastive, or keep "
            "only the matching pairs."
        )
    if row is not None:
        raise UserError(
            f"{_place(dataset, row)} has the label {dataset.read(row).score:g}, but the loss "
            f"{name} {problem}"
        )


def _first_with_negatives(dataset: Dataset) -> int | None:
    for index in range(min(len(dataset), _ROWS_SEARCHED)):
        with contextlib.suppress(BadSample):
            if dataset.read(index).negatives:
                return index
    return None


def _place(dataset: Dataset, index: int | None) -> str:
    return "the data" if index is None else ", ".join(dataset.locate(index))
