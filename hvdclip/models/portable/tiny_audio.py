"""Two small convolutional towers, over log-mel frames and over a text's bytes.

They have no dropout and no batch norm, and learn from a few hundred clips on a CPU.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling


class TinyAudioConfig(PreTrainedConfig):
    model_type = "hvdclip_tiny_audio"

    num_mel_bins: int = 40
    decibel_range: float = 60.0
    vocab_size: int = 384
    hidden_size: int = 128
    audio_layers: int = 3
    text_layers: int = 1
    kernel_size: int = 5
    projection_dim: int = 128


class _Convolution(nn.Module):
    """Over [rows, time, channels]."""

    def __init__(self, channels: int, config: TinyAudioConfig, stride: int = 1) -> None:
        super().__init__()
        kernel = config.kernel_size
        self.conv = nn.Conv1d(channels, config.hidden_size, kernel, stride, kernel // 2)
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.gelu(self.norm(self.conv(x.mT).mT))


def _pooled(sums: Tensor, weights: Tensor) -> BaseModelOutputWithPooling:
    mean = sums / weights.clamp(min=1)
    return BaseModelOutputWithPooling(pooler_output=nn.functional.layer_norm(mean, mean.shape[1:]))


class _AudioTower(nn.Module):
    def __init__(self, config: TinyAudioConfig) -> None:
        super().__init__()
        self.decibel_range = config.decibel_range
        widths = [config.num_mel_bins] + [config.hidden_size] * (config.audio_layers - 1)
        self.layers = nn.ModuleList(
            _Convolution(width, config, stride=2 if depth < 2 else 1)
            for depth, width in enumerate(widths)
        )

    def forward(self, input_features: Tensor, **_: Any) -> BaseModelOutputWithPooling:
        """From decibels of [rows, 1, frames, bins]."""
        # Only the range below a clip's peak counts, so its gain and its noise floor do not.
        x = input_features[:, 0].to(next(self.parameters()).dtype)
        x = (1 + (x - x.amax((1, 2), keepdim=True)) / self.decibel_range).clamp(min=0)
        loudness = x.amax(2, keepdim=True)
        x = 4 * (x - x.mean(2, keepdim=True)) + x
        for layer in self.layers:
            x = layer(x)
        weights = nn.functional.adaptive_avg_pool1d(loudness.mT, x.shape[1])
        return _pooled((weights @ x)[:, 0], weights.sum(2))


class _TextTower(nn.Module):
    def __init__(self, config: TinyAudioConfig) -> None:
        super().__init__()
        self.gap = config.kernel_size // 2
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            _Convolution(config.hidden_size, config) for _ in range(config.text_layers)
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> BaseModelOutputWithPooling:
        """Of texts that are padded on the right."""
        # Padding would be most of the work, so the texts form one row with gaps of zeros.
        lengths = attention_mask.sum(1, keepdim=True)
        tokens = nn.functional.pad(input_ids, (0, self.gap))
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        rows, places = (columns < lengths + self.gap).nonzero(as_tuple=True)
        is_real = places[:, None] < lengths[rows]
        x = self.embeddings(tokens[rows, places]) * is_real
        for layer in self.layers:
            x = layer(x[None])[0] * is_real
        return _pooled(x.new_zeros(len(tokens), x.shape[1]).index_add(0, rows, x), lengths)


class TinyAudioModel(PreTrainedModel):
    config_class = TinyAudioConfig
    main_input_name = "input_features"

    def __init__(self, config: TinyAudioConfig) -> None:
        super().__init__(config)
        self.audio_model, self.text_model = _AudioTower(config), _TextTower(config)
        self.audio_projection = nn.Linear(config.hidden_size, config.projection_dim)
        self.text_projection = nn.Linear(config.hidden_size, config.projection_dim)
        self.logit_scale_a = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.logit_scale_t = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.post_init()

    def get_audio_features(self, input_features: Tensor, **_: Any) -> BaseModelOutputWithPooling:
        output = self.audio_model(input_features)
        output.pooler_output = _unit(self.audio_projection(output.pooler_output))
        return output

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor, **_: Any
    ) -> BaseModelOutputWithPooling:
        output = self.text_model(input_ids, attention_mask)
        output.pooler_output = _unit(self.text_projection(output.pooler_output))
        return output


def _unit(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors, dim=-1)
