"""What a worker of `hvdclip launch -- python script.py` runs: the script, as one of a job.

Its arguments are those that followed `python`.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import traceback
import types
from collections.abc import Sequence
from pathlib import Path

from hvdclip.elastic import job, stopping
from hvdclip.elastic.lifecycle import Left, was_raised_in_a_call
from hvdclip.elastic.stderr_logging import log_to_stderr
from hvdclip.errors import Interrupted, JobStop


class ScriptFailed(JobStop):
    """The script's own code has failed, as it would again in a replacement."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def main(words: Sequence[str]) -> int:
    with log_to_stderr():
        try:
            job.become_worker(is_one_call=False)
            _run_to_its_end(words)
            return _finish()
        except JobStop as stop:
            return stopping.announce(stop)
        except KeyboardInterrupt:
            return 130


def _run_to_its_end(words: Sequence[str]) -> None:
    """An error from within a call stays a crash, since a new worker may well get past it."""
    try:
        _run_as_main(words)
    except (SystemExit, KeyboardInterrupt) as ending:
        if isinstance(ending.__cause__, Interrupted):  # See `job.as_worker`.
            raise ending.__cause__ from None
        if isinstance(ending, KeyboardInterrupt) or ending.code == Interrupted.exit_code:
            raise
        if was_raised_in_a_call(ending):
            with job.refusing_early_exit():
                raise
        if isinstance(ending.code, int) and ending.code:
            message = f"the script exited with {ending.code}."
            raise ScriptFailed(message, ending.code % 256 or 1) from None
        if ending.code not in (None, 0):
            raise ScriptFailed(f"the script exited: {ending.code}") from None
    except Exception as error:
        if isinstance(error, JobStop) or was_raised_in_a_call(error):
            raise
        raise ScriptFailed(f"the script failed.\n{_traceback_of(error)}") from None


def _run_as_main(words: Sequence[str]) -> None:
    if words[0] == "-m":
        sys.argv = list(words[1:])
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    # Not `runpy.run_path`, which cannot have an absolute `__file__` beside a relative `argv[0]`.
    sys.argv, path = list(words), Path(words[0]).absolute()
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = os.fspath(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


def _traceback_of(error: Exception) -> str:
    """From the script's first frame on."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()


def _finish() -> int:
    """The job has finished only once every member has come to the end of the script."""
    from hvdclip.elastic import recovery

    with contextlib.suppress(Left):  # The launcher has ended the job meanwhile.
        if recovery.meet_at_the_end():
            return stopping.announce_finish()
        print(
            "Rank 0 was lost before the end of the script, so new workers run it again.",
            file=sys.stderr,
        )
    return Interrupted.exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
