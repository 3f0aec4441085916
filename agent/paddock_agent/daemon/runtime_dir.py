"""The daemon's side of the runtime directory: its listeners, its tokens and `endpoints.json`.

Clients take `endpoints.json` to mean that the daemon is ready, so it must not outlive the daemon.
If the daemon is killed, a waiting shell, the cleaner, removes that file and the sockets.

In most containers /run is part of the root filesystem, and so of every snapshot. There the tokens
and `endpoints.json` are links to files in /dev/shm, and lead nowhere in a sandbox that is made from
a snapshot.

The agent can fill /dev/shm, and take any name there that is free. So the folder has a random name,
and it stays when the daemon stops: the next daemon reuses it and its files, and needs no more room.
"""

import errno
import fcntl
import ipaddress
import json
import os
import socket
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from paddock_agent import runtime
from paddock_agent.daemon import systemd
from paddock_agent.daemon.options import Address, Options, is_in_root_filesystem
from paddock_supervisor.base.files import (
    CannotServe,
    claim_directory,
    write_atomically,
    write_in_place,
)
from paddock_supervisor.state.identity import Identity

_BACKLOG: Final = 2048
_LOCK: Final = "daemon.lock"
_SHARED_MEMORY: Final = "/dev/shm"
_LINKED_PREFIX: Final = "paddock-run-"
# The name of `endpoints.json` while the daemon is not ready.
_NOT_READY: Final = ".not-ready"

# It reads a socket of the daemon's, where end of file without a line means that the daemon has
# died. The socket is descriptor 1, since a shell gives a background job /dev/null for its input.
_CLEANER: Final = (
    "trap '' HUP INT TERM; { read -r _ <&1 && exit; "
    'command -p mv -f "$1" "$2"; shift 2; command -p rm -f "$@"; } &'
)
_CLEANER_SECONDS: Final = 1.0


class Sockets(NamedTuple):
    control: list[socket.socket]
    mcp_unix: socket.socket
    mcp_http: socket.socket | None


def is_in_use(runtime_dir: Path) -> bool:
    """Whether a daemon holds this runtime directory. Connecting to find out could start one."""
    try:
        with open(runtime_dir / _LOCK, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class RuntimeDir:
    def __init__(self, options: Options) -> None:
        self._path = options.runtime_dir
        self._options = options
        self._inherited = systemd.inherited_sockets()
        self._own_sockets: list[str] = []
        self._cleaner: socket.socket | None = None
        self.urls: dict[str, str] = {}
        self._locks = [claim_directory(self._path, self._mode(), _LOCK, _CLEANER_SECONDS)]
        (self._path / runtime.ENDPOINTS).unlink(missing_ok=True)
        # The folder in which the tokens and `endpoints.json` really are.
        self._files = self._path

    def listen(self) -> Sockets:
        control = [self._unix(runtime.CONTROL_SOCKET)]
        if self._options.control_listen:
            control.append(self._tcp("controlUrl", self._options.control_listen))
        mcp_socket = self._unix(runtime.MCP_SOCKET)
        if not (address := self._options.mcp_listen):
            return Sockets(control, mcp_socket, None)
        if self._options.takes_any_port:
            with suppress(CannotServe):
                return Sockets(control, mcp_socket, self._tcp("mcpUrl", address))
            address = address._replace(port=0)
        return Sockets(control, mcp_socket, self._tcp("mcpUrl", address))

    def prepare(self, identity: Identity) -> None:
        """Write the tokens, and all else that needs room. Call `listen` first."""
        # If the database is in snapshots, the tokens are in them anyway.
        state_dir = self._options.state_dir
        if is_in_root_filesystem(self._path) and not is_in_root_filesystem(state_dir):
            self._files = self._claim_linked_folder()
            self._hide_endpoints()
        try:
            self._write_files(identity, _NOT_READY)
        except OSError as error:
            raise CannotServe(f"cannot write to {self._files}: {error.strerror}") from None

    def mark_ready(self) -> None:
        (self._files / _NOT_READY).rename(self._files / runtime.ENDPOINTS)
        self._link(runtime.ENDPOINTS)

    def update(self, identity: Identity) -> None:
        """Publish the new tokens and id after a fork."""
        self._write_files(identity, runtime.ENDPOINTS)
        self._link(runtime.ENDPOINTS)

    def withdraw(self) -> None:
        self._hide_endpoints()
        for name in runtime.ENDPOINTS, *self._own_sockets:
            (self._path / name).unlink(missing_ok=True)

    def start_cleaner(self) -> None:
        """Start the shell that withdraws if the daemon is killed. No server may have started."""
        # Relative paths keep it away from another directory that is later made at the same path.
        files = Path() if self._files == self._path else self._files
        hidden = files / runtime.ENDPOINTS, files / _NOT_READY
        removed = runtime.ENDPOINTS, *self._own_sockets
        self._cleaner, theirs = socket.socketpair()
        with theirs:
            subprocess.run(
                ["/bin/sh", "-c", _CLEANER, "paddock-cleaner", *hidden, *removed],
                stdin=subprocess.DEVNULL,
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                # It holds the locks until it is done, so it cannot remove the next daemon's files.
                pass_fds=self._locks,
                cwd=self._path,
                env={},
                start_new_session=True,
                check=False,
            )

    def close(self) -> None:
        self.withdraw()
        if self._cleaner:
            with self._cleaner, suppress(OSError):
                self._cleaner.settimeout(_CLEANER_SECONDS)
                self._cleaner.sendall(b"\n")
                # Returns when the shell has exited.
                self._cleaner.recv(1)

    def _claim_linked_folder(self) -> Path:
        """Lock the folder that the links lead to already, if it is ours, or else a new one."""
        shared = Path(_SHARED_MEMORY).resolve()
        if is_in_root_filesystem(shared):
            raise CannotServe(
                f"cannot keep tokens in {self._path} or {shared}: both are on the root filesystem, "
                "and so in every snapshot; give --runtime-dir, on a tmpfs or a volume"
            )
        mode = self._mode() & 0o711
        with suppress(OSError, CannotServe):
            name = (self._path / runtime.CONTROL_TOKEN).readlink().parent.name
            if name.startswith(_LINKED_PREFIX):
                self._locks.append(claim_directory(shared / name, mode, _LOCK, _CLEANER_SECONDS))
                return shared / name
        folder = Path(tempfile.mkdtemp(prefix=_LINKED_PREFIX, dir=shared))
        self._locks.append(claim_directory(folder, mode, _LOCK))
        return folder

    def _write_files(self, identity: Identity, endpoints_name: str) -> None:
        for name, token in (
            (runtime.CONTROL_TOKEN, identity.control_token),
            (runtime.HARNESS_TOKEN, identity.harness_token),
        ):
            # The link comes first, so that the next start finds the folder even if this one fails.
            self._link(name)
            mode, group = self._access(name)
            _write(self._files / name, token.encode(), mode & 0o640, group)
        endpoints = json.dumps({"environmentId": identity.environment_id, **self.urls}) + "\n"
        _write(self._files / endpoints_name, endpoints.encode(), 0o644, -1)

    def _hide_endpoints(self) -> None:
        """Renaming keeps the file's room, and breaks even a link that a rollback has restored."""
        with suppress(OSError):
            (self._files / runtime.ENDPOINTS).rename(self._files / _NOT_READY)

    def _link(self, name: str) -> None:
        if self._files == self._path:
            return
        link = self._path / name
        # A relative link also works from outside the sandbox, as through /proc/PID/root.
        target = os.path.relpath(self._files / name, self._path.resolve())
        if not (link.is_symlink() and os.readlink(link) == target):
            link.unlink(missing_ok=True)
            link.symlink_to(target)

    def _mode(self) -> int:
        groups = (self._options.harness_group, self._options.operator_group)
        if groups == (None, None) and self._path.exists():
            return stat.S_IMODE(self._path.stat().st_mode) & 0o755
        return 0o755

    def _access(self, name: str) -> tuple[int, int]:
        """The mode and group of a socket or token."""
        if name in (runtime.MCP_SOCKET, runtime.HARNESS_TOKEN):
            group = self._options.harness_group
            return 0o660, os.getegid() if group is None else group
        group = self._options.operator_group
        return (0o600, -1) if group is None else (0o660, group)

    def _unix(self, name: str) -> socket.socket:
        path = self._path / name
        for listener in self._inherited:
            bound = listener.getsockname()
            if isinstance(bound, str) and os.path.realpath(bound) == os.path.realpath(path):
                return listener
        mode, group = self._access(name)
        listener = socket.socket(socket.AF_UNIX)
        try:
            path.unlink(missing_ok=True)
            # Nobody can connect before `listen`, by when the permissions are right.
            listener.bind(str(path))
            self._own_sockets.append(name)
            os.chown(path, -1, group)
            path.chmod(mode)
        except OSError as error:
            raise CannotServe(f"cannot set up {path}: {error.strerror or error}") from None
        listener.listen(_BACKLOG)
        return listener

    def _tcp(self, url_name: str, address: Address) -> socket.socket:
        try:
            family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            listener = next(
                (each for each in self._inherited if each.getsockname()[:2] == resolved[:2]), None
            ) or socket.create_server(resolved, family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            flag = "--mcp-listen" if url_name == "mcpUrl" else "--control-listen"
            cause = error.strerror if isinstance(error, OSError) else "the host is malformed"
            raise CannotServe(f"cannot listen on {address}: {cause}; change {flag}") from None
        host, port = listener.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = "::1" if family == socket.AF_INET6 else "127.0.0.1"
        self.urls[url_name] = f"http://{Address(host, port)}"
        return listener


def _write(file: Path, data: bytes, mode: int, group: int) -> None:
    try:
        write_atomically(file, data, mode, group)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        write_in_place(file, data, mode, group)
