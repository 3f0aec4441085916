"""docs/routes.md, from the OpenAPI document and the client."""

import inspect
import json
import re
import textwrap
from typing import get_args

from msgspec import UNSET

from paddock_agent.client import Client
from paddock_agent.control import openapi
from paddock_protocol.advice import WORDINGS, advice
from paddock_protocol.config import CONSEQUENCES, MergePatch, ServerConfig
from paddock_protocol.errors import STATUS_OF_CODE, Refusal
from paddock_protocol.event_types import EVENT_TYPES
from paddock_protocol.hello import Hello, Welcome
from paddock_protocol.operations import CATALOG
from paddock_protocol.schemas import schema_of, schemas_with_components
from paddock_protocol.settings import SETTINGS
from paddock_protocol.status import ServerState
from tests.manual.markdown import GENERATED, anchor, document, flat, table
from tests.manual.metrics import metrics_table

ENVIRONMENT = "/v1/environments/{environmentId}"
SERVER = "E/mcp-servers/{serverId}"
ROUTE_HEADINGS = ["Route", "What it does", "Role", "Takes", "Gives", "Python client"]
FIELD_HEADINGS = ["Field", "Type", "Default", "Meaning"]
SETTING_HEADINGS = ["Setting", "Option", "Default", "If a PUT omits it", "A change fences"]
BOUNDS = (
    ("minimum", "maximum", ""),
    ("minLength", "maxLength", " characters"),
    ("minItems", "maxItems", " items"),
    ("minProperties", "maxProperties", " entries"),
)
LISTED_ABOVE = {
    "ErrorCode": "See [the error codes](#error-codes).",
    "EventType": "See [the event types](#event-types).",
}
STATES = {
    "idle": "No process or connection is needed now. That says nothing of its health.",
    "starting": "The daemon is connecting to it.",
    "running": "It is connected.",
    "failed": "The last start, connection or listing failed. The next call or check tries again.",
    "authentication-required": "A secret is missing, or a remote server refused the credentials.",
    "disabled": "Its definition has `enabled: false`.",
    "suspended": "An operator has cut it off. That outlasts PUTs, restarts and reboots.",
    "paused": "It is a stdio server, and a rollback is in progress.",
}
EVENT_NOTES = {
    "audit.damaged": "A file of the trail cannot be read, or has a damaged line.",
    "call.running": "A call has been at its server for most of a second. The event of its end has "
    "the same `callId`, and follows unless the daemon is killed first.",
    "daemon.started": "If it follows no `daemon.stopped`, it marks a first start or a crash.",
    "message.refused": "A message was malformed or too large to be read, and so may have been a "
    "call. Or a whole batch, or a bridge's session, was refused.",
    "missed": "It stands for `missed` events that are gone. Its `seq` is that of the last one.",
    "tool.called": "A call was sent, and `outcome` tells how it ended.",
    "tool.denied": "The policy, a pin, a rule or an operator refused a call, or it was malformed.",
    "tool.unsent": "A call ended unsent for another reason, such as a fence, a limit, a "
    "cancellation, or a server that is down.",
}


def page():
    shapes = openapi.document()["components"]["schemas"]
    queries = {each.query.__name__: schema_of(each.query) for each in CATALOG if each.query}
    _, greetings = schemas_with_components([Hello, Welcome], "/")
    statuses = sorted(set(STATUS_OF_CODE.values()))
    blocks = [
        "# Routes and shapes",
        GENERATED,
        "[The control API](api.md) explains how these behave, and `GET /openapi.json` gives the\n"
        f"same to programs. `E` is `{ENVIRONMENT}`, and `S` is `{SERVER}`.",
        "## Routes",
        table(ROUTE_HEADINGS, map(_route, CATALOG)),
        "## Error codes",
        table(["Status", "Codes"], ((str(each), _codes(each)) for each in statuses)),
        "## MCP refusals",
        "A harness gets these as [JSON-RPC errors](mcp.md#refusals).",
        table(
            ["`error.code`", "`error.data.code`", "Meaning"],
            map(_refusal, Refusal.__subclasses__()),
        ),
        "## Remedies",
        "A [remedy](#remedy) says what would mend an error. Later releases may add actions.",
        table(["`action`", "As the API words it"], map(_remedy, WORDINGS)),
        "## Consequences",
        "A [dry run](api.md#dry-runs) gives these. Later releases may add codes.",
        table(["`code`", "The change"], map(_consequence, CONSEQUENCES)),
        "## Server states",
        table(["`state`", "Meaning"], ((f"`{s}`", STATES[s]) for s in get_args(ServerState))),
        "## Event types",
        "Each [event](#event) has one of these types. Later releases may add more.",
        textwrap.fill(", ".join(f"`{each}`" for each in EVENT_TYPES) + ".", 100),
        table(
            ["Type", "Note"], ((f"`{t}`", EVENT_NOTES[t]) for t in EVENT_TYPES if t in EVENT_NOTES)
        ),
        "## Metrics",
        "`GET /metrics` gives these. An `outcome` is that of the call's [event](#event), and a\n"
        "`verdict` is `allowed` or the code of the denial.",
        metrics_table(),
        "## The greeting on mcp.sock",
        "A program sends a [Hello](#hello) as one line of JSON, and gets a [Welcome](#welcome).\n"
        "If it named a server, MCP messages follow, one to a line.",
        "## Shapes",
    ]
    for name, schema in sorted((shapes | queries | greetings).items()):
        paragraphs = schema.get("description", "").split("\n\n")
        description = [textwrap.fill(flat(each), 100) for each in paragraphs]
        body = _type(schema) if "enum" in schema else table(FIELD_HEADINGS, _fields(schema))
        blocks += [f"### {name}", *description, LISTED_ABOVE.get(name, body)]
        if name == "Settings":
            blocks.append(table(SETTING_HEADINGS, map(_setting, SETTINGS)))
    return document(*blocks)


def _route(operation):
    route = operation.route.replace(ENVIRONMENT, "E").replace(SERVER, "S")
    body = _named(operation.body) if operation.body else ""
    query = f"{_named(operation.query)} as the query" if operation.query else ""
    takes = "; ".join(filter(None, (body, query)))
    gives = operation.document.partition(";")[0] if operation.document else _named(operation.reply)
    signature = inspect.signature(getattr(Client(), operation.name))
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    method = f"`{operation.name}{inspect.Signature(parameters)}`"
    return (
        f"`{route}`",
        operation.summary,
        operation.access,
        takes,
        f"{operation.status} {gives}",
        method,
    )


def _refusal(refusal):
    return str(refusal.number), f"`{refusal.reason}`", refusal.__doc__


def _remedy(action):
    return f"`{action}`", advice(action, "api", "SERVER", ["VALUES"])


def _consequence(code):
    return f"`{code}`", CONSEQUENCES[code].format(server="SERVER", values="VALUES")


def _setting(setting):
    default = "none" if setting.default is UNSET else f"`{json.dumps(setting.default)}`"
    omitted, fences = "kept" if setting.kept else "reset", "yes" if setting.fences else "no"
    return f"`{setting.key}`", f"`{setting.flag}`", default, omitted, fences


def _named(shape):
    if shape is MergePatch:
        return f"a merge patch of {_named(ServerConfig)}"
    if items := get_args(shape):
        return f"list of {_named(items[0])}"
    return "" if shape is type(None) else _link(shape.__name__)


def _link(name):
    return f"[{name}](#{anchor(name)})"


def _codes(status):
    return ", ".join(f"`{code}`" for code, each in STATUS_OF_CODE.items() if each == status)


def _fields(schema):
    for name, field in schema.get("properties", {}).items():
        value = field.get("x-default", field.get("default"))
        default = "" if value in ([], {}, None) else f"`{json.dumps(value)}`"
        default = "required" if name in schema.get("required", ()) else default
        yield f"`{name}`", _type(field), default, field.get("description", "")


def _type(schema):
    if "$ref" in schema:
        return _link(re.sub(".*/", "", schema["$ref"]))
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    kind = "time" if schema.get("format") == "date-time" else schema.get("type", "any")
    limits = [f"`{schema['pattern']}`"] if "pattern" in schema else []
    for least, most, unit in BOUNDS:
        if schema.get(most, 2**32) < 2**32:
            start = f"{schema[least]:,} to" if least in schema else "up to"
            limits.append(f"{start} {schema[most]:,}{unit}")
    kind = {"array": "list"}.get(kind, kind) + (f" ({', '.join(limits)})" if limits else "")
    inner = schema.get("items") or schema.get("additionalProperties")
    return f"{kind} of {_type(inner)}" if isinstance(inner, dict) and inner else kind
