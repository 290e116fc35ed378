"""Finds Horovod, which a lone process neither needs nor imports."""

from __future__ import annotations

import sys
from types import ModuleType

from hvdclip.errors import UserError


def horovod_is_running() -> bool:
    hvd = sys.modules.get("horovod.torch")
    return hvd is not None and hasattr(hvd, "is_initialized") and hvd.is_initialized()


def import_horovod() -> ModuleType:
    try:
        import horovod.torch as hvd
    except Exception as error:  # Horovod has its own error for a build against another torch.
        raise UserError(
            f"Horovod does not load ({error}). Run `hvdclip install-horovod`."
        ) from None
    if not hasattr(hvd, "init"):
        raise UserError("Horovod was built without torch. Run `hvdclip install-horovod`.")
    return hvd
