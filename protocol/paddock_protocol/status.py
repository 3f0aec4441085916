"""What the daemon reports to an operator: health, status, events and logs."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta

from paddock_protocol.callers import Caller
from paddock_protocol.confinement import Confinement
from paddock_protocol.lifecycle import LeaseKind
from paddock_protocol.packages import NotLocked, Package
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import RunAs, Transport
from paddock_protocol.shapes import AbsolutePath, ClosedShape, Shape

ServerState = Literal[
    "idle",
    "starting",
    "running",
    "failed",
    "authentication-required",
    "disabled",
    "suspended",
    "paused",
]

_Term = Annotated[str, Meta(min_length=1, max_length=1024)]


class Health(Shape, frozen=True):
    status: Literal["ok"]
    version: str


class LockHolder(Shape, frozen=True):
    id: str
    kind: LeaseKind
    acquired_at: datetime
    expires_at: datetime
    label: str | None = None


class Lock(Shape, frozen=True):
    state: Literal["free", "run", "rollback"]
    holders: list[LockHolder]


class ProjectProcess(Shape, frozen=True):
    """A process of a server that follows the project. `sessions` are those in its folder."""

    project: str
    pid: int
    memory_bytes: int
    cpu_seconds: float
    sessions: int


class ServerStatus(Shape, frozen=True, kw_only=True):
    """`paused` is a stdio server during a rollback. Memory (PSS) and CPU cover whole trees.

    `runAs`, `user`, `uid` and `home` say who really runs a stdio server.
    """

    id: str
    name: str
    transport: Transport
    state: ServerState
    revision: int
    protocol_version: str | None = None
    pid: int | None = None
    memory_bytes: int | None = None
    cpu_seconds: float | None = None
    projects: list[ProjectProcess] | None = None
    restarts: int
    sessions: int
    calls_in_flight: int
    last_error: str | None = None
    last_error_cause: str | None = None
    last_error_remedy: Remedy | None = None
    missing: list[str] | None = None
    run_as: RunAs | None = None
    user: str | None = None
    uid: int | None = None
    home: str | None = None
    package: Package | None = None
    not_locked: NotLocked | None = None
    installing: Annotated[str | None, Meta(description="The step that an install is at")] = None
    confinement: Confinement | None = None
    not_brokerable: Annotated[
        dict[str, str] | None, Meta(description="Why a secret variable cannot be brokered, by name")
    ] = None
    unenforceable_rules: Annotated[
        dict[int, str] | None, Meta(description="The cause, by the rule's number from 1")
    ] = None


class Setup(Shape, frozen=True, kw_only=True):
    """Where the daemon keeps its secrets, and the `PATH` on which it finds commands."""

    uid: int
    state_dir: str
    state_in_root_filesystem: bool
    state_outlasts_reboot: bool | None = None
    personal: Annotated[
        bool, Meta(description="It is a person's own daemon, which keeps its state on disk")
    ] = False
    secrets_dir: str | None = None
    control_token_file: str | None = None
    workdir: str
    search_path: str


class Status(Shape, frozen=True, kw_only=True):
    """`mirror` is the mirror's path, or "off". Memory (RSS) and CPU are the daemon's own.

    `storageError` says why changes that are in force have not been stored yet. Without
    `serversApart`, one user runs every server. `cannotEnforce` has the parts of a confinement
    that this machine cannot enforce, each with the cause.
    """

    environment_id: str
    version: str
    pid: int
    started_at: datetime
    memory_bytes: int
    cpu_seconds: float
    lock: Lock
    mirror: str
    mirror_stale: bool
    seeded_from_mirror: bool
    servers: list[ServerStatus]
    storage_error: str | None = None
    servers_apart: bool | None = None
    agent_user: str | None = None
    cannot_enforce: dict[str, str] | None = None
    cannot_lock: Annotated[
        dict[str, str] | None, Meta(description="The cause, for `npm` or `pypi`")
    ] = None
    confinement_gaps: Annotated[
        dict[str, str] | None,
        Meta(description="What limits leave open on this machine, for `mounts` and `sockets`"),
    ] = None
    setup: Setup | None = None
    last_seq: Annotated[int | None, Meta(description="The `seq` of the newest event")] = None


class Author(Shape, frozen=True):
    """Who requested a change: `uid` and `pid` on the socket, or `address` over TCP."""

    via: Literal["socket", "tcp"]
    request_id: str | None = None
    uid: int | None = None
    pid: int | None = None
    address: str | None = None
    token: Annotated[str | None, Meta(description="The name of a limited token")] = None
    token_id: str | None = None
    name: Annotated[str | None, Meta(description="The name that a decision gave as `by`")] = None


class Change(Shape, frozen=True):
    """A changed field. A value is left out if it is absent or long, or could hold a secret."""

    field: str
    before: Any = None
    after: Any = None


class Event(Shape, frozen=True, gc=False):
    """A line of the audit trail. Type `missed` stands for `missed` lines that are gone.

    `seq` goes on across restarts. It starts again at 1 in a fork, or if the state is lost. The
    `outcome` of a call that was sent is `ok`, `tool_error`, `error`, `input_required`, `cancelled`
    or the code of a refusal. Up to eight repeats for `input_required` share one event. `runs` are
    the Runs that were held at a call's start or end. `arguments` are masked and cut to about 4 KiB,
    the longest first, and … marks a cut. `by` and `changes` describe a change.
    """

    seq: int
    time: datetime
    type: str
    server_id: str | None = None
    server: str | None = None
    revision: int | None = None
    tool: str | None = None
    outcome: str | None = None
    duration_ms: float | None = None
    message: str | None = None
    missed: int | None = None
    call_id: str | None = None
    caller: Caller | None = None
    runs: list[str] | None = None
    arguments: dict[str, Any] | None = None
    by: Author | None = None
    changes: list[Change] | None = None
    cause: str | None = None
    remedy: Remedy | None = None
    environment_id: Annotated[
        str | None, Meta(description="Absent from what an earlier release recorded")
    ] = None


class LogLine(Shape, frozen=True, gc=False):
    """A line that a server wrote, or that Paddock wrote about it."""

    seq: int
    time: datetime
    stream: Literal["stderr", "stdout", "paddock"]
    text: str
    missed: int | None = None


class StatusQuery(Shape, frozen=True):
    """Other parameters are ignored, such as one that a dashboard adds to get past a cache."""

    usage: Annotated[
        bool,
        Meta(
            description="False leaves out the servers' memory, CPU and `projects`, and is quicker"
        ),
    ] = True


class FeedQuery(ClosedShape, frozen=True):
    after: Annotated[int, Meta(ge=0, description="Only entries with a greater `seq`")] = 0
    limit: Annotated[int, Meta(ge=1, description="Only the newest so many")] | None = None
    follow: Annotated[bool, Meta(description="Stream JSON Lines as they come")] = False


class EventQuery(FeedQuery, frozen=True):
    """A reply is in the order of `seq`, and has every matching call that has been answered.

    `limit` is 5,000 by default. Without a filter, that many are given of each of the trail's three
    parts: changes, calls and the rest. To page, use `order=oldest` and give the last `seq` as
    `after`. Only an unfiltered reply has `missed` entries. A follower whose `after` is past the
    trail's end, as after a fork, begins at its start. `server` may name a removed server.
    """

    server: Annotated[_Term | None, Meta(description="A server's name or id")] = None
    type: Annotated[_Term | None, Meta(description="A type, or a glob such as tool.*")] = None
    tool: Annotated[_Term | None, Meta(description="A tool's name, or a glob")] = None
    run: Annotated[_Term | None, Meta(description="Only this Run's calls and lease")] = None
    mentions: Annotated[_Term | None, Meta(description="Text anywhere in the event")] = None
    since: Annotated[datetime, Meta(tz=True)] | None = None
    order: Annotated[
        Literal["newest", "oldest"], Meta(description="With oldest, `limit` counts from `after`")
    ] = "newest"
    project: Annotated[AbsolutePath | None, Meta(description="Only calls from this folder")] = None
    parent_pid: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Only calls of this harness")
    ] = None
