"""A worker that notes each piece it begins. The first to begin piece 4 dies in it."""

import os
import signal
import sys
import time
from pathlib import Path

from hvdclip.elastic.job import run_shared
from hvdclip.elastic.pausing import pause


def squares(folder, pieces):
    for piece in pieces:
        with (folder / "begun").open("a") as file:
            file.write(f"{piece} {os.getpid()}\n")
        if piece == 4 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield piece**2


def main(folder):
    def stage(work, name, start, count):
        return work.map(name, count, lambda mine: squares(folder, [start + x for x in mine]))

    def job(work):
        first = work.once("stage", lambda: stage(work, "first", 0, 3))
        second = stage(work, "second", 3, 5)
        while work.group.size < 2:  # Until the joiner is in.
            time.sleep(0.05)
            pause()
        return first + second + stage(work, "third", 8, 5)

    assert run_shared(job) == [x**2 for x in range(13)]
    print("the results are whole", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
