"""Who made a change, and what it changed."""

from typing import Any, Literal

from paddock_protocol.shapes import Shape


class Author(Shape, frozen=True):
    """A control request. The kernel tells `uid` and `pid` on the socket, and `address` over TCP."""

    via: Literal["socket", "tcp"]
    request_id: str | None = None
    uid: int | None = None
    pid: int | None = None
    address: str | None = None


class Change(Shape, frozen=True):
    """One field. Its values are left out where they are absent, long, or could hold a secret."""

    field: str
    before: Any = None
    after: Any = None
