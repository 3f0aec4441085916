"""The OpenTelemetry SDK, which is loaded only if its own variables name a collector."""

import functools
import logging
import os
import threading
from typing import TYPE_CHECKING, Final

from paddock_protocol import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_ENDPOINTS: Final = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PARTING_SECONDS: Final = 2.0

_log: Final = logging.getLogger("paddock")


@functools.cache
def provider() -> "TracerProvider | None":
    if not any(map(os.environ.get, _ENDPOINTS)):
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        # The variable may be meant for another program of the sandbox.
        _log.warning("no spans are exported: install mcp-paddock[otel] to use %s", _ENDPOINTS[0])
        return None
    name = os.environ.get("OTEL_SERVICE_NAME") or "paddock"
    resource = Resource.create({"service.name": name, "service.version": __version__})
    made = TracerProvider(resource=resource, shutdown_on_exit=False)
    made.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return made


def export_the_rest() -> None:
    """At the daemon's end, which a collector that is down must not hold up."""
    if made := provider():
        parting = threading.Thread(target=made.shutdown, daemon=True)
        parting.start()
        parting.join(_PARTING_SECONDS)
