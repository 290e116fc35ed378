"""Which hosts a job may use now."""

from __future__ import annotations

import logging
import re
import subprocess
import threading
from collections.abc import Callable, Iterable

from hvdclip.config.launcher import HostsConfig
from hvdclip.errors import UserError
from hvdclip.textfiles import read_text

log = logging.getLogger(__name__)

# HOST, HOST:SLOTS, MPI's `HOST slots=N`, or a spreadsheet's two columns. No name opens with a dash,
# which ssh would take for an option.
_LINE = re.compile(
    r"""["']?(\w[\w.@-]*)["']?(?:(?:\s*[:,;]\s*|\s+(?:slots\s*=\s*)?)["']?(\d+)["']?)?"""
    r"(?:\s+max[_-]slots=\d+)?[\s,;]*",
    re.ASCII | re.IGNORECASE,
)
_MOST_SLOTS = 1024
_SCRIPT_SECONDS = 60


def parse_hosts(lines: Iterable[str], default_slots: int, origin: str) -> dict[str, int]:
    """Slots by host, in order. A host that is listed twice has the slots of both lines."""
    hosts: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if not (text := line.partition("#")[0].replace("\xa0", " ").strip(" \t,;")):
            continue
        match = _LINE.fullmatch(text)
        if match is None or int(match[2] or 0) > _MOST_SLOTS:
            raise UserError(
                f"{origin}, entry {number}: {text[:80]!r} is not a host. Write HOST or HOST:SLOTS, "
                f"with at most {_MOST_SLOTS} slots, and begin comments with #."
            )
        hosts[match[1]] = hosts.get(match[1], 0) + int(match[2] or default_slots)
    return hosts


def listed_hosts(config: HostsConfig) -> dict[str, int]:
    slots = config.slots or 1
    if config.hostfile:
        lines = read_text(config.hostfile, "the host file").split("\n")
        return parse_hosts(lines, slots, config.hostfile)
    if script := config.host_discovery_script:
        return parse_hosts(_output_of(script).splitlines(), slots, f"{script}'s output")
    return parse_hosts((config.hosts or "").split(","), slots, "-H")


class Discovery:
    """`hosts` follows what `look` finds `every` so many seconds, and outlasts its failures."""

    def __init__(self, look: Callable[[], dict[str, int]], every: float | None) -> None:
        self._look, self.hosts = look, look()
        self._stopped = threading.Event()
        if every is not None:
            threading.Thread(target=self._follow, args=[every], daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _follow(self, every: float) -> None:
        complaint, previous = None, self.hosts
        while not self._stopped.wait(every):
            try:
                found, complaint = self._look(), None
            except UserError as error:
                if str(error) != complaint:
                    log.warning("keeping the last list of hosts: %s", complaint := str(error))
                continue
            # A file that is caught while being rewritten must not drain the job.
            if found == previous or all(found.get(x, 0) >= n for x, n in self.hosts.items()):
                self.hosts = found
            previous = found


def _output_of(script: str) -> str:
    try:
        # A command line, as for horovodrun. Its own session keeps Ctrl-C from it.
        result = subprocess.run(
            script,
            shell=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCRIPT_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{script} took over {_SCRIPT_SECONDS} s. Make it return.") from None
    if result.returncode != 0:
        said = result.stderr.decode(errors="replace").strip()[-300:]
        raise UserError(f"{script} failed with exit code {result.returncode} ({said}). Mend it.")
    return result.stdout.decode("utf-8-sig", errors="replace")
