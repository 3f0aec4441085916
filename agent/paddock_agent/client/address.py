"""Where a daemon's control API is, and the token that opens it."""

import ipaddress
import os
import re
import ssl
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final
from urllib.parse import urlsplit

import httpx

from paddock_agent import runtime
from paddock_agent.client.errors import (
    UNREACHABLE,
    PaddockError,
    own_error,
    reaching_daemon,
    unreachable,
)
from paddock_protocol.lifecycle import Forked
from paddock_protocol.remedies import Remedy
from paddock_protocol.validation import origin

# The daemon drops a connection that has idled for 5 s. Giving it up sooner avoids that race.
_POOL: Final = httpx.Limits(max_connections=None, keepalive_expiry=2)


@dataclass(frozen=True)
class ControlIdentity:
    environment_id: str
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        # httpx would refuse the header too, but with the token in its message.
        if not re.fullmatch("[ -~]+", self.token):
            raise PaddockError("unauthorized", "cannot use the token: it is not one line of ASCII")


class SocketAddress:
    """`control.sock`. Its directory is read for each request, so a fork by anyone is followed."""

    base_url = "http://paddock"

    def __init__(self, runtime_dir: str | None) -> None:
        self._directory = runtime.find_dir(runtime_dir)
        self.where = f"{self._directory}/{runtime.CONTROL_SOCKET}"

    def transport_options(self) -> dict[str, Any]:
        return {"uds": self.where, "verify": False, "limits": _POOL}

    def identity(self) -> ControlIdentity:
        """Blocks while systemd starts a socket-activated daemon."""
        with reaching_daemon():
            endpoints = runtime.read_endpoints(self._directory)
            token = runtime.read_file(self._directory, runtime.CONTROL_TOKEN)
        return ControlIdentity(endpoints["environmentId"], token)

    def adopt(self, forked: Forked) -> None:
        """The daemon has already rewritten the directory."""

    def unreachable(self, cause: OSError) -> PaddockError:
        return unreachable(runtime.unreachable(self._directory, runtime.CONTROL_SOCKET, cause))


class _GivenAddress:
    """An address at which the client cannot read the daemon's files, so it is given a token."""

    where: str
    _identity: ControlIdentity
    _remedy: str

    def identity(self) -> ControlIdentity:
        return self._identity

    def adopt(self, forked: Forked) -> None:
        self._identity = ControlIdentity(forked.environment_id, forked.control_token)

    def unreachable(self, cause: OSError) -> PaddockError:
        problem = f"cannot reach Paddock at {self.where}: {cause}"
        return own_error(UNREACHABLE, problem, Remedy(self._remedy))


class CommandAddress(_GivenAddress):
    """A command whose standard streams lead to `paddock dial-stdio`."""

    base_url = "http://paddock"
    _remedy = "check_command"

    def __init__(
        self, command: Sequence[str | os.PathLike[str]], identity: ControlIdentity
    ) -> None:
        if isinstance(command, str) or not command:
            raise TypeError("give the command as a list of its words")
        self.argv = [os.fspath(word) for word in command]
        # The arguments are left out of messages, since they may hold a credential of the channel.
        self.where = f"the other end of `{self.argv[0]}`"
        self._identity = identity


class TcpAddress(_GivenAddress):
    """A `--control-listen` address, or a reverse proxy in front of one."""

    _remedy = "check_address"

    def __init__(
        self, url: str, identity: ControlIdentity, ssl_context: ssl.SSLContext | None
    ) -> None:
        self._scheme, self._host, self._port = origin(url)
        if "@" in urlsplit(url).netloc:
            raise ValueError("the URL cannot hold a user name or password; give token")
        self.base_url = self.where = url
        self._identity = identity
        self._ssl_context = ssl_context

    def transport_options(self) -> dict[str, Any]:
        verify = self._scheme == "https" and (self._ssl_context or ssl.create_default_context())
        return {"proxy": self._proxy(), "verify": verify, "limits": _POOL}

    def _proxy(self) -> str | None:
        """httpx's own choice would send loopback to a proxy, and raises on IPv6 in NO_PROXY."""
        if _is_loopback(self._host) or urllib.request.proxy_bypass(f"{self._host}:{self._port}"):
            return None
        proxies = urllib.request.getproxies()
        proxy = proxies.get(self._scheme) or proxies.get("all")
        return f"http://{proxy}" if proxy and "://" not in proxy else proxy


Address = SocketAddress | TcpAddress | CommandAddress


def choose_address(
    runtime_dir: str | os.PathLike[str] | None,
    url: str | None,
    command: Sequence[str | os.PathLike[str]] | None,
    token: str | None,
    environment_id: str,
    ssl_context: ssl.SSLContext | None,
) -> Address:
    if url is None and command is None and token is None:
        return SocketAddress(None if runtime_dir is None else os.fspath(runtime_dir))
    if token is not None and runtime_dir is None:
        identity = ControlIdentity(environment_id, token.strip())
        if url is not None and command is None:
            return TcpAddress(url, identity, ssl_context)
        if command is not None and url is None:
            return CommandAddress(command, identity)
    raise TypeError("give either runtime_dir, or a token with one of url and command")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
