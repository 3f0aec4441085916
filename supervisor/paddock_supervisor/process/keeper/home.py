"""Makes a server's own HOME, in a folder that only the daemon can write to.

Nobody here can chown, so the server's uid must make the HOME itself. It does so in a workshop that
is open to its group. The daemon's uid, which has that group for now, then moves the result into
place. So a HOME appears whole or not at all, and no one else can have made it first.
"""

import fcntl
import os
import stat

from . import TEMPORARY, Refused


def prepare(uid: int, home: str, template: str | None, alone: bool) -> None:
    """Call it with the server's groups and the daemon's uid. `alone`: no other process uses it."""
    daemon = os.geteuid()
    try:
        lock = os.open(os.path.dirname(home), os.O_DIRECTORY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.lexists(home):
            _make(home, uid, template)
        found = os.lstat(home)
        if found.st_uid != uid or not stat.S_ISDIR(found.st_mode):
            raise Refused(f"its HOME {home} must be a folder that belongs to uid {uid}")
        temporary = f"{home}/{TEMPORARY}"
        os.seteuid(uid)
        os.chmod(home, 0o700)
        if alone and os.path.isdir(temporary) and os.listdir(temporary):
            # The server's uid may be unable to read Python's library.
            os.seteuid(daemon)
            import shutil

            os.seteuid(uid)
            shutil.rmtree(temporary, ignore_errors=True)
        os.makedirs(temporary, 0o700, exist_ok=True)
        os.seteuid(daemon)
        os.close(lock)
    except OSError as error:
        raise Refused(f"cannot make its HOME {home}: {error}") from None


def _make(home: str, uid: int, template: str | None) -> None:
    import shutil

    def copy(source: str, target: str) -> None:
        found = os.lstat(source)
        _require_roots(source, found)
        if stat.S_ISLNK(found.st_mode):
            # uv's cache refers to itself by absolute paths.
            link = os.readlink(source)
            inside = link.removeprefix(f"{template}/")
            os.symlink(link if inside == link else f"{home}/{inside}", target)
        elif stat.S_ISDIR(found.st_mode):
            os.mkdir(target)
            for name in os.listdir(source):
                copy(f"{source}/{name}", f"{target}/{name}")
        else:
            shutil.copy2(source, target)

    daemon = os.geteuid()
    workshop = f"{home}.new"
    draft = f"{workshop}/home"
    os.makedirs(workshop, 0o700, exist_ok=True)
    os.chmod(workshop, 0o770)
    os.seteuid(uid)
    # What an interrupted start has left.
    shutil.rmtree(draft, ignore_errors=True)
    if template:
        copy(template, draft)
    else:
        os.mkdir(draft)
    os.chmod(draft, 0o770)
    os.seteuid(daemon)
    os.rename(draft, home)
    os.rmdir(workshop)


def _require_roots(path: str, found: os.stat_result) -> None:
    if found.st_uid != 0 or not (stat.S_ISLNK(found.st_mode) or found.st_mode & 0o026 == 0o004):
        raise Refused(
            f"--home-template is not fit to copy: {path} must belong to root, "
            "and others must be able to read it and not to change it (chmod -R go=u-w)"
        )
