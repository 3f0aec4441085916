"""Who made a request."""

from paddock_protocol.shapes import Shape


class Caller(Shape, frozen=True):
    """`session` names it in events, and is no key to it. `client` is the name that it gave itself.

    `uid` and `pid` are the kernel's word, for the process at the other end of `mcp.sock`.
    """

    session: str
    client: str | None = None
    uid: int | None = None
    pid: int | None = None
