"""Reads an applied configuration, which can be very large, a pinned tool at a time."""

import codecs
from typing import Any, TypeVar

import msgspec
import trio

from paddock_protocol import limits, rawjson, shapes
from paddock_protocol.errors import ControlError, LimitExceeded
from paddock_protocol.lifecycle import Configuration, ConfiguredServer
from paddock_protocol.pins import Pin
from paddock_protocol.rawjson import BadJson
from paddock_protocol.scanning import parts

T = TypeVar("T")


async def decode_configuration(data: bytes) -> Configuration:
    """As `shapes.decode`, while calls in flight go on."""
    if len(data) <= limits.CONTROL_BODY_BYTES:
        return shapes.decode(data, Configuration)
    try:
        document = rawjson.members(data.removeprefix(codecs.BOM_UTF8))
        await trio.lowlevel.checkpoint()
        given = rawjson.items(document["servers"]) if "servers" in document else []
        rest = {**document, "servers": []} if given else document
        configuration = shapes.decode(rawjson.encode(rest), Configuration)
        for index, server in enumerate(given):
            configuration.servers.append(await _server(server, f"servers[{index}]"))
    except (BadJson, LimitExceeded) as error:
        raise shapes.invalid("body", f"not a configuration ({error})") from None
    return configuration


async def _server(given: msgspec.Raw, path: str) -> ConfiguredServer:
    await trio.lowlevel.checkpoint()
    if len(given) <= limits.MIB:
        return _part(bytes(given), ConfiguredServer, path)
    fields: dict[str, Any] = rawjson.members(given)
    pins = fields.get("pins")
    server = _part(
        rawjson.encode({**fields, "pins": {}} if pins else fields), ConfiguredServer, path
    )
    if pins and server.pins is not None:
        names_and_pins = parts(pins, b"{}")
        for name, pin in zip(names_and_pins, names_and_pins, strict=True):
            await trio.lowlevel.checkpoint()
            server.pins[rawjson.load(name)] = _part(bytes(pin), Pin, f"{path}.pins[...]")
    return server


def _part(data: bytes, shape: type[T], path: str) -> T:
    try:
        return shapes.decode(data, shape)
    except ControlError as error:
        inner = error.message.removeprefix("body")
        raise ControlError(error.code, path + (inner if inner[0] == ":" else f".{inner}")) from None
