"""Any timm image tower beside any transformers text tower, each with a linear projection.

transformers' own dual encoder needs a text model with a pooler. This one takes the mean token.
"""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling


class TimmTextConfig(PreTrainedConfig):
    model_type = "hvdclip_timm_text"

    format_version: int = 1
    timm_architecture: str = "resnet18"
    timm_arguments: dict[str, Any] | None = None
    vision_width: int = 512
    text_settings: dict[str, Any] | None = None
    projection_dim: int = 512


def text_model_class(config: PreTrainedConfig) -> Any:
    """The one that builds only the encoder, where the model has a decoder too."""
    is_listed = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if is_listed else transformers.AutoModel


def encoder_of(model: Any) -> Any:
    return model.get_encoder() if hasattr(model, "decoder") else model


def mean_token(output: Any, attention_mask: Tensor) -> Tensor:
    kept = attention_mask[..., None]
    return (output.last_hidden_state * kept).sum(1) / kept.sum(1).clamp(min=1)


class TimmTextModel(PreTrainedModel):
    config_class = TimmTextConfig
    main_input_name = "pixel_values"

    def __init__(self, config: TimmTextConfig) -> None:
        super().__init__(config)
        self.vision_model = transformers.TimmWrapperModel(
            transformers.TimmWrapperConfig(
                architecture=config.timm_architecture, model_args=config.timm_arguments
            )
        )
        text = AutoConfig.for_model(**config.text_settings or {})
        self.text_model = encoder_of(text_model_class(text).from_config(text, dtype=torch.float32))
        self.visual_projection = nn.Linear(config.vision_width, config.projection_dim, bias=False)
        self.text_projection = nn.Linear(text.hidden_size, config.projection_dim, bias=False)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, **_: Any) -> BaseModelOutputWithPooling:
        output = self.vision_model(pixel_values)
        output.pooler_output = self.visual_projection(output.pooler_output)
        return output

    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor, **_: Any
    ) -> BaseModelOutputWithPooling:
        output = self.text_model(input_ids=input_ids, attention_mask=attention_mask)
        vectors = self.text_projection(mean_token(output, attention_mask))
        return BaseModelOutputWithPooling(output.last_hidden_state, vectors)
