"""The head that CLAP's four-term loss puts on each tower."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class MlpHead(nn.Module):
    """Unit vectors to unit vectors, through CLAP's two layers and dropout.

    The four terms compare a tower only with the other's head. So the head adds to its input and
    starts at zero: the towers then meet in one space, which evaluation and exports use, and a
    pretrained pair starts from its own loss.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.dropout = nn.Dropout(0.1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, vectors: Tensor) -> Tensor:
        change = self.output(self.dropout(torch.relu(self.hidden(vectors))))
        return nn.functional.normalize(vectors + change, dim=-1)
