"""In a worker, arms the faults that the test has planned."""

import functools
import gc
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from tests.faults import actions

states = []


def locate(target):
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, importlib.import_module(module)), name


def before(target, action):
    owner, name = locate(target)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args, **kwargs):
        action([*args, *kwargs.values()])
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)


def arm(folder, index, fault):
    from hvdclip.elastic.environment import announced_rank

    chances = []

    def fire(arguments):
        words = [x for x in arguments if isinstance(x, str)]
        if (
            not all(x in words for x in fault["argument"])
            or fault["rank"] not in (None, announced_rank())
            or (states[-1].attempted if states else 0) < fault["step"]
            or (fault["after"] is not None and not (folder / f"fired.{fault['after']}").exists())
        ):
            return
        chances.append(None)
        if len(chances) < fault["call"]:
            return
        try:
            (folder / f"fired.{index}").open("x").close()
        except FileExistsError:
            return
        act(fault["action"], arguments)

    before(fault["target"], fire)


def act(action, arguments):
    if action == "raise":
        raise ZeroDivisionError("a planned fault")
    if not isinstance(action, str):
        time.sleep(action)
    elif action.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, action))
    elif action.isidentifier():
        getattr(actions, action)(arguments)
    else:
        while not Path(action).exists():
            time.sleep(0.02)


def set_pace(plan):
    def wait(arguments):
        state, group = states[-1], arguments[1]
        short = group.size < plan["full_size"] and state.attempted < plan["full_until"]
        # horovodrun tells only rank 0 of a new host, and the others wait for rank 0 anyway.
        short = short and (group.rank == 0 or "HVDCLIP_JOB" in os.environ)
        deadline = time.monotonic() + (15 if short else plan["step_seconds"])
        while time.monotonic() < deadline and not (short and has_news()):
            time.sleep(0.01)

    def has_news():
        from hvdclip.elastic.lifecycle import Request, lifecycle

        return any(map(lifecycle.is_asked_to, Request))

    before("hvdclip.training.trainer:Trainer._commit", wait)


def arm_all():
    if sys.orig_argv[2] == "hvdclip.launcher.agent":  # Its forks take on a worker's arguments.
        return before("hvdclip.launcher.agent.worker:run_module", lambda _: arm_all())
    if "TEST_SIMULATED_CUDA" in os.environ and sys.orig_argv[2] != "horovod.runner.launch":
        importlib.import_module("tests.gpu.simulation").start()
    if "TEST_FAULTS" not in os.environ or not sys.orig_argv[2].startswith("hvdclip"):
        return
    gc.set_threshold(500_000)
    folder = Path(os.environ["TEST_FAULTS"])
    plan = json.loads((folder / "plan.json").read_text())
    if (
        sys.orig_argv[3] in ("train", "replay", "probe")
        or sys.orig_argv[2] == "hvdclip.launcher.script"
    ):
        before("hvdclip.training.state:TrainState.__init__", lambda args: states.append(args[0]))
        set_pace(plan)
    if any(x["action"] in ("lose_the_storage", "load_slowly") for x in plan["faults"]):
        before("hvdclip.data.loader:_Load.__call__", actions.affect_the_loader)
    for target in plan["without"]:
        setattr(*locate(target), lambda *_: 0)
    for index, fault in enumerate(plan["faults"]):
        arm(folder, index, fault)
