"""Where a harness is started, which decides the files that it reads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paddock_agent.harnesses.formats.files import read_text


@dataclass(frozen=True)
class Place:
    home: Path
    folder: Path
    environ: Mapping[str, str]

    def moved(self, variable: str, usual: Path) -> Path:
        """The path that a variable names. An empty one counts as unset."""
        value = self.environ.get(variable)
        return Path(value).absolute() if value else usual

    @property
    def checkout(self) -> Path | None:
        """The top of the git working tree that the folder is in."""
        folders = (self.folder, *self.folder.parents)
        return next((each for each in folders if os.path.exists(each / ".git")), None)

    @property
    def repository(self) -> Path | None:
        """As `checkout`, but for a linked worktree the one from which it was made."""
        top = self.checkout
        if top and os.path.isfile(top / ".git"):
            own = top / read_text(top / ".git").removeprefix("gitdir:").strip()
            if os.path.isfile(own / "commondir"):
                common = (own / read_text(own / "commondir").strip()).resolve()
                return common.parent if common.name == ".git" else common
        return top

    def down_from(self, top: Path | None) -> list[Path]:
        """The folders from `top`, or from the root, down to this one."""
        folders = [*reversed(self.folder.parents), self.folder]
        return folders[folders.index(top) :] if top else folders
