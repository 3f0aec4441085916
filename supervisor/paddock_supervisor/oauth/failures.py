"""How an exchange with a provider goes wrong, and how its words get into ours."""

from collections.abc import Iterable
from typing import Final
from urllib.parse import quote, quote_plus

REDACTED: Final = "[redacted]"
CUT: Final = "..."

_QUOTED_CHARACTERS: Final = 300


class OAuthFailure(Exception):
    """An exchange failed. The message says why, and holds no secret."""


class Refused(OAuthFailure):
    """The provider said no, and asking again will not help. `error` is its OAuth error code."""

    def __init__(self, message: str, error: str) -> None:
        super().__init__(message)
        self.error = error


def quoted(text: str, secrets: Iterable[str] = ()) -> str:
    """A peer's words as one short line. The secrets go first, since a cut would split one."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        for spelling in (secret, quote_plus(secret), quote(secret, safe="")):
            text = text.replace(spelling, REDACTED)
    line = "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS])
    return line + CUT if len(text) > _QUOTED_CHARACTERS else line


def shown(url: str) -> str:
    """A URL without its query, which may hold a key."""
    return quoted(url.partition("?")[0])
