"""Checks a GPU machine in parts, goes on past a failure, and prints one table.

`run.sh` starts it before anything is installed, so it uses the standard library alone.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
CORES = len(os.sched_getaffinity(0))
# A part gets under 9 minutes on 16 cores, and longer on fewer.
PART_SECONDS = 520 * min(max(16 / CORES, 1), 4)


@dataclass
class Row:
    part: str
    check: str
    result: str
    """passed, skipped or FAILED."""
    detail: str = ""


class Part:
    """Runs commands in the check's environment, with one log and one time limit."""

    def __init__(self, name, options):
        self.name, self.options, self.rows = name, options, []
        self.python = options.work / "venv/bin/python"
        self.log = options.output / f"{name}.log"
        self.log.write_text("")
        self._deadline = time.monotonic() + options.limit

    def run(self, *words):
        """The exit code, or None if the time ran out, and the output."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                list(map(str, words)),
                cwd=ROOT,
                env=environment(self.options),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                code = process.wait(max(0, self._deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                code = None
            finally:
                end(process)
            output.seek(0)
            text = output.read()
        with self.log.open("a") as log:
            log.write(f"$ {' '.join(map(str, words))}\n{text}\n")
        return code, text

    def check(self, name, *words):
        code, text = self.run(*words)
        self.add(name, "passed" if code == 0 else "FAILED", last_words(code, text))
        return code == 0

    def add(self, check, result, detail):
        self.rows.append(Row(self.name, check, result, detail))


def end(process):
    """Ctrl-C first, on which pytest ends the jobs that it has started."""
    if process.poll() is None:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def last_words(code, text):
    lines = [x for x in text.splitlines() if x.strip()] or [""]
    own = [x for x in lines if x.startswith("hvdclip: ")]
    return "ran out of time" if code is None else (own or lines)[-1]


def environment(options):
    # Beside the Python that has torch there may be a cmake from pip.
    path = [options.work / "venv/bin", os.environ["PATH"], Path(sys.executable).parent]
    env = os.environ | {"TEST_DEVICE": options.device, "PATH": os.pathsep.join(map(str, path))}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env.pop("CI", None)  # A test whose library is missing is skipped, and the table says so.
    if options.wheels:
        env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": options.wheels.resolve().as_uri()}
    return env


def install(part):
    torch, python = f"torch=={importlib.metadata.version('torch')}", part.python
    part.run("launch/overlay.sh", sys.executable, part.options.work / "venv")
    pip = [python, "-m", "pip", "install", "-q", torch, "-r", "tests/gpu/requirements.txt"]
    code, text = part.run(*pip) if python.exists() else (1, part.log.read_text())
    if code != 0:
        return part.add("packages", "FAILED", last_words(code, text))
    part.add("packages", "passed", f"Python {sys.version.split()[0]}, {torch}")
    nccl = "--nccl" if part.options.device == "cuda" else "--no-nccl"
    if part.check("Horovod", python, "-m", "hvdclip", "install-horovod", "--no-mpi", nccl):
        (part.options.work / "installed").touch()
        part.check("doctor", python, "-m", "hvdclip", "doctor")


def tests(file, processes=1):
    """A row for each test of the file, which several `processes` may share out."""

    def run_shard(part, names):
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            flags = ["--junitxml", report, "-o", "junit_family=xunit1", "--basetemp", f"{folder}/t"]
            code, text = part.run(
                part.python, "-m", "pytest", "-p", "no:cacheprovider", *flags, *names
            )
            cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        for case in (x for x in cases if x.get("name")):
            part.add(case.get("name").removeprefix("test_").replace("_", " "), *outcome_of(case))
        if code not in (0, 1) or not cases:
            part.add(file, "FAILED", last_words(code, text))

    def run_tests(part):
        shards = [[f"tests/gpu/{file}"]]
        if processes > 1:
            _, listed = part.run(part.python, "-m", "pytest", "--collect-only", "-q", *shards[0])
            names = [x for x in listed.splitlines() if "::" in x]
            shards = [names[x::processes] for x in range(min(processes, len(names)))] or shards
        with ThreadPoolExecutor(len(shards)) as pool:
            list(pool.map(run_shard, [part] * len(shards), shards))

    return run_tests


def outcome_of(case):
    for tag, result in (("failure", "FAILED"), ("error", "FAILED"), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            return result, found.get("message", "").strip().partition("\n")[0]
    return "passed", "; ".join(x.get("value") for x in case.iter("property"))


def benchmark(*commands):
    """A row for each figure that these command lines of benchmarks/ print."""

    def run_benchmark(part):
        for command in commands:
            words = f"benchmarks/{command} --device {part.options.device}".split()
            code, text = part.run(part.python, *words)
            for line in (x for x in text.splitlines() if re.search(r", batch \d+, .*: ", x)):
                name, _, figure = line.partition(": ")
                part.add(name, "passed", figure)
            if code != 0:
                part.add(command, "FAILED", last_words(code, text))

    return run_benchmark


PARTS = {
    "install": install,
    "losses": tests("test_losses.py"),
    "commands": tests("test_commands.py", processes=max(1, CORES // 4)),
    "loading": tests("test_loading.py"),
    "memory": tests("test_memory.py"),
    "speed": benchmark(
        "gpu.py step", "gpu.py loss --batch 16384", "gpu.py run", "prefetch_memory.py"
    ),
    "compiling": tests("test_compiled.py"),
    "compiled": benchmark("gpu.py step --compiled", "gpu.py loss --compiled"),
    "shards": benchmark("gpu.py run --compiled"),
    # Last, since it kills workers in mid-kernel. One test at a time, since they all share the GPUs.
    "faults": tests("test_faults.py"),
}


def table(rows):
    cells = [list(Row.__annotations__), *(list(asdict(row).values()) for row in rows)]
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    lines = ("  ".join([*map(str.ljust, line, widths), line[3][:200]]) for line in cells)
    return "\n".join(line.rstrip() for line in lines)


def read_options():
    parser = argparse.ArgumentParser("tests/gpu/run.sh", description=__doc__.splitlines()[0])
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="install from here, offline")
    parser.add_argument("--output", type=Path, metavar="DIR", help="for the table and the logs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--part", nargs="+", action="extend", choices=PARTS, help="only these")
    parser.add_argument(
        "--limit", type=float, default=PART_SECONDS, metavar="SECONDS", help="for each part"
    )
    options = parser.parse_args()
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"{options.wheels} is no folder. tests/gpu/pack.py makes one.")
    sees_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if options.device == "cuda" and subprocess.run(sees_gpu).returncode:
        parser.error("torch sees no GPU here. Pass --device cpu to rehearse without one.")
    base = f"{sys.prefix} {sys.version} {importlib.metadata.version('torch')}"
    options.work = ROOT / f"work/gpu-check/{options.device}-{zlib.crc32(base.encode()):08x}"
    options.output = (options.output or options.work / "output").resolve()
    for folder in (options.work, options.output):
        folder.mkdir(parents=True, exist_ok=True)
    return options


def main():
    options, rows, seconds = read_options(), [], {}
    wanted = {*(options.part or PARTS)}
    wanted |= set() if (options.work / "installed").exists() else {"install"}
    for name in (x for x in PARTS if x in wanted):
        part, start = Part(name, options), time.monotonic()
        print(f"{name}: running; log: {part.log}", file=sys.stderr, flush=True)
        try:
            PARTS[name](part)
        except (OSError, ElementTree.ParseError) as error:
            part.add(name, "FAILED", str(error))
        rows, seconds[name] = rows + part.rows, round(time.monotonic() - start)
        # After each part, in case the machine goes away.
        results = {"device": options.device, "seconds": seconds, "rows": list(map(asdict, rows))}
        (options.output / "results.json").write_text(json.dumps(results, indent=2))
        (options.output / "table.txt").write_text(table(rows) + "\n")
    counts = [sum(x.result == result for x in rows) for result in ("passed", "FAILED", "skipped")]
    print(table(rows))
    print("Seconds:", ", ".join(f"{name} {spent}" for name, spent in seconds.items()))
    print("{} passed, {} failed, {} skipped".format(*counts))
    return 1 if counts[1] else 0


if __name__ == "__main__":
    sys.exit(main())
