"""Puts into a server's own HOME what it would have found in the agent's.

Call `furnish` only after Landlock is enforced. The server can plant links in its HOME, and through
them this code must be unable to do more than the server itself.
"""

import fcntl
import os

from .git import GitIdentity
from .program import is_within
from .worktrees import read_text

# The folder within the HOME for the files that are written here.
FOLDER = ".paddock-files"

_SET_ASIDE = ".own"
_BEGIN = "# Paddock rewrites the lines up to the next comment at each start.\n"
_END = "# End of Paddock's lines.\n"


def furnish(
    home: str, agent_home: str, listed: list[str], project: str | None, identity: GitIdentity | None
) -> None:
    # The server's processes for other projects may be starting too.
    lock = os.open(home, os.O_DIRECTORY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    _link_paths(home, agent_home, _names_in(agent_home, listed))
    # This link stays, since a process that works in the project may outlast this one. So it must
    # not take a place that the server could want for itself, such as ~/.cache.
    for name in _names_in(agent_home, [project] if project else []):
        if not name.startswith(".") and not os.path.lexists(f"{home}/{name}"):
            _link(f"{home}/{name}", f"{agent_home}/{name}")
    if identity:
        _write_git_identity(home, identity)
    os.close(lock)


def _names_in(folder: str, paths: list[str]) -> list[str]:
    """Those of the paths that exist beneath `folder`, relative to it."""
    starts = {f"{each.rstrip('/')}/" for each in (folder, os.path.realpath(folder))}
    present = [os.path.normpath(path) for path in paths if os.path.exists(path)]
    names = {p.removeprefix(start) for p in present for start in starts if p.startswith(start)}
    return sorted(name for name in names if name and "\n" not in name)


def _link_paths(home: str, agent_home: str, names: list[str]) -> None:
    """Make each of `names` a link to the agent's, and undo that for those no longer listed."""
    record = f"{home}/{FOLDER}/links"
    names = [name for name in names if not is_within(os.path.dirname(name), names)]
    earlier = list(filter(None, read_text(record).split("\n")))
    for name in earlier:
        link = f"{home}/{name}"
        if name not in names and os.path.islink(link):
            os.unlink(link)
            if os.path.lexists(link + _SET_ASIDE):
                os.rename(link + _SET_ASIDE, link)
    if names != earlier:
        _replace(record, "\n".join(names))
    for name in names:
        _link(f"{home}/{name}", f"{agent_home}/{name}")


def _link(link: str, target: str) -> None:
    if os.path.realpath(link) != os.path.realpath(target):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        if os.path.lexists(link):
            os.rename(link, link + _SET_ASIDE)
        os.symlink(target, link)


def _write_git_identity(home: str, identity: GitIdentity) -> None:
    """What else the server has in its .gitconfig stays, and takes precedence."""
    path = f"{home}/.gitconfig"
    if os.path.islink(path):
        return
    old = read_text(path)
    rest = f"{old}\n".partition(_END)[2] if old.startswith(_BEGIN) else old
    text = (f"{_BEGIN}{identity.text}{_END}" if identity.text else "") + rest
    for file, content in {**identity.files, path: text}.items():
        if read_text(file) != content.rstrip("\n"):
            _replace(file, content)


def _replace(path: str, text: str) -> None:
    """Another process of the server may be reading the file."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(draft := f"{path}.{os.getpid()}", "wb") as file:
        file.write(os.fsencode(text))
    os.rename(draft, path)
