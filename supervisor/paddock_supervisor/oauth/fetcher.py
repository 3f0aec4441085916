"""HTTP for OAuth: every exchange is guarded, and bounded in time and size."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Final, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import httpx
import msgspec
import trio
from msgspec.structs import replace

from paddock_protocol.settings import OAuthOverrides
from paddock_supervisor.oauth.addresses import AddressGuard, parse_url, same_origin
from paddock_supervisor.oauth.failures import OAuthFailure, ProviderRefusal, quote_text, quote_url
from paddock_supervisor.oauth.server_url import ServerUrl
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.transports import web

T = TypeVar("T")

EXCHANGE_SECONDS: Final = 20
REPLY_BYTES: Final = 256 * 1024

_REDIRECTS: Final = 5
_TEMPORARY_ERRORS: Final = frozenset(
    {"server_error", "temporarily_unavailable", "slow_down", "ratelimited", "internal_error"}
)

ClientFactory = Callable[[], httpx.AsyncClient]


class UnreadableReply(OAuthFailure):
    """A reply whose body is not read. `fault` says what is wrong with it."""

    def __init__(self, response: httpx.Response, fault: str) -> None:
        super().__init__(f"the reply from {quote_url(str(response.url))} {fault}")
        self.fault = fault


class HttpReply(NamedTuple):
    url: str
    status: int
    headers: httpx.Headers
    body: bytes

    @property
    def is_outage(self) -> bool:
        return self.status >= 500 or self.status in (408, 429)

    def read(self, shape: type[T], what: str) -> T:
        """Decode the body. No error quotes it, since it may hold a token."""
        try:
            return msgspec.convert(self._decoded(), shape, strict=False)
        except (ValueError, RecursionError) as error:
            problem = error if isinstance(error, msgspec.ValidationError) else "it is not JSON"
            raise OAuthFailure(f"the {what} from {self.url} is malformed: {problem}") from None

    def raise_for_error(self, secrets: Iterable[str] = ()) -> None:
        """Some providers put an error in a 200, so the body counts as much as the status."""
        try:
            body = self.read(_ErrorBody, "error")
        except OAuthFailure:
            body = _ErrorBody()
        if error := body.error:
            description = body.error_description
            words = quote_text(f"{error} ({description})" if description else error, secrets)
            if self.is_outage or error in _TEMPORARY_ERRORS:
                raise OAuthFailure(f"{self.url} answered HTTP {self.status}, {words}")
            raise ProviderRefusal(f"the provider answered {words}", error)
        if not httpx.codes.is_success(self.status):
            raise OAuthFailure(f"{self.url} answered HTTP {self.status}")

    def _decoded(self) -> Any:
        text = self.body.decode("utf-8-sig")
        if "x-www-form-urlencoded" in self.headers.get("Content-Type", "").lower():
            return dict(parse_qsl(text.strip()))
        return msgspec.json.decode(text)


class _ErrorBody(msgspec.Struct):
    error: str | None = None
    error_description: str | None = None


class Fetcher:
    """Makes OAuth's HTTP requests for the revision of a server that `record` holds."""

    def __init__(self, client: httpx.AsyncClient, record: ServerRecord) -> None:
        self.record = record
        self.url = ServerUrl(record)
        self.overrides = record.settings.oauth or OAuthOverrides()
        self.guard = AddressGuard(
            self.url.public, allow_private=self.overrides.allow_private_provider
        )
        self._client = client

    async def ask_server(self, method: str, headers: dict[str, str], **body: Any) -> HttpReply:
        """Send a request to the server's own URL, with its headers. The reply has no body."""
        headers = {**(self.record.material.headers or {}), **headers}
        return await self.request(
            method, self.url.filled, at_server=True, head_only=True, headers=headers, **body
        )

    async def request(
        self,
        method: str,
        url: str,
        *,
        at_server: bool = False,
        head_only: bool = False,
        headers: dict[str, str] | None = None,
        **body: Any,
    ) -> HttpReply:
        """Only the GET of a document follows a redirect to another origin: others hold secrets."""
        target = parse_url(url)
        may_leave_origin = method == "GET" and not head_only
        headers = {"Accept": "application/json", **(headers or {})}
        remedy = None
        try:
            with trio.fail_after(EXCHANGE_SECONDS):
                for _ in range(_REDIRECTS):
                    self.url.check_request(target)
                    await self.guard.approve(target, at_server=at_server)
                    async with self._client.stream(method, target, headers=headers, **body) as got:
                        onward = got.next_request and parse_url(str(got.next_request.url))
                        if not (onward and (may_leave_origin or same_origin(target, onward))):
                            # The body of an error page is of no use.
                            skipped = head_only or (may_leave_origin and got.status_code != 200)
                            content = b"" if skipped else await _read_bounded(got)
                            return HttpReply(quote_url(url), got.status_code, got.headers, content)
                        target = onward
                problem = "it redirects too many times"
        except trio.TooSlowError:
            problem = f"no answer within {EXCHANGE_SECONDS} s"
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            problem, remedy = web.describe_failure(error), web.remedy_for(error)
        named = self.url.written if url == self.url.filled else url
        raise OAuthFailure(f"cannot reach {quote_url(named)}: {problem}", remedy)


class Fetchers:
    """Opens each `Fetcher` of one server, so that all of them can be cut off together."""

    def __init__(self, new_client: ClientFactory) -> None:
        self._new_client = new_client
        self._open: set[trio.CancelScope] = set()
        self._cut_off = False

    @asynccontextmanager
    async def open(self, record: ServerRecord) -> AsyncIterator[Fetcher]:
        """A failure in the block has its secrets redacted, and its remedy names the server."""
        if not self._cut_off:
            with trio.CancelScope() as scope:
                self._open.add(scope)
                try:
                    async with self._new_client() as client:
                        fetcher = Fetcher(client, record)
                        try:
                            yield fetcher
                        except OAuthFailure as failure:
                            failure.cause = fetcher.url.redact(failure.cause)
                            if failure.remedy:
                                failure.remedy = replace(failure.remedy, server=record.spec.name)
                            raise
                finally:
                    self._open.remove(scope)
        if self._cut_off:
            raise OAuthFailure("the Environment has been forked")

    def cut_off(self) -> None:
        self._cut_off = True
        for scope in self._open:
            scope.cancel()


async def _read_bounded(response: httpx.Response) -> bytes:
    if response.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
        raise UnreadableReply(response, "is an event stream")
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        # A small chunk can unpack to any size, before it could be counted.
        raise UnreadableReply(response, "is compressed, though that was not asked for")
    body = bytearray()
    # Leaving the loop would abandon httpx's nested generators; a cancellation unwinds them.
    with trio.CancelScope() as reading:
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > REPLY_BYTES:
                reading.cancel()
    if reading.cancel_called:
        raise UnreadableReply(response, f"is larger than {REPLY_BYTES // 1024} KiB")
    return bytes(body)
