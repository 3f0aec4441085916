"""Explains why git refuses the agent's repository to a server that has a user of its own.

Git's own advice is to set `safe.directory`, which here would give the server's key to the agent.
"""

from typing import Final

from paddock_protocol.remedies import Remedy

_SEARCHED_BYTES: Final = 4096


class GitRefusals:
    def __init__(self, server: str) -> None:
        self._server = server

    def cause_of(self, failure: bytes, moment: float) -> tuple[str, Remedy] | None:
        if b"dubious ownership" not in failure[:_SEARCHED_BYTES]:
            return None
        cause = (
            f"Git is right to refuse: server {self._server} has a user of its own, and another "
            "user's hooks and git configuration would run with its credentials"
        )
        return cause, Remedy("use_keyless_server", self._server)
