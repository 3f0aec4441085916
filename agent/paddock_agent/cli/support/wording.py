"""Values as people read them."""

import shlex
from datetime import datetime, timedelta
from typing import Final

from paddock_agent.cli.support.output import Styled
from paddock_protocol.servers import ServerSpec, ToolPolicy

NOTHING: Final = Styled("-", "dim")
NO_SERVERS: Final = "No servers yet. Add one with `paddock add` or `paddock import`."

_STYLES: Final = {
    **dict.fromkeys(("running", "connected", "allowed", "added", "ok"), "green"),
    **dict.fromkeys(("failed", "unavailable", "denied", "removed", "error"), "red"),
    **dict.fromkeys(("idle", "disabled"), "dim"),
}


def state(word: str) -> Styled:
    return Styled(word, _STYLES.get(word, "yellow"))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def moment(time: datetime) -> str:
    return time.astimezone().strftime("%b %d %H:%M:%S")


def span(length: timedelta) -> str:
    seconds = max(0, round(length.total_seconds()))
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size)} {unit}"
    return f"{seconds} s"


def memory(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"


def target(spec: ServerSpec) -> str:
    return spec.url or shlex.join([spec.command or "", *(spec.args or [])])


def policy(tool_policy: ToolPolicy) -> str:
    names = ", ".join(tool_policy.tools)
    if tool_policy.mode == "allow":
        return f"only {names}" if names else "no tools"
    return f"all but {names}" if names and tool_policy.mode == "deny" else "all tools"
