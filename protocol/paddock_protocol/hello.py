"""The first line each way on `mcp.sock`. MCP lines follow a `Welcome` that has an `id`."""

from typing import Any

from paddock_protocol.shapes import AbsolutePath, RevisionNumber, Shape


class Hello(Shape, frozen=True):
    """Opens a session. Without `server`, it asks for the list of servers instead.

    `version` is 1. With `destinations`, it asks for those of all servers.
    `cwd` is the folder that the harness works in. `inode` is the device and the inode that the
    harness finds there, by which the daemon can tell whether a server would find the same.
    """

    version: int
    server: str | None = None
    revision: RevisionNumber | None = None
    follow: bool = False
    text: bool = False
    destinations: bool = False
    cwd: AbsolutePath | None = None
    inode: tuple[int, int] | None = None


class ListedServer(Shape, frozen=True):
    id: str
    name: str
    revision: int


class ServerDestination(Shape, frozen=True):
    """Lets `paddock harness` match a harness's own entry to a server, enabled or not.

    `digest` is that of its URL or command line, and `loggedIn` tells of an OAuth grant.
    `held` names the variables, headers and client secret that have a value, and `missing` those
    that lack one. So the command can tell whether an entry has the only copy of a credential.
    `lostAtReboot` are the held secrets of which the daemon has no lasting copy.
    """

    name: str
    enabled: bool
    digest: str
    held: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    logged_in: bool = False
    project: str | None = None
    lost_at_reboot: tuple[str, ...] = ()


class Welcome(Shape, frozen=True):
    """The session's server, the enabled `servers`, all `destinations`, or a JSON-RPC `error`."""

    id: str | None = None
    name: str | None = None
    revision: int | None = None
    servers: list[ListedServer] | None = None
    destinations: list[ServerDestination] | None = None
    error: dict[str, Any] | None = None
