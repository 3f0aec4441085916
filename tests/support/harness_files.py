"""What the tests of harness files share."""

import msgspec

URL = "https://example.com/mcp"


def body(candidate):
    return msgspec.to_builtins(candidate.definition)


def is_subsequence(short, long):
    rest = iter(long)
    return all(character in rest for character in short)
