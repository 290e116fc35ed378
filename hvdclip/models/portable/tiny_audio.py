"""Two small convolutional towers, over log-mel frames and over a text's bytes.

They have no dropout and no batch norm, and learn from a thousand clips on a CPU. Padding would be
most of their work, so each lays its batch out as one sequence, with gaps that no filter spans.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

_STRIDE = 4
_AUDIO_GAP = 12  # The three filters together reach 10 frames to each side.
_CAPITALS = 3 + ord("A"), 3 + ord("Z")  # As ByT5's tokenizer numbers them.


class TinyAudioConfig(PreTrainedConfig):
    model_type = "hvdclip_tiny_audio"

    format_version: int = 1
    cepstra: int = 14
    decibel_range: float = 60.0
    vocab_size: int = 259
    byte_size: int = 32
    hidden_size: int = 128
    projection_dim: int = 128
    logit_scale_init_value: float = 6.0


class _Convolution(nn.Module):
    """Over [time, channels]. As a matrix product, it costs nothing extra for each new length."""

    def __init__(self, channels: int, width: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.linear, self.norm = nn.Linear(channels * kernel, width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, self.kernel // 2, self.kernel // 2))
        return F.gelu(self.norm(self.linear(x.unfold(0, self.kernel, self.stride).flatten(1))))


def _lay_out(x: Tensor, lengths: Tensor, gap: int) -> tuple[Tensor, Tensor]:
    """[rows, time, ...], zero past `lengths`, as one sequence. Also the row of each place."""
    x = F.pad(x, (0, 0, gap, _STRIDE - x.shape[1] % _STRIDE))
    if x.device.type == "cpu":
        used = torch.arange(x.shape[1], device=x.device) < gap + lengths[:, None]
        rows, places = used.nonzero(as_tuple=True)
        x = x[rows, places]
    else:  # The zeros cost a GPU less than the host's wait for their number would.
        rows = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2]).flatten()
        x = x.flatten(0, 1)
    return F.pad(x, (0, 0, 0, gap)), F.pad(rows, (0, gap))


def _pool(x: Tensor, weights: Tensor, rows: Tensor, count: int) -> BaseModelOutputWithPooling:
    """Each channel's weighted norm over a row's places."""
    squares = weights * x.to(weights.dtype).square()
    norms = (squares.new_full((count, x.shape[1]), 1e-3).index_add(0, rows, squares)).sqrt()
    return BaseModelOutputWithPooling(pooler_output=F.layer_norm(norms, norms.shape[1:]))


class _AudioTower(nn.Module):
    def __init__(self, config: TinyAudioConfig) -> None:
        super().__init__()
        self.cepstra, self.decibel_range = config.cepstra, config.decibel_range
        width = config.hidden_size
        shapes = [(config.cepstra, width, 5, 2), (width, width, 5, 2), (width, width, 3, 1)]
        self.layers = nn.ModuleList(_Convolution(*shape) for shape in shapes)

    def forward(self, input_features: Tensor, **_: Any) -> BaseModelOutputWithPooling:
        """From decibels of [rows, 1, frames, bins]."""
        with torch.autocast(input_features.device.type, enabled=False):
            x, loudness = self._cepstra(input_features[:, 0].to(next(self.parameters()).dtype))
        frames = torch.arange(x.shape[1], device=x.device)
        last = (frames * (loudness[..., 0] > 0)).amax(1)
        lengths = (last // _STRIDE + 1) * _STRIDE
        both, rows = _lay_out(torch.cat([x, loudness], 2), lengths, _AUDIO_GAP)
        x, weights = both[:, :-1], both[:, -1:].unflatten(0, (-1, _STRIDE)).mean(1)
        for layer in self.layers:
            x = layer(x)
        return _pool(x, weights, rows[::_STRIDE], len(input_features))

    def _cepstra(self, decibels: Tensor) -> tuple[Tensor, Tensor]:
        """The spectrum's outline, less most of its mean; and each frame's loudness, from 0 to 1.

        That leaves out the gain and the noise floor, and much of the microphone and the voice.
        """
        x = (1 + (decibels - decibels.amax((1, 2), keepdim=True)) / self.decibel_range).clamp(min=0)
        loudness = (3 * x.amax(2, keepdim=True)).clamp(max=1)
        mean = (x * loudness).sum(1, keepdim=True) / loudness.sum(1, keepdim=True)
        bins = torch.arange(x.shape[2], dtype=x.dtype, device=x.device)
        waves = torch.cos(math.pi / len(bins) * (bins[:, None] + 0.5) * bins[: self.cepstra])
        # The rest of the mean is all that tells steady tones apart.
        return (x - 0.8 * mean) * loudness @ waves, loudness


class _TextTower(nn.Module):
    def __init__(self, config: TinyAudioConfig) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(config.vocab_size, config.byte_size)
        self.layers = nn.ModuleList([_Convolution(config.byte_size, config.hidden_size, 3, 1)])

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> BaseModelOutputWithPooling:
        """Of texts that are padded on the right."""
        is_capital = (_CAPITALS[0] <= input_ids) & (input_ids <= _CAPITALS[1])
        tokens = (input_ids + (ord("a") - ord("A")) * is_capital) * attention_mask
        tokens, rows = _lay_out(tokens[..., None], attention_mask.sum(1), gap=1)
        x = self.embeddings(tokens[:, 0])
        weights = (tokens > 0).to(x.dtype)
        return _pool(self.layers[0](x * weights), weights, rows, len(input_ids))


class TinyAudioModel(PreTrainedModel):
    config_class = TinyAudioConfig
    main_input_name = "input_features"

    def __init__(self, config: TinyAudioConfig) -> None:
        super().__init__(config)
        self.audio_model, self.text_model = _AudioTower(config), _TextTower(config)
        self.audio_projection = nn.Linear(config.hidden_size, config.projection_dim)
        self.text_projection = nn.Linear(config.hidden_size, config.projection_dim)
        self.logit_scale_a = nn.Parameter(torch.tensor(math.log(config.logit_scale_init_value)))
        self.logit_scale_t = nn.Parameter(torch.tensor(math.log(config.logit_scale_init_value)))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keeps torch's own starting weights."""

    def get_audio_features(self, input_features: Tensor, **_: Any) -> BaseModelOutputWithPooling:
        output = self.audio_model(input_features)
        output.pooler_output = F.normalize(self.audio_projection(output.pooler_output))
        return output

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor, **_: Any
    ) -> BaseModelOutputWithPooling:
        output = self.text_model(input_ids, attention_mask)
        output.pooler_output = F.normalize(self.text_projection(output.pooler_output))
        return output
