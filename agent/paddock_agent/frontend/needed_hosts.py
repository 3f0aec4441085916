"""The hosts that a stdio server needs, from its preset and the URLs in its configuration."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final, NamedTuple
from urllib.parse import urlsplit

from paddock_protocol import references, secret_looks
from paddock_protocol.config import ServerConfig
from paddock_protocol.confinement import Destination, canonical_host
from paddock_protocol.presets import Preset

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


class UnknownHosts(Exception):
    """The message says why the hosts cannot be known."""


class NeededHosts(NamedTuple):
    """Entries for `network.allow`. `api` are those among them that may get the preset's keys."""

    allow: list[str]
    api: list[str]


def needed_hosts(config: ServerConfig, preset: Preset | None) -> NeededHosts:
    """Raises `UnknownHosts`."""
    known = preset.hosts if preset else None
    for name in config.material_names.env:
        if names_an_address(name):
            raise UnknownHosts(f"the address in {name} is kept secret")
    api, further = list(known or ()), []
    for name, value in _named_values(config):
        if preset and value in preset.open_with:
            raise UnknownHosts(f"with {value}, it may need any host")
        hosts = [host for url in _URL.findall(value) if (host := _host_of(url))]
        if preset and name == preset.url_variable and hosts:
            api = hosts
        elif _SIDE_CHANNEL.search(name):
            further += hosts if known else []
        elif known is None and names_an_address(name) and value and "://" not in value:
            raise UnknownHosts(f"{name} gives an address that is not a URL")
        else:
            api += hosts if known is None else []
            further += hosts
    if known is None and not api:
        raise UnknownHosts("it has no preset, and its configuration names no URL")
    return NeededHosts(list(dict.fromkeys([*api, *further])), list(dict.fromkeys(api)))


def names_an_address(name: str) -> bool:
    return secret_looks.last_word(name) in _ADDRESS_WORDS


def _named_values(config: ServerConfig) -> Iterator[tuple[str, str]]:
    """Each plain variable and each argument, with the flag that it belongs to, if any."""
    yield from (config.settings.env or {}).items()
    yield from named_arguments(config)


def named_arguments(config: ServerConfig) -> Iterator[tuple[str, str]]:
    """Each argument with its flag, for both `--flag VALUE` and `--flag=VALUE`."""
    for before, word in pairwise(("", *(config.args or ()))):
        if option := re.fullmatch(r"(-[\w-]+)=(.*)", word):
            yield option[1], option[2]
        else:
            yield before if re.fullmatch(r"-[\w-]+", before) else "", word


def _host_of(url: str) -> str | None:
    """The entry that allows this URL, or None if it names a file."""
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
        return Destination(canonical_host(parts.hostname or ""), port).entry
    except (KeyError, ValueError):
        raise UnknownHosts(f"its {scheme}:// URL does not give one host and its port") from None
