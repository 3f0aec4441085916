"""Applies a `SecurityPlan` to one server, and takes back each measure that breaks the server."""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Final

import msgspec

from paddock_agent.cli.support import output
from paddock_agent.cli.support.installing import check_when_installed
from paddock_agent.cli.support.invocation import Invocation
from paddock_agent.client import PaddockError
from paddock_agent.frontend import wording
from paddock_agent.frontend.draft import patch_between
from paddock_agent.frontend.needed_hosts import why_any_host
from paddock_agent.frontend.security_plan import NEEDS_NETWORK_LIMIT, Measure, SecurityPlan
from paddock_protocol.config import MergePatch, ServerConfig
from paddock_protocol.servers import CheckedTool
from paddock_protocol.shapes import now

# The daemon reports a refused host only once in this time.
_DENIAL_WINDOW: Final = timedelta(minutes=1)
_POLL_SECONDS: Final = 0.25


class CheckFailed(Exception):
    """The message says how the server failed."""


class Tightening:
    """Making one checks the server as it is, which also locks its package if that is still due.

    If that check fails, `failure` says how, and nothing may be applied.
    """

    def __init__(self, cli: Invocation, plan: SecurityPlan) -> None:
        self._cli, self._client, self._id = cli, cli.client, plan.config.id
        self._server = cli.server(self._id)
        self._has_preset = bool(plan.preset)
        # The configuration and the tools as of the last change that was kept.
        self._expected = plan.config
        self._tools: dict[str, CheckedTool] = {}
        self.failure: str | None = None
        try:
            self._tools = self._check()
        except CheckFailed as failure:
            self.failure = str(failure)

    def apply(self, config: ServerConfig, measures: Sequence[Measure]) -> dict[str, str]:
        """Gives the cause of each measure that is not in force afterwards, by its part.

        `config` is what the measures were planned for. All are tried at once, which usually works.
        """
        if not measures or not (cause := self._attempt(config, measures)):
            return {}
        if len(measures) == 1:
            return {measures[0].part: cause}
        causes: dict[str, str] = {}
        for measure in measures:
            if measure.part == "broker" and "network" in causes:
                causes["broker"] = NEEDS_NETWORK_LIMIT
            elif cause := self._attempt(self._current(self._expected), [measure]):
                causes[measure.part] = cause
        return causes

    def needs_any_host(self) -> str | None:
        """Why the hosts in a server's URLs cannot be enough, if its tools show that."""
        schemas = {tool.name: tool.input_schema for tool in self._tools.values()}
        return None if self._has_preset else why_any_host(schemas)

    def _attempt(self, before: ServerConfig, measures: Sequence[Measure]) -> str | None:
        self._expected = before
        patch = combined_patch(measures) | {"etag": before.etag}
        if cause := self._refusal(patch):
            return cause
        began = now()
        after = self._client.patch_config(self._id, patch)
        try:
            tools = self._check()
            self._compare(tools, {each.part for each in measures}, began)
        except BaseException as failure:
            # An interrupted check shows nothing either, so the change does not stay.
            self._undo(before, after, measures)
            if isinstance(failure, CheckFailed):
                return str(failure)
            raise
        self._tools, self._expected = tools, after
        return None

    def _undo(self, before: ServerConfig, after: ServerConfig, measures: Sequence[Measure]) -> None:
        """A Run may have begun during the check, and no change is possible until it has ended."""
        undo = patch_between(_changed_parts(after), _changed_parts(before))
        try:
            while not self._patch_unless_busy(undo | {"etag": self._current(after).etag}):
                with output.spinner(f"Waiting for a Run to end, to restore {before.name}"):
                    while self._client.get_status(usage=False).lock.state != "free":
                        time.sleep(_POLL_SECONDS)
        except BaseException:
            parts = ", ".join(each.part for each in measures)
            output.warn(
                f"{before.name} keeps changes that may break it ({parts}); "
                f"see `paddock show {before.name}`"
            )
            raise

    def _patch_unless_busy(self, patch: MergePatch) -> bool:
        try:
            self._client.patch_config(self._id, patch)
        except PaddockError as error:
            if error.code != "environment_busy":
                raise
            return False
        return True

    def _refusal(self, patch: MergePatch) -> str | None:
        try:
            consequences = self._client.preview_patch(self._id, patch).consequences
        except PaddockError as error:
            if error.code not in ("invalid_request", "baseline_violation"):
                raise
            return error.explain("operator")
        fatal = (each for each in consequences if each.code == "cannot_start" or each.confirm)
        return next((f"it {each.message}" for each in fatal), None)

    def _current(self, expected: ServerConfig) -> ServerConfig:
        """A check records a lock and pins, so the etag cannot tell that someone else has edited."""
        current = self._client.get_config(self._id)
        if _changed_parts(current) != _changed_parts(expected):
            raise PaddockError("mcp_revision_conflict", f"someone else has changed {current.name}")
        return current

    def _check(self) -> dict[str, CheckedTool]:
        cli, server = self._cli, self._server
        check = check_when_installed(cli, server)
        status = cli.status_of(server.id)
        if check.status != "connected" and status and status.state in ("starting", "running"):
            # A download may have used up most of the time that a check waits.
            check, status = cli.client.check_server(server.id), cli.status_of(server.id)
        if check.status != "connected":
            raise CheckFailed(wording.check_message(check, status) or check.status)
        return {tool.name: tool for tool in check.tools}

    def _compare(self, tools: dict[str, CheckedTool], parts: set[str], began: datetime) -> None:
        if lost := [name for name in self._tools if name not in tools]:
            raise CheckFailed(f"it no longer offers {', '.join(lost)}")
        if "pins" in parts and tools != self._tools:
            raise CheckFailed("its tools differ from one start to the next")
        if "network" in parts and not self._has_preset:
            since = began - _DENIAL_WINDOW
            denials = self._client.get_events(since=since, server=self._id, type="egress.denied")
            if denials:
                raise CheckFailed(f"it needs more hosts: {wording.message_of(denials[0])}")


def combined_patch(measures: Sequence[Measure]) -> MergePatch:
    patch: MergePatch = {}
    for key, value in (item for measure in measures for item in measure.patch.items()):
        patch[key] = patch.get(key, {}) | value if isinstance(value, dict) else value
    return patch


def _changed_parts(config: ServerConfig) -> dict[str, Any]:
    """The parts of a server's document that a measure can change."""
    parts = {"settings": config.settings, "confinement": config.confinement, "rules": config.rules}
    return {name: msgspec.to_builtins(part) for name, part in parts.items()}
