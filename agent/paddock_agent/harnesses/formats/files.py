"""Reading a harness's file, and replacing it in one step."""

import contextlib
import importlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

BOM: Final = "\ufeff"

# The way to a value in a file: a name for each table, and an index for each list.
Keys = Sequence[str | int]

_LOADED_AT_FIRST_NEED: Final = (
    *("dotenv.parser", "tempfile", "tomlkit"),
    "paddock_supervisor.process.keeper.worktrees",
)


class ConfigError(Exception):
    """A harness's file, or an entry in it, cannot be used. No message repeats a secret."""


class NotImportable(ConfigError):
    """An entry that Paddock cannot take, though it is not the user's mistake."""


@contextlib.contextmanager
def acting_as_owner(home: Path) -> Iterator[None]:
    """Give up root's rights for those of the owner of `home`.

    New files then belong to that user, whose links cannot make root write anywhere else.
    """
    owner = home.stat() if os.path.exists(home) else None
    if os.geteuid() != 0 or owner is None or owner.st_uid == 0:
        yield
        return
    # That user may be unable to read this Python's files.
    for module in _LOADED_AT_FIRST_NEED:
        importlib.import_module(module)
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


@contextlib.contextmanager
def acting_as_invoker() -> Iterator[None]:
    """Inside `acting_as_owner`, take back the rights of the user who ran the command."""
    user = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(user)


def same_file(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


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
    except ValueError:
        raise ConfigError(f"cannot read {path!r}: it is not a valid path") from None


def replace_texts(texts: Mapping[Path, str]) -> None:
    """Replace the files. All are written before any is renamed, so a full disk changes none.

    A link stays a link, and a file keeps its mode and owner. A new one is private.
    """
    with contextlib.ExitStack() as cleanup:
        drafts = {path: _write_draft(path, text, cleanup) for path, text in texts.items()}
        for path, draft in drafts.items():
            try:
                os.replace(draft, path.resolve())
            except OSError as error:
                raise ConfigError(
                    f"cannot write {path}: {error.strerror}; it is unchanged"
                ) from None


def _write_draft(path: Path, text: str, cleanup: contextlib.ExitStack) -> str:
    # This is slow to load, and most commands only read these files.
    import tempfile

    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        cleanup.callback(Path(draft).unlink, missing_ok=True)
        with open(descriptor, "wb") as file:
            if target.exists():
                status = target.stat()
                os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(descriptor)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; nothing is changed") from None
    return draft
