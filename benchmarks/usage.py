"""What a subject's processes use. The echo servers are the same for all, and are left out."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.work import MIB

ECHO = [sys.executable, "-S", str(Path(__file__).with_name("echo_server.py"))]


def family(*roots):
    """These `Popen`s' processes, with all their descendants."""
    parents = [psutil.Process(root.pid) for root in roots]
    return [each for parent in parents for each in (parent, *parent.children(recursive=True))]


def memory_mib(*roots):
    return _total(roots, lambda process: process.memory_full_info().pss) / MIB


def private_mib(*roots):
    """Unlike PSS, this does not fall as more processes come to share the interpreter's pages."""
    return _total(roots, lambda process: process.memory_full_info().uss) / MIB


def cpu_seconds(*roots):
    """From each process's own clock: `stat` counts in hundredths of a second, and the figures of
    its threads leave out those that have ended."""

    def seconds(process):
        try:
            return time.clock_gettime(~process.pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.
        except OSError:
            raise psutil.NoSuchProcess(process.pid) from None

    return _total(roots, seconds)


def peak_mib(root):
    """The most that one process has ever had resident."""
    status = Path(f"/proc/{root.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _total(roots, measure):
    total = 0
    for process in family(*roots):
        with suppress(psutil.NoSuchProcess):
            total += 0 if process.cmdline()[1:3] == ECHO[1:] else measure(process)
    return total
