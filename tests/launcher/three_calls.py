"""A script of three toy calls and an export by rank 0: `three_calls.py FOLDER VARIATION`.

Each worker notes in FOLDER/notes what it does.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch

import hvdclip
from hvdclip.distributed.discovery import current_group
from hvdclip.elastic import environment, job
from hvdclip.elastic.position import position
from hvdclip.elastic.state import PickleFreeState

FOLDER, VARIATION = Path(sys.argv[1]), sys.argv[2]


def note(what, *details):
    with (FOLDER / "notes").open("a") as file:
        file.write(json.dumps([what, os.getpid(), *details]) + "\n")


def die_once(name, rank):
    if hvd.rank() == rank and not (FOLDER / name).exists():
        (FOLDER / name).touch()
        time.sleep(1)  # Until the others have got as far as they can, and a heartbeat has gone.
        os.kill(os.getpid(), signal.SIGKILL)


def add_up(state, number):
    note("runs", number, position.progress)
    while state.cursor.step < 4:
        share = torch.arange(12)[hvd.rank() :: hvd.size()].sum() * number
        state.total += int(current_group().reduce(share, "sum"))
        state.cursor.advance()
        state.commit()
    if VARIATION == "kills" and number == 1 and hvd.rank() > 0:
        # As if the last collective had ended for rank 0 only.
        die_once("killed at the end of a call", rank=2)
        current_group().reduce(torch.ones(1), "cut short")
    if VARIATION == "kills" and number == 2:
        while hvd.size() < 3:
            time.sleep(0.05)
            state.commit()
    if VARIATION == "exits in a call" and number == 2:
        sys.exit(0)
    if VARIATION == "mistake" and number == 2 and hvd.rank() == 0:
        raise hvdclip.UserError("a planned mistake")
    return {"total": state.total}


def call(number, kind="addition"):
    with job.as_worker(kind):
        note("sets up", number, environment.job_has_begun())
        job.join()
        model = torch.nn.Linear(1, 1)
        hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
        return job.run_call(PickleFreeState(total=0), lambda state: add_up(state, number))


@hvdclip.elastic_run
def own_loop(state):
    result = add_up(state, 1)
    die_once("killed in the loop", rank=1)
    return result


def export(results):
    if VARIATION == "export raises":
        time.sleep(1)
        raise OSError("a planned failure")
    if VARIATION == "export hangs":
        note("exports")
        time.sleep(600)
    if VARIATION == "export is killed":
        die_once("killed in the export", rank=0)
    content = {"results": results, "argv": sys.argv, "path": sys.path[0], "file": __file__}
    (FOLDER / "export.json").write_text(json.dumps(content))


if __name__ == "__main__":
    if VARIATION == "own loop":
        hvdclip.init()
        results = [own_loop(hvdclip.ElasticState(total=0)), call(2), call(3)]
    else:
        results = [call(1)]
        if VARIATION == "kills" and not (FOLDER / "waited").exists():
            (FOLDER / "waited").touch()
            time.sleep(2)  # Horovod breaks while this worker is between two calls.
        if VARIATION == "export is killed":
            die_once("killed between calls", rank=0)
        if VARIATION == "unlike calls" and hvd.rank() == 0:
            call(2, "subtraction")
        results += [call(2), call(3)]
    note("results", results)
    if hvd.rank() == 0:
        export(results)
    if VARIATION == "own loop":
        hvd.shutdown()
    sys.exit(0)
