"""The errors of an exchange with a provider, and safe ways to quote a peer in them."""

from collections.abc import Iterable
from typing import Final

from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.redaction import without

CUT: Final = "..."

_QUOTED_CHARACTERS: Final = 300


class OAuthFailure(Exception):
    """An exchange failed. `cause` says why, and holds no secret."""

    def __init__(self, cause: str, remedy: Remedy | None = None) -> None:
        super().__init__()
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return self.cause


class ProviderRefusal(OAuthFailure):
    """The provider said no, and asking again will not help. `error` is its OAuth error code."""

    def __init__(self, cause: str, error: str) -> None:
        super().__init__(cause)
        self.error = error


def override_remedy(setting: str) -> Remedy:
    """`setting` is a member of `settings.oauth`, as KEY=VALUE."""
    return Remedy("override_oauth", values=(setting,))


def missing_value(server: str, name: str) -> OAuthFailure:
    return OAuthFailure(f"{name} has no value", Remedy("supply_credentials", server))


def quote_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Make a peer's text one short line. Redact first, since a cut could split a secret."""
    text = without(text, filter(None, secrets))
    line = "".join(c if c.isprintable() else " " for c in text[:_QUOTED_CHARACTERS])
    return line + CUT if len(text) > _QUOTED_CHARACTERS else line


def quote_url(url: str) -> str:
    """Quote a URL without its query, which may hold a key."""
    return quote_text(url.partition("?")[0])
