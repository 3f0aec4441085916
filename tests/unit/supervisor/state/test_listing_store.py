"""The files of remembered listings are a cache: bounded, and harmless when they are wrong."""

import random
import time

import msgspec
import pytest
from msgspec.structs import replace

from paddock_protocol.packages import PackageLock
from paddock_protocol.servers import Material, ServerSpec, Settings, ToolPolicy
from paddock_supervisor.state.listing_files import SERVER_BYTES, ListingFiles
from paddock_supervisor.state.listing_store import MOST_SNAPSHOTS, ListingStore, Snapshot
from paddock_supervisor.state.program_stamps import stamp_of
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer

DAY = 24 * 3600


def new_server(command="server", *args):
    fields = {"enabled": True, "authentication": "none", "tool_policy": ToolPolicy("all", [])}
    spec = ServerSpec(name="s", transport="stdio", command=command, args=list(args), **fields)
    return StoredServer(ServerRecord.new(spec), None)


def snapshot(size=10):
    return Snapshot("2025-11-25", b"{}", b"{}", b"{}", {"tools/list": b"x" * size})


async def remembering(listing_files, stored, size=10):
    store = ListingStore(listing_files, stored)
    store.put(await store.check_program(), b"key", snapshot(size))
    return store


def locked(stored, version="1.0.0"):
    stored.record = replace(stored.record, lock=PackageLock("npm", "server", version, "0" * 16, ()))
    return stored


@pytest.mark.parametrize(
    ("kind", "seconds", "kept"),
    [
        *(("plain", 3590, True), ("plain", 3601, False), ("plain", -60, False)),
        *(("locked", 30 * DAY - 60, True), ("locked", 30 * DAY + 1, False)),
        *(("varying", 3590, True), ("varying", 3601, False)),
    ],
)
async def test_a_snapshot_lasts_an_hour_or_a_month(tmp_path, monkeypatch, kind, seconds, kept):
    stored = new_server() if kind == "plain" else locked(new_server())
    if kind == "varying":
        (await remembering(ListingFiles(tmp_path), stored, size=11)).forget()
    await remembering(ListingFiles(tmp_path), stored)
    then = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: then)
    store = ListingStore(ListingFiles(tmp_path), stored)
    await store.check_program()
    assert store.get(b"key") == (snapshot() if kept else None)


async def test_a_new_lock_begins_with_nothing_held_against_it(tmp_path):
    files, stored = ListingFiles(tmp_path), locked(new_server())
    await remembering(files, stored, size=11)
    assert (await remembering(files, stored)).varies
    store = ListingStore(files, locked(stored, "2.0.0"))
    assert not store
    assert not store.varies


@pytest.mark.parametrize(
    ("sizes", "in_new_folder"),
    [([10], None), ([10, 10], 10), ([10, 11], None), ([10, 10, 11], None), ([11, 10, 10], None)],
)
async def test_a_new_folder_is_answered_only_while_all_folders_agree(sizes, in_new_folder):
    store = ListingStore(ListingFiles(), new_server())
    for number, size in enumerate(sizes):
        store.put(await store.check_program(f"/{number}"), b"key", snapshot(size))
    await store.check_program("/new")
    assert store.get(b"key", "/new") == (in_new_folder and snapshot(in_new_folder))
    assert [store.get(b"key", f"/{n}") for n in range(len(sizes))] == list(map(snapshot, sizes))
    assert store.varies == (11 in sizes)


async def test_a_folder_with_a_program_of_its_own_gets_no_other_folders_lists(tmp_path):
    store = ListingStore(ListingFiles(), new_server("node", "server.js"))
    for folder in "/a", "/b":
        store.put(await store.check_program(folder), b"key", snapshot())
    (tmp_path / "server.js").touch()
    await store.check_program(str(tmp_path))
    assert store.get(b"key", str(tmp_path)) is None


async def test_any_damage_to_a_file_makes_it_none(tmp_path):
    stored, chance = new_server(), random.Random(6)
    await remembering(ListingFiles(tmp_path), stored)
    file = tmp_path / stored.record.id
    whole = file.read_bytes()
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << chance.randrange(8)
        for damaged in (whole[:position], flipped):
            file.write_bytes(damaged)
            assert not ListingStore(ListingFiles(tmp_path), stored)


@pytest.mark.parametrize(
    "change", [{"settings": Settings(cwd="x")}, {"material": Material(env={"A": "b"})}]
)
async def test_a_daemon_killed_in_a_change_leaves_nothing_of_the_old(tmp_path, change):
    stored = new_server()
    await remembering(ListingFiles(tmp_path), stored)
    stored.record = replace(stored.record, **change)
    assert not ListingStore(ListingFiles(tmp_path), stored)
    assert not list(tmp_path.iterdir())


async def test_a_file_in_the_format_of_an_earlier_release_is_removed(tmp_path):
    listing_files, stored = ListingFiles(tmp_path), new_server()
    await remembering(listing_files, stored)
    contents = msgspec.msgpack.decode(listing_files.read(stored.record))
    contents["views"] = contents.pop("entries")
    listing_files.write(stored.record, msgspec.msgpack.encode(contents))
    assert not ListingStore(ListingFiles(tmp_path), stored)
    assert not list(tmp_path.iterdir())


async def test_a_process_started_before_forget_cannot_store_a_snapshot(tmp_path):
    store = ListingStore(ListingFiles(tmp_path), new_server())
    version = await store.check_program()
    store.forget()
    store.put(version, b"key", snapshot())
    assert not store


async def test_a_state_directory_that_is_gone_costs_only_the_file(tmp_path):
    assert await remembering(ListingFiles(tmp_path / "gone/remembered"), new_server())


async def test_it_is_bounded(tmp_path):
    listing_files = ListingFiles(tmp_path)
    store = await remembering(listing_files, new_server())
    version, keys = await store.check_program(), [bytes([number]) for number in range(20)]
    for key in keys:
        store.put(version, key, snapshot())
    assert [key for key in keys if store.get(key)] == keys[-MOST_SNAPSHOTS:]
    assert not await remembering(listing_files, new_server(), SERVER_BYTES)
    kept = [
        bool(await remembering(listing_files, new_server(), SERVER_BYTES - 1000)) for _ in range(18)
    ]
    assert kept == [True] * 16 + [False] * 2


@pytest.mark.parametrize(
    ("touched", "differs"),
    [
        *((name, True) for name in ("bin/server", "main.js", "a.toml")),
        *((name, False) for name in ("data/file", "out.log")),
    ],
)
def test_a_program_is_its_executable_and_the_files_in_its_arguments(tmp_path, touched, differs):
    for name in ("bin/server", "main.js", "data/file"):
        (tmp_path / "cwd" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cwd" / name).touch(0o755)
    args = ("main.js", "--config=a.toml", "data", "--log=out.log", "x" * 5000)
    record = new_server("server", *args).record
    record = replace(record, settings=Settings(cwd="cwd", env={"PATH": "/nowhere:bin"}))
    before = stamp_of(record, str(tmp_path))
    (tmp_path / "cwd" / touched).write_text("new")
    assert (stamp_of(record, str(tmp_path)) != before) == differs
