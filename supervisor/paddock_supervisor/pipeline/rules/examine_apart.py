"""A program that examines one call's arguments, where that could take too long for the daemon.

The schema engine holds the interpreter's lock while it works, so a thread would stall the loop all
the same, and could not be stopped. It reads a line of rules and then the arguments, and writes the
findings, or a string that says why there are none.
"""

import resource
import signal
import sys
from typing import Final

import msgspec

from paddock_protocol.rules import Rule
from paddock_supervisor.pipeline.rules.arguments import CannotJudge, Examiner, Findings

_MEMORY_BYTES: Final = 1024**3


def main() -> None:
    signal.alarm(int(sys.argv[1]))  # So it ends even if the daemon is killed meanwhile.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    rules = msgspec.json.decode(sys.stdin.buffer.readline(), type=list[tuple[int, Rule]])
    outcome: Findings | str
    try:
        outcome = Examiner(rules).examine(sys.stdin.buffer.read())
    except CannotJudge as error:
        outcome = str(error)
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
