"""Finds the git checkout that a folder is in, and the main checkout of a worktree.

A worktree's `.git` is a file that names a folder inside the main repository. Whoever can write to
the worktree can make it name any folder. So it is believed only if that folder is part of a real
repository, which names this worktree in return. Git itself is not run, since a repository's
configuration can make it run other programs.

Call these functions as the user whose view of the files matters. They block, and never raise.
"""

import os
import stat

_LONGEST_FILE = 65_536


def checkout_of(folder: str) -> str | None:
    """The nearest folder that has a `.git`, at or above `folder`, which must have no links."""
    while not os.path.lexists(os.path.join(folder, ".git")):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def up_to_checkout(folder: str) -> list[str]:
    """`folder`, and then the folders above it up to the top of its checkout, if it is in one.

    Like git, this disregards another user's repository, such as one that was planted in /tmp.
    """
    folders, top = [folder], checkout_of(folder)
    if top is None or not (_is_repository(f"{top}/.git") or git_folders_of(top)):
        return folders
    try:
        owners = {os.lstat(path).st_uid for path in (top, f"{top}/.git")}
        if owners - {os.geteuid(), os.lstat(folder).st_uid}:
            return folders
    except OSError:
        return folders
    while folders[-1] != top:
        folders.append(os.path.dirname(folders[-1]))
    return folders


def git_folders_of(checkout: str) -> tuple[str, str] | None:
    """For a worktree: its own git folder, and the repository's, which contains that one.

    For a submodule, both are the same. None for a main checkout, and for a forged `.git`.
    """
    marker = os.path.join(checkout, ".git")
    pointer = read_text(marker)
    if not pointer.startswith("gitdir: "):
        return None
    own = _resolve(checkout, pointer.removeprefix("gitdir: "))
    holder = os.path.dirname(own)
    if os.path.basename(holder) == "worktrees":
        common = os.path.dirname(holder)
        is_mutual = _resolve(own, read_text(f"{own}/gitdir")) == marker
    else:
        common = own
        settings = (line.partition("=") for line in read_text(f"{own}/config").splitlines())
        named = (value.strip() for key, _, value in settings if key.strip() == "worktree")
        is_mutual = any(_resolve(own, each) == checkout for each in named)
    return (own, common) if is_mutual and _is_repository(common) else None


def in_main_checkout(folder: str) -> str:
    """The path that `folder` has in its repository's main checkout. Outside a worktree, itself.

    A bare repository has no main checkout, so its git folder stands in for one.
    """
    checkout = checkout_of(folder)
    if checkout is None or (found := git_folders_of(checkout)) is None or found[0] == found[1]:
        return folder
    main = found[1].removesuffix("/.git") or "/"
    return os.path.normpath(os.path.join(main, os.path.relpath(folder, checkout)))


def _is_repository(folder: str) -> bool:
    # The name matters too. Otherwise a few empty files would turn any folder into a repository.
    return (
        (folder.endswith((".git", "/.bare")) or "/.git/" in folder)
        and bool(read_text(f"{folder}/HEAD"))
        and all(os.path.isdir(f"{folder}/{name}") for name in ("objects", "refs"))
    )


def _resolve(start: str, path: str) -> str:
    return os.path.realpath(os.path.join(start, path))


def read_text(path: str) -> str:
    """The text of a regular file. Empty for anything else, such as a pipe that would block."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return ""
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            data = os.read(descriptor, _LONGEST_FILE)
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return "" if b"\0" in data else os.fsdecode(data).rstrip("\r\n")
