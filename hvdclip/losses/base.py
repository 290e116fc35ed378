"""What all losses share: a group, and a statement of what they take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# What a trainer can offer a loss. The first two are the towers' unit vectors.
INPUTS = (
    "a",
    "b",
    "a_mlp",
    "b_mlp",
    "negatives",
    "negative_counts",
    "a_ids",
    "b_ids",
    "positive_ids",
    "negative_ids",
    "sample_keys",
    "labels",
    "logit_scale",
    "logit_scale_t",
    "logit_bias",
    "token_logits",
    "token_labels",
    "token_weights",
    "class_logits",
    "class_labels",
)


@dataclass(frozen=True)
class LabelRange:
    low: float
    high: float
    ends_only: bool = False

    def allows(self, labels: Any) -> Any:
        """For a number, or for each element of a tensor."""
        if self.ends_only:
            return (labels == self.low) | (labels == self.high)
        return (labels >= self.low) & (labels <= self.high)

    def __str__(self) -> str:
        low, high = f"{self.low:g}", f"{self.high:g}"
        return f"{low} or {high}" if self.ends_only else f"between {low} and {high}"


@dataclass(frozen=True)
class LossSignature:
    """A loss's leading arguments in order, by their names in `INPUTS`."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    labels: LabelRange | None = None
    keywords: tuple[str, ...] = ()
    """Further inputs, which it takes by name where they are offered."""

    def __contains__(self, name: str) -> bool:
        return name in self.required + self.optional + self.keywords

    def pick(self, offered: Mapping[str, Any]) -> list[Any]:
        """The arguments to call the loss with."""
        return [offered[x] for x in self.required] + [offered.get(x) for x in self.optional]

    def pick_keywords(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {x: offered[x] for x in self.keywords if x in offered}


class Loss(nn.Module):
    """Each worker passes its own rows and gets the loss of the global batch.

    Every worker of `group` must call it. The default is the job that is running at each call.
    """

    takes: LossSignature

    def __init__(self, group: Any = None) -> None:
        super().__init__()
        self.group = group


def widened(x: Tensor) -> Tensor:
    """In float32 or better, with its graph."""
    return x if x.is_floating_point() and x.element_size() >= 4 else x.float()
