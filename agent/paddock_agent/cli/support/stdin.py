"""Standard input, a line at a time."""

import sys


def read_line() -> str | None:
    """The next line, or None at the end.

    Nothing is read ahead: in a piped `paddock shell`, the rest is the next command's.
    """
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stream:
        line = stream.readline()
    return line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n") if line else None
