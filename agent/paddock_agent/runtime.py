"""The runtime directory, through which every client finds the daemon.

The bridge imports this, so it loads only the cheapest parts of the standard library at once.
"""

from __future__ import annotations

import json
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

SYSTEM_DIR = "/run/paddock"
RUNTIME_DIR_VARIABLE = "PADDOCK_RUNTIME_DIR"

CONTROL_SOCKET = "control.sock"
CONTROL_TOKEN = "control.token"
MCP_SOCKET = "mcp.sock"
HARNESS_TOKEN = "harness.token"
ENDPOINTS = "endpoints.json"

HELLO_VERSION = 1

_ACTIVATION_SECONDS = 30


class DaemonUnreachable(Exception):
    """The daemon is down, or this user may not reach it.

    `action` and `values` are those of a `Remedy`, which the bridge cannot afford to import.
    """

    def __init__(self, cause: str, action: str, values: tuple[str, ...] = ()) -> None:
        super().__init__(cause, action, values)
        self.cause = cause
        self.action = action
        self.values = values

    def __str__(self) -> str:
        from paddock_protocol.advice import advice

        return f"{self.cause}; {advice(self.action, 'operator', None, self.values)}"


def own_dir() -> str:
    """This user's default runtime directory. It is on a tmpfs, since it holds the state too."""
    uid = os.geteuid()
    if uid == 0:
        return SYSTEM_DIR
    session_dir = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}"
    return f"{session_dir}/paddock" if _is_ours(session_dir) else f"/dev/shm/paddock-{uid}"


def find_dir(given: str | None = None) -> str:
    """The directory that a client uses: the given one, else its user's own, else the system's."""
    if chosen := given or os.environ.get(RUNTIME_DIR_VARIABLE):
        return os.path.abspath(chosen)
    own = own_dir()
    return own if _is_ours(own) and os.path.exists(f"{own}/{MCP_SOCKET}") else SYSTEM_DIR


def connect(directory: str, socket_name: str) -> socket.socket:
    """A blocking connection to one of the daemon's sockets."""
    import socket

    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"{directory}/{socket_name}")
    except OSError as error:
        connection.close()
        raise unreachable(directory, socket_name, error) from None
    return connection


def read_endpoints(directory: str, socket_name: str = CONTROL_SOCKET) -> dict[str, str]:
    """Read `endpoints.json`. If it is missing, connect first, so that systemd starts the daemon."""
    path = f"{directory}/{ENDPOINTS}"
    if not os.path.exists(path):
        with connect(directory, socket_name):
            deadline = time.monotonic() + _ACTIVATION_SECONDS
            while not os.path.exists(path) and time.monotonic() < deadline:
                time.sleep(0.02)
    endpoints: dict[str, str] = json.loads(read_file(directory, ENDPOINTS))
    return endpoints


def read_file(directory: str, name: str) -> str:
    """The text of a token or of `endpoints.json`."""
    try:
        with open(f"{directory}/{name}", encoding="utf-8") as file:
            return file.read().strip()
    except OSError as error:
        raise unreachable(directory, name, error) from None


def unreachable(directory: str, name: str, error: OSError) -> DaemonUnreachable:
    places, own = f"{directory}/{name}", f"{own_dir()}/{name}"
    # `find_dir` gives the system's directory also when it is the user's own daemon that is down.
    if directory == SYSTEM_DIR and own != places and not any(map(os.path.lexists, (own, places))):
        places = f"{own} or {places}"
    cause = f"cannot reach Paddock at {places}: {error.strerror or error}"
    if isinstance(error, PermissionError):
        flag = "--operator-group" if name.startswith("control") else "--harness-group"
        return DaemonUnreachable(cause, "join_group", (flag,))
    return DaemonUnreachable(cause, "start_daemon")


def program_path(program: str) -> str:
    """The absolute path of one of Paddock's programs, for callers that have no PATH."""
    import sysconfig

    beside = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), program)
    return beside if os.path.exists(beside) else f"{sysconfig.get_path('scripts')}/{program}"


def _is_ours(path: str) -> bool:
    try:
        return os.lstat(path).st_uid == os.geteuid()
    except OSError:
        return False


def project_folder(given: str | None = None) -> str:
    """The `cwd` of a greeting: the absolute path of `given`, or else of the current folder."""
    try:
        folder = os.path.abspath(given or ".")
    except OSError:
        # Only a server that follows the project needs the folder, and its error should name it.
        folder = os.path.join(os.readlink("/proc/self/cwd").removesuffix(" (deleted)"), given or "")
    return os.fsencode(folder).decode(errors="replace")


def inode_of(folder: str) -> tuple[int, int] | None:
    """The `inode` of a greeting."""
    try:
        found = os.stat(folder)
    except OSError:
        return None
    return found.st_dev, found.st_ino
