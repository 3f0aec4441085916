"""The keeper: one process between the daemon and each server, which adopts the server's orphans.

A waiting interpreter costs megabytes and a waiting shell a twentieth of that, so the keeper changes
its program as it goes. Its pid, its children and its role as subreaper survive each exec. The last
program runs only if the keeper still has a child.

    adopt.py  ->  wait.sh  ->  sweep.py         the keeper
                    `-> launch.py -> command    the server

These modules run in a bare interpreter, as the top-level package `keeper`. They import the standard
library and each other, and nothing else.
"""

# The server's process sends its pid here and receives what to run. If that fails, it sends a
# `LaunchError`.
LAUNCH_FD = 3
# The byte that carries each listener of a network namespace there. No error begins with it.
LISTENER = b"\0"
# The byte that begins the `Inodes` of a file limit there. No error begins with it either.
INODES = b"\1"
# The keeper sends the server's exit status, as a shell reports it. End of file is its own exit.
STATUS_FD = 4

TERM_SECONDS = 2

# The name of TMPDIR within a server's own HOME.
TEMPORARY = ".tmp"

# The folders of a project in which harnesses find hooks to run and servers to start.
HARNESS_FOLDERS = (".claude", ".codex", ".gemini", ".cursor", ".vscode", ".opencode")

NO_NETWORK_LIMIT = "no_network_limit"
NO_MOUNTS = "no_mounts"

# The device and the inode that each path had when a file limit was bound. None if it was missing.
Inodes = dict[str, tuple[int, int] | None]


class LaunchError(Exception):
    """Why the command is not run. `remedy` is the action of a `Remedy`, and then its values."""

    def __init__(self, code: str, cause: str, *remedy: str) -> None:
        super().__init__(cause)
        self.code = code
        self.cause = cause
        self.remedy = remedy

    def encode(self) -> bytes:
        return "\0".join((self.code, self.cause, *self.remedy)).encode(errors="replace")

    @classmethod
    def decode(cls, data: bytes) -> "LaunchError":
        code, _, rest = data.decode(errors="replace").partition("\0")
        return cls(code, *rest.split("\0"))


def encode_inodes(inodes: Inodes) -> bytes:
    entries = (f"{at[0]}:{at[1]} {path}" if at else f": {path}" for path, at in inodes.items())
    return INODES + "\0".join(entries).encode(errors="surrogateescape") + b"\0\0"


def take_inodes(data: bytes) -> tuple[Inodes, bytes]:
    """The inodes with which `data` may begin, and the rest of `data`."""
    inodes: Inodes = {}
    if data.startswith(INODES):
        entries, _, data = data[1:].partition(b"\0\0")
        for entry in filter(None, entries.decode(errors="surrogateescape").split("\0")):
            numbers, _, path = entry.partition(" ")
            device, _, inode = numbers.partition(":")
            inodes[path] = (int(device), int(inode)) if inode else None
    return inodes, data
