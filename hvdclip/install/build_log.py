"""Finds the cause of a failed build among the thousands of lines that it printed."""

from __future__ import annotations

import re

# The most telling first, since every layer above a failed compiler reports an error of its own.
_CAUSES = [
    r"No space left on device|Disk quota exceeded|Killed signal terminated",
    r"\S: (fatal )?error: (?!ld returned)|nvcc fatal|undefined reference to|: cannot find -l",
    r"^CMake Error",
    r"^[\w.]+Error: ",
    r"^(ERROR|error): ",
]


def find_cause(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    for pattern in _CAUSES:
        for number, line in enumerate(lines):
            if re.search(pattern, line):
                # CMake gives the place, and then the reason on the lines below.
                return " ".join(lines[number : number + (3 if line.endswith(":") else 1)])
    return lines[-1] if lines else "it printed nothing"
