"""Recognizes, from a server's own words, that it has failed to write into its read-only package."""

import re
from typing import Final

from paddock_protocol.remedies import Remedy
from paddock_supervisor.observe.file_denials import FileDenials

# Node and Python both quote the path that was refused, and neither so quotes one in a backtrace.
_REFUSED: Final = re.compile(
    r"(EACCES|EROFS|EPERM|Permission denied|Read-only file system)"
    r".{0,100}?'/[^']{0,500}-[0-9a-f]{24}/(node_modules|venv)/",
    re.DOTALL,
)
_SEARCHED_BYTES: Final = 4096


def is_write_to_store(words: str) -> bool:
    return bool(_REFUSED.search(words))


class StoreWrites:
    """Explains a locked server's failed call. Any other refused path is left to its file limit."""

    def __init__(self, server: str, file_denials: FileDenials | None) -> None:
        self._server = server
        self._file_denials = file_denials

    def cause_of(self, failure: bytes, moment: float) -> tuple[str, Remedy] | None:
        if is_write_to_store(failure[:_SEARCHED_BYTES].decode(errors="replace")):
            cause = f"server {self._server} tried to write into its own package"
            return cause, Remedy("write_elsewhere", self._server)
        return self._file_denials.cause_of(failure, moment) if self._file_denials else None
