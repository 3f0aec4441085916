"""What makes a document well formed, beyond its field types. No message repeats a value.

The mirror is checked by `validate_entry` too, and what an earlier release stored must always load.
So a new refusal does not belong here, but in the supervisor's `state/changes.py`.
"""

import re
from collections.abc import Mapping
from typing import Final
from urllib.parse import urlsplit

from paddock_protocol import limits, references
from paddock_protocol.config import CONFIGURATION_VERSION, Configuration, ConfiguredServer
from paddock_protocol.confinement import Confinement, validate_confinement
from paddock_protocol.errors import ControlError
from paddock_protocol.rules import validate_rules
from paddock_protocol.servers import NAME_PATTERN, Material, ServerSpec
from paddock_protocol.settings import SETTINGS, Settings
from paddock_protocol.shapes import InvalidField, within

HEADER_NAME: Final = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_HEADER_VALUE: Final = re.compile(r"[\t\x20-\x7e]*")
_INVALID_IN_URL: Final = re.compile(r"[\x00-\x20\x7f\\]")
TRANSPORT_HEADERS: Final = re.compile(
    "accept|accept-encoding|connection|content-length|content-type|last-event-id|"
    "transfer-encoding|upgrade|mcp-(session-id|protocol-version|method|name|param-.*)"
)
_FLOW_PARAMETERS: Final = frozenset(
    {"client_id", "client_secret", "code", "code_challenge", "code_challenge_method"}
    | {"code_verifier", "grant_type", "redirect_uri", "refresh_token", "response_type", "state"}
)


def origin(url: str) -> tuple[str, str, int]:
    """Scheme, host and port. Raises ValueError unless it is an http or https URL."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or _INVALID_IN_URL.search(url):
        raise ValueError("not an http(s) URL")
    default_port = 443 if parts.scheme == "https" else 80
    return parts.scheme, parts.hostname, default_port if parts.port is None else parts.port


def validate_configuration(configuration: Configuration) -> None:
    """Check the list as a whole. `validate_entry` checks each of its entries."""
    if configuration.version != CONFIGURATION_VERSION:
        raise InvalidField("version", f"this Paddock reads format {CONFIGURATION_VERSION}")
    if len(configuration.servers) > limits.SERVERS:
        raise ControlError("limit_exceeded", f"servers: at most {limits.SERVERS} are allowed")
    names: set[str] = set()
    for index, server in enumerate(configuration.servers):
        if server.name in names:
            raise InvalidField(f"servers[{index}].name", f"`{server.name}` is given twice")
        names.add(server.name)


def validate_entry(server: ConfiguredServer) -> None:
    validate_spec(server)
    validate_material(server, server.material or Material())
    with within("settings"):
        _validate_settings(server.settings or Settings())
    validate_rules(server.rules or (), runs_here=server.transport == "stdio")
    with within("confinement"):
        validate_confinement(server.confinement or Confinement(), server.transport)


def validate_spec(spec: ServerSpec) -> None:
    # The schema's pattern ends in `$`, which lets a trailing newline through.
    if not re.fullmatch(NAME_PATTERN, spec.name):
        raise InvalidField("name", f"must match {NAME_PATTERN}")
    if spec.transport == "stdio":
        _validate_command(spec)
    else:
        _validate_url(spec)


def validate_material(spec: ServerSpec, material: Material) -> None:
    if spec.transport != "stdio" and set(material.env or ()).difference(spec.referenced_names()):
        raise InvalidField(
            "material.env", "a remote server takes only the names that its url refers to"
        )
    if material.headers and spec.authentication == "none":
        raise InvalidField("material.headers", "used only with authentication `headers` or `oauth`")
    if material.client_secret and spec.authentication != "oauth":
        raise InvalidField("material.clientSecret", "used only with authentication `oauth`")
    _validate_variables("material.env", material.env or {})
    _validate_headers(material.headers or {})


def _validate_settings(settings: Settings) -> None:
    for setting in SETTINGS:
        value = setting.value_in(settings)
        if setting.kind == "variables":
            _validate_variables(setting.key, value)
        elif setting.kind == "path" and value:
            _refuse_nul(setting.key, value)
            if not value.startswith("/"):
                raise InvalidField(setting.key, "must be an absolute path")
    if overrides := settings.oauth:
        for field, parameters in (
            ("oauth.authorizationParams", overrides.authorization_params),
            ("oauth.tokenParams", overrides.token_params),
        ):
            if taken := _FLOW_PARAMETERS.intersection(parameters):
                raise InvalidField(field, f"`{min(taken)}` is set by the flow itself")


def _validate_command(spec: ServerSpec) -> None:
    if not spec.command:
        raise InvalidField("command", "required for transport `stdio`")
    if spec.url:
        raise InvalidField("url", "not allowed for transport `stdio`")
    if spec.authentication != "none":
        raise InvalidField("authentication", "must be `none` for transport `stdio`")
    _refuse_nul("command", spec.command)
    for index, argument in enumerate(spec.args or ()):
        _refuse_nul(f"args[{index}]", argument)


def _validate_url(spec: ServerSpec) -> None:
    if not spec.url:
        raise InvalidField("url", f"required for transport `{spec.transport}`")
    for field, value in (("command", spec.command), ("args", spec.args)):
        if value:
            raise InvalidField(field, f"not allowed for transport `{spec.transport}`")
    if references.names_in(re.sub("(//[^/?]*)[^#]*", r"\1", spec.url, count=1)):
        raise InvalidField("url", "can refer to a secret only in its path or its query")
    try:
        origin(spec.url)
    except ValueError:
        raise InvalidField("url", "must be an http or https URL with a host") from None
    if "@" in urlsplit(spec.url).netloc:
        raise InvalidField("url", "cannot hold a user name or password; use material.headers")


def _validate_variables(field: str, variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if "=" in name or "\x00" in name:
            raise InvalidField(field, "a variable's name cannot hold `=` or a NUL")
        _refuse_nul(f"{field}.{name}", value)


def _validate_headers(headers: dict[str, str]) -> None:
    seen: set[str] = set()
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            problem = "a name holds a character that HTTP does not allow"
            raise InvalidField("material.headers", problem)
        field = f"material.headers.{name}"
        if TRANSPORT_HEADERS.fullmatch(name.lower()):
            raise InvalidField(field, "is set by the transport itself")
        if name.lower() in seen:
            raise InvalidField(field, "is given twice")
        seen.add(name.lower())
        if not _HEADER_VALUE.fullmatch(value):
            raise InvalidField(field, "must be printable ASCII, with no line break")


def _refuse_nul(field: str, value: str) -> None:
    if "\x00" in value:
        raise InvalidField(field, "cannot hold a NUL")
