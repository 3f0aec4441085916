"""Puts into a server's own HOME what it would have found in the agent's.

Call these only after Landlock is enforced. The server can plant links in its HOME, and through them
this code must be unable to do more than the server itself.
"""

import os

from .git import Identity
from .program import is_within
from .worktrees import read_text

# The folder within the HOME for the files that are written here.
FOLDER = ".paddock"

_SET_ASIDE = ".own"
_BEGIN = "# Paddock rewrites the lines up to the next comment at each start.\n"
_END = "# End of Paddock's lines.\n"


def link_paths(home: str, agent_home: str, names: list[str]) -> None:
    """Make each of `names`, which are relative to both HOMEs, a link to the agent's."""
    record = f"{home}/{FOLDER}/links"
    names = [name for name in names if not is_within(os.path.dirname(name), names)]
    earlier = read_text(record).splitlines()
    for name in earlier:
        link = f"{home}/{name}"
        if name not in names and os.path.islink(link):
            os.unlink(link)
            if os.path.lexists(link + _SET_ASIDE):
                os.rename(link + _SET_ASIDE, link)
    if names != earlier:
        _replace(record, "\n".join(names))
    for name in names:
        link, target = f"{home}/{name}", f"{agent_home}/{name}"
        if os.path.realpath(link) == os.path.realpath(target):
            continue
        os.makedirs(os.path.dirname(link), exist_ok=True)
        if os.path.lexists(link):
            os.rename(link, link + _SET_ASIDE)
        os.symlink(target, link)


def write_git_identity(home: str, identity: Identity) -> None:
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
