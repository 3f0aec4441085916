"""Reading a harness's file, and replacing it in one step."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Final

BOM: Final = "\ufeff"


class ConfigError(Exception):
    """A harness's file, or an entry in it, cannot be used. No message repeats a secret."""


@contextlib.contextmanager
def acting_as_owner(home: Path) -> Iterator[None]:
    """So that root leaves files that the user can read, and no link of theirs misdirects it."""
    owner = home.stat() if os.path.exists(home) else None
    if os.geteuid() != 0 or owner is None or owner.st_uid == 0:
        yield
        return
    group, groups = os.getegid(), os.getgroups()
    os.setgroups([])
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


def read_text(path: Path, *, missing_ok: bool = False) -> str:
    """The text with its BOM and line ends as they are."""
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise ConfigError(f"cannot read {path}: it is not UTF-8; save it as UTF-8") from None
    except OSError as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return ""
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def replace_text(path: Path, text: str) -> None:
    """A link stays a link, and the file keeps its mode and owner. A new one is private."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            with open(descriptor, "wb") as file:
                _inherit(descriptor, target)
                file.write(text.encode())
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, target)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; it is unchanged") from None


def _inherit(descriptor: int, original: Path) -> None:
    if original.exists():
        status = original.stat()
        os.fchown(descriptor, status.st_uid, status.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
