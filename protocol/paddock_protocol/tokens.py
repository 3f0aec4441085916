"""Limited tokens of the control API, for callers that must not have the control token."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from paddock_protocol.shapes import ClosedShape, Shape, Word

Role = Literal["read", "approve"]


class TokenRequest(ClosedShape, frozen=True):
    """`read` may GET, but starts no server. `approve` may also decide and cancel calls."""

    name: Annotated[Word, Meta(description="Events name the token by this")]
    role: Role
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None


class IssuedToken(Shape, frozen=True):
    """The daemon stores only a hash of the token, so it cannot show it again."""

    id: str
    token: str


class LimitedToken(Shape, frozen=True):
    """A token that is in force, without its value."""

    id: str
    name: str
    role: Role
    created_at: datetime
    expires_at: datetime | None = None
