"""Limits a server to the files that were listed, the system's, its program's and its own."""

import os

from . import Refused, landlock, program

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store", "/sys"),
    # Often a link into /run.
    "/etc/resolv.conf",
    # Landlock itself closes the memory, variables, descriptors and root of every other process.
    "/proc",
)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


def confine(
    argv: list[str],
    path: str,
    read: list[str],
    write: list[str],
    home: str,
    workspace: str,
    provided: list[str],
) -> None:
    """Call it as the server's user, in its working directory. `provided` need not exist."""
    if missing := landlock.obstacle():
        raise Refused(
            f"its file limit needs {missing}; "
            "allow that, or lift the limit with `paddock confine SERVER --lift files`"
        )
    writable = [os.path.realpath(each) for each in (home, *write)]
    try:
        system = [part for each in _SYSTEM for part in _around(each, os.path.realpath(workspace))]
        rules = landlock.Ruleset()
        for place in (*system, *provided, *program.parts(argv, path, writable)):
            links, target = program.walk(place)
            # What the server can change must not decide what it may read at its next start.
            if os.path.exists(target) and not any(program.is_within(at, writable) for at in links):
                rules.allow(place, landlock.READ, target)
        for place in filter(os.path.exists, (*_DEVICES, home)):
            rules.allow(place, landlock.WRITE)
        for places, rights in (read, landlock.READ), (write, landlock.WRITE):
            for place in places:
                rules.allow(place, rights, _steady_target(place, writable))
        rules.enforce()
    except OSError as error:
        about = error.filename or "Landlock"
        raise Refused(f"cannot apply its file limit: {about}: {error.strerror}") from None


def _around(folder: str, closed: str) -> list[str]:
    """`folder`, less `closed` if that lies below it, as a workspace in /usr/src/app does."""
    if not closed.startswith(f"{folder}/"):
        return [folder]
    entries = (each.path for each in os.scandir(folder) if not each.is_symlink())
    return [part for entry in entries if entry != closed for part in _around(entry, closed)]


def _steady_target(place: str, writable: list[str]) -> str:
    """Whoever can point a link elsewhere could widen the limit with it."""
    links, target = program.walk(place)
    for link in links:
        if os.lstat(link).st_uid != 0 or program.is_within(link, writable):
            raise Refused(
                f"its file limit lists {place}, which leads through the link {link}, and others "
                f"than root can change that; if {os.path.realpath(place)} is meant, list that"
            )
    return target
