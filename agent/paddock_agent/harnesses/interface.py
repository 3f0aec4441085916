"""What importing and registering may ask of a harness.

A harness reads several files, its `layers`: the user's, the project's and an administrator's.
Together they are a `HarnessSetup`, which decides what the harness allows.

Importing first finds the file's harness, by its path or else by its content. Only that `Dialect`
is asked where the servers are, which references count, and which rules apply, since the same words
mean other things to other harnesses. The fields of an entry are different. People paste entries
from one harness into another, and no spelling has two meanings, so each is understood in any file.
The fields that nearly all spell alike, such as `command`, `env` and `url`, are in no dialect.

Registering is told which harness is meant, and asks that one `Harness`.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Final, NamedTuple

from paddock_agent.harnesses.common.entry import ServerEntry
from paddock_agent.harnesses.common.restrictions import Restrictions
from paddock_agent.harnesses.common.setup import (
    HarnessPlace,
    HarnessSetup,
    Layer,
    Scope,
    Table,
    distinct_layers,
    scopes_at,
    value_at,
)
from paddock_agent.harnesses.common.variables import Reference
from paddock_agent.harnesses.formats.documents import Document, JsonDocument
from paddock_agent.harnesses.formats.files import ConfigError, Keys
from paddock_protocol.servers import ToolPolicy

USUAL_SERVERS_KEY: Final = "mcpServers"

# About 23 days. A JavaScript timer that is set beyond 2**31 ms fires at once.
NO_LIMIT_SECONDS: Final = 2_000_000


class FieldNames(NamedTuple):
    """A dialect's own keys for the fields of an entry, where they are not the usual ones."""

    type: tuple[str, ...] = ()
    stdio_types: tuple[str, ...] = ()  # Values of `type`.
    remote_types: tuple[str, ...] = ()  # Values of `type` that leave the transport to the URL.
    foreign_types: tuple[str, ...] = ()  # Values of `type` that only the harness can serve.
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


class GrantStore(NamedTuple):
    """The file in which a harness keeps its servers' OAuth tokens.

    Each of `sections` is a table with one grant for each server. `token` is the grant's field
    that holds the token; a login that was never finished leaves a grant without one.
    """

    path: Path
    token: str
    # Returns the server's name, given a grant's key and value.
    server_of: Callable[[Any, Any], object] = lambda key, _: key
    sections: tuple[tuple[str, ...], ...] = ((),)
    syntax: type[Document] = JsonDocument

    def read(self) -> Document:
        return self.syntax.read(self.path)

    def grants(self, document: Document) -> Iterator[tuple[str, Keys]]:
        """Yield the server of each grant, and where the grant is in the document."""
        for section in self.sections:
            if isinstance(table := value_at(document.data, *section), dict):
                for key, grant in table.items():
                    yield str(self.server_of(key, grant)), (*section, key)


class Dialect:
    """How to read one harness's configuration. A subclass overrides what it has."""

    servers_key: ClassVar[str] = USUAL_SERVERS_KEY
    # The files at a project's top, and its folders, in which the harness looks for servers.
    project_files: ClassVar[tuple[str, ...]] = ()
    project_folders: ClassVar[tuple[str, ...]] = ()
    field_names: ClassVar[FieldNames] = FieldNames()
    references: ClassVar[tuple[Reference, ...]] = ()
    # Whether `${workspaceFolder}` and the like are defined.
    has_editor_variables: ClassVar[bool] = False
    # Whether entries of one name are merged. Otherwise the last one counts alone.
    merges_entries: ClassVar[bool] = False
    # The fields of an entry that say what the model may do with the server, not how to reach it.
    rule_fields: ClassVar[tuple[str, ...]] = ()

    # Where things are.

    def layers(self, place: HarnessPlace) -> list[Layer]:
        """The files with servers or with rules for them. Each overrides those before it."""
        return []

    def is_at(self, path: Path) -> bool:
        """Whether a file that is not among the layers is this harness's, as in another HOME."""
        return path.name in self.project_files or path.parent.name in self.project_folders

    def layers_beside(self, path: Path, place: HarnessPlace) -> list[Layer]:
        """The files with rules that belong to a file which `is_at` has accepted."""
        return []

    def recognizes(self, path: Path, data: Table) -> bool:
        """Whether the content is this harness's, for a file whose path does not show it."""
        return bool(scopes_at(data, self.servers_key))

    def read_setup(self, place: HarnessPlace) -> HarnessSetup:
        layers = distinct_layers(self.layers(place))
        return HarnessSetup(place, [layer.read() for layer in layers if layer.exists()])

    def scopes(self, data: Table, place: HarnessPlace) -> list[Scope]:
        """The tables of servers in a file. Each overrides those before it."""
        return scopes_at(data, self.servers_key)

    def with_stored_secrets(self, name: str, entry: Table, place: HarnessPlace) -> Table:
        """Return the entry with the secrets that the harness keeps in another file."""
        return entry

    # What holds for all entries.

    def restrictions(self, setup: HarnessSetup) -> Restrictions:
        """The rules outside the entries."""
        return Restrictions()

    def omissions(self, setup: HarnessSetup) -> list[str]:
        """Notes on rules that an import leaves behind."""
        return []

    def environment(self, setup: HarnessSetup) -> Mapping[str, str]:
        """The variables from which references are filled."""
        return setup.place.environ

    def logins(self, place: HarnessPlace) -> set[str]:
        """The servers for which the harness has an OAuth token."""
        return set()

    # What an entry says in ways that `field_names` cannot express.

    def command(self, entry: ServerEntry, args: Sequence[str]) -> list[str] | None:
        """The words that go before `args`, if `command` is more than a program's name."""
        return None

    def env(self, entry: ServerEntry) -> dict[str, str]:
        return {}

    def headers(self, entry: ServerEntry) -> dict[str, str]:
        return {}

    def tool_policy(self, entry: ServerEntry) -> ToolPolicy | None:
        return None

    def login_field(self, entry: Table) -> str | None:
        """The field that has the harness get credentials itself, in a way that Paddock lacks."""
        return None


class Harness(Dialect, ABC):
    """A dialect that Paddock also writes, with `paddock harness NAME`."""

    name: ClassVar[str]
    title: ClassVar[str]
    syntax: ClassVar[type[Document]] = JsonDocument
    # Whether its model sees no `structuredContent`.
    needs_text: ClassVar[bool] = False
    # Written only into an entry that lacks them, so that a user's own values stay.
    time_limits: ClassVar[Mapping[str, int]] = {"timeout": NO_LIMIT_SECONDS * 1000}

    @abstractmethod
    def user_file(self, place: HarnessPlace) -> Path:
        """The layer that gets Paddock's entries."""

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        """The fields of an entry that runs `argv`."""
        return {"command": argv[0], "args": argv[1:]}

    @staticmethod
    @abstractmethod
    def tool_prefix(server: str) -> str:
        """The prefix of the names that the harness gives to a server's tools."""

    @abstractmethod
    def copy_rules(self, document: Document, old: str, new: str) -> None:
        """Edit the document so that its rules for the server `old` hold for `new` as well."""

    @abstractmethod
    def grant_store(self, place: HarnessPlace) -> GrantStore: ...

    def logins(self, place: HarnessPlace) -> set[str]:
        store = self.grant_store(place)
        with contextlib.suppress(ConfigError):
            document = store.read()
            return {
                server
                for server, keys in store.grants(document)
                if value_at(document.data, *keys, store.token)
            }
        return set()

    def other_projects_settings(self, place: HarnessPlace) -> list[Layer]:
        """Files that are not read here, but whose rules apply in other projects."""
        return []

    def uneditable_rules(self, place: HarnessPlace) -> dict[str, str]:
        """Text that may have rules and cannot be edited, such as an agent's, by where it is."""
        return {}

    def backups(self, place: HarnessPlace) -> list[Path]:
        """The copies that the harness keeps of the user's file, tokens and all."""
        return []
