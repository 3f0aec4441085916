"""Tells whether the daemon offers a server in a folder, by the daemon's own rule."""

from pathlib import Path


def is_offered_in(folder: Path | None, project: str | None) -> bool:
    """`project` is the server's `settings.project`. A `folder` of None stands for every folder."""
    if not project or folder is None:
        return not project
    # Its package loads trio, which the commands that come here have no other use for.
    from paddock_supervisor.process.keeper.worktrees import in_main_checkout

    here, there = (str(path.resolve()) for path in (folder, Path(project)))
    pairs = (here, there), (in_main_checkout(here), in_main_checkout(there))
    return any(Path(inner).is_relative_to(outer) for inner, outer in pairs)
