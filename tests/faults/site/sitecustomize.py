"""Python imports this at the start of every process of a test's job."""

import os
import sys

COMMANDS = ("train", "replay", "eval", "probe", "embed", "mine", "predict", "doctor")
WORKERS = [["-m", "hvdclip", command] for command in COMMANDS]
HEAVY = [["-m", "horovod.runner.launch"], ["-m", "hvdclip.launcher.collective_check"]]
HEAVY += [["-m", "hvdclip.launcher.script"], ["-m", "tests.launcher.three_calls"]]
HEAVY += [["-m", "tests.losses.worker"], ["-m", "tests.gpu.callee"]]
HEAVY += [["-m", "tests.elastic.own_loop"], ["-m", "tests.elastic.stock_loop"]]
HEAVY += [["-m", "tests.elastic.private_names"], ["-m", "hvdclip.launcher.agent"]]
HEAVY += [["-m", "tests.elastic.relay"], ["-m", "tests.api.two_runs"], ["-m", "example"]]
HEAVY += [["-m", "tests.evaluation.sharer"], ["-m", "tests.bitwise.kinds"]]

if sys.orig_argv[1:4] in WORKERS or sys.orig_argv[1:3] in HEAVY:
    from tests.faults import arming, forks

    if address := os.environ.get(forks.VARIABLE):
        forks.stand_in(address)
    arming.arm_all()
