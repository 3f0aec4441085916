"""The state directory of a person's own daemon, which is on disk, so that keys outlast a reboot.

Up to release 0.2 it was in the runtime directory. Taking that over has two steps, each of which
ends in a rename: a complete copy gets its name on the disk, and then the original loses its own. A
daemon that is killed between them leaves two equal databases, and the next one finishes the job.
"""

import filecmp
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Final

from paddock_supervisor.state.store import DATABASE_NAME, Contents, Store

_log: Final = logging.getLogger("paddock")


def open_taking_over(
    directory: Path, former: Path, open_state: Callable[[Path], tuple[Store, Contents]]
) -> tuple[Store, Contents]:
    """Open `directory`, after moving `former` there. The caller holds the runtime directory."""
    database, former_database = directory / DATABASE_NAME, former / DATABASE_NAME
    discarded = former.with_name(f".{former.name}.moved")
    shutil.rmtree(discarded, ignore_errors=True)
    contents = None
    if former_database.exists() and not database.exists():
        # Opening it first refuses, and leaves in place, one that this daemon could not use.
        store, contents = open_state(former)
        with closing(store):
            _copy_durably(former, directory)
        _log.info("the state has moved from %s to %s", former, directory)
    if former_database.exists():
        if filecmp.cmp(former_database, database, shallow=False):
            shutil.rmtree(former.rename(discarded))
        else:
            _log.warning("%s is another daemon's state; this one uses %s", former, directory)
    store, stored = open_state(directory)
    # Only the first opening knows what a migration has changed.
    return store, contents or stored


def _copy_durably(source: Path, target: Path) -> None:
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(0o700)
    try:
        shutil.copytree(source, partial, symlinks=True, dirs_exist_ok=True)
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
