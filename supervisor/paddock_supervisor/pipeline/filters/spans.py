"""Makes a span for each request, by OpenTelemetry's conventions for MCP.

A span has only names and codes: no argument, no URI, and no error message, which may quote either.
"""

from typing import Final

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from paddock_protocol import __version__, eras, jsonrpc, rawjson
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.call_record import ERROR, INPUT_REQUIRED, CallRecord
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt, Filter
from paddock_supervisor.state.records import ServerRecord

_PROPAGATOR: Final = TraceContextTextMapPropagator()
_LONGEST_CONTEXT: Final = 1024


class Spans(Filter):
    def __init__(self, provider: TracerProvider, record: ServerRecord, monitor: Monitor) -> None:
        self._tracer = provider.get_tracer("paddock", __version__)
        self._server_name = record.spec.name
        self._environment_id = monitor.audit.environment_id
        self._redact = monitor.redact
        self._open: dict[CallRecord, tuple[Span, int | None]] = {}

    def admit(self, exchange: Exchange) -> None:
        _inject_context(self._span_of(exchange), exchange)

    def before_send(self, exchange: Exchange, attempt: Attempt) -> None:
        if exchange.record.repeats:  # A repeat has a `_meta` of its own, and is not admitted.
            _inject_context(self._span_of(exchange), exchange)

    def rewrite_reply(self, exchange: Exchange, reply: Reply) -> Reply:
        """A request that was refused before the filters admitted it gets its span here."""
        span, code = self._span_of(exchange), reply.error_code if reply.error else None
        self._open[exchange.record] = span, code if isinstance(code, int) else None
        return reply

    def ended(self, call: CallRecord) -> None:
        span, code = self._open.pop(call, (None, None))
        if span is None:
            return
        span.set_attribute("paddock.outcome", call.outcome)
        if code is not None:
            span.set_attribute("rpc.response.status_code", str(code))
        if call.outcome not in ("ok", INPUT_REQUIRED):
            by_code = code is not None and call.outcome == ERROR
            span.set_attribute("error.type", str(code) if by_code else call.outcome)
            span.set_status(StatusCode.ERROR)
        span.end()

    def _span_of(self, exchange: Exchange) -> Span:
        if exchange.record not in self._open:
            self._open[exchange.record] = self._start(exchange), None
        return self._open[exchange.record][0]

    def _start(self, exchange: Exchange) -> Span:
        request, session, redact = exchange.request, exchange.session, self._redact
        method, target = redact(request.method), redact(exchange.tool)
        attributes = {
            "mcp.method.name": method,
            "mcp.protocol.version": exchange.client.version,
            "mcp.session.id": None if session.stateless else session.caller.session,
            "jsonrpc.request.id": redact(str(jsonrpc.id_key(request.id))),
            "paddock.environment": self._environment_id,
            "paddock.server": self._server_name,
        }
        if target is not None:
            attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": target}
        elif request.method == "prompts/get":
            target = redact(rawjson.get_text(request.params, "name"))
            attributes["gen_ai.prompt.name"] = target
        meta = eras.meta_of(request.params)
        given = {key: rawjson.get_text(meta, key) for key in _PROPAGATOR.fields}
        carrier = {key: redact(text, _LONGEST_CONTEXT) for key, text in given.items() if text}
        return self._tracer.start_span(
            f"{method} {target}" if target else method or "",
            _PROPAGATOR.extract(carrier, Context()),
            SpanKind.SERVER,
            {key: value for key, value in attributes.items() if value is not None},
        )


def _inject_context(span: Span, exchange: Exchange) -> None:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span, Context()))
    if carrier:
        params = exchange.request.params
        params["_meta"] = rawjson.raw({**eras.meta_of(params), **carrier})
