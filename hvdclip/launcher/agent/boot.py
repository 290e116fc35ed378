"""The first thing that runs on a host. It is run as a file, and becomes the agent.

The job's folder and environment come on standard input, so that no shell reads a user's words and
no secret shows in a process list.
"""

from __future__ import annotations

import json
import os
import signal
import sys


def main() -> None:
    with open(0, "rb", buffering=0, closefd=False) as orders:  # The rest is the agent's to read.
        job = json.loads(orders.readline())
    try:
        os.chdir(job["folder"])
    except OSError as error:
        sys.exit(f"cannot enter {job['folder']}: {error.strerror}. Every host needs that folder.")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A scheduler's daemon may have blocked some.
    os.execve(sys.executable, [sys.executable, *job["arguments"]], os.environ | job["env"])


if __name__ == "__main__":
    main()
