"""Applies our changes to Horovod's source. Each file under `patches/` begins with its reason.

They are unified diffs, which `patch -p1` takes too. The source is pinned by its checksum, so they
apply at their exact lines, and a machine needs neither `patch` nor git.
"""

from __future__ import annotations

import re
from pathlib import Path

PATCHES = sorted(Path(__file__).with_name("patches").glob("*.patch"))


def apply_patch(patch: Path, tree: Path) -> None:
    _reason, *files = re.split(r"(?m)^--- a/.*\n\+\+\+ b/(.*)\n", patch.read_text("utf-8"))
    for name, diff in zip(files[::2], files[1::2], strict=True):
        lines = (tree / name).read_text("utf-8").split("\n")
        # The line numbers after the plus sign allow for the hunks before.
        hunks = re.split(r"(?m)^@@ -\S+ \+(\d+).*\n", diff)[1:]
        for number, hunk in zip(hunks[::2], hunks[1::2], strict=True):
            old = [x[1:] for x in hunk.splitlines() if not x.startswith("+")]
            place = slice(int(number) - 1, int(number) - 1 + len(old))
            if lines[place] != old:
                raise ValueError(f"{patch.name} does not fit {name} at line {number}")
            lines[place] = [x[1:] for x in hunk.splitlines() if not x.startswith("-")]
        (tree / name).write_text("\n".join(lines), "utf-8")
