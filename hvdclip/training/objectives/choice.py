"""Which objective a model and the flags call for."""

from __future__ import annotations

from hvdclip.config.loss import LossConfig
from hvdclip.data.dataset import Dataset
from hvdclip.errors import UserError
from hvdclip.models.base import TwoTowerModel
from hvdclip.training.objectives.captions import CaptionObjective
from hvdclip.training.objectives.pairs import PairObjective


def build_objective(config: LossConfig, model: TwoTowerModel, dataset: Dataset) -> PairObjective:
    weight = config.coca_caption_loss_weight
    if model.decoder is not None and weight:
        return CaptionObjective(model, config, dataset)
    if weight and hasattr(model.network, "text_decoder"):
        raise UserError(
            "this CoCa's text tower sees the whole caption, so its decoder would learn to copy. "
            "Use one with a causal tower, or pass --coca-caption-loss-weight 0."
        )
    if weight not in (0, LossConfig.coca_caption_loss_weight):
        raise UserError("this model has no caption decoder. Leave out --coca-caption-loss-weight.")
    if not config.coca_contrastive_loss_weight:
        raise UserError("no loss is left. Give --coca-contrastive-loss-weight a value above 0.")
    return PairObjective(model, config, dataset)
