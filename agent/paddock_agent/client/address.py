"""Where a daemon's control API is, and the token that opens it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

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

if TYPE_CHECKING:
    import ssl


@dataclass(frozen=True)
class ControlIdentity:
    environment_id: str
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        # The token goes into a header, and an error about that header would repeat it.
        if not re.fullmatch("[ -~]+", self.token):
            raise PaddockError("unauthorized", "cannot use the token: it is not one line of ASCII")


class SocketAddress:
    """`control.sock`. Its directory is read for each request, so a fork by anyone is followed."""

    def __init__(self, runtime_dir: str | None) -> None:
        self._directory = runtime.find_dir(runtime_dir)
        self.where = f"{self._directory}/{runtime.CONTROL_SOCKET}"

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
        self, url: str, identity: ControlIdentity, ssl_context: "ssl.SSLContext | None"
    ) -> None:
        self.scheme, self.host, self.port = origin(url)
        if "@" in urlsplit(url).netloc:
            raise ValueError("the URL cannot hold a user name or password; give token")
        self.where = url
        self._identity = identity
        self.ssl_context = ssl_context


Address = SocketAddress | TcpAddress | CommandAddress


def choose_address(
    runtime_dir: str | os.PathLike[str] | None,
    url: str | None,
    command: Sequence[str | os.PathLike[str]] | None,
    token: str | None,
    environment_id: str,
    ssl_context: "ssl.SSLContext | None",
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
