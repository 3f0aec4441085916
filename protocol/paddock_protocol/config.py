"""The one document that holds all of a server's configuration, and the export made of those."""

from typing import Annotated, Any, Final

from msgspec import Meta

from paddock_protocol.confinement import Confinement
from paddock_protocol.packages import PackageLock
from paddock_protocol.pins import Pin
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import RuleList
from paddock_protocol.servers import Material, MaterialNames, RunAs, ServerSpec
from paddock_protocol.settings import Settings
from paddock_protocol.shapes import ClosedShape, Shape

CONFIGURATION_VERSION: Final = 1

# A JSON Merge Patch (RFC 7396) of a `ServerConfig`.
MergePatch = dict[str, Any]

# The message of each consequence, by its code. It continues the words "this change".
CONSEQUENCES: Final = {
    "sessions_fenced": "ends the open sessions of {server}",
    "server_deleted": "removes {server}",
    "credentials_dropped": "drops the stored credentials of {server} ({values})",
    "credentials_replaced": "replaces the stored credentials of {server} ({values})",
    "credentials_missing": "leaves {server} without a value for {values}",
    "secret_exposed": "shows {values} of {server} to the agent and in the export, "
    "though it looks like a credential",
    "limit_lost": "takes the limits off {server} ({values})",
    "host_allowed": "lets {server} reach {values}",
    "host_not_allowed": "leaves a key of {server} brokered for {values}, which it may not reach",
    "host_outside_baseline": "lists {values} for {server}, which the baseline does not allow",
    "home_changed": "gives {server} another HOME, and leaves its files in the old one",
    "runs_apart": "runs {server} {values}",
    "pins_cleared": "forgets which tools of {server} are approved",
    "after_unmatched": "hides later calls of {server} from the rules that apply after {values}",
    "cannot_start": "keeps {server} from starting: {values}",
}


class Tenancy(ClosedShape, frozen=True):
    """Who was chosen to run a stdio server, and the random key of its own uid and HOME."""

    run_as: RunAs
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]*$", min_length=16, max_length=16)]
    secrets_unknown: Annotated[
        bool, Meta(description="It came from a mirror that did not name secrets, and has none yet")
    ] = False
    cwd_migrated: Annotated[
        bool, Meta(description="Its `cwd` is from an upgrade, and goes if it becomes private")
    ] = False


class ConfiguredServer(ServerSpec, frozen=True, kw_only=True):
    """All of a server's configuration. When it is applied, a part that is left out is kept."""

    settings: Settings | None = None
    pins: Annotated[dict[str, Pin] | None, Meta(description="The approved tools")] = None
    rules: RuleList | None = None
    confinement: Confinement | None = None
    material_names: MaterialNames | None = None
    lock: PackageLock | None = None
    previous_lock: Annotated[
        PackageLock | None, Meta(description="Only in the mirror; else ignored")
    ] = None
    material: Annotated[Material | None, Meta(description="Write-only")] = None
    tenancy: Annotated[Tenancy | None, Meta(description="Only in the mirror; else ignored")] = None
    suspended: Annotated[bool, Meta(description="Only in the mirror; else ignored")] = False


class ServerConfig(ConfiguredServer, frozen=True, kw_only=True):
    """A server's current entry in the export, with what identifies that state."""

    settings: Settings
    rules: RuleList
    confinement: Confinement
    material_names: MaterialNames
    id: str
    revision: int
    etag: Annotated[str, Meta(description="Changes whenever any of the rest does")]


class Configuration(ClosedShape, frozen=True):
    """The exported configuration, which is also the mirror's format."""

    version: int
    servers: list[ConfiguredServer]
    secret_folders: Annotated[
        dict[str, str] | None, Meta(description="Only in the mirror; else ignored")
    ] = None


class ChangeQuery(ClosedShape, frozen=True):
    dry_run: Annotated[bool, Meta(description="Change nothing, and give the consequences")] = False


class Consequence(Shape, frozen=True):
    """An effect that a change would have."""

    code: Annotated[str, Meta(description="Later releases may add codes")]
    message: str
    server: str
    confirm: Annotated[bool, Meta(description="A person should be asked first")] = False
    remedy: Remedy | None = None


class Preview(Shape, frozen=True):
    """The reply to a dry run of a patch."""

    consequences: list[Consequence]


class Applied(Shape, frozen=True):
    """What applying a configuration did, or in a dry run would do, by server name."""

    created: list[str]
    updated: list[str]
    deleted: list[str]
    unchanged: list[str]
    ids: Annotated[
        dict[str, str] | None, Meta(description="A dry run has none for the created ones")
    ] = None
    consequences: Annotated[list[Consequence] | None, Meta(description="Only in a dry run")] = None
