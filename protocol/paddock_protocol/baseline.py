"""The baseline: what a platform requires of every server, whoever configures it."""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, field, structs

from paddock_protocol.confinement import Confinement
from paddock_protocol.rules import RuleList
from paddock_protocol.servers import ServerSpec
from paddock_protocol.shapes import ClosedShape, Location

_Globs = Annotated[list[Location], Meta(max_length=1024)]
_Command = Annotated[list[Annotated[str, Meta(max_length=4096)]], Meta(min_length=1, max_length=65)]


class AllowedServers(ClosedShape, frozen=True):
    """The only servers that may be configured. A list that is left out allows nothing.

    A command must begin with an entry of `commands`, and may add any arguments. If its folder could
    supply the code, as with a package manager or `python -m NAME`, it starts in / and takes no
    `cwd`. Under `packages`, a server must be locked, name only matching packages, and run the
    package's own program. In `urls`, the scheme, host, port and path each match, and a `*` in the
    host never reaches past it. In every case, the name of each variable must match `variables`.
    PATH, NODE_OPTIONS and the like choose code, so avoid `*` there.
    """

    commands: Annotated[
        list[_Command],
        Meta(max_length=1024, description="Each is an absolute program and its first arguments"),
    ] = []
    packages: Annotated[_Globs, Meta(description="Globs of npm:NAME and pypi:NAME")] = []
    urls: Annotated[_Globs, Meta(description="Globs of the URLs of remote servers")] = []
    variables: Annotated[_Globs, Meta(description="Globs of the names of variables")] = []

    def entry_for(self, spec: ServerSpec) -> list[str] | None:
        """The entry of `commands` with which the server's command begins."""
        argv = [spec.command, *(spec.args or ())]
        return min(
            (each for each in self.commands if argv[: len(each)] == each), key=len, default=None
        )


class Violation(NamedTuple):
    """Why the baseline does not allow a server. `field` is the part of its document at fault."""

    field: str
    cause: str

    def describe(self, server: str) -> str:
        return f"the baseline does not allow server {server}: {self.cause}"


def depends_on_folder(entry: Sequence[str]) -> bool:
    """Whether the working directory could decide which code an entry of `commands` runs.

    A word such as `server.js`, or a module's name, may be looked up there. Some programs also take
    settings from there that load code, whatever their arguments are.
    """
    reads_folder = re.search(r"/(p?np[mx]|yarn|bunx?|deno|uvx?|poetry|pipx|make)$", entry[0])
    is_fixed = (re.fullmatch(r"/.*|-[A-Za-z]|--[a-z-]+(=/.*)?", word) for word in entry)
    return bool(reads_folder) or not all(is_fixed)


class Baseline(ClosedShape, frozen=True):
    """Its rules and limits apply to every server, on top of the server's own.

    Remote servers are limited only by `allow`. With both `allow` and `rules`, `settings.methods` is
    refused. A file limit gives each server a HOME of its own. If it opens `${project}`, a `cwd` or
    `project` must not be hidden, read-only, behind a link, or named with a leading dot.
    """

    allow: AllowedServers | None = None
    rules: RuleList = []
    confinement: Confinement = field(default_factory=Confinement)

    def limits_with(self, own: Confinement) -> Confinement:
        """A stdio server's limits, with the baseline's in the place of those that it lacks.

        Two lists of paths or of hosts cannot be merged into one, because of links and wildcards.
        So where both have such a list, the result has the server's, and whatever enforces it must
        enforce the baseline's as well.
        """
        base = self.confinement
        return structs.replace(
            own,
            files=own.files or base.files,
            network=own.network or base.network,
            memory_mib=min(filter(None, (own.memory_mib, base.memory_mib)), default=None),
            processes=min(filter(None, (own.processes, base.processes)), default=None),
        )
