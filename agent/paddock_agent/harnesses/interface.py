"""What importing and registering may ask of a harness.

Theory of operation. A file to import can have any name, and people paste entries from one harness
into another, so importing does not decide whose file it has. It asks every `Dialect`, and puts the
answers together. That works because their spellings do not clash: a dialect answers for what it
finds in its own words, and by default finds nothing. What nearly all harnesses spell alike, such as
`command`, `args`, `env`, `url` and `headers`, belongs to none of them.

Registering is told which harness is meant, and asks that one `Harness`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Final, NamedTuple

from paddock_agent.harnesses.common.config_file import ConfigFile, Scope, Table
from paddock_agent.harnesses.common.entry import Entry
from paddock_agent.harnesses.common.restrictions import Restrictions
from paddock_agent.harnesses.common.variables import Reference
from paddock_agent.harnesses.formats.documents import Document, JsonDocument

USUAL_SERVERS_KEY: Final = "mcpServers"

# About 23 days. A JavaScript timer that is set beyond 2**31 ms fires at once.
NO_LIMIT_SECONDS: Final = 2_000_000


class Spellings(NamedTuple):
    """A dialect's own keys for the fields of an entry, where they are not the usual ones."""

    type: tuple[str, ...] = ()
    stdio_types: tuple[str, ...] = ()  # Values of `type`.
    remote_types: tuple[str, ...] = ()  # Values of `type` that leave the transport to the URL.
    env: tuple[str, ...] = ()
    url: tuple[str, ...] = ()
    http_url: tuple[str, ...] = ()  # A URL that is known to speak Streamable HTTP.
    headers: tuple[str, ...] = ()
    oauth: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()  # Beside the OAuth object.
    client_id: tuple[str, ...] = ()  # Inside it.
    client_secret: tuple[str, ...] = ()
    allowed_tools: tuple[str, ...] = ()
    denied_tools: tuple[str, ...] = ()


class Dialect:
    """How to read one harness's configuration. A subclass overrides what it has."""

    servers_key: ClassVar[str] = USUAL_SERVERS_KEY
    # The files at a project's top, and its folders, in which the harness looks for servers.
    project_files: ClassVar[tuple[str, ...]] = ()
    project_folders: ClassVar[tuple[str, ...]] = ()
    spellings: ClassVar[Spellings] = Spellings()
    references: ClassVar[tuple[Reference, ...]] = ()

    # Where things are.

    def user_folders(self, environ: Mapping[str, str]) -> list[Path]:
        """Folders besides the home that hold one of `project_files`, and yet are no project."""
        return []

    def scopes(self, file: ConfigFile) -> list[Scope]:
        """Each place in `file` that has servers for the user, or for `file.project`."""
        return file.scopes_at(self.servers_key)

    def settings_beside(self, file: ConfigFile) -> list[Table]:
        """If the path is this harness's, what its other files say about the servers."""
        return []

    def unread_rules(self, file: ConfigFile) -> list[Path]:
        """Where the harness has further rules for these servers, in a form that is not read."""
        return []

    # What holds for a whole file.

    def restrictions(self, settings: Sequence[Table]) -> Restrictions:
        """The rules outside the entries. `settings` has the file, its scopes and those beside."""
        return Restrictions()

    def omissions(self, file: ConfigFile) -> list[str]:
        """Notes on the parts of `file` that an import leaves behind."""
        return []

    def fills_references(self, file: ConfigFile, entries: Table) -> bool:
        """Whether `references` count in this file, or are plain text."""
        return True

    def predefined_variables(self, project: Path) -> dict[str, str]:
        return {}

    # What an entry says in ways that `spellings` cannot express.

    def command(self, entry: Entry, args: Sequence[str]) -> list[str] | None:
        """The words that go before `args`, if `command` is more than a program's name."""
        return None

    def env(self, entry: Entry) -> dict[str, str]:
        return {}

    def headers(self, entry: Entry) -> dict[str, str]:
        return {}

    def allowed_tools(self, entry: Entry) -> list[str] | None:
        return None


class Harness(Dialect, ABC):
    """A dialect that Paddock also writes, with `paddock harness NAME`."""

    name: ClassVar[str]
    title: ClassVar[str]
    # The variable that moves the user's files.
    moved_by: ClassVar[str]
    syntax: ClassVar[type[Document]] = JsonDocument
    # Whether its model sees no `structuredContent`.
    needs_text: ClassVar[bool] = False

    @abstractmethod
    def user_files(self, environ: Mapping[str, str]) -> list[Path]:
        """The files that may hold the user's servers. The first is the one to create."""

    @abstractmethod
    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        """The fields of an entry that runs `argv`."""

    @abstractmethod
    def time_limits(self) -> dict[str, int]:
        """Written into an entry that lacks them, so a user's own values stay."""
