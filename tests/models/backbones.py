"""Small random encoders of transformers' own classes, saved as their published ones are."""

import torch
import transformers as tf

_LAYERS = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_VISION = _LAYERS | {"image_size": 16, "patch_size": 8, "intermediate_size": 24}
_SQUARE = {"height": 16, "width": 16}


def _dinov2():
    images = tf.BitImageProcessor(size={"shortest_edge": 19}, crop_size=_SQUARE)
    return tf.Dinov2Model(tf.Dinov2Config(**_VISION)), images


def _vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**_VISION)), tf.ViTImageProcessor(size=_SQUARE)


def _resnet():
    config = tf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    return tf.ResNetModel(config), tf.ConvNextImageProcessor(size={"shortest_edge": 24})


def _whisper():
    """It reads 1 s."""
    sizes = {
        f"{x}_{name}": 2 for x in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")
    }
    sizes |= {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    network = tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes))
    return network, tf.WhisperFeatureExtractor(chunk_length=1)


def _wav2vec2():
    convolutions = {"conv_dim": [8, 8], "conv_stride": [20, 10], "conv_kernel": [20, 10]}
    config = tf.Wav2Vec2Config(**_LAYERS, **convolutions, intermediate_size=24)
    return tf.Wav2Vec2Model(config), tf.Wav2Vec2FeatureExtractor()


_KINDS = {x.__name__[1:]: x for x in (_dinov2, _vit, _resnet, _whisper, _wav2vec2)}


def write_backbone(folder, kind):
    """Returns the network in eval mode, and its processor."""
    torch.manual_seed(0)
    network, processor = _KINDS[kind]()
    network.save_pretrained(folder), processor.save_pretrained(folder)
    return network.eval(), processor
