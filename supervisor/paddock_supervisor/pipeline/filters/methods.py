"""Refuses and records the requests whose methods Paddock does not know.

A policy or a rule says what a server may be made to do, but can only judge its tools. Another
method, such as `events/subscribe`, could do as much as a tool. So on a server that has either, such
a request passes only if `settings.methods` lists it.
"""

from typing import Final

from paddock_protocol import eras
from paddock_protocol.errors import MethodDenied
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import is_pattern, matches_any
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt, Filter
from paddock_supervisor.state.stored import StoredServer

_LONGEST_METHOD: Final = 128


class OtherMethods(Filter):
    def __init__(self, stored: StoredServer, monitor: Monitor) -> None:
        self._stored = stored
        self._record = stored.record
        self._monitor = monitor

    def admit(self, exchange: Exchange) -> None:
        if exchange.request.method not in eras.KNOWN_METHODS:
            self._require_allowed(exchange)

    def before_send(self, exchange: Exchange, attempt: Attempt) -> None:
        if exchange.request.method not in eras.KNOWN_METHODS:
            self._require_allowed(exchange)  # The server may have got its first rule meanwhile.
            # A stream can stay open for days, so its event does not wait for its end.
            self._monitor.report_decision("method.called", exchange.record, exchange.request.method)

    def _require_allowed(self, exchange: Exchange) -> None:
        method, spec = exchange.request.method, self._record.spec
        if spec.tool_policy.mode == "all" and not self._stored.rules:
            return
        is_short = len(method) <= _LONGEST_METHOD
        if is_short and matches_any(method, self._record.settings.methods or ()):
            return
        cause = f"method {method!r:.130} is not MCP's own, and server {spec.name} limits its calls"
        self._monitor.metrics.denials += 1
        self._monitor.report_decision("method.denied", exchange.record, cause)
        # The harness chose the name, and must not get an operator to paste a glob that allows all.
        can_name = is_short and not is_pattern(method)
        raise MethodDenied(
            cause, Remedy("allow_method", spec.name, (method,)) if can_name else None
        )
