"""The wording of a server's package and of its upgrade."""

from paddock_agent.frontend import wording
from paddock_protocol.packages import Upgrade
from paddock_protocol.status import ServerStatus


def package_state(status: ServerStatus) -> str | None:
    """None for a server that has no package, or that has not been locked yet."""
    if status.not_locked:
        return f"runs as written, because {status.not_locked.cause}"
    if status.installing:
        return status.installing
    if package := status.package:
        absent = "" if package.installed else ", to be installed at its next start"
        return f"{package.name} {package.version}, locked{absent}"
    return None


def summary(server: str, upgrade: Upgrade, *, dry_run: bool) -> str:
    if not upgrade.packages:
        return f"{server} is up to date, with {upgrade.name} {upgrade.after}."
    changed = wording.count(len(upgrade.packages), "package")
    instead = f" instead of {upgrade.before}" if upgrade.before not in (None, upgrade.after) else ""
    runs, changes = ("would run", "would change") if dry_run else ("now runs", "changed")
    return f"{server} {runs} {upgrade.name} {upgrade.after}{instead}; {changed} {changes}."
