"""A server's settings. Each is declared once, in `Settings`, and `SETTINGS` lists the declarations.

The API's schema, the export, the events, the CLI's options and the TUI's form all follow from them.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Final, Literal

from msgspec import UNSET, Meta, UnsetType, inspect, structs

from paddock_protocol.shapes import (
    ClosedShape,
    Location,
    RevisionNumber,
    VariableName,
    VariableValue,
    Word,
)

SettingKind = Literal["switch", "choice", "number", "path", "list", "variables", "object"]

_MethodGlob = Annotated[str, Meta(pattern=r"^[^\s,|{}]+$", max_length=128)]
_Parameters = Annotated[dict[Word, Location], Meta(max_length=16)]


@dataclass(frozen=True)
class Setting:
    """The declaration of a setting. `name`, `key` and `choices` are taken from its field."""

    help: str
    _: KW_ONLY
    kind: SettingKind
    flag: str
    label: str
    metavar: str | None = None
    # UNSET means that the setting is simply absent until it is given.
    default: Any = UNSET
    stdio_only: bool = False
    # Whether a PUT or an applied document that leaves it out keeps its value, rather than resets
    # it. A new setting must be kept, or programs that do not know of it would undo it. A kept one
    # needs a default, since sending that is how it is reset.
    kept: bool = True
    # Whether a change of it raises the revision, and so fences the open sessions.
    fences: bool = True
    # Given the old and the new value: whether the change takes access away.
    restricts: Callable[[Any, Any], bool] | None = None
    # Whether events may show its values. False where a secret could be put there by mistake.
    in_events: bool = True

    name: str = ""
    key: str = ""
    choices: tuple[str, ...] = ()

    def value_in(self, settings: "Settings") -> Any:
        value = getattr(settings, self.name)
        is_absent = value is UNSET or (self.kind == "object" and value == type(value)())
        return self.default if is_absent else value

    def meta(self) -> Meta:
        """The annotation that attaches this declaration to a field of `Settings`."""
        return Meta(description=self.help, extra={"setting": self})


def _turned_on(before: object, after: object) -> bool:
    return bool(after and not before)


def _lost_any(before: list[str], after: list[str]) -> bool:
    return not set(before) <= set(after)


class OAuthOverrides(ClosedShape, frozen=True, kw_only=True):
    """The kind of login, and departures from the standard for providers that need them."""

    grant: Annotated[
        Literal["authorization_code", "client_credentials"],
        Meta(description="With client_credentials, the daemon logs in by itself, as the client"),
    ] = "authorization_code"
    authorization_params: Annotated[
        _Parameters,
        Meta(description="Added to the authorization URL; may replace scope, prompt and resource"),
    ] = {}
    token_params: Annotated[_Parameters, Meta(description="Added to token requests")] = {}
    send_resource: Annotated[bool, Meta(description="False leaves out `resource`")] = True
    assume_pkce: Annotated[bool, Meta(description="Use S256 though it is not advertised")] = False
    token_endpoint_auth_method: (
        Literal["client_secret_basic", "client_secret_post", "private_key_jwt", "none"] | None
    ) = None
    issuer: Annotated[
        Location | None, Meta(description="The issuer that the provider's metadata may name")
    ] = None
    allow_private_provider: Annotated[
        bool, Meta(description="Let the server name a provider at a private address")
    ] = False
    key_id: Annotated[Word | None, Meta(description="The `kid` of a private_key_jwt key")] = None
    assertion_audience: Annotated[
        Literal["issuer", "token_endpoint"], Meta(description="Whom a private_key_jwt addresses")
    ] = "issuer"


class Settings(ClosedShape, frozen=True, kw_only=True, omit_defaults=False):
    """A server's options beyond its definition."""

    isolation: Annotated[
        Literal["shared", "session"],
        Setting(
            "One connection for all sessions, or one for each",
            kind="choice",
            flag="--isolation",
            label="Connection",
            default="shared",
            kept=False,
        ).meta(),
    ] = "shared"
    cwd: Annotated[
        Annotated[str, Meta(min_length=1, max_length=4096)] | UnsetType,
        Setting(
            "Where the command starts, in place of each session's own folder",
            kind="path",
            flag="--cwd",
            label="Working folder",
            metavar="DIR",
            stdio_only=True,
            kept=False,
        ).meta(),
    ] = UNSET
    project: Annotated[
        Annotated[str, Meta(max_length=4096)] | UnsetType,
        Setting(
            "Offer it only to sessions in this folder or in one of its git worktrees",
            kind="path",
            flag="--project",
            label="Project",
            metavar="DIR",
            default="",
        ).meta(),
    ] = UNSET
    pin_tools: Annotated[
        bool,
        Setting(
            "Hold back a new or changed tool until it is approved",
            kind="switch",
            flag="--pin-tools",
            label="Pin tools",
            default=False,
            kept=False,
            restricts=_turned_on,
        ).meta(),
    ] = False
    oauth: Annotated[
        OAuthOverrides | UnsetType,
        Setting(
            "For an OAuth provider that bends the standard",
            kind="object",
            flag="--oauth-override",
            label="OAuth overrides",
            metavar="KEY=VALUE",
            kept=False,
            in_events=False,
        ).meta(),
    ] = UNSET
    env: Annotated[
        Annotated[dict[VariableName, VariableValue], Meta(max_length=64)] | UnsetType,
        Setting(
            "Variables that are no secret: they can be read back, and are never masked",
            kind="variables",
            flag="--set",
            label="Plain variables",
            metavar="NAME=VALUE",
            default={},
            stdio_only=True,
            in_events=False,
        ).meta(),
    ] = UNSET
    mask_results: Annotated[
        bool | UnsetType,
        Setting(
            "Hide its credentials in what it sends",
            kind="switch",
            flag="--mask-results",
            label="Mask results",
            default=True,
            restricts=_turned_on,
        ).meta(),
    ] = UNSET
    run_as: Annotated[
        Literal["auto", "private", "agent", "server"] | UnsetType,
        Setting(
            "Who runs the command; with auto, a server that has secrets gets a user of its own",
            kind="choice",
            flag="--run-as",
            label="Runs as",
            default="auto",
            stdio_only=True,
        ).meta(),
    ] = UNSET
    idle_stop_seconds: Annotated[
        Annotated[int, Meta(ge=0, le=604_800)] | UnsetType,
        Setting(
            "Stop its process after so many seconds without use; 0 for never",
            kind="number",
            flag="--idle-stop",
            label="Idle stop",
            metavar="SECONDS",
            default=0,
            stdio_only=True,
        ).meta(),
    ] = UNSET
    keep_running: Annotated[
        bool | UnsetType,
        Setting(
            "Start it with the daemon, and keep it up",
            kind="switch",
            flag="--keep-running",
            label="Keep running",
            default=False,
            stdio_only=True,
        ).meta(),
    ] = UNSET
    install: Annotated[
        Literal["locked", "launcher"] | UnsetType,
        Setting(
            "Install an npx or uvx package once and lock it, or start its launcher each time",
            kind="choice",
            flag="--install",
            label="Install",
            default="locked",
            stdio_only=True,
        ).meta(),
    ] = UNSET
    methods: Annotated[
        Annotated[list[_MethodGlob], Meta(max_length=64)] | UnsetType,
        Setting(
            "Requests beyond MCP's own that pass its rules or policy, such as events/*",
            kind="list",
            flag="--method",
            label="Other methods",
            metavar="GLOB",
            default=[],
            restricts=_lost_any,
        ).meta(),
    ] = UNSET

    def with_defaults(self) -> "Settings":
        """The form that is exported, with every default written out."""
        return Settings(**{each.name: each.value_in(self) for each in SETTINGS})

    def without_defaults(self) -> "Settings":
        """The form that is stored, and that `GET S/settings` gives."""
        changed = (each for each in SETTINGS if each.value_in(self) != each.default)
        return Settings(**{each.name: each.value_in(self) for each in changed})

    def fill_omitted(self, old: "Settings") -> "Settings":
        """These settings, with the value from `old` for each kept setting that they omit."""
        omitted = [each for each in SETTINGS if each.kept and getattr(self, each.name) is UNSET]
        return structs.replace(self, **{each.name: getattr(old, each.name) for each in omitted})


class SettingsAtRevision(Settings, frozen=True, kw_only=True):
    """A server's settings, with the server's revision."""

    revision: RevisionNumber


def _declarations() -> Iterator[Setting]:
    shape = inspect.type_info(Settings)
    assert isinstance(shape, inspect.StructType)
    for field in shape.fields:
        declared = field.type
        assert isinstance(declared, inspect.Metadata) and declared.extra, field.name
        setting, choices = declared.extra["setting"], getattr(declared.type, "values", ())
        # The default comes first.
        choices = tuple(dict.fromkeys((setting.default, *choices))) if choices else ()
        yield replace(setting, name=field.name, key=field.encode_name, choices=choices)


SETTINGS: Final = tuple(_declarations())
