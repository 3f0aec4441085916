"""Stores what stdio servers have listed, so that they need not be started to list it again.

Theory of operation. A server may list different things for different clients, and in different
folders. So its `ListingStore` keeps each `Snapshot` with the kind of client and the folders that it
was seen for. One that two folders have given, and none has contradicted, answers for new ones too.

A snapshot is valid only for the program that produced it. The `ProgramVersion` is therefore taken
before each start, and a snapshot is stored together with it. Pins and masking are applied on the
way out, so a snapshot may contain a credential, and is deleted in the same step as the credential.

A locked server's program does not change by itself, so its snapshots last much longer. That assumes
that each start gives the same lists. The store therefore keeps a digest of each list, also when it
drops the snapshot. Once two starts differ, in whatever folders, the server `varies`.
"""

import hashlib
import os
import time
from functools import partial
from typing import Final, NamedTuple, TypeVar

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from paddock_protocol import __version__
from paddock_protocol.servers import Material
from paddock_supervisor.state.listing_files import ListingFiles
from paddock_supervisor.state.program_stamps import Stamp, stamp_of
from paddock_supervisor.state.stored import StoredServer

K = TypeVar("K")
V = TypeVar("V")

MOST_SNAPSHOTS: Final = 8
# In place of a list, these say that the server has no such method, or answered with another error.
NO_SUCH_METHOD: Final = b""
FAILED: Final = b"failed"

_LIFETIME_SECONDS: Final = 3600
_LOCKED_LIFETIME_SECONDS: Final = 30 * 24 * 3600
_STAMP_SECONDS: Final = 2.0
# The agent can name folders without end.
_MOST_FOLDERS: Final = 64
_MOST_DIGESTS: Final = 128


class Snapshot(Struct, frozen=True):
    """A server's handshake, and its lists by method."""

    version: str
    capabilities: bytes
    info: bytes
    other_fields: bytes
    lists: dict[str, bytes]


class ProgramVersion(NamedTuple):
    """What a process was started from. `ListingStore.forget` begins a new `generation`."""

    generation: int
    definition: bytes
    folder: str
    stamp: Stamp


class _Entry(Struct, frozen=True):
    """`key` is the kind of client. `server_id` is the id that the server had at `seen_at`."""

    key: bytes
    folders: list[str]
    stamp: Stamp
    server_id: str
    seen_at: float
    snapshot: Snapshot


class _Contents(Struct):
    """`entries` has the oldest first. `digests` has one for each list, client and program."""

    definition: bytes
    entries: list[_Entry]
    digests: dict[bytes, bytes] = {}
    varies: bool = False


class ListingStore:
    """One server's snapshots at one revision. Making it removes the file of another definition.

    A `folder` is the working directory of a process that follows a project. None is `--workdir`.
    """

    def __init__(self, listing_files: ListingFiles, stored: StoredServer) -> None:
        self._files = listing_files
        self._stored = stored
        # This finds the file even after the server has become a remote one, which has no tenancy.
        self._named_by = replace(stored.record, material=Material())
        self._generation = 0
        self._closed = False
        self._stamps: dict[str, Stamp] = {}
        # A hung file system must not take the threads that the database needs.
        self._thread = trio.CapacityLimiter(1)
        try:
            data = listing_files.read(stored.record)
            self._contents = msgspec.msgpack.decode(data, type=_Contents)
        except msgspec.DecodeError:
            # A file in another format has no snapshots that we can read, but may hold a credential.
            self._contents = _Contents(b"", [])
        self._follow_definition()

    def __bool__(self) -> bool:
        return bool(self._contents.entries)

    @property
    def varies(self) -> bool:
        """Whether two starts of the same program have given different lists."""
        return self._contents.varies

    async def check_program(self, folder: str | None = None) -> ProgramVersion:
        """Look at the program's files. `get` answers by what was last found for its folder."""
        folder = folder or self._files.workdir
        generation, definition = self._generation, self._definition()
        stamp = await self._take_stamp(folder)
        _insert_newest(self._stamps, folder, stamp, _MOST_FOLDERS)
        self._follow_definition()
        return ProgramVersion(generation, definition, folder, stamp)

    def get(self, key: bytes, folder: str | None = None) -> Snapshot | None:
        folder = folder or self._files.workdir
        stamp = self._stamps.get(folder)
        entries = [e for e in self._contents.entries if e.key == key and self._is_valid(e, stamp)]
        entry = next((entry for entry in entries if folder in entry.folders), None)
        if entry is None and len(entries) == 1 and len(entries[0].folders) > 1 and not self.varies:
            entry = entries[0]
        return entry.snapshot if entry else None

    def put(self, version: ProgramVersion, key: bytes, snapshot: Snapshot) -> None:
        """Keep what a fresh process has said."""
        generation, definition, folder, stamp = version
        if self._closed or (generation, definition) != (self._generation, self._definition()):
            return
        self._follow_definition()
        self._note_digests(version, key, snapshot)
        folders: list[str] = []
        entries: list[_Entry] = []
        has_changed = self.get(key, folder) not in (None, snapshot)
        for entry in self._contents.entries:
            others = [each for each in entry.folders if each != folder]
            if entry.key == key and entry.snapshot == snapshot and self._is_valid(entry, stamp):
                folders += others
            elif entry.key != key and not has_changed:
                entries.append(entry)
            # What has changed in this folder for one client has probably changed there for all.
            elif others:
                entries.append(replace(entry, folders=others))
        folders = [*folders, folder][-_MOST_FOLDERS:]
        entries.append(_Entry(key, folders, stamp, self._stored.record.id, time.time(), snapshot))
        self._save([entry for entry in entries if self._is_recent(entry)][-MOST_SNAPSHOTS:])

    def invalidate(self) -> None:
        """Drop all snapshots. A running process may supply new ones."""
        self._follow_definition()
        if self:
            self._save([])

    def forget(self) -> None:
        """Drop all snapshots, and accept none from the processes that have been started so far."""
        self._generation += 1
        self.invalidate()

    def reset(self) -> None:
        """Forget the snapshots, and also that any starts have differed."""
        self._contents.digests, self._contents.varies = {}, False
        self.forget()

    def delete(self) -> None:
        """Leave nothing of a server that has been removed."""
        if not self._closed:
            self._files.remove(self._named_by)
            self.close()

    def close(self) -> None:
        """Leave the file to the next revision, or the next daemon."""
        self._closed = True
        self._contents = _Contents(b"", [])

    async def _take_stamp(self, folder: str) -> Stamp:
        """If the file system does not answer in time, the stamp matches no other."""
        with trio.move_on_after(_STAMP_SECONDS):
            take = partial(stamp_of, self._stored.record, folder)
            return await trio.to_thread.run_sync(take, abandon_on_cancel=True, limiter=self._thread)
        return Stamp(os.urandom(16), os.urandom(16))

    def _is_valid(self, entry: _Entry, stamp: Stamp | None) -> bool:
        if stamp is None or not self._is_recent(entry):
            return False
        # A new id means a reboot, a fork or an image, so the program's files may be copies.
        is_inherited = entry.server_id != self._stored.record.id
        return entry.stamp.portable == stamp.portable if is_inherited else entry.stamp == stamp

    def _is_recent(self, entry: _Entry) -> bool:
        is_steady = self._stored.record.lock and not self.varies
        lifetime = _LOCKED_LIFETIME_SECONDS if is_steady else _LIFETIME_SECONDS
        # The wall clock, since files outlast the daemon. If it was set back, the age is unknown.
        return 0 <= time.time() - entry.seen_at < lifetime

    def _note_digests(self, version: ProgramVersion, key: bytes, snapshot: Snapshot) -> None:
        contents = self._contents
        for method, result in snapshot.lists.items():
            if result == FAILED:
                continue
            asked = _digest((method, key, version.stamp.portable))
            digest = _digest(result)
            contents.varies |= contents.digests.get(asked, digest) != digest
            _insert_newest(contents.digests, asked, digest, _MOST_DIGESTS)

    def _save(self, entries: list[_Entry]) -> None:
        self._contents.entries = entries
        record, data = self._stored.record, msgspec.msgpack.encode(self._contents)
        # Even with no snapshot, a locked server's file says whether it varies.
        if not ((entries or record.lock) and self._files.write(record, data)):
            self._contents.entries = []
            self._files.remove(record)

    def _follow_definition(self) -> None:
        """Begin again if the definition has changed, as by a rotation or a first lock."""
        # The lock is no part of a `ProgramVersion`, since the first start is what records it.
        definition = _digest((self._definition(), self._stored.record.lock))
        if not self._closed and self._contents.definition != definition:
            self._contents = _Contents(definition, [])
            self._files.remove(self._named_by)

    def _definition(self) -> bytes:
        """A digest of what a process is started with. It stays the same in a fork or an image."""
        record = self._stored.record
        program = record.spec.command, record.spec.args, record.settings.cwd or ""
        access = record.run_as, record.confinement.files or None, record.missing
        return _digest((__version__, program, access, record.variables()))


def _insert_newest(table: dict[K, V], key: K, value: V, most: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


def _digest(facts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="deterministic")).digest()[:16]
