"""A text encoder whose parameters only some samples reach. Naming the loss here registers it."""

import random

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.text.encoders import WORDS

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
EXPERTS = 8


class RoutedConfig(transformers.PretrainedConfig):
    model_type = "routed"
    hidden_size, max_position_embeddings, drops_layers = 6, 32, False


class Routed(transformers.PreTrainedModel):
    """A text's first word picks its expert. The last expert is a large table."""

    config_class = RoutedConfig

    def __init__(self, config):
        super().__init__(config)
        self.words, self.table = nn.Embedding(len(VOCABULARY), 6), nn.Embedding(4096, 6)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(EXPERTS - 1))
        self.in_training, self.dropped, self.unused = (nn.Linear(6, 6) for _ in range(3))
        self.post_init()

    def get_input_embeddings(self):
        return self.words

    def forward(self, input_ids, attention_mask=None):
        states = self.words(input_ids)
        chosen = input_ids[:, 1] % EXPERTS
        for number in chosen.unique().tolist():
            rows = (chosen == number).nonzero().flatten()
            if number == EXPERTS - 1:
                change = self.table(input_ids[rows])
            else:
                change = self.experts[number](states[rows])
            states = states.index_add(0, rows, change)
        if self.training:
            states = states + self.in_training(states)
        if self.training and self.config.drops_layers and random.random() < np.random.rand():
            states = states + self.dropped(states)
        return (states,)


transformers.AutoConfig.register("routed", RoutedConfig)
transformers.AutoModel.register(RoutedConfig, Routed)


def write_routed(folder, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Routed(RoutedConfig(**settings))
    network.save_pretrained(folder)
    transformers.BertTokenizer({x: n for n, x in enumerate(VOCABULARY)}).save_pretrained(folder)
    return network


def loss(a, b):
    return F.cross_entropy(5 * a @ b.T, torch.arange(len(a)))
