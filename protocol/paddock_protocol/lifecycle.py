"""Runs, rollbacks, forks and the configuration that travels between Environments."""

from datetime import datetime
from typing import Annotated, Final, Literal

from msgspec import Meta, field

from paddock_protocol import limits
from paddock_protocol.confinement import Confinement, validate_confinement
from paddock_protocol.errors import ControlError
from paddock_protocol.pins import Pin
from paddock_protocol.rules import RuleList, validate_rules
from paddock_protocol.servers import MaterialNames, RunAs, ServerSpec, Settings
from paddock_protocol.shapes import ClosedShape, EnvironmentId, Shape, invalid
from paddock_protocol.validation import validate_settings, validate_spec

CONFIGURATION_VERSION: Final = 1
DEFAULT_LEASE_SECONDS: Final = 300

LeaseKind = Literal["run", "rollback"]


class LeaseRequest(ClosedShape, frozen=True):
    """How long a lease lasts from now: 300 s at first, and on renewal as long as before."""

    ttl_seconds: Annotated[int, Meta(ge=1, le=86_400)] | None = None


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


class ForkRequest(ClosedShape, frozen=True):
    environment_id: EnvironmentId


class Forked(Shape, frozen=True):
    environment_id: str
    control_token: str


class Tenancy(ClosedShape, frozen=True):
    """Who was chosen to run a stdio server, and the random key that its uid and HOME follow."""

    run_as: RunAs
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]*$", min_length=16, max_length=16)]


class ConfiguredServer(ServerSpec, frozen=True, kw_only=True):
    """A server with no id, revision or credential. `pins` are its approved tools.

    `tenancy` and `suspended` are in the mirror alone, and applying a document ignores them.
    """

    settings: Settings = field(default_factory=Settings)
    pins: dict[str, Pin] | None = None
    rules: RuleList | None = None
    confinement: Confinement | None = None
    material_names: MaterialNames | None = None
    tenancy: Tenancy | None = None
    suspended: bool = False


class Configuration(ClosedShape, frozen=True):
    """The exported configuration, which is also the mirror's format."""

    version: int
    servers: list[ConfiguredServer]


class Applied(Shape, frozen=True):
    """What applying a configuration did, by server name."""

    created: list[str]
    updated: list[str]
    deleted: list[str]
    unchanged: list[str]


def validate_configuration(configuration: Configuration) -> None:
    if configuration.version != CONFIGURATION_VERSION:
        raise invalid("version", f"this Paddock reads format {CONFIGURATION_VERSION}")
    if len(configuration.servers) > limits.SERVERS:
        raise ControlError("limit_exceeded", f"servers: at most {limits.SERVERS} are allowed")
    names: set[str] = set()
    keys: set[str] = set()
    for index, server in enumerate(configuration.servers):
        try:
            validate_spec(server)
            validate_settings(server.settings)
            validate_rules(server.rules or (), runs_here=server.transport == "stdio")
            validate_confinement(server.confinement or Confinement(), server.transport)
            if server.name in names:
                raise invalid("name", f"`{server.name}` is given twice")
            if server.tenancy and (server.tenancy.key in keys or not server.tenancy.key.isalnum()):
                raise invalid("tenancy.key", "must be 16 hex digits that no other server has")
        except ControlError as error:
            raise ControlError(error.code, f"servers[{index}].{error.message}") from None
        names.add(server.name)
        keys.add(server.tenancy.key if server.tenancy else "")
