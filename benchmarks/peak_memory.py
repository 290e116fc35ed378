"""The peak resident memory of a stretch of code, on Linux."""

import re
from pathlib import Path


class PeakMemory:
    """Counts from its creation."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        self._start = _megabytes("VmRSS")

    def megabytes(self):
        return _megabytes("VmHWM") - self._start


def _megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6
