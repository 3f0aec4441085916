"""A server's URL, whose secrets are for that server alone.

OAuth passes the URL to a provider and to a browser, and a server may echo it in its metadata. So
they get `ServerUrl.public`, which ends before the first secret.
"""

from urllib.parse import unquote

import httpx

from paddock_protocol import references
from paddock_supervisor.base.redaction import RedactedStream, Redactor
from paddock_supervisor.oauth.addresses import parse_url, same_origin
from paddock_supervisor.oauth.failures import CUT, OAuthFailure, missing_value
from paddock_supervisor.state.records import ServerRecord


class ServerUrl:
    """`written` has the references to the secrets, and `filled` has their values."""

    def __init__(self, record: ServerRecord) -> None:
        self.written = record.spec.url or ""
        names = references.names_in(self.written)
        values = record.material.env or {}
        if missing := [name for name in names if name not in values]:
            raise missing_value(record.spec.name, missing[0])
        self.filled = record.filled_url()
        self.public = parse_url(_before_references(self.written))
        self._names = names
        self._in_url = Redactor()
        self._in_url.remember(self, (values[name] for name in names))
        self._in_requests = Redactor(self._in_url)
        self._in_requests.remember(self, (record.material.headers or {}).values())

    def as_resource(self, resource: str) -> str:
        """Cut `resource`, which is this URL or a parent of it, before any secret."""
        if self.filled == self.written:
            return resource
        resource, public = resource.partition("?")[0], str(self.public.copy_with(query=None))
        deeper = len(parse_url(resource).path.rstrip("/")) > len(self.public.path.rstrip("/"))
        return public.rstrip("/") if deeper else resource

    def check_request(self, url: httpx.URL) -> None:
        if not same_origin(url, self.public):
            self.check_no_secret_in(str(url), url.host)

    def check_no_secret_in(self, text: str, recipient: str) -> None:
        # A URL that is a parameter of another is encoded twice.
        for reading in (text, unquote(text), unquote(unquote(text))):
            if self._in_url.text(reading) != reading:
                secret = f"{' or '.join(self._names)}, a secret of its URL"
                raise OAuthFailure(f"the server's metadata would give {secret}, to {recipient}")

    def redact(self, message: str) -> str:
        """Remove the secrets of the URL and of the headers, which the server may have echoed."""
        *cut, last = self._in_requests.text(message).split(CUT)
        # A quotation that was cut short may end in the beginning of a secret. A stream that is
        # never finished holds that back.
        pieces = [RedactedStream(self._in_requests).feed(piece) for piece in cut]
        return CUT.join([*pieces, last])


def _before_references(url: str) -> str:
    if not (first := references.REFERENCE.search(url)):
        return url
    head, has_query, _ = url[: first.start()].partition("?")
    return head if has_query else head.rpartition("/")[0]
