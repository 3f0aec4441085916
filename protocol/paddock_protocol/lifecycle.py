"""Runs, rollbacks and forks."""

from datetime import datetime
from typing import Annotated, Final, Literal

from msgspec import Meta

# The client's manual names this module as the one that has these shapes.
from paddock_protocol.config import Applied as Applied
from paddock_protocol.config import Configuration as Configuration
from paddock_protocol.config import ConfiguredServer as ConfiguredServer
from paddock_protocol.config import Tenancy as Tenancy
from paddock_protocol.shapes import AbsolutePath, ClosedShape, EnvironmentId, Shape, Word

DEFAULT_LEASE_SECONDS: Final = 300

LeaseKind = Literal["run", "rollback"]


class LeaseRequest(ClosedShape, frozen=True):
    """How long a lease lasts from now: 300 s at first, and on renewal as long as before."""

    ttl_seconds: Annotated[int, Meta(ge=1, le=86_400)] | None = None


class RunRequest(LeaseRequest, frozen=True):
    """A Run to start."""

    label: Annotated[Word | None, Meta(description="Shown with the lock's holders")] = None
    fresh: Annotated[bool, Meta(description="Clear the marks, unless another Run is held")] = False
    cwd: Annotated[
        AbsolutePath | None, Meta(description="The project that its commands and URLs name")
    ] = None


class Lease(Shape, frozen=True):
    id: str
    expires_at: datetime


class RunServer(Shape, frozen=True):
    """How a harness reaches a server through the daemon, pinned to its id and revision."""

    id: str
    name: str
    revision: int
    command: str
    args: list[str]
    url: str | None = None


class Run(Lease, frozen=True):
    servers: list[RunServer]
    label: str | None = None


class ForkRequest(ClosedShape, frozen=True):
    environment_id: EnvironmentId
    control_token: Annotated[
        Annotated[str, Meta(pattern="^[!-~]+$", max_length=1024)] | None,
        Meta(description="The child's token. Without it, a lost reply locks the caller out"),
    ] = None


class Forked(Shape, frozen=True):
    environment_id: str
    control_token: str
