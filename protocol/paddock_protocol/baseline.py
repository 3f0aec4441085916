"""The baseline: what a platform requires of every server, whoever configures it."""

from typing import Annotated

from msgspec import Meta, field, structs

from paddock_protocol.confinement import Confinement
from paddock_protocol.rules import RuleList
from paddock_protocol.shapes import ClosedShape, Location

_Globs = Annotated[list[Location], Meta(max_length=1024)]
_Command = Annotated[list[Annotated[str, Meta(max_length=4096)]], Meta(min_length=1, max_length=65)]


class AllowedServers(ClosedShape, frozen=True):
    """The only servers that may be configured. A list that is left out allows nothing."""

    commands: Annotated[
        list[_Command],
        Meta(max_length=1024, description="Each is an absolute program and its first arguments"),
    ] = []  # noqa: RUF012
    packages: Annotated[_Globs, Meta(description="Globs of npm:NAME and pypi:NAME")] = []  # noqa: RUF012
    urls: Annotated[_Globs, Meta(description="Globs of the URLs of remote servers")] = []  # noqa: RUF012
    variables: Annotated[_Globs, Meta(description="Globs of the names of variables")] = []  # noqa: RUF012


class Baseline(ClosedShape, frozen=True):
    """Its rules and limits apply to every server, on top of the server's own."""

    allow: AllowedServers | None = None
    rules: RuleList = []  # noqa: RUF012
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
