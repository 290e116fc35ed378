"""Runs open_clip's plain transformers for their one pooled token, and for nothing else.

The vectors and gradients stay as they are. Only the pooled token leaves the last block, so that
block needs its matrix products for one row a sample. Captions come as the flat tokens of
`token_tree`, and are spread into a rectangle only for attention.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from open_clip import CLIP
from open_clip.transformer import ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hvdclip.models.base import Collated
from hvdclip.models.open_clip.fast_path import accumulating, token_tree


@dataclass(frozen=True)
class _Layout:
    """Where flat tokens stand in a [rows, length] rectangle."""

    rows: int
    pooled: Tensor
    causal: bool = False
    spread: Tensor | None = None
    """The token of each cell. Padding repeats the row's last one, which nothing attends to."""
    collect: Tensor | None = None
    """The cell of each token."""
    real: Tensor | None = None


def fits_images(visual: Any) -> bool:
    plain = type(visual) is VisionTransformer and visual.attn_pool is None
    return plain and visual.pool_type == "tok" and _has_plain_blocks(visual.transformer)


def fits_texts(text: Any) -> bool:
    if type(text) not in (CLIP, TextTransformer) or text.attn_mask is None:
        return False
    extras = getattr(text, "cls_emb", None) is not None or getattr(text, "use_pad_mask", False)
    pools_the_end = _text_setting(text, "pool_type") in ("argmax", "eos")
    return not extras and pools_the_end and _has_plain_blocks(text.transformer)


def _has_plain_blocks(transformer: Any) -> bool:
    return {type(block) for block in transformer.resblocks} == {ResidualAttentionBlock}


def _text_setting(text: Any, name: str) -> Any:
    return getattr(text, f"text_{name}" if type(text) is CLIP else name)


def pool_images(visual: Any, images: Tensor) -> Tensor:
    patches = _embed_patches(visual.conv1, images)
    first = visual.class_embedding.to(patches.dtype).expand(len(patches), 1, -1)
    tokens = torch.cat([first, patches], 1) + visual.positional_embedding.to(patches.dtype)
    tokens = visual.ln_pre(visual.patch_dropout(tokens))
    rows, length, width = tokens.shape
    layout = _Layout(rows, pooled=torch.arange(rows, device=tokens.device) * length)
    return visual.ln_post(_run(visual.transformer, tokens.reshape(-1, width), layout))


def _embed_patches(convolution: nn.Conv2d, images: Tensor) -> Tensor:
    """Patches do not overlap, so the convolution is one matrix product, which is faster."""
    height, width = convolution.kernel_size
    patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    rows = patches.reshape(-1, convolution.weight[0].numel())
    vectors = accumulating.linear(rows, convolution.weight, convolution.bias)
    return vectors.view(len(images), -1, convolution.out_channels)


def pack_tokens(text: Any, tokens: Tensor) -> Collated:
    """The layout is worked out on the CPU, so that the device never has to report a length."""
    if _text_setting(text, "pool_type") == "eos":
        ends = (tokens == _text_setting(text, "eos_id")).int().argmax(1)
    else:
        ends = tokens.argmax(1)
    return token_tree.pack_tokens(tokens, ends + 1)


def pool_texts(text: Any, packed: Collated) -> Tensor:
    positions = functional.embedding(packed["positions"], text.positional_embedding)
    tokens = accumulating.embedding(packed["tokens"], text.token_embedding) + positions
    rows, pooled = len(packed["real"]), packed["pooled"]
    if len(packed["spread"]) == len(tokens):
        layout = _Layout(rows, pooled, causal=True)
    else:
        layout = _Layout(rows, pooled, True, packed["spread"], packed["collect"], packed["real"])
    return text.ln_final(_run(text.transformer, tokens, layout))


def _run(transformer: Any, tokens: Tensor, layout: _Layout) -> Tensor:
    for block in transformer.resblocks:
        run = _last_block if block is transformer.resblocks[-1] else _block
        if transformer.grad_checkpointing:
            tokens = checkpoint(run, block, tokens, layout, use_reentrant=False)
        else:
            tokens = run(block, tokens, layout)
    return tokens


def _block(block: Any, tokens: Tensor, layout: _Layout) -> Tensor:
    attention = block.attn
    projected = accumulating.linear(
        block.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias
    )
    shape = layout.rows, -1, 3, attention.num_heads, attention.head_dim
    query, key, value = (
        x.transpose(1, 2) for x in _spread(projected, layout).view(shape).unbind(2)
    )
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=layout.causal)
    mixed = mixed.transpose(1, 2).reshape(-1, tokens.shape[1])
    if layout.collect is not None:
        mixed = mixed.index_select(0, layout.collect)
    return _finish(block, tokens, mixed)


def _last_block(block: Any, tokens: Tensor, layout: _Layout) -> Tensor:
    """With one query a row, the key and value weights apply to it instead of to every token.

    The keys' bias shifts all scores alike, and the values' bias is the same in any mixture.
    """
    attention, width = block.attn, tokens.shape[1]
    shape = attention.num_heads, attention.head_dim
    to_query, to_key, to_value = attention.in_proj_weight.view(3, *shape, width).unbind()
    query_bias, _, value_bias = attention.in_proj_bias.view(3, *shape).unbind()
    normed = block.ln_1(tokens)
    cells = _spread(normed, layout).view(layout.rows, -1, width)
    query = torch.einsum("rw,hdw->rhd", normed.index_select(0, layout.pooled), to_query)
    asked = torch.einsum("rhd,hdw->rhw", (query + query_bias) * shape[1] ** -0.5, to_key)
    scores = asked @ cells.transpose(1, 2)
    if layout.real is not None:
        scores = scores.masked_fill(~layout.real[:, None], -torch.inf)
    mixed = torch.einsum("rhw,hdw->rhd", scores.softmax(-1) @ cells, to_value) + value_bias
    return _finish(block, tokens.index_select(0, layout.pooled), mixed.reshape(-1, width))


def _spread(flat: Tensor, layout: _Layout) -> Tensor:
    return flat if layout.spread is None else accumulating.repeat_rows(flat, layout.spread)


def _finish(block: Any, tokens: Tensor, mixed: Tensor) -> Tensor:
    tokens = tokens + block.ls_1(_through([block.attn.out_proj], mixed))
    return tokens + block.ls_2(_through([block.ln_2, *block.mlp], tokens))


def _through(layers: list[Any], rows: Tensor) -> Tensor:
    for layer in layers:
        is_linear = type(layer) is nn.Linear
        rows = accumulating.linear(rows, layer.weight, layer.bias) if is_linear else layer(rows)
    return rows
