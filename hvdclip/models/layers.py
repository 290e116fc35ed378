"""Finds, locks and checkpoints the layers of a tower whose library has no way to do so."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from torch import nn
from torch.utils.checkpoint import checkpoint

Layer = list[nn.Parameter]


def lock(layers: list[Layer], unlocked: int) -> None:
    """Freeze all but the top `unlocked` of them."""
    for layer in layers[: max(0, len(layers) - unlocked)]:
        for parameter in layer:
            parameter.requires_grad_(False)


def layers_of(encoder: nn.Module, head: Iterable[nn.Parameter]) -> list[Layer]:
    """From the input up: the embeddings, each block, and then all that follows with `head`."""
    if (trunk := getattr(encoder, "timm_model", None)) is not None:
        from timm.models import group_parameters

        groups = group_parameters(trunk, trunk.group_matcher(), return_values=True)
        return [*(groups[depth] for depth in sorted(groups)), *filter(None, [list(head)])]
    blocks = [list(block.parameters()) for block in _blocks(encoder)]
    in_blocks = {id(parameter) for block in blocks for parameter in block}
    stem, top, is_above = Layer(), list(head), False
    for name, parameter in encoder.named_parameters():
        if id(parameter) in in_blocks:
            is_above = True
        else:
            (top if is_above and not _is_at_the_input(name) else stem).append(parameter)
    return [layer for layer in (stem, *blocks, top) if layer]


def _is_at_the_input(name: str) -> bool:
    """CLAP's norm of the spectrogram and MPNet's position bias are declared after the blocks."""
    return "batch_norm" in name or "relative_attention_bias" in name


def freeze_statistics(encoder: nn.Module) -> None:
    """Locked batch norms use their running statistics, even when the rest is training."""
    for module in encoder.modules():
        is_locked = not any(x.requires_grad for x in module.parameters())
        if is_locked and getattr(module, "track_running_stats", False):
            module.register_forward_pre_hook(_evaluate)


def _evaluate(module: nn.Module, _: object) -> None:
    module.eval()


def recompute_in_backward(encoder: nn.Module) -> None:
    if (trunk := getattr(encoder, "timm_model", None)) is not None:
        trunk.set_grad_checkpointing(True)
        return
    for block in _blocks(encoder):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks(child)]


def timm_vit_width(trunk: nn.Module | None) -> int | None:
    """timm's plain vision transformers, and EVA, are one list of blocks on a patch embedding."""
    is_vit = hasattr(trunk, "patch_embed") and hasattr(trunk, "num_prefix_tokens")
    return getattr(trunk, "embed_dim", None) if is_vit else None
