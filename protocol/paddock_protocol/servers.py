"""A configured server, as it appears in the control API's requests and replies."""

from datetime import datetime
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from paddock_protocol import references
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import Effect

# The client's manual names this module as the one that has these shapes.
from paddock_protocol.settings import OAuthOverrides as OAuthOverrides
from paddock_protocol.settings import Settings as Settings
from paddock_protocol.settings import SettingsAtRevision as SettingsAtRevision
from paddock_protocol.shapes import (
    ClosedShape,
    RevisionNumber,
    Shape,
    VariableName,
    VariableValue,
    Word,
)

NAME_PATTERN: Final = r"[a-z][a-z0-9_-]{0,47}"
CLIENT_SECRET: Final = "clientSecret"

Transport = Literal["stdio", "http", "sse"]
Authentication = Literal["none", "headers", "oauth"]
RunAs = Literal["private", "agent", "server"]
CheckStatus = Literal["connected", "authentication-required", "unavailable"]

_Argument = Annotated[str, Meta(max_length=4096)]
# Empty is allowed for the one of `url` and `command` that the transport does not use.
_Target = Annotated[str, Meta(max_length=2048)]


class ToolPolicy(ClosedShape, frozen=True):
    """Which tools may be listed and called. Names match exactly; `all` ignores them."""

    mode: Literal["all", "allow", "deny"]
    tools: Annotated[list[Word], Meta(max_length=256)]


class OAuthClient(ClosedShape, frozen=True):
    """A client registered with the provider beforehand, and the scopes to ask for."""

    client_id: Annotated[str, Meta(min_length=1, max_length=512)] | None = None
    scopes: Annotated[list[Word], Meta(max_length=32)] | None = None


class Material(ClosedShape, frozen=True):
    """A server's secrets. They are write-only: no reply contains them."""

    headers: Annotated[dict[VariableName, VariableValue], Meta(max_length=32)] | None = None
    env: Annotated[dict[VariableName, VariableValue], Meta(max_length=64)] | None = None
    client_secret: Annotated[
        VariableValue | None, Meta(description="Or a private key in PEM, for private_key_jwt")
    ] = None

    def __repr__(self) -> str:
        return "Material(...)"

    def __bool__(self) -> bool:
        return bool(self.headers or self.env or self.client_secret)

    @property
    def names(self) -> "MaterialNames":
        headers, env = tuple(self.headers or ()), tuple(self.env or ())
        return MaterialNames(headers, env, bool(self.client_secret))

    def normalized(self) -> "Material":
        """The form that is stored, in which empty fields are left out."""
        return Material(self.headers or None, self.env or None, self.client_secret or None)

    def new_since(self, before: "Material") -> "Material":
        """The values that are absent from `before`, or different there."""
        return Material(
            dict((self.headers or {}).items() - (before.headers or {}).items()),
            dict((self.env or {}).items() - (before.env or {}).items()),
            None if self.client_secret == before.client_secret else self.client_secret,
        )


class MaterialNames(ClosedShape, frozen=True):
    """Which secrets a server has or needs, without their values."""

    headers: Annotated[tuple[VariableName, ...], Meta(max_length=64)] = ()
    env: Annotated[tuple[VariableName, ...], Meta(max_length=256)] = ()
    client_secret: bool = False

    def __bool__(self) -> bool:
        return bool(self.flat())

    def flat(self) -> list[str]:
        return [*self.env, *self.headers, *([CLIENT_SECRET] if self.client_secret else [])]


class CredentialNames(Shape, frozen=True):
    """The names of the variables and headers, and `clientSecret`, with and without a value."""

    stored: list[str]
    missing: list[str]


class Rotation(ClosedShape, frozen=True):
    """New values for stored credentials and for missing names. The rest stay."""

    material: Material | None = None
    from_files: Annotated[
        bool,
        Meta(
            description="In place of `material`: take the server's files in --secrets-dir, "
            "even if they have served another command or URL"
        ),
    ] = False


class ServerSpec(ClosedShape, frozen=True, kw_only=True):
    """How to reach a server and what it may offer: a definition without its secrets."""

    name: Annotated[str, Meta(pattern=f"^{NAME_PATTERN}$")]
    transport: Transport
    url: _Target | None = None
    command: _Target | None = None
    args: Annotated[list[_Argument], Meta(max_length=64)] | None = None
    enabled: bool
    authentication: Authentication
    oauth: OAuthClient | None = None
    tool_policy: ToolPolicy

    def referenced_names(self) -> list[str]:
        """The variables of `material.env` that its arguments or its URL refer to."""
        return references.names_in(self.url or "", *self.args or ())


class Definition(ServerSpec, frozen=True, kw_only=True):
    """A server to create.

    One for `stdio` has a `command` and `args`, which no shell reads, and `authentication: none`.
    One for `http` or `sse` has a `url`. An empty field of another transport is ignored. With
    `oauth`, secret headers are sent too, and the token replaces any `Authorization`.
    """

    material: Material | None = None


class Replacement(Definition, frozen=True, kw_only=True):
    """A server's next definition. Fields that only a reply has are ignored."""

    revision: RevisionNumber
    id: Any = None
    environment_id: Any = None
    credential_configured: Any = None
    last_check: Any = None


class CheckedTool(ClosedShape, frozen=True, kw_only=True):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]


class Check(ClosedShape, frozen=True):
    """What the server said when it was asked for its tools."""

    status: CheckStatus
    tools: list[CheckedTool]
    checked_at: datetime
    message: str | None = None


class Server(ServerSpec, frozen=True, kw_only=True):
    """A configured server. `credentialConfigured` is true while it has any secret or login."""

    id: str
    environment_id: str
    revision: int
    credential_configured: bool
    last_check: Check | None = None


class AuthorizationStart(ClosedShape, frozen=True):
    """Where to send the user's browser, and the state that must come back."""

    state: str
    authorization_url: str
    expires_at: datetime


class AuthorizationCallback(ClosedShape, frozen=True):
    """What the redirect carried: a `code` or an `error`. An `iss` of "" says that it had none.

    A `state` works once, for 600 s, at the revision that made it, and until the daemon restarts.
    `iss` must equal the issuer exactly, and may be "" only if the provider does not advertise it.
    Anything else gets `mcp_oauth_state_invalid`. After `environment_busy`, the state still works.
    """

    state: Annotated[str, Meta(min_length=32, max_length=200)]
    code: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    iss: Annotated[str, Meta(max_length=2048)] | None = None
    error: Annotated[str, Meta(max_length=4096)] | None = None
    error_description: Annotated[str, Meta(max_length=4096)] | None = None


class ToolVerdict(Shape, frozen=True, kw_only=True):
    """A tool of the server. `changed` means that it awaits approval."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    allowed: bool
    verdict: Literal["allowed", "denied", "changed"]
    effect: Effect | None = None


class ToolListing(Shape, frozen=True):
    """Every tool of a server, or why it could not be asked."""

    status: CheckStatus
    tools: list[ToolVerdict]
    message: str | None = None
    cause: str | None = None
    remedy: Remedy | None = None
