"""The reply to a dry run: the effects of a change that the request itself does not state."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from paddock_protocol.baseline import Baseline
from paddock_protocol.config import CONSEQUENCES, Consequence
from paddock_protocol.confinement import describe, is_allowed
from paddock_protocol.credentials import holds_credential
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import EarlierCall
from paddock_supervisor.environment.registry import Edit
from paddock_supervisor.environment.services import Services
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.file_limits import require_enforceable
from paddock_supervisor.state.changes import dropped_secrets
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import under_baseline

# Gives the missing secrets of a record that `--secrets-dir` would supply.
NamesFromFiles = Callable[[ServerRecord], Awaitable[Collection[str]]]


async def predict_consequences(
    edits: Iterable[Edit], services: Services, from_files: NamesFromFiles | None
) -> list[Consequence]:
    launcher, baseline = services.launcher, services.baseline
    users_apart, cannot_enforce = launcher.users.are_separate, await launcher.cannot_enforce() or {}
    found: list[Consequence] = []
    for edit in edits:
        old, new = (each and under_baseline(each, baseline) for each in (edit.old, edit.new))
        if old and not new:
            found.append(_consequence("server_deleted", old))
            found += _dropped_credentials(old, old.without_credentials())
        if edit.old and edit.new:
            found += _losses(edit.old, edit.new)
            found += _unmatched_after(edit.old, edit.new, services.marks.named_calls())
        if old and new and _changes_home(old, new, users_apart):
            found.append(_consequence("home_changed", new))
        if new and edit.new is not edit.old:
            supplied = await from_files(new) if from_files and new.missing else ()
            found += _misplaced_secrets(old, new, supplied)
            differences = _unlike_a_harness(new, users_apart)
            if differences and not (old and _unlike_a_harness(old, users_apart)):
                found.append(_consequence("runs_apart", new, differences))
        # This holds for an unchanged server too, so that an empty patch tells why it cannot start.
        if new:
            found += _obstacles(new, baseline, users_apart, cannot_enforce)
            try:
                layers = [new.confinement.files] if new.confinement.files else []
                require_enforceable(layers, launcher.no_mounts, new.spec.name)
            except CannotStart as error:
                found.append(_consequence("cannot_start", new, [error.cause], error.remedy))
    return found


def _dropped_credentials(old: ServerRecord, new: ServerRecord) -> Iterator[Consequence]:
    dropped = dropped_secrets(old, new)
    if old.oauth.grant and not new.oauth.grant:
        dropped.append("its login")
    if dropped:
        yield _consequence("credentials_dropped", new, dropped, confirm=True)


def _losses(old: ServerRecord, new: ServerRecord) -> Iterator[Consequence]:
    if new.revision != old.revision:
        yield _consequence("sessions_fenced", new)
    yield from _dropped_credentials(old, new)
    given = new.material.new_since(old.material).names.flat()
    if replaced := [name for name in given if name in old.material.names.flat()]:
        yield _consequence("credentials_replaced", new, replaced)
    limits = describe(new.confinement)
    if lost := [part for part in describe(old.confinement) if part not in limits]:
        # A user who lifts a limit means to. One who gives a server a URL may not expect it.
        yield _consequence("limit_lost", new, lost, confirm=new.spec.transport != "stdio")
    if old.confinement.network and new.confinement.network:
        before = old.confinement.network.allow
        if hosts := [host for host in new.confinement.network.allow if host not in before]:
            yield _consequence("host_allowed", new, hosts)
    if old.pins is not None and new.pins is None:
        yield _consequence("pins_cleared", new)


def _unmatched_after(
    old: ServerRecord, new: ServerRecord, after: Iterable[EarlierCall]
) -> Iterator[Consequence]:
    """A rule names a server by a glob, which a new name may no longer match."""
    before, now = old.spec.name, new.spec.name
    if lost := {c.server for c in after if c.matches(before, "") and not c.matches(now, "")}:
        yield _consequence("after_unmatched", new, sorted(lost), confirm=True)


def _changes_home(old: ServerRecord, new: ServerRecord, users_apart: bool) -> bool:
    are_commands = bool(old.tenancy and new.tenancy)
    return are_commands and _home_of(old, users_apart) != _home_of(new, users_apart)


def _misplaced_secrets(
    old: ServerRecord | None, new: ServerRecord, supplied: Collection[str]
) -> Iterator[Consequence]:
    """Secrets that are given as plain variables, and secrets that are not given at all."""
    plain_before = (old.settings.env if old else None) or {}
    plain = (new.settings.env or {}).items() - plain_before.items()
    if exposed := sorted(name for name, value in plain if holds_credential(name, value)):
        remedy = Remedy("keep_secret", new.spec.name, tuple(exposed))
        yield _consequence("secret_exposed", new, exposed, remedy, confirm=True)
    if missing := [name for name in new.missing.flat() if name not in supplied]:
        remedy = Remedy("supply_credentials", new.spec.name)
        yield _consequence("credentials_missing", new, missing, remedy)


def _obstacles(
    new: ServerRecord, baseline: Baseline, users_apart: bool, cannot_enforce: Mapping[str, str]
) -> Iterator[Consequence]:
    name, limits = new.spec.name, new.confinement
    for part, cause in cannot_enforce.items():
        if getattr(limits, part, None):
            yield _consequence("cannot_start", new, [cause], Remedy("lift_limit", name, (part,)))
    brokered = tuple(dict.fromkeys(chain.from_iterable((limits.broker or {}).values())))
    if shared := baseline.confinement.network:
        wanted = dict.fromkeys([*(limits.network.allow if limits.network else ()), *brokered])
        if outside := [host for host in wanted if not is_allowed(host, shared.allow)]:
            yield _consequence("host_outside_baseline", new, outside, Remedy("see_baseline"))
            brokered = tuple(host for host in brokered if host not in outside)
    if limits.network:
        if closed := tuple(host for host in brokered if not is_allowed(host, limits.network.allow)):
            yield _consequence("host_not_allowed", new, closed, Remedy("allow_hosts", name, closed))
    elif brokered and not (users_apart and new.run_as == "private"):
        cause = "it has no uid of its own, so only a network limit keeps others from its broker"
        yield _consequence("cannot_start", new, [cause], Remedy("allow_hosts", name, brokered))


def _unlike_a_harness(record: ServerRecord, users_apart: bool) -> list[str]:
    """How its user, HOME and folder differ from those that a harness would give it."""
    if record.tenancy is None:
        return []
    user, has_own_home = _home_of(record, users_apart)
    is_other_user = users_apart and user != "agent"
    differences = []
    if is_other_user:
        differences.append("as a user of its own" if user == "private" else "as the server user")
    if has_own_home or is_other_user:
        differences.append(
            f"with {'a HOME of its own' if has_own_home else 'the HOME of that user'}"
        )
    if not record.settings.cwd and (is_other_user or not record.may_follow):
        folder = "that HOME" if user == "private" else "the daemon's working directory"
        folder = "/" if record.starts_in_root else folder
        differences.append(f"in {folder} rather than in each session's folder")
    return differences


def _home_of(record: ServerRecord, users_apart: bool) -> tuple[str, bool]:
    """The server's user, and whether it has a HOME of its own rather than that user's."""
    user = record.run_as if users_apart else "server"
    return user, user == "private" or bool(record.confinement.files)


def _consequence(
    code: str,
    record: ServerRecord,
    values: Sequence[str] = (),
    remedy: Remedy | None = None,
    *,
    confirm: bool = False,
) -> Consequence:
    server = record.spec.name
    message = CONSEQUENCES[code].format(server=server, values=", ".join(values))
    return Consequence(code, message, server, confirm, remedy)
