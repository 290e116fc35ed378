"""Elastic contrastive training on Horovod.

The names in `__all__` are the public Python interface. Every submodule is private.
"""

from __future__ import annotations

import importlib
from typing import Any

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "ClipLoss": "losses.clip",
    "Cursor": "elastic.cursor",
    "ElasticState": "elastic.state",
    "InfoNCELoss": "losses.infonce",
    "LPLoss": "losses.linear_probe",
    "LPMetrics": "losses.linear_probe",
    "Run": "api",
    "SigLipLoss": "losses.siglip",
    "UserError": "errors",
    "elastic_run": "elastic.recovery",
    "embed": "api",
    "evaluate": "api",
    "get_loss": "losses.registry",
    "init": "elastic.membership",
    "load_head": "inference.head",
    "load_model": "models.inference",
    "mine": "api",
    "probe": "api",
    "register_format": "data.formats.registry",
    "register_loss": "losses.registry",
    "register_modality": "data.modalities.registry",
    "register_task": "evaluation.registry",
    "replay": "api",
    "single_process_group": "distributed.discovery",
    "train": "api",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdclip' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hvdclip.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
