"""What the fuzz targets share: a registry, ways to cut up an input, and the standard library."""

import itertools
import json
from collections.abc import Callable
from typing import NamedTuple

REFUSED = object()
SEPARATOR = b"\xff"


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: tuple[bytes, ...]


TARGETS: dict[str, Target] = {}


def target(name, *seeds):
    """Register a function that raises if a parser mishandles its input."""

    def register(check):
        TARGETS[name] = Target(check, seeds)
        return check

    return register


def fields(data, count):
    """The input as so many parts."""
    parts = data.split(SEPARATOR, count - 1)
    return parts + [b""] * (count - len(parts))


def texts(data, count):
    return [part.decode(errors="replace") for part in fields(data, count)]


def chunks(whole, sizes):
    """`whole` in pieces, whose sizes the bytes of `sizes` choose."""
    start = 0
    for size in itertools.cycle(sizes or b"\0"):
        if start >= len(whole):
            return
        end = start + 1 + size % 16
        yield whole[start:end]
        start = end


def standard(data, **options):
    """What the standard library reads, or `REFUSED`."""
    try:
        return json.loads(bytes(data).decode(), **options)
    except (ValueError, RecursionError):
        return REFUSED


def same(first, second):
    """Stricter than ==, for which 1 is true, and kinder to NaN."""
    return json.dumps(first) == json.dumps(second)


def without_surrogates(text):
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_shallow(data):
    """Each parser has a depth at which it gives up, and all read the promised 200 levels."""
    return data.count(b"[") + data.count(b"{") <= 200
