"""Which changes take access away. Those cannot wait for a disk that has room."""

from paddock_protocol.servers import ToolPolicy
from paddock_supervisor.state.records import ServerRecord


def takes_access_away(old: ServerRecord, new: ServerRecord) -> bool:
    return (
        (new.suspended and not old.suspended)
        or (old.spec.enabled and not new.spec.enabled)
        or (old.has_credentials and not new.has_credentials)
        or (new.revision == old.revision and new.material != old.material)
        or (old.settings.mask_results is False and new.settings.mask_results is not False)
        or (new.settings.pin_tools and not old.settings.pin_tools)
        or (bool(new.confinement) and new.confinement != old.confinement)
        or any(rule not in old.rules for rule in new.rules)
        or _denies_more(old.spec.tool_policy, new.spec.tool_policy)
    )


def _denies_more(old: ToolPolicy, new: ToolPolicy) -> bool:
    """Whether some tool that `old` permits is refused by `new`."""
    before, now = set(old.tools), set(new.tools)
    if new.mode == "allow":
        return old.mode != "allow" or not before <= now
    if new.mode == "all":
        return False
    return bool({"all": now, "deny": now - before, "allow": now & before}[old.mode])
