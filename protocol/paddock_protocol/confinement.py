"""What a stdio server may touch: files, hosts, keys, memory and processes."""

import ipaddress
import re
from collections.abc import Sequence
from typing import Annotated, Final, NamedTuple

from msgspec import Meta, field
from msgspec.structs import replace

from paddock_protocol.shapes import ClosedShape, InvalidField, RevisionNumber, VariableName, narrow

WEB_PORTS: Final = (80, 443)
# A listed path may begin with this, which stands for the folder that the process works in.
PROJECT: Final = "${project}"
ANY_HOST: Final = "*"

_ENTRY: Final = re.compile(r"(\[[^]]*\]|[^:]*)(?::([0-9]{1,5}))?")
_NAME: Final = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# A resolver reads 2130706433, 0x7f.1 and 127.1 as addresses.
_NUMBER: Final = re.compile(r"[0-9]+|0x[0-9a-f]*")
# Only a private network or the machine itself gives a meaning to these names.
_LOCAL_NAME: Final = re.compile(r"[^.]*|.*\.(localhost|local|internal)")
# Programs mix these freely, and a service that listens on `localhost` may have ::1 alone.
_ALSO_COVERED: Final = {"localhost": ("127.0.0.1", "::1"), "127.0.0.1": ("localhost",)}

_Paths = Annotated[list[Annotated[str, Meta(min_length=1, max_length=4096)]], Meta(max_length=64)]
_Hosts = Annotated[list[Annotated[str, Meta(min_length=1, max_length=262)]], Meta(max_length=128)]


class FileLimits(ClosedShape, frozen=True):
    """What it may use besides the system's folders, its program, its HOME and a temporary one.

    A path is absolute, or begins with `${project}`.
    """

    read: Annotated[_Paths, Meta(description="Read-only, even inside `write`")] = []
    write: Annotated[_Paths, Meta(description="These can be read too")] = []
    hide: Annotated[_Paths, Meta(description="Closed, even inside those")] = []

    @property
    def opens_project(self) -> bool:
        return any(path.startswith(PROJECT) for path in (*self.read, *self.write))

    @property
    def exceptions(self) -> list[str]:
        """The paths that take access away inside another, which needs a mount namespace."""
        inner = (path for path in self.read if path not in self.write)
        return [*(p for p in inner if any(lies_in(p, each) for each in self.write)), *self.hide]


class NetworkLimits(ClosedShape, frozen=True):
    """The only hosts that it reaches. An empty list is no network."""

    allow: Annotated[
        _Hosts,
        Meta(description="HOST, *.DOMAIN or * (any public host); without a :PORT, 80 and 443"),
    ]


class Confinement(ClosedShape, frozen=True, kw_only=True):
    """A stdio server's limits. A part that is left out does not limit."""

    files: FileLimits | None = None
    network: NetworkLimits | None = None
    broker: (
        Annotated[
            dict[VariableName, _Hosts],
            Meta(max_length=64, description="Names in `material.env`, and the hosts that get each"),
        ]
        | None
    ) = None
    stand_ins: (
        Annotated[
            dict[VariableName, Annotated[str, Meta(max_length=4096)]],
            Meta(max_length=64, description="What the server gets in the place of a brokered key"),
        ]
        | None
    ) = None
    memory_mib: Annotated[int, Meta(ge=1, le=2**24)] | None = field(default=None, name="memoryMiB")
    processes: Annotated[int, Meta(ge=1, le=2**22)] | None = None

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in Confinement.__struct_fields__)

    @property
    def has_proxy(self) -> bool:
        return bool(self.network or self.broker)

    def normalized(self) -> "Confinement":
        """The form that is stored: without a revision, and without empty mappings."""
        stored = narrow(self, Confinement)
        return replace(stored, broker=self.broker or None, stand_ins=self.stand_ins or None)


class ConfinementAtRevision(Confinement, frozen=True, kw_only=True):
    """A server's limits, with the server's revision."""

    revision: RevisionNumber


class Destination(NamedTuple):
    """A host and port that a server asks for. The host is as `canonical_host` returns it."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{_bracketed(self.host)}:{self.port}"

    @property
    def entry(self) -> str:
        """The entry of `network.allow` that would allow this destination."""
        return _bracketed(self.host) if self.port in WEB_PORTS else str(self)


class HostPattern(NamedTuple):
    """An entry of `network.allow` or of `broker`.

    A wildcard covers the names below `host`. If that is `ANY_HOST`, it covers every public host.
    """

    host: str
    ports: tuple[int, ...]
    wildcard: bool

    @classmethod
    def parse(cls, entry: str) -> "HostPattern":
        """Raises ValueError, whose message says what is wrong with the entry."""
        if "/" in entry or "@" in entry:
            raise ValueError("must be a host with an optional port, not a URL or a range")
        parts = _ENTRY.fullmatch(entry)
        if not parts:
            raise ValueError("must be HOST or HOST:PORT, with an IPv6 address in brackets")
        wildcard = parts[1] == ANY_HOST or parts[1].startswith("*.")
        host = ANY_HOST if parts[1] == ANY_HOST else canonical_host(parts[1].removeprefix("*."))
        if wildcard and address_of(host):
            raise ValueError("a wildcard stands before a domain, not before an address")
        if parts[2] and not 0 < int(parts[2]) < 2**16:
            raise ValueError("a port is from 1 to 65535")
        return cls(host, (int(parts[2]),) if parts[2] else WEB_PORTS, wildcard)

    def covers(self, destination: Destination) -> bool:
        host, port = destination
        if self.host == ANY_HOST:
            address = address_of(host)
            named = address.is_global if address else not _LOCAL_NAME.fullmatch(host)
        elif self.wildcard:
            named = host.endswith(f".{self.host}")
        else:
            named = host == self.host or host in _ALSO_COVERED.get(self.host, ())
        return named and port in self.ports


def canonical_host(host: str) -> str:
    """The canonical spelling of a name or an address. Raises ValueError for anything else."""
    bracketed = host.startswith("[") and host.endswith("]")
    bare = host[1:-1] if bracketed else host.removesuffix(".")
    if address := address_of(bare):
        return str(address)
    if "*" in host:
        raise ValueError("a wildcard is a whole first label, as in *.example.com")
    if not host.isascii():
        raise ValueError("an international name must be in its xn-- form")
    name = bare.lower()
    is_name = len(name) <= 253 and _NAME.fullmatch(name) and not name.startswith("-")
    if bracketed or not is_name or _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise ValueError("not a host name or an IP address")
    return name


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The IP address that `host` spells, or None. IPv4 within IPv6 counts as IPv4."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address


def is_loopback(host: str) -> bool:
    address = address_of(host)
    return address.is_loopback if address else host == "localhost"


def is_allowed(entry: str, allowed: Sequence[str]) -> bool:
    """Whether the entries of `allowed` let a server reach the hosts that `entry` names."""
    host, ports, wildcard = HostPattern.parse(entry)
    example = Destination(f"any.{host}" if wildcard else host, ports[-1])
    return any(HostPattern.parse(each).covers(example) for each in allowed)


def lies_in(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or is beneath it, going by their spelling alone."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def validate_confinement(confinement: Confinement, transport: str) -> None:
    if confinement and transport != "stdio":
        raise InvalidField("confinement", "only a stdio server has a process to confine")
    if files := confinement.files:
        for part in FileLimits.__struct_fields__:
            for index, path in enumerate(getattr(files, part)):
                _validate_path(f"files.{part}[{index}]", path)
    if confinement.network:
        _validate_hosts("network.allow", confinement.network.allow)
    for name, hosts in (confinement.broker or {}).items():
        if "=" in name or not name.isprintable():
            raise InvalidField("broker", "a key must be the name of a variable")
        if not hosts:
            raise InvalidField(f"broker.{name}", "name at least one host that may get the value")
        _validate_hosts(f"broker.{name}", hosts)
        if any(HostPattern.parse(host).host == ANY_HOST for host in hosts):
            raise InvalidField(f"broker.{name}", "with *, the server could send it to anyone")


def describe(confinement: Confinement) -> dict[str, str]:
    """Each part that limits, in words for people."""
    parts = {}
    if files := confinement.files:
        kinds = (("reads", files.read), ("writes", files.write), ("hides", files.hide))
        listed = [f"{verb} {', '.join(paths)}" for verb, paths in kinds if paths]
        parts["files"] = "; ".join(listed) or "only its own"
    if confinement.network:
        parts["network"] = ", ".join(confinement.network.allow) or "none"
    if broker := confinement.broker:
        chosen = {name: f" (as {text})" for name, text in (confinement.stand_ins or {}).items()}
        keys = (f"{name}{chosen.get(name, '')} to {', '.join(broker[name])}" for name in broker)
        parts["broker"] = "; ".join(keys)
    if confinement.memory_mib:
        parts["memory"] = f"{confinement.memory_mib} MiB"
    if confinement.processes:
        parts["processes"] = str(confinement.processes)
    return parts


def _validate_path(part: str, path: str) -> None:
    first, *rest = path.split("/")
    if first not in ("", PROJECT) or "\x00" in path:
        raise InvalidField(part, f"must be an absolute path or begin with {PROJECT}, with no NUL")
    if first == PROJECT and ".." in rest:
        raise InvalidField(part, f"must stay inside {PROJECT}")


def _validate_hosts(part: str, entries: list[str]) -> None:
    for index, entry in enumerate(entries):
        try:
            HostPattern.parse(entry)
        except ValueError as error:
            raise InvalidField(f"{part}[{index}]", str(error)) from None


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
