"""The hidden folder in which an export is written and checked before it gets its name.

`atomic_path` alone would leave a killed export's gigabytes behind. A stage has a lock, by which
the next export tells that it may be cleared.
"""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".hvdclip-export-"
_LOCK = ".lock"
# Some shared file systems keep locks to one host, and some have none. No export takes this long.
_ABANDONED_SECONDS = 24 * 3600


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """An empty folder beside `output`, for the caller to rename. Clears those of killed exports."""
    output.parent.mkdir(parents=True, exist_ok=True)
    for other in output.parent.glob(_PREFIX + "[0-9a-f]" * 32):
        if _is_abandoned(other):
            shutil.rmtree(other, ignore_errors=True)
    stage = output.with_name(_PREFIX + uuid.uuid4().hex)
    stage.mkdir()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, stage, ignore_errors=True)
        lock = cleanup.enter_context((stage / _LOCK).open("wb", buffering=0))
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(socket.gethostname().encode())
        (folder := stage / "export").mkdir()
        yield folder


def _is_abandoned(stage: Path) -> bool:
    """Its lock names its host once it is held, and ends with its process."""
    is_old = False
    try:
        is_old = time.time() - stage.stat().st_mtime > _ABANDONED_SECONDS
        with (stage / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return is_old or lock.read() == socket.gethostname().encode()
    except BlockingIOError:
        return False
    except OSError:
        return is_old
