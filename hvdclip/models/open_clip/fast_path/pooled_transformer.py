"""Runs open_clip's plain transformers for their one pooled token, and for nothing else.

The vectors and gradients stay as they are. Only the pooled token leaves the last block, so that
block needs its matrix products for one row a sample. Captions come as the flat tokens of
`token_tree`, and are spread into a rectangle only for attention.

What is compiled is one block, for any number of rows and tokens, and all blocks alike run that
code. That takes far less time than compiling a tower, and lets Horovod send a block's gradients
while the blocks below are still at work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from open_clip import CLIP
from open_clip.transformer import ResidualAttentionBlock, TextTransformer, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hvdclip.models import compiling
from hvdclip.models.base import Collated
from hvdclip.models.open_clip.fast_path import accumulating, token_tree


class _Layout(NamedTuple):
    """Where flat tokens stand in a [rows, length] rectangle."""

    pooled: Tensor
    """The token that leaves each row."""
    length: int = -1
    """Where it is the same in every batch."""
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


def cut_patches(visual: Any, pixels: Tensor) -> Tensor:
    """A view of [rows, h, w, 3] as [rows, down, across, patch's h, patch's w, 3]."""
    height, width = visual.conv1.kernel_size
    return pixels.unfold(1, height, height).unfold(2, width, width).movedim(3, -1)


def pool_images(visual: Any, planes: Tensor, *, compiled: bool) -> Tensor:
    """`planes` are the normalised patches, [rows, down, across, 3, h, w]."""
    patches = _embed_patches(visual.conv1, planes)
    first = visual.class_embedding.to(patches.dtype).expand(len(patches), 1, -1)
    tokens = torch.cat([first, patches], 1) + visual.positional_embedding.to(patches.dtype)
    tokens = visual.ln_pre(visual.patch_dropout(tokens))
    rows, length, width = tokens.shape
    layout = _Layout(torch.arange(0, rows * length, length, device=tokens.device), length)
    run = _run_compiled if compiled and rows > 1 else _run  # One row would be compiled anew.
    return visual.ln_post(run(visual.transformer, tokens.reshape(-1, width), layout))


def _embed_patches(convolution: nn.Conv2d, planes: Tensor) -> Tensor:
    """Patches do not overlap, so the convolution is one matrix product, which is faster."""
    rows = planes.reshape(-1, convolution.weight[0].numel())
    vectors = accumulating.linear(rows, convolution.weight, convolution.bias)
    return vectors.view(len(planes), -1, convolution.out_channels)


def pack_tokens(text: Any, tokens: Tensor) -> Collated:
    """The layout is worked out on the CPU, so that the device never has to report a length."""
    if _text_setting(text, "pool_type") == "eos":
        ends = (tokens == _text_setting(text, "eos_id")).int().argmax(1)
    else:
        ends = tokens.argmax(1)
    return token_tree.pack_tokens(tokens, ends + 1)


def pool_texts(text: Any, packed: Collated, *, compiled: bool) -> Tensor:
    """A row for each caption, and perhaps more after those."""
    positions = functional.embedding(packed["positions"], text.positional_embedding)
    tokens = accumulating.embedding(packed["tokens"], text.token_embedding) + positions
    # cuDNN's attention builds a plan for each new shape, which takes longer than a step.
    if compiled or tokens.device.type != "cpu":
        packed = token_tree.pad_rectangle(packed)
    layout = _Layout(packed["pooled"], causal=True)
    if len(packed["spread"]) > len(tokens):
        spread, collect, real = packed["spread"], packed["collect"], packed["real"]
        layout = _Layout(packed["pooled"], causal=True, spread=spread, collect=collect, real=real)
    return text.ln_final((_run_compiled if compiled else _run)(text.transformer, tokens, layout))


def _run(transformer: Any, tokens: Tensor, layout: _Layout, step: Any = None) -> Tensor:
    *blocks, last = transformer.resblocks
    step, recompute = step or _step, transformer.grad_checkpointing and torch.is_grad_enabled()
    for block in blocks:
        tokens = step(_block, block, tokens, layout, recompute)
    return step(_last_block, last, tokens, layout, recompute)


def _run_compiled(transformer: Any, tokens: Tensor, layout: _Layout) -> Tensor:
    def step(run: Any, block: Any, tokens: Tensor, *rest: Any) -> Tensor:
        compiling.let_sizes_vary([tokens])
        return _compiled_step()(run, block, tokens, *rest)

    compiling.let_sizes_vary(x for x in layout if isinstance(x, Tensor))
    with compiling.compiled_pass():
        return _run(transformer, tokens, layout, step)


def _step(run: Any, block: Any, tokens: Tensor, layout: _Layout, recompute: bool) -> Tensor:
    if recompute:
        return checkpoint(lambda x: run(block, x, layout), tokens, use_reentrant=False)
    return run(block, tokens, layout)


@functools.cache
def _compiled_step() -> Callable[..., Tensor]:
    return compiling.compile_function(_step, dynamic=False)


def _block(block: Any, tokens: Tensor, layout: _Layout) -> Tensor:
    attention = block.attn
    projected = accumulating.linear(
        block.ln_1(tokens), attention.in_proj_weight, attention.in_proj_bias
    )
    shape = len(layout.pooled), layout.length, 3, attention.num_heads, attention.head_dim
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
    cells = _spread(normed, layout).view(len(layout.pooled), layout.length, width)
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
