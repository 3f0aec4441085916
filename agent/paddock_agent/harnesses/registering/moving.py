"""The edits that give a harness Paddock's entries, and take away its own for the same servers."""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from paddock_agent.harnesses.common import renaming
from paddock_agent.harnesses.common.launchers import LaunchCommand, argv_of, registered_dir
from paddock_agent.harnesses.common.restrictions import ServerFacts
from paddock_agent.harnesses.common.setup import (
    ConfigFile,
    HarnessPlace,
    HarnessSetup,
    Layer,
    deep_merged,
    distinct_layers,
    value_at,
)
from paddock_agent.harnesses.common.variables import any_of
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.formats.files import ConfigError, same_file
from paddock_agent.harnesses.importing.sources import scopes_of
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.registering import safekeeping
from paddock_agent.harnesses.registering.survey import (
    DaemonServers,
    ForeignEntry,
    only_has_rules,
    survey,
)
from paddock_agent.harnesses.table import DIALECTS
from paddock_protocol.hello import ServerDestination

Outcome = Literal["added", "updated", "unchanged", "replaced", "removed", "conflict"]


def reference_in(text: str) -> str | None:
    """The first part of `text` that some harness would fill in, if an entry held it."""
    found = any_of(each for dialect in DIALECTS for each in dialect.references).search(text)
    return found[0] if found else None


class Move:
    """One run of `paddock harness`. It edits documents, and the caller writes them."""

    def __init__(
        self,
        harness: Harness,
        place: HarnessPlace,
        file: Path | None,
        replace: bool,
        *,
        may_lose_keys: bool = False,
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.retired: list[ForeignEntry] = []
        # Entries for servers that Paddock does not have.
        self.outside: list[ForeignEntry] = []
        # What still shadows or bypasses Paddock.
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._harness = harness
        self._replace = replace
        self._may_lose_keys = may_lose_keys
        self._elsewhere: list[ConfigFile] = []
        self._cleaned: list[Document] = []
        self._logins = harness.logins(place) if replace else set()
        self._reasons_to_keep: dict[ForeignEntry, str] = {}

        path = (file or harness.user_file(place)).absolute()
        layers = distinct_layers(harness.layers(place))
        own = next((each for each in layers if same_file(each.path, path)), None)
        self.target = ConfigFile(own or Layer(path, "user"), harness.syntax.read(path))
        # If the harness does not read the file in this folder, no other file bears on it.
        self._is_read = own is not None
        self._setup = HarnessSetup(place, list(self._read(layers)) if own else [self.target])
        # These are Paddock's entries as they were before any edit.
        self._paddock_entries = list(self._find_paddock_entries())

    @property
    def changed(self) -> list[Document]:
        """The edited documents. Rules come first, so that no entry is written before its rules."""
        files = sorted(
            [*self._elsewhere, *self._setup.files],
            key=lambda f: (f.layer.holds_servers, f is self.target),
        )
        return [each for each in (*(f.document for f in files), *self._cleaned) if each.changed]

    def run(
        self,
        launchers: Sequence[LaunchCommand],
        servers: Sequence[ServerDestination],
        runtime_dir: str,
        mcp_url: str | None,
    ) -> None:
        key = self._harness.servers_key
        if not isinstance(self.target.data.get(key, {}), dict):
            raise ConfigError(
                f"cannot register servers: `{key}` is not an object; correct the file"
            )
        served = DaemonServers(servers, {launcher.name for launcher in launchers}, mcp_url)
        staying = [
            found
            for found in survey(self._harness, self._setup, served)
            if not self._retire(found, served, runtime_dir)
        ]
        for launcher in launchers:
            self._register(launcher, staying)
        self._remove_stale(runtime_dir)
        for found in staying:
            self._report(found)
        renamed = [(e.name, e.server) for e in self.retired if e.server and e.server != e.name]
        if renamed:
            here = [file.layer for file in self._setup.files]
            others = self._harness.other_projects_settings(self._setup.place)
            self._elsewhere = list(self._read(distinct_layers(here + others)[len(here) :]))
        for old, new in dict.fromkeys(renamed):
            self._carry_rules(old, new)
        if self._replace and self._is_read:
            self._clean_up(served, staying)
        self._report_blocked(launchers)

    def remove_entries(self) -> None:
        """Remove Paddock's entries, whichever daemon they name."""
        others = survey(self._harness, self._setup, DaemonServers())
        self._remove_stale(None)
        for found in others:
            if only_has_rules(self._harness, found):
                self._report(found)

    def _read(self, layers: Sequence[Layer]) -> Iterator[ConfigFile]:
        for layer in layers:
            if layer is self.target.layer:
                yield self.target
            elif layer.exists():
                try:
                    yield layer.read()
                except ConfigError as error:
                    (self.problems if self._replace else self.notes).append(str(error))

    def _may_edit(self, file: ConfigFile) -> bool:
        return file is self.target or file.layer.owner == "user"

    def _retire(self, found: ForeignEntry, served: DaemonServers, runtime_dir: str) -> bool:
        if not (self._replace and found.server and not found.doubt and self._may_edit(found.file)):
            return False
        still_applies = found.name in served.registering and found.file is not self.target
        if still_applies and only_has_rules(self._harness, found):
            return False
        for server in (each for each in served.servers if each.name == found.server):
            reason = safekeeping.reason_to_keep(found, server, self._logins)
            if not (reason or self._may_lose_keys):
                reason = safekeeping.possible_loss(found, server, runtime_dir)
            if reason:
                self._reasons_to_keep[found] = reason
                return False
        found.file.document.remove(found.keys)
        self.retired.append(found)
        return True

    # Paddock's entries.

    def _find_paddock_entries(self) -> Iterator[tuple[Document, tuple[str, ...], dict[str, Any]]]:
        for file, scope in scopes_of(self._harness, self._setup):
            moves_with_target = self.target.layer.owner == file.layer.owner == "user"
            if (file is self.target or moves_with_target) and not file.layer.optional:
                for name, entry in scope.entries.items():
                    if registered_dir(name, entry) and len(scope.keys) == 1:
                        yield file.document, (*scope.keys, name), entry

    def follows(self, name: str) -> bool:
        """Whether an earlier run gave this server `--follow`; or, if it is new, all the others."""
        argvs = {keys[-1]: argv_of(entry) for _, keys, entry in self._paddock_entries}
        flags = {n: "--follow" in argv for n, argv in argvs.items() if argv[1] != "--set"}
        return flags.get(name, bool(flags) and all(flags.values()))

    def _register(self, launcher: LaunchCommand, staying: Sequence[ForeignEntry]) -> None:
        harness, name = self._harness, launcher.name
        if name in self.outcomes:
            raise ConfigError(f"cannot register the tool set as `{name}`: a server has that name")
        keys = (harness.servers_key, name)
        retired = [each for each in self.retired if each.server == name]
        rules: dict[str, Any] = {}
        for each in retired:
            own = {key: value for key, value in each.written.items() if key in harness.rule_fields}
            if not each.file.layer.optional or each.file is self.target:
                rules = deep_merged([rules, own])
            elif own:
                # A profile's rules hold only under that profile, so they stay in its file.
                each.file.document.put(keys, own)
        fields = harness.launch_fields(launcher.argv)
        if ours := [each for each in self._paddock_entries if each[1] == keys]:
            changed = False
            for document, _, entry in ours:
                # Field by field, to keep what the user or the harness has added to the entry.
                for key, value in {**harness.time_limits, **rules, **entry, **fields}.items():
                    if entry.get(key) != value:
                        document.put((*keys, key), value)
                        changed = True
            self.outcomes[name] = "replaced" if retired else "updated" if changed else "unchanged"
            return
        is_taken = value_at(self.target.data, *keys) is not None and not any(
            each.file is self.target and each.keys == keys for each in self.retired
        )
        if is_taken or self._would_merge(name, staying):
            self.outcomes[name] = "conflict"
            if not any(each.server == name for each in staying):
                self.problems.append(self._name_conflict(name, self.target.path))
            return
        self.target.document.put(keys, {**fields, **harness.time_limits, **rules})
        self.outcomes[name] = "replaced" if retired else "added"

    def _would_merge(self, name: str, staying: Sequence[ForeignEntry]) -> bool:
        """Whether the harness would merge Paddock's entry with another, and then fail to start."""
        return self._harness.merges_entries and any(
            each.name == name and each.counts_here and not only_has_rules(self._harness, each)
            for each in staying
            if self._may_edit(each.file)
        )

    def _remove_stale(self, runtime_dir: str | None) -> None:
        wanted = set(self.outcomes)
        for document, keys, entry in self._paddock_entries:
            if keys[-1] not in wanted and runtime_dir in (None, registered_dir(keys[-1], entry)):
                document.remove(keys)
                self.outcomes[keys[-1]] = "removed"

    # The rules and credentials of retired entries.

    def _carry_rules(self, old: str, new: str) -> None:
        unedited = []
        for file in (*self._setup.files, *self._elsewhere):
            # The edits so far have changed the indexes in its lists.
            file.document.reparse()
            if self._may_edit(file):
                self._harness.copy_rules(file.document, old, new)
            elif self._needs_new_rules(file, old, new):
                unedited.append(str(file.path))
        before, after = (self._harness.tool_prefix(name).rstrip("_") for name in (old, new))
        if self._is_read:
            for where, text in self._harness.uneditable_rules(self._setup.place).items():
                if renaming.mentions(text, before) and not renaming.mentions(text, after):
                    unedited.append(where)
        self.problems += [
            f"{path} has rules for `{old}`, which is now `{new}`; write them for that name too"
            for path in unedited
        ]

    def _needs_new_rules(self, file: ConfigFile, old: str, new: str) -> bool:
        scratch = copy.copy(file.document)
        try:
            self._harness.copy_rules(scratch, old, new)
        except ConfigError:
            return True
        return scratch.changed

    def _clean_up(self, served: DaemonServers, staying: Sequence[ForeignEntry]) -> None:
        harness, place = self._harness, self._setup.place
        gone = {each.name for each in self.retired} - {each.name for each in staying}
        try:
            self._cleaned += safekeeping.without_grants(harness, place, gone)
        except ConfigError as error:
            self.problems.append(str(error))
        self.problems += safekeeping.stray_copies(self._setup, self.retired, staying)
        self.notes += [
            f"{each.written['envFile']} still holds the variables of `{each.name}`; "
            "delete it if nothing else needs them"
            for each in self.retired
            if each.secrets and each.written.get("envFile")
        ]
        for path in filter(os.path.isfile, harness.backups(place)):
            try:
                self._cleaned.append(
                    safekeeping.cleaned_backup(harness, place, path, served, staying)
                )
            except ConfigError as error:
                self.notes.append(f"{error}, or delete it: it may hold credentials")

    # Reports on the entries that stay.

    def _report(self, found: ForeignEntry) -> None:
        if only_has_rules(self._harness, found) and self.outcomes.get(found.name) != "conflict":
            orphaned = found.name not in self.outcomes
            if orphaned and any(each.name == found.name for each in self.retired):
                self.problems.append(
                    f"{found.where} has rules for an entry that is gone; "
                    f"the server is now Paddock's `{found.server}`"
                )
            elif self.outcomes.get(found.name) == "removed":
                self.notes.append(
                    f"{found.where} has rules for an entry that is gone; remove them, "
                    f"or {self._harness.title} may refuse that file"
                )
            return
        if found.server is None:
            if not found.scope.elsewhere:
                self.outside.append(found)
            return
        if reason := self._reasons_to_keep.get(found):
            self.problems.append(
                f"{found.where} stays, since Paddock's `{found.server}` {reason} and try again, "
                "or remove the entry yourself"
            )
            return
        if found.doubt:
            self.problems.append(
                f"{found.where} may bypass `{found.server}`: {found.doubt}; "
                "remove it, or import it under another name"
            )
            return
        if self.outcomes.get(found.name) == "conflict" and self._may_edit(found.file):
            self.problems.append(self._name_conflict(found.name, found.file.path))
            return
        verb = "shadows" if found.name == found.server else "bypasses"
        remedy = (
            "remove it, or give --replace"
            if self._may_edit(found.file)
            else "that file is shared, so remove the entry yourself"
        )
        self.problems.append(f"{found.where} {verb} Paddock's `{found.server}`; {remedy}")

    def _name_conflict(self, name: str, path: Path) -> str:
        remedy = "remove it" if self._replace else "remove it, or give --replace"
        return f"cannot register `{name}`: {path} has another entry of that name; {remedy}"

    def _report_blocked(self, launchers: Sequence[LaunchCommand]) -> None:
        setup = self._setup
        for file in setup.files:
            file.document.reparse()
        try:
            restrictions = self._harness.restrictions(setup)
        except ConfigError as error:
            self.notes.append(f"cannot read {self._harness.title}'s settings: {error}")
            return
        scopes = list(scopes_of(self._harness, setup))
        for name, argv in launchers:
            entry = deep_merged(
                each
                for file, scope in scopes
                if isinstance(each := scope.entries.get(name), dict) and not file.layer.optional
            )
            is_allowed = restrictions.enables(ServerFacts(name, argv=argv))
            if entry.get("enabled") is False or not is_allowed:
                lost = any(each.server == name for each in self.retired)
                (self.problems if lost else self.notes).append(
                    f"{self._harness.title}'s own settings keep it from starting `{name}`; "
                    "allow Paddock's entry there"
                )
