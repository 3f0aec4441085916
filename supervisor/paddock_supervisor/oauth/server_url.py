"""A server's URL, which may have secrets filled into it. They are for that server alone.

OAuth hands a server's URL to its provider and to a browser, and a server may echo it in its
metadata. So all but the requests to the server itself get the part before the first secret.
"""

from typing import Final
from urllib.parse import quote, quote_plus, unquote

import httpx

from paddock_protocol import references
from paddock_supervisor.oauth.addresses import parse_url, same_origin
from paddock_supervisor.oauth.failures import CUT, REDACTED, OAuthFailure
from paddock_supervisor.state.records import ServerRecord

# A shorter value would be found by chance. Its place in the URL is still left out.
_SHORTEST_SOUGHT: Final = 8


class ServerUrl:
    """`written` has the references, `filled` their values, and `public` stops short of them."""

    def __init__(self, record: ServerRecord) -> None:
        self.written = record.spec.url or ""
        names = references.names_in(self.written)
        values = record.material.env or {}
        if missing := [name for name in names if name not in values]:
            raise lacks_value(record, missing[0])
        self.filled = record.filled_url()
        self.public = parse_url(_before_references(self.written))
        self._secrets = {
            name: values[name] for name in names if len(values[name]) >= _SHORTEST_SOUGHT
        }

    def as_resource(self, resource: str) -> str:
        """`resource`, which is this URL or a parent of it, as a provider may hear it."""
        if self.filled == self.written:
            return resource
        resource, public = resource.partition("?")[0], str(self.public.copy_with(query=None))
        deeper = len(parse_url(resource).path.rstrip("/")) > len(self.public.path.rstrip("/"))
        return public.rstrip("/") if deeper else resource

    def check_request(self, url: httpx.URL) -> None:
        if not same_origin(url, self.public):
            self.check_told(str(url), url.host)

    def check_told(self, text: str, listener: str) -> None:
        # A URL that is a parameter of another is encoded twice.
        readings = (text, unquote(text), unquote(unquote(text)))
        for name, value in self._secrets.items():
            if any(value in reading for reading in readings):
                raise OAuthFailure(
                    f"the server's metadata would give {name}, a secret of its URL, to {listener}"
                )

    def hidden(self, message: str) -> str:
        spellings = [
            spelling
            for value in self._secrets.values()
            for spelling in (value, quote(value), quote(value, safe=""), quote_plus(value))
        ]
        for spelling in sorted(spellings, key=len, reverse=True):
            message = message.replace(spelling, REDACTED)
        *cut, last = message.split(CUT)
        return CUT.join([*(_without_stub(piece, spellings) for piece in cut), last])


def lacks_value(record: ServerRecord, name: str) -> OAuthFailure:
    return OAuthFailure(f"{name} has no value; give it with `paddock rotate {record.spec.name}`")


def _before_references(url: str) -> str:
    if not (first := references.REFERENCE.search(url)):
        return url
    head, has_query, _ = url[: first.start()].partition("?")
    return head if has_query else head.rpartition("/")[0]


def _without_stub(piece: str, secrets: list[str]) -> str:
    """A quotation that was cut short may end in the beginning of a secret."""
    for start in range(len(piece) - 1):
        if any(secret.startswith(piece[start:]) for secret in secrets):
            return piece[:start] + REDACTED
    return piece
