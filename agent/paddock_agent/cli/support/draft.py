"""The options that `add` and `edit` share, and what they make of a definition and its settings."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, TypeVar

import click
import msgspec
from msgspec.structs import replace

from paddock_agent.cli.support.credentials import read_material, secret_options
from paddock_agent.cli.support.options import together
from paddock_protocol.destinations import usual_transport
from paddock_protocol.extraction import Extraction
from paddock_protocol.servers import (
    NAME_PATTERN,
    Authentication,
    Material,
    OAuthClient,
    OAuthOverrides,
    ServerSpec,
    SettingsAtRevision,
    Transport,
)
from paddock_protocol.shapes import convert, invalid
from paddock_protocol.validation import validate_settings, validate_spec

T = TypeVar("T")

_URL: Final = re.compile(r"[a-z]+://", re.IGNORECASE)
_OVERRIDES: Final = msgspec.structs.fields(OAuthOverrides)
_OVERRIDE_KEYS: Final = ", ".join(
    field.encode_name + (".NAME" if field.name.endswith("_params") else "") for field in _OVERRIDES
)
_OPTIONS: Final = (
    click.argument("target", nargs=-1, metavar="[URL | -- COMMAND...]"),
    click.option(
        "--transport",
        type=click.Choice(["http", "sse"]),
        help="For a URL.  [default: sse if its path ends in /sse, else http]",
    ),
    secret_options,
    click.option(
        "--set", "set_", multiple=True, metavar="NAME=VALUE", help="A variable that is no secret."
    ),
    click.option("--unset", multiple=True, metavar="NAME", help="Remove such a variable."),
    click.option(
        "--auth",
        type=click.Choice(["none", "headers", "oauth"]),
        help="The authentication.  [default: what the other options imply]",
    ),
    click.option("--client-id", metavar="ID", help="A registered OAuth client; '' for none."),
    click.option("--scope", multiple=True, metavar="SCOPE", help="An OAuth scope; '' for none."),
    click.option(
        "--oauth-override",
        multiple=True,
        metavar="KEY=VALUE",
        help=f"For a provider that bends the standard; KEY= undoes it. Keys: {_OVERRIDE_KEYS}.",
    ),
    click.option(
        "--isolation",
        type=click.Choice(["shared", "session"]),
        help="One connection for all sessions, or one for each.",
    ),
    click.option(
        "--cwd",
        type=click.Path(readable=False),
        metavar="DIR",
        help="Where the command starts; '' for the default.",
    ),
    click.option(
        "--pin-tools/--no-pin-tools", default=None, help="Hold back changed tools until approved."
    ),
    click.option(
        "--run-as",
        type=click.Choice(["auto", "private", "agent", "server"]),
        help="Who runs the command.  [default: auto]",
    ),
    click.option(
        "--mask-results/--no-mask-results",
        default=None,
        help="Hide its credentials in what it sends.  [default: on]",
    ),
    click.option(
        "--idle-stop",
        type=click.IntRange(0),
        metavar="SECONDS",
        help="Stop its process after so long without use; 0 for never.",
    ),
    click.option(
        "--keep-running/--no-keep-running",
        default=None,
        help="Start it with the daemon, and keep it up.",
    ),
)


class DraftCommand(click.Command):
    """Insists on `--` before a command, or the `-y` of `npx -y` would be taken for our own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        advice = "Put -- before a command, and http:// or https:// before a URL."
        after_dashes = args[args.index("--") + 1 :] if "--" in args else []
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ctx.fail(f"{error.format_message()} {advice}")
        target = ctx.params["target"]
        if not (ctx.resilient_parsing or len(target) <= len(after_dashes) or _URL.match(target[0])):
            ctx.fail(advice)
        return rest


draft_options: Final = together(_OPTIONS)


@dataclass(frozen=True)
class Draft:
    """The values of `draft_options`. What is not given leaves things as they are.

    `typed` stands for the secret options where the values are at hand already, as in the TUI.
    """

    target: Sequence[str] = ()
    transport: Transport | None = None
    env: Sequence[str] = ()
    header: Sequence[str] = ()
    bearer: str | None = None
    auth: Authentication | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scope: Sequence[str] = ()
    oauth_override: Sequence[str] = ()
    isolation: str | None = None
    cwd: str | None = None
    pin_tools: bool | None = None
    set_: Sequence[str] = ()
    unset: Sequence[str] = ()
    run_as: str | None = None
    mask_results: bool | None = None
    idle_stop: int | None = None
    keep_running: bool | None = None
    typed: Material | None = None

    def material(self) -> Material | None:
        """What the options give, and the credentials that were found in the target."""
        env = (self._given.env or {}) | self._hidden[1]
        return replace(self._given, env=env or None) or None

    def found_in_arguments(self) -> list[str]:
        return [] if self._names_url else list(self._hidden[1])

    def plain_variables(self) -> dict[str, str]:
        parts = [each.partition("=") for each in self.set_]
        if not all(name and equals for name, equals, _ in parts):
            raise click.UsageError("--set takes NAME=VALUE.")
        return {name: value for name, _, value in parts}

    def definition(self, spec: ServerSpec) -> ServerSpec:
        if not re.fullmatch(NAME_PATTERN, spec.name):
            raise invalid("name", "must be a-z, and then up to 47 of a-z, 0-9, _ and -")
        spec = self._authenticated(self._located(ServerSpec(**spec.spec_fields())))
        validate_spec(_converted(msgspec.to_builtins(spec), ServerSpec))
        return spec

    def settings(self, settings: SettingsAtRevision) -> SettingsAtRevision:
        given = {
            "isolation": self.isolation,
            "pinTools": self.pin_tools,
            "cwd": self.cwd and os.path.abspath(self.cwd),
            "runAs": self.run_as,
            "maskResults": self.mask_results,
            "idleStopSeconds": self.idle_stop,
            "keepRunning": self.keep_running,
        }
        fields = msgspec.to_builtins(settings)
        fields |= {key: value for key, value in given.items() if value is not None}
        for override in self.oauth_override:
            _override(fields.setdefault("oauth", {}), override)
        kept = {key: value for key, value in fields.items() if value not in ("", {})}
        if self.set_ or self.unset:
            kept["env"] = self._variables(settings.env or {})
        result = _converted(kept, SettingsAtRevision)
        validate_settings(result)
        return result

    @cached_property
    def _given(self) -> Material:
        read = read_material(self.env, self.header, self.bearer, self.client_secret)
        return self.typed or read or Material()

    @cached_property
    def _hidden(self) -> tuple[list[str], dict[str, str]]:
        """The target with references in the place of its credentials, and their values."""
        if not self.target:
            return [], {}
        first, *rest = self.target
        extraction = Extraction(self._given.env)
        if self._names_url:
            return [extraction.from_url(first), *rest], extraction.env
        return [first, *extraction.from_arguments(rest)], extraction.env

    @property
    def _names_url(self) -> bool:
        return bool(self.target and _URL.match(self.target[0]))

    def _variables(self, present: dict[str, str]) -> dict[str, str]:
        for name in self.unset:
            if name not in present:
                known = ", ".join(present) or "none"
                raise click.UsageError(f"{name} is not a plain variable. The server has: {known}.")
        kept = {name: value for name, value in present.items() if name not in self.unset}
        return kept | self.plain_variables()

    def _located(self, spec: ServerSpec) -> ServerSpec:
        target, _ = self._hidden
        if self._names_url:
            if len(target) > 1:
                raise click.UsageError("A URL takes no arguments. For headers, see --header.")
            url = target[0]
            transport = spec.transport if url == spec.url else usual_transport(url)
            spec = replace(spec, transport=transport, url=url, command=None, args=None)
        elif target:
            program, *args = target
            # The daemon starts the command elsewhere, where a relative path would find nothing.
            if "/" in program and not self.cwd:
                program = os.path.join(os.getcwd(), program.removeprefix("./"))
            spec = replace(spec, transport="stdio", url=None, command=program, args=args or None)
            spec = replace(spec, authentication="none")
        if self.transport and not spec.url:
            raise click.UsageError("--transport is for a URL, such as https://HOST/mcp.")
        return replace(spec, transport=self.transport or spec.transport)

    def _authenticated(self, spec: ServerSpec) -> ServerSpec:
        authentication, oauth = spec.authentication, spec.oauth
        if self.header or self.bearer:
            authentication = "headers"
        if self.client_id is not None or self.scope:
            authentication, oauth = "oauth", oauth or OAuthClient()
            if self.client_id is not None:
                oauth = replace(oauth, client_id=self.client_id or None)
            if self.scope:
                oauth = replace(oauth, scopes=" ".join(self.scope).split() or None)
        authentication = self.auth or authentication
        if authentication != spec.authentication and authentication != "oauth":
            oauth = None
        return replace(spec, authentication=authentication, oauth=oauth)


def _override(overrides: dict[str, Any], given: str) -> None:
    key, equals, value = given.partition("=")
    field, dot, parameter = key.partition(".")
    known = field in (each.encode_name for each in _OVERRIDES)
    if not (equals and known and bool(dot) == field.endswith("Params")):
        raise click.UsageError(f"--oauth-override takes KEY=VALUE. Keys: {_OVERRIDE_KEYS}.")
    holder, name = (overrides.setdefault(field, {}), parameter) if dot else (overrides, field)
    holder[name] = value
    if not value:
        del holder[name]
    if overrides.get(field) == {}:
        del overrides[field]


def _converted(fields: object, shape: type[T]) -> T:
    """Checked here as the daemon would, so that a change of two requests is not left half made."""
    return convert(fields, shape, strict=False)
