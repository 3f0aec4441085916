"""The file limit that a package gets when it is added: its project, and the paths that it is given.

Only the server knows what it does with a path, so this goes by what is at the path, and by the flag
or variable that names it. Where that leaves a doubt about a file, the file is read-only.
"""

import os
import pwd
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from paddock_protocol.config import ConfiguredServer, MergePatch
from paddock_protocol.confinement import PROJECT, Confinement, FileLimits, describe, lies_in
from paddock_protocol.package_commands import PackageRequest, request_of
from paddock_protocol.presets import preset_for
from paddock_protocol.servers import Material
from paddock_protocol.settings import Settings
from paddock_protocol.status import Status

_Access = Literal["read", "write"]

_MOST_PATHS: Final = 64
_SYSTEM: Final = ("/bin", "/sbin", "/lib", "/lib64", "/usr", "/etc", "/proc", "/sys", "/dev")
_FILE_URL: Final = re.compile(r"(?:file|unix|sqlite[\w+]*|duckdb):/*(/[^?]*).*")

# These match the name of a flag or a variable, in lower case and with `_` between its words.
_SEARCH_PATH: Final = re.compile(
    r"(python|class|man|go|node_|gem_|(ld_)?library_|.*browsers_)?path|.*lib|virtual_env|"
    r"(java_|python|cargo_)home|.*prefix"
)
_NAMES_CODE_OR_SETTINGS: Final = re.compile(
    r"config|credential|secret|cert|exec|plugin|script|extension|"
    r"(^|_)(conf|settings|rc|env|keys?|ca|bin|binary|command|python|ro|read_?only)(_|$)"
)
_NAMES_DATA: Final = re.compile(
    r"data|memory|stor(e|age)|cache|output|sqlite|state|session|token|(^|_)(db|logs?|out)(_|$)"
)
_NAMES_NO_FILE: Final = re.compile(r"remote|route|endpoint|(url|api|http|sse)_?(path|prefix)")
_DATA_FILE: Final = re.compile(r".*\.(db|sqlite3?|duckdb|jsonl|ndjson|log)")
_CODE_FOLDER: Final = re.compile(r".*/(s?bin|node_modules|site-packages|\.?venv|\.git)(/.*)?")
# A HOME's hidden entries hold settings and logins, except for these.
_DATA_IN_HOME: Final = re.compile(r"\.cache/.+|\.local/(share|state)/.+|[^.].*")
# These hold the start-up files and logins of many programs, so they are treated as a HOME is.
# The parent of each is the HOME or another of them.
_SHARED_IN_HOME: Final = (
    *(".config", ".local", ".local/share", ".local/state", ".cache"),
    *(".claude", ".codex", ".gemini", ".cursor", ".vscode", ".config/opencode"),
)


class DefaultLimit(NamedTuple):
    files: FileLimits
    closed: list[str]
    """The paths that the server would need for what it is given, but which are never opened."""


def with_default_limit(
    server: ConfiguredServer, status: Status
) -> tuple[ConfiguredServer, list[str]]:
    """A new server, with the default limit if it will be locked, and what to tell the user."""
    if not (request := _request_of(server)):
        return server, []
    if cause := (status.cannot_lock or {}).get(request.ecosystem):
        return server, [f"it is not locked, and gets no file limit: {cause}"]
    if cause := (status.cannot_enforce or {}).get("files"):
        return server, [f"it gets no file limit: {cause}"]
    files, closed = default_file_limit(server, status)
    limits = replace(server.confinement or Confinement(), files=files)
    return replace(server, confinement=limits), _notes(server.name, files, closed)


def with_limit_updated(
    server: ConfiguredServer, patch: MergePatch, status: Status
) -> tuple[MergePatch, list[str]]:
    """An edit that also moves the default limit to the paths it names, and what to tell the user.

    What was added to the limit by hand stays. A limit that was tightened by hand is not widened.
    """
    files = server.confinement and server.confinement.files
    if not (files and _request_of(server)):
        return patch, []
    edited = _patched(server, patch)
    if not edited.command:
        return patch, []
    old, new = default_file_limit(server, status), default_file_limit(edited, status)
    closed = [path for path in new.closed if path not in old.closed]
    if old.files == new.files and not closed:
        return patch, []
    is_tightened = _except(old.files.write, files.write) or _except(
        old.files.read, files.read + files.write
    )
    if is_tightened:
        command = f"paddock confine {edited.name} --write PATH"
        return patch, [f"its file limit was set by hand and stays; to add to it, run `{command}`"]
    read = _moved(files.read, old.files.read, new.files.read)
    write = _moved(files.write, old.files.write, _except(new.files.write, read))
    notes = _notes(edited.name, replace(files, read=read, write=write), closed)
    return patch | {"confinement": {"files": {"read": read, "write": write}}}, notes


def _patched(server: ConfiguredServer, patch: MergePatch) -> ConfiguredServer:
    """The server after a patch, in the parts that its default limit depends on."""
    old, given = server.settings or Settings(), patch.get("settings", {})
    env = _without_nulls(((old.env or {}) | given["env"]) if given.get("env") else None)
    settings = replace(old, cwd=given.get("cwd", old.cwd), env=env if "env" in given else old.env)
    secrets = _without_nulls(patch.get("material", {}).get("env"))
    return replace(
        server,
        **{key: patch[key] for key in ("name", "args") if key in patch},
        command=None if "url" in patch else patch.get("command", server.command),
        settings=settings,
        material=Material(env=secrets) if secrets else None,
    )


def _without_nulls(variables: dict[str, str | None] | dict[str, str] | None) -> dict[str, str]:
    return {name: value for name, value in (variables or {}).items() if value is not None}


def _moved(listed: list[str], old: list[str], new: list[str]) -> list[str]:
    kept = _except(listed, _except(old, new))
    return kept + _except(new, kept)


def _except(paths: list[str], others: list[str]) -> list[str]:
    """A folder is listed with a final slash until it has been made, so that does not count."""
    return [path for path in paths if path.rstrip("/") not in {each.rstrip("/") for each in others}]


def _notes(name: str, files: FileLimits, closed: list[str]) -> list[str]:
    notes = [f"its files are limited: it {describe(Confinement(files=files))['files']}"]
    if closed:
        notes.append(
            f"{', '.join(closed)} stays closed to it, since no HOME, shared settings folder or "
            f"socket is opened by default; if it needs that, run "
            f"`paddock confine {name} --write PATH`"
        )
    return notes


def default_file_limit(server: ConfiguredServer, status: Status) -> DefaultLimit:
    """The limit for a stdio server, from its arguments and variables, and its package's preset."""
    agent_home, homes = _homes(status.agent_user)
    cwd = (server.settings and server.settings.cwd) or ""
    listed: dict[str, _Access] = {}
    closed: list[str] = []
    for name, word in _named_words(server):
        if not (path := _absolute(word, cwd, agent_home)):
            continue
        for place, access in _needs(name, path, homes):
            is_shared = access == "write" and _is_shared(place, homes)
            if is_shared or _is_socket(place) or any(lies_in(home, place) for home in homes):
                closed.append(place)
            elif not _is_system(place):
                listed[place] = "read" if listed.get(place) == "read" else access
    paths = list(listed)[: _MOST_PATHS - 1]
    write = [PROJECT, *(path for path in paths if listed[path] == "write")]
    files = FileLimits([path for path in paths if listed[path] == "read"], write)
    if "mounts" in (status.confinement_gaps or {}):
        files = FileLimits([path for path in files.read if path not in files.exceptions], write)
    return DefaultLimit(files, [*dict.fromkeys(closed), *list(listed)[len(paths) :]])


def _request_of(server: ConfiguredServer) -> PackageRequest | None:
    return request_of(server.command, server.args, (server.settings or Settings()).install)


def _homes(agent_user: str | None) -> tuple[str, set[str]]:
    """The agent's HOME, and the real path of every person's."""
    agent_home = own = os.path.expanduser("~")
    with suppress(KeyError):
        if agent_user and (agent := pwd.getpwnam(agent_user)).pw_uid != os.geteuid():
            agent_home = agent.pw_dir
    people = (each.pw_dir for each in pwd.getpwall() if not 0 < each.pw_uid < 1000)
    return agent_home, set(map(os.path.realpath, (own, agent_home, "/home", *people)))


def _named_words(server: ConfiguredServer) -> Iterator[tuple[str, str]]:
    """Each word that may be a path, with the name of its flag or variable, if it has one."""
    pairs = list(((server.settings and server.settings.env) or {}).items())
    # A limit is shown and exported, so a secret counts only if it leads to a folder that exists.
    for name, value in ((server.material and server.material.env) or {}).items():
        folder = os.path.dirname(_without_scheme(value))
        if value.startswith("~/") or (folder.strip("/") and os.path.isdir(folder)):
            pairs.append((name, value))
    args = server.args or []
    if request := _request_of(server):
        args = [args[index] for index in request.argument_indexes]
        preset = preset_for(request.ecosystem, request.name)
        # A server that is given a key has no use for the user's own logins.
        if preset and not (server.material or server.material_names):
            pairs += [("config", path) for path in preset.reads]
    for before, word in pairwise(("", *args)):
        if option := re.fullmatch(r"([\w-]+)=(.*)", word):
            pairs.append((option[1], option[2]))
        else:
            pairs.append((before if re.fullmatch(r"-[\w-]+", before) else "", word))
    for name, value in pairs:
        text = _without_scheme(value)
        # A variable named PATH is a search path, and a flag named --path is not.
        plain = "" if name == "--path" else name.lstrip("-").replace("-", "_").lower()
        if "://" not in text and not _NAMES_NO_FILE.search(plain):
            yield from ((plain, word) for word in re.split(r"[:,;](?=~?/)", text))


def _without_scheme(value: str) -> str:
    return url[1] if (url := _FILE_URL.fullmatch(value)) else value


def _absolute(word: str, cwd: str, agent_home: str) -> str | None:
    """None if it is not a path, or is one within the project."""
    if lies_in(word, "~"):
        word = agent_home + word[1:]
    elif lies_in(word, ".."):
        word = os.path.join(cwd, word)
    is_path = word.startswith("/") and word.isprintable() and "${" not in word and len(word) < 4096
    if _is_system(os.path.normpath(word)):
        # Links such as /dev/stdout would lead somewhere else in each process.
        return None
    # A word such as /api/v1 is no path, which shows in that not even its first folder exists.
    if is_path and os.path.exists("/".join(word.split("/")[:2]) or "/"):
        return os.path.realpath(word)
    return None


def _needs(name: str, path: str, homes: set[str]) -> Iterator[tuple[str, _Access]]:
    is_file = os.path.isfile(path) if os.path.exists(path) else bool(os.path.splitext(path)[1])
    is_data = bool(_DATA_FILE.fullmatch(path) or _NAMES_DATA.search(name))
    folder = os.path.dirname(path)
    if _SEARCH_PATH.fullmatch(name) or _CODE_FOLDER.fullmatch(path):
        yield path, "read"
    elif is_file and not _DATA_FILE.fullmatch(path) and os.access(path, os.X_OK):
        # A program such as a browser loads the files beside it.
        yield path if any(lies_in(home, folder) for home in homes) else folder, "read"
    elif _NAMES_CODE_OR_SETTINGS.search(name) and not _DATA_FILE.fullmatch(path):
        yield path, "read"
    elif not is_file:
        yield _as_folder(path) if is_data or not _is_hidden_in(path, homes) else (path, "read")
    elif is_data:
        # A database makes its journal beside itself, and other files are saved by renaming.
        yield _as_folder(folder)
        if (folder in homes or _is_shared(folder, homes)) and os.path.exists(path):
            is_hidden = os.path.basename(path).startswith(".")
            yield path, "write" if _DATA_FILE.fullmatch(path) or not is_hidden else "read"
    else:
        yield path, "read"


def _as_folder(path: str) -> tuple[str, _Access]:
    """A `write` path that ends in a slash is made when the server starts."""
    return path if os.path.exists(path) else f"{path}/", "write"


def _is_shared(folder: str, homes: set[str]) -> bool:
    for home in homes:
        places = [os.path.join(home, name) for name in _SHARED_IN_HOME]
        # Resolving them is slow, and only a link among them could change one, since `home` is real.
        has_links = any(map(os.path.islink, places))
        if folder.rstrip("/") in (map(os.path.realpath, places) if has_links else places):
            return True
    return False


def _is_hidden_in(path: str, homes: set[str]) -> bool:
    inside = [os.path.relpath(path, home) for home in homes if lies_in(path, home)]
    return bool(inside) and not _DATA_IN_HOME.fullmatch(min(inside, key=len))


def _is_system(path: str) -> bool:
    """Every server reads these already, or has its own. Images keep workspaces in /usr/src."""
    is_exception = path.startswith(("/usr/src/", "/dev/shm/"))
    return not is_exception and any(lies_in(path, folder) for folder in _SYSTEM)


def _is_socket(path: str) -> bool:
    """The program behind a socket, such as Docker, is not bound by the server's limit."""
    with suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False
