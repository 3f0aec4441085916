"""Which keys can be brokered, and the stand-ins that a server gets in their place.

A variable's value holds one or more keys. Usually the whole value is the key. In a JSON document,
in a web address, and after a scheme such as `Bearer`, only the credentials are, since the server
needs the rest as it is.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

from paddock_protocol import secret_looks as looks
from paddock_protocol.confinement import Confinement, HostPattern
from paddock_protocol.credentials import is_secret_value, places_in
from paddock_protocol.references import REFERENCE
from paddock_protocol.shapes import InvalidField

# A shorter stand-in could occur in a request by chance, and the key would then be put there.
_SHORTEST_STAND_IN: Final = 8

# Servers check these, or choose a host by them. They are the same in all keys of their kind.
_PUBLIC_PREFIX: Final = re.compile(
    r"gh[opsur]_|github_pat_|glpat-|xox[a-z]-|xapp-|sk-(?:ant-(?:api\d\d-)?|proj-)?|"
    r"[rs]k_(?:live|test)_|ntn_|secret_|hf_|lin_api_|tvly-|pplx-|fc-|ctx7sk-|sntry[su]_|sbp_|"
    r"figd_|AIza|[pst]k\.(?:eyJ)?|eyJ"
)
_PUBLIC_SUFFIX: Final = re.compile(r"(?::fx|-us\d{1,2}|={1,2})\Z")
_SEPARATORS: Final = "-_.:"

_WEB_URL: Final = re.compile(r"https?://", re.IGNORECASE)
_STRING: Final = r'"(?:[^"\\]|\\.)*+"'
# In a JSON document: a member whose value is a string or a number, or any other string.
_JSON_ITEM: Final = re.compile(rf"(?:({_STRING})\s*:\s*)?({_STRING}|-?\d[\d.eE+-]*)")

_SIGNING_NAME: Final = re.compile(
    r"(?i)AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN)|(.*_)?(SIGNING|HMAC)_(KEY|SECRET)"
)
_DATABASE_NAME: Final = re.compile(
    r"(?i)(.*_)?(PG|POSTGRES(QL)?|MYSQL|MARIADB|MSSQL|REDIS|MONGO(DB)?|DB|DATABASE)"
    r"_?(ROOT_)?(PASS|PASSWORD|PWD)"
)
_OTHER_PROTOCOL: Final = re.compile(
    r"(?i)(?<![\w+.-])(?!https?://)[a-z][\w+.-]*+://[^\s\"@]{0,512}+@[^\s\"]*|@(tcp|unix)\("
)
_DATABASE_PORTS: Final = frozenset({1433, 1521, 3306, 5432, 6379, 27017})


def keys_in(name: str, value: str) -> dict[str, str]:
    """The keys in a variable's value, by label. The first one's label is the variable's name."""
    keys = _found_keys(value) or [value]
    return {f"{name}[{index}]" if index else name: key for index, key in enumerate(keys)}


def stand_ins_for(
    server_id: str, name: str, value: str, chosen: str | None = None
) -> dict[str, str]:
    """The stand-in of each key, by label. `chosen` is the entry of `confinement.standIns`."""
    keys = keys_in(name, value)
    given = keys_in(name, chosen) if chosen else {}
    return {
        label: given.get(label) or stand_in_for(server_id, label, key)
        for label, key in keys.items()
    }


def stand_in_for(server_id: str, label: str, key: str) -> str:
    """Only the key's length, its separators, and a public prefix and suffix carry over.

    The rest is hexadecimal, which passes a check for hex digits, a UUID or base64 alike. It is the
    same at every start, since a server may save it in a file of its own.
    """
    prefix, body, suffix = _split(key)
    hidden = sum(each not in _SEPARATORS for each in body)
    body += "0" * (_SHORTEST_STAND_IN - hidden)
    digits = hashlib.shake_256(f"{server_id} {label}".encode()).hexdigest(len(body))
    shaped = (old if old in _SEPARATORS else new for old, new in zip(body, digits, strict=False))
    return prefix + "".join(shaped) + suffix


def with_stand_ins(name: str, value: str, stand_ins: Mapping[str, str]) -> str:
    """The value as the server gets it. `stand_ins` are by label."""
    if not _found_keys(value):
        return stand_ins[name]
    by_key = {key: stand_ins[label] for label, key in keys_in(name, value).items()}
    return _replace_keys(value, by_key.__getitem__)


def visible_part(name: str, value: str) -> str:
    """What a server acts on in a brokered value. A rotation that changes it needs a restart."""
    suffixes = {label: _split(key)[2].rstrip("=") for label, key in keys_in(name, value).items()}
    return with_stand_ins(name, value, suffixes)


def why_not_brokerable(
    name: str, value: str | None, hosts: Iterable[str] = (), texts: Iterable[str] = ()
) -> str | None:
    """Why a variable's key cannot be put into HTTP requests for the server, or None if it can.

    `hosts` are those that would get it, and `texts` the server's arguments, which may refer to it.
    """
    value = value or ""
    if _SIGNING_NAME.fullmatch(name) or "PRIVATE KEY-----" in value:
        return "the server signs with this key and never sends it, so a stand-in would not work"
    urls = (url[0] for text in texts for url in _OTHER_PROTOCOL.finditer(text))
    ports = {port for host in hosts for port in HostPattern.parse(host).ports}
    if (
        _DATABASE_NAME.fullmatch(name)
        or _OTHER_PROTOCOL.search(value)
        or any(name in REFERENCE.findall(url) for url in urls)
        or (ports and ports <= _DATABASE_PORTS)
    ):
        return "it is a password for a database's own protocol, and only HTTP can be brokered"
    if _is_json(value):
        if not _found_keys(value):
            return "it is a JSON document in which no credential is recognized"
        if any(_is_secret_number(item) for item in _JSON_ITEM.finditer(value)):
            return "it is a JSON document with a credential that is not a string"
    return None


def validate_broker(
    before: Confinement, after: Confinement, values: Mapping[str, str], arguments: Sequence[str]
) -> None:
    """Refuse a newly brokered key that could not work, and a newly chosen stand-in that is bad."""
    brokered, chosen = after.broker or {}, after.stand_ins or {}
    for name, hosts in brokered.items():
        is_new = name not in (before.broker or {})
        if is_new and (cause := why_not_brokerable(name, values.get(name), hosts, arguments)):
            raise InvalidField(f"confinement.broker.{name}", f"cannot be brokered: {cause}")
    for name, text in chosen.items():
        field, others = f"confinement.standIns.{name}", [chosen[n] for n in chosen if n != name]
        if name not in brokered and after != before:
            raise InvalidField(field, "that variable is not brokered")
        is_new = text != (before.stand_ins or {}).get(name)
        if is_new and (problem := _problem_with(name, text, values.get(name), others)):
            raise InvalidField(field, problem)


def _problem_with(name: str, chosen: str, value: str | None, others: list[str]) -> str | None:
    stand_ins, keys = keys_in(name, chosen).values(), keys_in(name, value or chosen).values()
    if not (chosen.isascii() and chosen.isprintable()):
        return "must be printable ASCII"
    if min(map(len, stand_ins)) < _SHORTEST_STAND_IN:
        return f"must have at least {_SHORTEST_STAND_IN} characters"
    if len(stand_ins) != len(keys):
        return f"must stand for each of the value's {len(keys)} credentials, in the same form"
    if value and any(key in chosen for key in keys):
        return "holds the real value, and a stand-in is no secret"
    if any(chosen in other or other in chosen for other in others):
        return "cannot be told apart from another stand-in"
    return None


def _split(key: str) -> tuple[str, str, str]:
    """The public prefix, the secret part, and the public suffix."""
    prefix = _PUBLIC_PREFIX.match(key)
    start = prefix.end() if prefix else 0
    suffix = _PUBLIC_SUFFIX.search(key, start)
    end = suffix.start() if suffix else len(key)
    return key[:start], key[start:end], key[end:]


def _found_keys(value: str) -> list[str]:
    found: dict[str, str] = {}
    _replace_keys(value, lambda key: found.setdefault(key, key))
    return list(found)


def _replace_keys(value: str, replace: Callable[[str], str]) -> str:
    def in_item(item: re.Match[str]) -> str:
        if not isinstance(text := json.loads(item[2]), str):
            return item[0]
        member = json.loads(item[1] or '""')
        new = _replace_in_text(text, replace, is_key=is_secret_value(member, text))
        lead = item[0].removesuffix(item[2])
        return item[0] if new == text else lead + json.dumps(new)

    if _is_json(value):
        return _JSON_ITEM.sub(in_item, value)
    return _replace_in_text(value, replace, is_key=True)


def _replace_in_text(text: str, replace: Callable[[str], str], *, is_key: bool) -> str:
    if is_key and not _WEB_URL.match(text):
        scheme = looks.SCHEME.match(text)
        start = scheme.end() if scheme else 0
        return text[:start] + replace(text[start:])
    pieces, position = [], 0
    for start, end, _ in sorted(places_in(text), key=lambda place: (place.start, -place.end)):
        if start >= position:
            pieces += [text[position:start], replace(text[start:end])]
            position = end
    if is_key and not pieces:
        return replace(text)
    return "".join(pieces) + text[position:]


def _is_json(value: str) -> bool:
    try:
        document = json.loads(value)
        # An escape may spell half of a surrogate pair, which no request could carry.
        json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict | list)


def _is_secret_number(item: re.Match[str]) -> bool:
    return not item[2].startswith('"') and looks.ends_in_a_secret(item[1] or "")
