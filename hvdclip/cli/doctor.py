"""Show what is installed, and test collective operations on every GPU or on two CPU workers.

Example:
  hvdclip doctor
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.cli.arguments import parse
from hvdclip.config.launcher import DoctorConfig


def main(words: Sequence[str]) -> int:
    config = parse("doctor", __doc__, DoctorConfig, words)
    from hvdclip.launcher import doctor

    for subject, finding in doctor.findings():
        print(f"{subject:<17}{finding}", flush=True)
    if config.collective:
        doctor.run_collective()
    return 0
