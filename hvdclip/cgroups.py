"""The cores and memory that this process may use, which in a container or a Slurm job are fewer
than the machine has. Both versions of cgroups are read, and a limit on any ancestor counts."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
# The limit, the use, and the prefix of the statistics that include descendants.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def usable_cores() -> int:
    """At least 1. A quota is rounded up, since a part of a core still needs a thread."""
    cores = len(os.sched_getaffinity(0))
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                quota, period = (int(x) for name in names for x in _words(folder / name))
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    """Bytes that can still be allocated. The page cache gives way, so it counts as available."""
    available = psutil.virtual_memory().available
    for folder in _folders("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, use = (int((folder / x).read_text()) for x in (limit_file, use_file))
                available = min(available, max(0, limit - use + _page_cache(folder, prefix)))
    return available


def _page_cache(folder: Path, prefix: str) -> int:
    words = _words(folder / "memory.stat")
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(statistics.get(prefix + x, 0)) for x in ("active_file", "inactive_file"))


def _folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and all its visible ancestors."""
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for root, mount_point in _mounts(controller if controllers else None):
            # A container may have only its own part of the tree mounted.
            if PurePosixPath(path).is_relative_to(root) and ".." not in path.split("/"):
                own = PurePosixPath(path).relative_to(root)
                yield from (Path(mount_point, x) for x in (own, *own.parents))


def _mounts(controller: str | None) -> Iterator[tuple[str, str]]:
    """The root and the mount point of each tree of a version 1 controller, or else of version 2."""
    for line in _lines(_PROCESS / "mountinfo"):
        place, _, filesystem = (x.split(" ") for x in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            yield place[3], place[4]


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
