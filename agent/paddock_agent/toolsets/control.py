"""The `management` and `observability` sets, derived from the operation catalog.

A set offers only the operations that are listed here, and of a request's body only the fields in
`_BODY_FIELDS`. So an agent gains nothing when the API grows. In particular it cannot send a secret,
or set a server's settings, rules, limits or pins.
"""

import functools
import operator
from types import UnionType
from typing import Annotated, Any, Final, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from paddock_agent.client import AsyncClient
from paddock_agent.toolsets.tool import Effect, ServerName, StrictStruct, ToolSpec
from paddock_protocol import operations as ops
from paddock_protocol.operations import Operation

_REQUIRED: Final = msgspec.NODEFAULT
_BODY_FIELDS: Final = (
    *("name", "transport", "url", "command", "args", "enabled", "authentication", "oauth"),
    *("tool_policy", "revision"),
)
_FeedLimit = Annotated[int, Meta(ge=1, le=1000, description="Only the newest so many")]

T = TypeVar("T")

Field = tuple[str, Any, Any]


def _closed_struct(name: str, fields: list[Field], doc: str | None = None) -> type[Struct]:
    return msgspec.defstruct(
        name, fields, bases=(StrictStruct,), namespace={"__doc__": doc}, kw_only=True
    )


def _fields_of(shape: type[Struct]) -> list[Field]:
    return [
        (
            field.name,
            _snake_cased(field.type),
            msgspec.field(default=field.default, default_factory=field.default_factory),  # type: ignore[call-overload]
        )
        for field in msgspec.structs.fields(shape)
    ]


def _snake_cased(shape: Any) -> Any:
    """The same type, but with each struct in it closed and named as in Python."""
    origin, parts = get_origin(shape), get_args(shape)
    if origin is Annotated:
        return Annotated[(_snake_cased(parts[0]), *parts[1:])]
    if origin in (Union, UnionType):
        return functools.reduce(operator.or_, map(_snake_cased, parts))
    if origin in (list, dict):
        return origin[tuple(map(_snake_cased, parts))]
    if isinstance(shape, type) and issubclass(shape, Struct):
        return _closed_struct(shape.__name__, _fields_of(shape), shape.__doc__)
    return shape


def _recast(value: object, shape: type[T]) -> T:
    """Convert between a struct of the API and its snake_case version."""
    return msgspec.convert(value, shape, from_attributes=True)


def _tool(
    operation: Operation[Any],
    effect: Effect,
    *,
    name: str | None = None,
    under: str | None = None,
    advice: str = "",
    verbatim: bool = False,
) -> ToolSpec[AsyncClient]:
    """A reply that is not an object goes in the member `under`. `verbatim` keeps camelCase."""
    names_server = "{serverId}" in operation.path
    result_type: Any = operation.reply if verbatim else _snake_cased(operation.reply)
    if under:
        member = str if result_type is type(None) else result_type
        result_type = _closed_struct("Result", [(under, member, _REQUIRED)])

    feed_query = operation.query if hasattr(operation.query, "follow") else None

    async def run(client: AsyncClient, arguments: Any) -> Any:
        server = arguments.server if names_server else None
        if server and operation is ops.DELETE_SERVER:
            # The result names the id, which the API's reply to a deletion lacks.
            server = (await client.get_server(server)).id
        reply = await client.perform(
            operation,
            server,
            body=_recast(arguments, operation.body) if operation.body else None,
            query=_recast(arguments, feed_query) if feed_query else None,
        )
        if under:
            return _recast({under: server if reply is None else reply}, result_type)
        return _recast(reply, result_type)

    fields: list[Field] = [("server", ServerName, _REQUIRED)] if names_server else []
    if operation.body:
        fields += (each for each in _fields_of(operation.body) if each[0] in _BODY_FIELDS)
    if feed_query:
        fields += (each for each in _fields_of(feed_query) if each[0] not in ("follow", "limit"))
        fields.append(("limit", _FeedLimit, 100))
    description = f"{operation.summary} {advice}".strip()
    arguments_type = _closed_struct("Arguments", fields)
    return ToolSpec(name or operation.name, description, effect, arguments_type, result_type, run)


MANAGEMENT: Final = (
    _tool(ops.LIST_SERVERS, "reads", under="servers"),
    _tool(ops.GET_SERVER, "reads"),
    _tool(
        ops.CREATE_SERVER,
        "changes",
        advice="`stdio` takes `command` and `args`; `http` and `sse` take `url`. "
        "An operator adds its credentials.",
    ),
    _tool(
        ops.UPDATE_SERVER,
        "destroys",
        advice="Give the whole definition and the `revision`, as get_server shows them, but not "
        "`id`, `environment_id`, `credential_configured` or `last_check`. "
        "A change of command, arguments, origin or authentication drops its credentials.",
    ),
    _tool(ops.DELETE_SERVER, "destroys", under="deleted"),
    _tool(ops.CHECK_SERVER, "changes"),
    _tool(ops.RESTART_SERVER, "destroys"),
    _tool(ops.EXPORT_CONFIG, "reads", verbatim=True),
)

OBSERVABILITY: Final = (
    _tool(ops.GET_HEALTH, "reads", name="health"),
    _tool(ops.GET_EVENTS, "reads", name="events", under="events"),
    _tool(ops.GET_METRICS, "reads", name="metrics", under="text"),
    _tool(ops.GET_STATUS, "reads", name="resources"),
    _tool(ops.GET_LOGS, "reads", name="logs", under="lines"),
)
