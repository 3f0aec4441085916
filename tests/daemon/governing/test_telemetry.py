"""Spans, as OpenTelemetry's own classes read them, and metrics, as Prometheus's parser does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import data, deny
from tests.support.governing import set_rules
from tests.support.harness import MODERN

SECRET = "ghp_0123456789abcdefghijABCDEFGHIJ012345"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def attributes(span):
    return {each.key: each.value.string_value for each in span.attributes}


def test_each_request_is_a_span_with_no_argument_and_no_secret(
    no_inherited_proxy, start_daemon, collector
):
    endpoint = f"http://127.0.0.1:{collector.server_port}"
    daemon = start_daemon(env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
    server = daemon.add_scripted(toolPolicy=deny("danger"), material={"env": {"A_TOKEN": SECRET}})
    set_rules(daemon, server, {"tools": ["*"], "record": True})
    harness = daemon.harness(version=MODERN)
    context = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=value"}
    assert "result" in harness.call("echo", {"text": "an argument"}, _meta=context)
    assert "error" in harness.call("danger", _meta={"traceparent": "nonsense"})
    assert "error" in harness.call("fail", {"error": {"code": 7, "message": "an argument"}})
    assert "error" in harness.call(SECRET)
    assert "error" in harness.request("resources/read", {"uri": "file:///an argument"})
    assert daemon.stop() == 0

    spans = {
        span.name: span
        for body in collector.bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }
    tools = [f"tools/call {name}" for name in ("echo", "danger", "fail", "[redacted]")]
    assert set(spans) == {"server/discover", "resources/read", *tools}
    echo, denied, failed, _ = map(spans.get, tools)
    assert (echo.trace_id.hex(), echo.parent_span_id.hex()) == (TRACE, PARENT)
    assert (echo.kind, echo.status.code) == (Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert (
        attributes(echo).items()
        >= {
            "paddock.environment": "local",
            "mcp.method.name": "tools/call",
            "mcp.protocol.version": MODERN,
            "gen_ai.tool.name": "echo",
            "gen_ai.operation.name": "execute_tool",
            "jsonrpc.request.id": "2",
        }.items()
    )
    passed_on = daemon.received(method="tools/call")[0]["params"]["_meta"]
    assert passed_on == context | {"traceparent": f"00-{TRACE}-{echo.span_id.hex()}-01"}
    assert (attributes(denied)["error.type"], denied.parent_span_id) == ("mcp_tool_denied", b"")
    assert (attributes(failed)["error.type"], failed.status.code) == ("7", Status.STATUS_CODE_ERROR)
    sent = b"".join(collector.bodies)
    assert b"an argument" not in sent
    assert SECRET.encode() not in sent


@pytest.mark.parametrize(
    ("variables", "service"),
    [
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, None),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, None),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=sandbox-7"}, "sandbox-7"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=a", "OTEL_SERVICE_NAME": "b"}, "b"),
        (
            {
                "OTEL_TRACES_EXPORTER": "otlp",
                "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
                "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            },
            "paddock",
        ),
    ],
)
def test_the_variables_of_the_sdk_are_heeded(
    no_inherited_proxy, start_daemon, collector, variables, service
):
    endpoint = f"http://127.0.0.1:{collector.server_port}"
    daemon = start_daemon(env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, **variables})
    daemon.add_scripted()
    assert "result" in daemon.harness().call("echo")
    assert daemon.stop() == 0

    services = {
        attributes(spans.resource)["service.name"]
        for body in collector.bodies
        for spans in ExportTraceServiceRequest.FromString(body).resource_spans
    }
    assert services == {service} - {None}
    is_unusable = service is None and "OTEL_TRACES_EXPORTER" not in variables
    assert ("no spans are exported" in daemon.log) == is_unusable


def test_a_daemon_that_is_not_asked_loads_neither_spans_nor_rules(start_daemon):
    daemon = start_daemon(env={"PYTHONPROFILEIMPORTTIME": "1"})
    daemon.add_scripted()
    assert "result" in daemon.harness().call("echo")
    assert "paddock_supervisor.pipeline.chain" in daemon.log
    for module in ("opentelemetry", "jsonschema_rs", "paddock_supervisor.pipeline.rules"):
        assert module not in daemon.log


def test_metrics_have_verdicts_and_the_memory_of_each_server(daemon, server):
    daemon.add_scripted("idle")
    set_rules(daemon, server, {"tools": ["danger"], "deny": True})
    harness = daemon.harness()
    assert ("result" in harness.call("echo"), "result" in harness.call("danger")) == (True, False)
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(daemon.metrics())
        for sample in family.samples
    }
    assert samples["paddock_verdicts_total", "scripted", "allowed"] == 1
    assert samples["paddock_verdicts_total", "scripted", "mcp_tool_denied"] == 1
    assert samples["paddock_server_memory_bytes", "scripted"] > 2**20
    assert samples["paddock_server_memory_bytes", "idle"] == 0


def test_events_metrics_and_spans_name_the_environment_also_right_after_a_fork(
    no_inherited_proxy, start_daemon, collector, scratch
):
    endpoint, log = f"http://127.0.0.1:{collector.server_port}", scratch / "audit.jsonl"
    flags = "--environment", "parent", "--audit-log", log
    daemon = start_daemon(*flags, env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
    daemon.add_scripted()

    def use_as(name):
        assert "result" in daemon.harness().call("echo", {"text": name})
        assert {event["environmentId"] for event in daemon.events()} == {name}
        families = {each.name: each for each in text_string_to_metric_families(daemon.metrics())}
        assert [each.labels["environment"] for each in families["paddock_info"].samples] == [name]

    use_as("parent")
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.reconnect()
    use_as("child")
    assert daemon.stop() == 0

    assert [
        attributes(span)["paddock.environment"]
        for body in collector.bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
        if span.name == "tools/call echo"
    ] == ["parent", "child"]
    first, *_, last = map(json.loads, log.read_text().splitlines())
    assert (first["type"], first["environmentId"]) == ("daemon.started", "parent")
    assert (last["type"], last["environmentId"]) == ("daemon.stopped", "child")


def test_the_events_of_a_lease_name_their_run_alone(daemon):
    first, second = (data(daemon.api.post("runs", json={}), 201)["id"] for _ in range(2))
    daemon.api.delete(f"runs/{first}")
    found = data(daemon.api.get("events", params={"run": first}))
    assert [(each["type"], each["runs"]) for each in found] == [
        ("lease.acquired", [first]),
        ("lease.released", [first]),
    ]
    assert daemon.events("lease.acquired")[-1]["runs"] == [second]
