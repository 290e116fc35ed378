"""The launcher's one process on each host, from which that host's workers fork.

It reads orders on standard input and reports on standard output, both as lines of JSON, so any
backend that can start a process and carry its streams can run a job.
"""

# Begins each report. A login script may write to the same stream.
MARK = b"\x1ehvdclip "
