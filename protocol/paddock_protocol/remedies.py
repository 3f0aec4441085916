"""What to do about an error, as data. advice.py has the actions and their wording."""

from msgspec import Struct

from paddock_protocol.advice import Reader, advice


class Remedy(Struct, frozen=True, omit_defaults=True):
    """What would mend an error. `values` are the hosts, names or limits that the action is for."""

    action: str
    server: str | None = None
    values: tuple[str, ...] = ()


def explain(cause: str, remedy: Remedy | None, reader: Reader) -> str:
    """The cause, and then the remedy in words."""
    words = remedy and advice(remedy.action, reader, remedy.server, remedy.values)
    return f"{cause}; {words}" if words else cause


def with_remark(cause: str, remark: str) -> str:
    """The cause, and a sentence after it that stays apart even where lines are joined."""
    cause = cause.rstrip()
    return f"{cause}{'' if cause.endswith(('.', '!', '?')) else '.'}\n{remark}"
