"""How the clients send a request with httpx: to a URL, or through a command."""

import contextlib
import ipaddress
import ssl
import urllib.request
from collections.abc import AsyncIterator, Iterator
from typing import Any, Final

import httpx

from paddock_agent.client.address import Address, CommandAddress, TcpAddress
from paddock_agent.client.tunnel import AsyncCommandTransport, CommandFailed, CommandTransport
from paddock_agent.client.wire import ApiRequest, ReplyHead, lost_reply

# The daemon drops a connection that has idled for 5 s. Giving it up sooner avoids that race.
_POOL: Final = httpx.Limits(max_connections=None, keepalive_expiry=2)


class HttpxSender:
    def __init__(self, address: TcpAddress | CommandAddress, timeout: float | None) -> None:
        self._address = address
        transport = (
            CommandTransport(address.argv)
            if isinstance(address, CommandAddress)
            else httpx.HTTPTransport(**transport_options(address))
        )
        self._http = httpx.Client(transport=transport, **_client_options(address, timeout))

    @contextlib.contextmanager
    def send(self, request: ApiRequest) -> Iterator[tuple[ReplyHead, Iterator[bytes]]]:
        """Gives the head of the reply, and the pieces of its body as they arrive."""
        with _transport_errors(self._address):
            response = self._http.send(_build(self._http, request), stream=True)

        def body() -> Iterator[bytes]:
            with _transport_errors(self._address):
                yield from response.iter_bytes()

        with contextlib.closing(response):
            yield _head_of(response), body()

    def close(self) -> None:
        self._http.close()


class AsyncHttpxSender:
    def __init__(self, address: TcpAddress | CommandAddress, timeout: float | None) -> None:
        self._address = address
        transport = (
            AsyncCommandTransport(address.argv)
            if isinstance(address, CommandAddress)
            else httpx.AsyncHTTPTransport(**transport_options(address))
        )
        self._http = httpx.AsyncClient(transport=transport, **_client_options(address, timeout))

    @contextlib.asynccontextmanager
    async def send(
        self, request: ApiRequest
    ) -> AsyncIterator[tuple[ReplyHead, AsyncIterator[bytes]]]:
        """Gives the head of the reply, and the pieces of its body as they arrive."""
        with _transport_errors(self._address):
            response = await self._http.send(_build(self._http, request), stream=True)

        async def body() -> AsyncIterator[bytes]:
            with _transport_errors(self._address):
                async for chunk in response.aiter_bytes():
                    yield chunk

        try:
            yield _head_of(response), body()
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()


def transport_options(address: TcpAddress) -> dict[str, Any]:
    verify = address.scheme == "https" and (address.ssl_context or ssl.create_default_context())
    return {"proxy": _proxy_for(address), "verify": verify, "limits": _POOL}


def _proxy_for(address: TcpAddress) -> str | None:
    """httpx's own choice would send loopback to a proxy, and raises on IPv6 in NO_PROXY."""
    if _is_loopback(address.host) or urllib.request.proxy_bypass(f"{address.host}:{address.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _client_options(address: Address, timeout: float | None) -> dict[str, Any]:
    base_url = address.where if isinstance(address, TcpAddress) else "http://paddock"
    return {"base_url": base_url, "timeout": timeout, "trust_env": False}


def _build(http: httpx.Client | httpx.AsyncClient, request: ApiRequest) -> httpx.Request:
    return http.build_request(
        request.method,
        request.target,
        headers=request.headers,
        content=request.body,
        timeout=httpx.Timeout(http.timeout.connect, read=None) if request.is_slow else http.timeout,
    )


def _head_of(response: httpx.Response) -> ReplyHead:
    return ReplyHead(response.status_code, response.headers.get("X-Request-Id"))


@contextlib.contextmanager
def _transport_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise address.unreachable(_os_error(error)) from error
    except httpx.RequestError as error:
        timed_out = isinstance(error, httpx.TimeoutException)
        said = str(error) if isinstance(error.__cause__, CommandFailed) else None
        raise lost_reply(address, timed_out=timed_out, command_error=said) from error


def _os_error(error: BaseException) -> OSError:
    """The system's own error, which httpx and httpcore each wrap."""
    while not isinstance(error, OSError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error if isinstance(error, OSError) else OSError(str(error) or "timed out")
