"""A server's material: the names it lacks, the credentials in it, and what a rotation changes."""

from collections.abc import Iterator
from urllib.parse import unquote

from paddock_protocol import credentials, references, secret_looks
from paddock_protocol.credentials import Credential
from paddock_protocol.servers import CLIENT_SECRET, Material, MaterialNames, ServerSpec
from paddock_protocol.shapes import InvalidField


def union(*parts: MaterialNames) -> MaterialNames:
    """All of these names, sorted. Headers that differ only in case are one."""
    headers = {name.lower(): name for part in parts for name in part.headers}
    env = {name for part in parts for name in part.env}
    client_secret = any(part.client_secret for part in parts)
    return MaterialNames(tuple(sorted(headers.values())), tuple(sorted(env)), client_secret)


def without_value(wanted: MaterialNames, spec: ServerSpec, material: Material) -> MaterialNames:
    """Those of `wanted` that such a server can have, and that have no value."""
    given_headers = {name.lower() for name in material.headers or ()}
    headers = wanted.headers if spec.authentication != "none" else ()
    env = wanted.env if spec.transport == "stdio" else ()
    return MaterialNames(
        tuple(name for name in headers if name.lower() not in given_headers),
        tuple(name for name in env if name not in (material.env or ())),
        wanted.client_secret and spec.authentication == "oauth" and not material.client_secret,
    )


def values_of(material: Material) -> Iterator[str]:
    for value in (material.headers or {}).values():
        # A server that complains of a token quotes it without its scheme.
        yield from (value, value.strip().partition(" ")[2])
    yield from (material.env or {}).values()
    yield material.client_secret or ""


def credentials_in(material: Material, spec: ServerSpec) -> Iterator[Credential]:
    env = material.env or {}
    for name, value in (*env.items(), *(material.headers or {}).items()):
        yield from credentials.credentials_of(name, value)
    for text in (spec.url or "", *(spec.args or ())):
        for name, lead in references.places_in(text):
            if name in env and not secret_looks.is_path(env[name]):
                # A value in a URL is stored percent-encoded, but a driver may print it decoded.
                for value in {env[name], unquote(env[name])}:
                    yield credentials.declared(name, value, credentials.lead_at(lead, len(lead)))
    if material.client_secret:
        yield credentials.declared(CLIENT_SECRET, material.client_secret, "client_secret=")


def apply_rotation(
    material: Material, spec: ServerSpec, missing: MaterialNames, new: Material
) -> Material:
    """The material with the new values.

    Only credentials can be rotated. Any other value could change what the server does, so that
    takes a new revision. A value that is stored already may be repeated, as a retry does.
    """
    allowed = {*missing.flat(), *(each.name for each in credentials_in(material, spec))}
    allowed.update(filter(_changes_with_a_key, material.names.flat()))
    spelled = {name.lower(): name for name in (*missing.headers, *(material.headers or ()))}
    headers = {spelled.get(name.lower(), name): v for name, v in (new.headers or {}).items()}
    new = Material(headers, new.env, new.client_secret)
    given, changed = new.names.flat(), new.new_since(material).names.flat()
    if not given or "" in (*headers.values(), *(new.env or {}).values()):
        raise InvalidField("material", "gives no value, or an empty one")
    # A header must be known as a header: a stored variable of the same name does not count.
    unknown = [name for name in headers if name.lower() not in spelled]
    if refused := unknown or [name for name in changed if name not in allowed]:
        raise InvalidField(
            "material",
            f"{refused[0]} is neither a stored credential nor a missing name; "
            "replace the server's material to set it",
        )
    return Material(
        (material.headers or {}) | headers or None,
        (material.env or {}) | (new.env or {}) or None,
        new.client_secret or material.client_secret,
    )


def _changes_with_a_key(name: str) -> bool:
    """A new key may come with a new id, as in AWS_ACCESS_KEY_ID."""
    is_id_of_key = secret_looks.mentions_a_secret(name) and secret_looks.last_word(name) == "id"
    return is_id_of_key or secret_looks.names_a_secret(name)
