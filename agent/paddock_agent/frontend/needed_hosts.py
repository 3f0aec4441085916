"""The hosts that a stdio server needs, from its preset and the URLs in its configuration."""

import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Final, NamedTuple
from urllib.parse import urlsplit

from paddock_protocol import references, secret_looks
from paddock_protocol.config import ServerConfig
from paddock_protocol.confinement import Destination, address_of, canonical_host, is_loopback
from paddock_protocol.package_commands import request_of
from paddock_protocol.presets import Preset

Resolver = Callable[[str], list[str]]

_URL_PARAMETER: Final = re.compile(r"(?i)((web|page|site|target)_?)?urls?")
_URL: Final = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*+://[^\s\"']*")
_PORTS: Final = {
    **dict.fromkeys(("http", "ws", "https", "wss"), 443),
    **dict.fromkeys(("postgres", "postgresql"), 5432),
    **dict.fromkeys(("mysql", "mariadb"), 3306),
    **dict.fromkeys(("redis", "rediss"), 6379),
    "mongodb": 27017,
}
_FILE_SCHEMES: Final = ("file", "sqlite", "duckdb")

# These match the name of a flag or a variable. The first kind of URL is that of a way to a host, or
# of a side channel, and so says nothing about the hosts that the server's tools need.
_SIDE_CHANNEL: Final = re.compile(r"(?i)proxy|redirect|callback|origin|otel|otlp|registry|index")
_ADDRESS_WORDS: Final = ("url", "uri", "dsn", "endpoint", "host", "hostname", "server", "string")
_NAMES_NO_SERVICE: Final = re.compile(
    "mcp|api|base|service|upstream|backend|app|my|auth|access|personal|client|bearer|db|database|"
    f"pg|(api)?key|token|secret|(pg)?password|{'|'.join(_ADDRESS_WORDS)}"
)


class UnknownHosts(Exception):
    """The message says why the hosts cannot be known."""


class NeededHosts(NamedTuple):
    """Entries for `network.allow`. `api` are those among them that get the preset's keys.

    `broker_obstacle` says why a broker for `api` might not reach every request that needs a key.
    """

    allow: list[str]
    api: list[str]
    broker_obstacle: str | None


def needed_hosts(config: ServerConfig, preset: Preset | None, resolve: Resolver) -> NeededHosts:
    """Raises `UnknownHosts`."""
    known = preset.hosts if preset else None
    for name in config.material_names.env:
        if names_an_address(name):
            raise UnknownHosts(f"the address in {name} is kept secret")
    api, obstacle = list(known or ()), None
    named: list[Destination] = []
    for name, value in (*(config.settings.env or {}).items(), *named_arguments(config)):
        if preset and value in preset.open_with:
            raise UnknownHosts(f"with {value}, it may need any host")
        found = [each for url in _URL.findall(value) if (each := _destination_of(url))]
        if _SIDE_CHANNEL.search(name):
            named += found if known else []
            continue
        if known is None and names_an_address(name) and value and "://" not in value:
            raise UnknownHosts(f"{name} gives an address that is not a URL")
        named += found
        if found and preset and name == preset.url_variable:
            api = [found[0].entry]
            if value.lower().startswith("http:") and not is_loopback(found[0].host):
                obstacle = f"the broker sends no key over plain HTTP, which {name} asks for"
        elif found and found[0].entry not in api:
            obstacle = f"it may also send the key to {found[0].entry}"
    if known is None and not named:
        raise UnknownHosts("it has no preset, and its configuration names no URL")
    if known is None:
        _require_no_other_service(config)
    entries = [*api, *(entry for each in named for entry in _entries(each, resolve))]
    return NeededHosts(list(dict.fromkeys(entries)), api, obstacle)


def why_any_host(input_schemas: Mapping[str, object]) -> str | None:
    """Why the hosts in a server's URLs cannot be enough, if the schemas of its tools show that."""
    for tool, schema in input_schemas.items():
        match schema:
            case {"required": [*names]} if any(_URL_PARAMETER.fullmatch(str(n)) for n in names):
                return f"its tool {tool} takes a URL, which may be at any host"
    return None


def _require_no_other_service(config: ServerConfig) -> None:
    """A server often has one service's URL, and a key for another whose host is built in."""
    if (request := request_of(config.command, config.args)) and request.name == "mcp-remote":
        raise UnknownHosts("its login may be renewed at a host that only the remote server names")
    pairs = (*(config.settings.env or {}).items(), *named_arguments(config))
    urls = [(name, url) for name, value in pairs for url in _URL.findall(value)]
    urls = [(name, url) for name, url in urls if not _SIDE_CHANNEL.search(name)]
    # A web address under a name such as API_URL may be that of any service.
    if any(url.lower().startswith("http") and not _service_in(name) for name, url in urls):
        return
    mentioned = " ".join(word for pair in urls for word in pair).lower()
    for name in filter(secret_looks.names_a_secret, config.material_names.env):
        if (service := _service_in(name)) and service not in mentioned:
            raise UnknownHosts(f"none of its URLs is for the service that {name} is for")


def _service_in(name: str) -> str | None:
    """The first word of a name that could be a service's, as in OPENAI_API_KEY."""
    words = re.findall("[a-z]+", name.lower())
    return next((word for word in words if not _NAMES_NO_SERVICE.fullmatch(word)), None)


def addresses_of(host: str) -> list[str]:
    """A `Resolver`. It gives none for a name that only the sandbox's proxy can resolve."""
    with suppress(OSError, UnicodeError):
        return sorted({str(each[4][0]) for each in socket.getaddrinfo(host, None)})
    return []


def _entries(destination: Destination, resolve: Resolver) -> Iterator[str]:
    """A listed name leads to a private address only if that address is listed too."""
    yield destination.entry
    if not (address_of(destination.host) or is_loopback(destination.host)):
        for address in filter(None, map(address_of, resolve(destination.host))):
            if not address.is_global:
                yield Destination(str(address), destination.port).entry


def names_an_address(name: str) -> bool:
    return secret_looks.last_word(name) in _ADDRESS_WORDS


def named_arguments(config: ServerConfig) -> Iterator[tuple[str, str]]:
    """Each argument with its flag, for both `--flag VALUE` and `--flag=VALUE`."""
    for before, word in pairwise(("", *(config.args or ()))):
        if option := re.fullmatch(r"(-[\w-]+)=(.*)", word):
            yield option[1], option[2]
        else:
            yield before if re.fullmatch(r"-[\w-]+", before) else "", word


def _destination_of(url: str) -> Destination | None:
    """None if the URL names a file."""
    scheme = url.partition(":")[0].lower()
    kind = scheme.partition("+")[0]
    if kind in _FILE_SCHEMES:
        return None
    try:
        # A secret in the login leaves the host readable. One in the host leaves no valid name.
        parts = urlsplit(references.REFERENCE.sub("$", url))
        port = parts.port or _PORTS[kind]
        if scheme.endswith("+srv"):
            raise ValueError("its hosts are in DNS records")
        return Destination(canonical_host(parts.hostname or ""), port)
    except (KeyError, ValueError):
        raise UnknownHosts(f"its {scheme}:// URL does not give one host and its port") from None
