"""Who made a request."""

from paddock_protocol.shapes import Shape


class Caller(Shape, frozen=True):
    """`session` identifies the session in events, and grants no access to it.

    `client` is the name that the harness gave. `uid` and `pid` are those that the kernel reports
    for the process at the other end of `mcp.sock`, and `parentPid` is that process's parent: for a
    bridge, the harness. `project` is the folder that the session named.
    """

    session: str
    client: str | None = None
    uid: int | None = None
    pid: int | None = None
    parent_pid: int | None = None
    project: str | None = None
