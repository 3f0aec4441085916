"""The server's first program: give up every privilege, then become the command.

The command and its variables come through a socket, so they show in no argument list, and act on
no program that still has privileges.

Each step needs something that a later one takes away. The HOME needs the daemon's uid. Links are
judged by their owner, whom a user namespace conceals. The network and the mounts need the
capabilities that such a namespace gives, and Landlock forbids mounting.
"""

import errno
import marshal
import os
import resource
import sys

from . import LAUNCH_FD, NO_MOUNTS, NO_NETWORK_LIMIT, LaunchError, encode_inodes, kernel, program

# The `typing` module would take milliseconds to import, at every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def main() -> None:
    os.set_inheritable(LAUNCH_FD, False)
    # The server may signal its own process group without hitting the keeper.
    os.setsid()
    kernel.reset_signals()
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    with open(LAUNCH_FD, "rb", closefd=False) as daemon:
        os.write(LAUNCH_FD, b"%d\n" % os.getpid())
        arguments = marshal.loads(daemon.read())
    try:
        _execute(**arguments)
    except LaunchError as error:
        os.write(LAUNCH_FD, error.encode())
    sys.exit(127)


def _execute(
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: str,
    user: str,
    ids: tuple[int, int, list[int]] | None,
    open_files: tuple[int, int],
    umask: int = 0,
    relative: dict[str, str] | None = None,
    own_home: "dict[str, Any] | None" = None,
    file_limits: "dict[str, Any] | None" = None,
    listeners: list[tuple[str, str, int]] | None = None,
) -> None:
    # Imported now, because the server's user may be unable to read these modules.
    if own_home:
        from . import home
    if file_limits:
        from . import files
    if listeners is not None:
        from . import network, sockets
    if file_limits or listeners is not None:
        from . import namespaces

    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        os.umask(os.umask(0) | umask)
        uid = os.geteuid()
        if ids:
            uid, gid, groups = ids
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
        if own_home:
            home.prepare(uid, **own_home)
        os.setresuid(uid, uid, uid)
        kernel.drop_capabilities(keep=kernel.FOR_NAMESPACES)
    except OSError as error:
        cause = f"cannot drop privileges to user {user}: {error.strerror}"
        raise LaunchError("bad_user", cause) from None

    _enter(cwd, user)
    _refuse_workspace_paths(relative or {})
    command, path = os.fsdecode(argv[0]), os.fsdecode(env[b"PATH"])
    executable = program.find(command, path)
    limit = file_limits and files.FileLimit(list(map(os.fsdecode, argv)), path, cwd, **file_limits)
    if limit and b"TMPDIR" in env:
        env[b"TMPDIR"] = os.fsencode(limit.shorten(os.fsdecode(env[b"TMPDIR"])))
    has_network, has_mounts = listeners is not None, bool(limit and limit.has_mounts)
    if has_network or has_mounts:
        try:
            namespaces.enter(namespaces.NETWORK * has_network | namespaces.MOUNT * has_mounts)
        except OSError as error:
            raise _no_namespaces(error, has_mounts) from None
    if limit:
        limit.bind()
    if listeners is not None:
        network.enter(listeners)
    kernel.drop_capabilities()
    if listeners is not None:
        sockets.close_others()
    if limit:
        os.write(LAUNCH_FD, encode_inodes(limit.enforce()))
    try:
        os.execve(executable or "", argv, env)
    except OSError as error:
        if error.errno != errno.ENOENT:
            cause = f"command not executable by user {user}: {command}: {error.strerror}"
        elif executable and os.path.exists(executable):
            cause = f"command not executable: {command}: its interpreter does not exist"
        else:
            cause = f"command not found: {command}"
        raise LaunchError("bad_command", cause) from None


def _no_namespaces(error: OSError, has_mounts: bool) -> LaunchError:
    """The daemon can try again without the mounts, so they are blamed first."""
    if has_mounts:
        return LaunchError(NO_MOUNTS, f"this machine refuses a mount namespace ({error.strerror})")
    needs = "a network limit needs user and network namespaces"
    cause = f"{needs}, which this machine refuses ({error.strerror})"
    return LaunchError(NO_NETWORK_LIMIT, cause, "lift_limit", "network")


def _enter(cwd: str, user: str) -> None:
    try:
        os.chdir(cwd)
    except FileNotFoundError:
        raise LaunchError("bad_cwd", f"the working directory {cwd} does not exist") from None
    except OSError as error:
        cause = f"user {user} cannot enter the working directory {cwd}: {error.strerror}"
        raise LaunchError("bad_cwd", cause) from None


def _refuse_workspace_paths(relative: dict[str, str]) -> None:
    """`relative` maps each argument that may be a relative path to that path in the workspace."""
    for word, in_workspace in relative.items():
        # "." exists in the HOME too, but it was meant to name the workspace.
        if os.path.exists(in_workspace) and (not os.path.exists(word) or not word.strip("./")):
            raise LaunchError(
                "relative_path",
                f"{word} is in the workspace, as {os.path.normpath(in_workspace)}, but a server "
                "with a uid of its own starts in its HOME",
                "set_cwd",
            )
