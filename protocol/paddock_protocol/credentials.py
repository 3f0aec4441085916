"""Which values are credentials, and which parts of a value.

A control plane may put every variable into a server's material, `NODE_ENV` beside the API key.
Masking them all would damage ordinary results, so only credentials are kept from the agent.
"""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple
from urllib.parse import unquote

from paddock_protocol import key_files
from paddock_protocol import secret_looks as looks

_URL: Final = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]*+://[^\s'\"]*", re.IGNORECASE)
_SWITCH: Final = re.compile("true|false|yes|no|on|off|none|null|0|1|", re.IGNORECASE)
_NUMBER: Final = re.compile(r"-?[0-9]{1,11}(\.[0-9]{1,6})?")
# Up to three words, of which the later ones may be a version or a size: gemini-cli, --headless,
# us-east-1, gpt-4o, en_US.
_NAME_OR_FLAG: Final = re.compile(
    r"-{0,2}[A-Za-z][a-z]{0,14}(?:[-_.](?:[A-Za-z][a-z]{0,14}|[A-Z]{2,3}|v?\d{1,3}[a-z]?)){0,2}"
)
# A number with a unit, a version or a screen's size: 30s, 512MiB, 50%, 1.2.3, 1280x720.
_QUANTITY: Final = re.compile(
    r"\d{1,6}(?:\.\d{1,3})?(?:m?s|[mhd%]|[kmg](?:i?b)?)|v?\d{1,3}(?:\.\d{1,3}){2}|\d{2,4}x\d{2,4}",
    re.IGNORECASE | re.ASCII,
)
# Long options, with no value but a size or a limit: --no-warnings --max-old-space-size=4096.
_OPTIONS: Final = re.compile(r"(?:-(?:-[a-z]{1,15}){1,5}(?:-(?:size|limit)=[0-9]{1,9})?(?: |$))+")
# As the last word of a name, each may or may not mean a secret.
_SHORT_SECRETS: Final = ("pin", "code", "salt", "seed", "phrase", "login")
_WAY_TO_LOG_IN: Final = re.compile(r"[a-z]+2?([_-][a-z]+)*")
_SCHEME: Final = re.compile(r"(?:[A-Za-z][A-Za-z-]{2,15}) +(\S+)")
_SEGMENT: Final = re.compile(r"[A-Za-z0-9+_=-]{20,}")
_PARAMETER: Final = re.compile(r"[?&]([\w-]+)=([^&#]+)")
_KEY_FILE: Final = re.compile("PRIVATE KEY-----([^-]*)")
_PUBLIC_FILE: Final = re.compile("BEGIN (?:CERTIFICATE|(?:RSA )?PUBLIC KEY)-----[^-]*")
_LONGEST_MASKED_WHOLE: Final = 256
_LONGEST_LEAD: Final = 64

# In a URL, or in Go's form for MySQL. Digits between a colon and a slash are a port.
_PASSWORD: Final = re.compile(
    r"://[^\s/:@]*:(?![0-9]+[/?])([^\s/]+|[^\s@]+)@|^[\w.-]+:(\S+)@(?:tcp|unix)\("
)
_USER: Final = re.compile(r"://([^\s/:@]+):?@")
# Before a value: in a query, a connection string, a header, a JSON document or a command line.
_NAME: Final = re.compile(
    r"""(?<![\w-])(?:--(\w[\w-]*+)(?:=| ++(?!-))|([A-Za-z_][\w-]*+)(?: *= *|"? *: *(?!/)))"""
)
_QUOTED: Final = re.compile(r""""((?:[^"\\]|\\.)*+)|'([^']*+)""")
_IN_QUERY: Final = re.compile(r"""[^\s&#"']*""")
_IN_LIST: Final = re.compile(r"[^;\n]*(?<! )")
_IN_TEXT: Final = re.compile(r"""[^\s"']*""")
_LEAD: Final = re.compile(r"""(://[^/]*|[\w-]*[\s"':=]*(\w+ )?)$""")


class Credential(NamedTuple):
    """A value to hide, and the name of the variable or header that holds it.

    `leads` are texts right after which it is recognized, even if it is short or a plain word.
    `private_parts` are given only for a line of a private key's file.
    """

    name: str
    value: str
    leads: tuple[str, ...] = ()
    private_parts: tuple[str, ...] | None = None


class CredentialPlace(NamedTuple):
    """Where a text holds a credential, and what it might be called."""

    start: int
    end: int
    name: str


def is_secret_value(name: str, value: str) -> bool:
    """Whether the value as a whole is a credential."""
    if _SWITCH.fullmatch(value) or looks.AWS_KEY_ID.fullmatch(value):
        return False
    named = looks.names_a_secret(name)
    if looks.is_path(value):
        # No file lies in the root, but a password may begin with a slash.
        return named and value.rfind("/") == 0 and "." not in value
    if named:
        if _is_plain_url(value):
            return looks.ends_in_a_secret(name)
        return looks.last_word(name) != "auth" or not _WAY_TO_LOG_IN.fullmatch(value)
    if looks.names_an_identifier(name):
        return looks.is_issued(value) or bool(looks.JWT.fullmatch(value))
    with_scheme = _SCHEME.fullmatch(value)
    if with_scheme and looks.SCHEME.match(value):
        return True
    return looks.looks_generated(with_scheme[1] if with_scheme else value)


def credentials_of(name: str, value: str) -> Iterator[Credential]:
    """What has to be masked of one variable or header: all of it, parts of it, or nothing."""
    value = value.strip()
    is_secret = is_secret_value(name, value)
    pieces = list(_generated_pieces(name, value)) if is_secret or not looks.is_path(value) else []
    # Of a long document, such as a key file, only the keys are masked.
    found_by_pieces = pieces and len(value) > _LONGEST_MASKED_WHOLE and re.search(r"\s", value)
    if is_secret and not found_by_pieces:
        yield declared(name, value)
    if is_secret and (with_scheme := _SCHEME.fullmatch(value)):
        yield Credential(name, with_scheme[1], (value[: with_scheme.start(1)],))
    yield from pieces
    yield from _of_basic(name, value)
    for start, end, _ in places_in(value):
        is_key_file = value.startswith("-----BEGIN", start)
        for spelling in () if is_key_file else {value[start:end], unquote(value[start:end])}:
            yield Credential(name, spelling, (lead_at(value, start),))


def declared(name: str, value: str, *leads: str) -> Credential:
    """A value that is known to be a credential, whatever it looks like."""
    joints = ("=", ": ", ":", " = ", '="', "='", '":"', '": "', "': '", ": '", '":', '": ')
    names = dict.fromkeys((name, name.lower()))
    return Credential(name, value, (*leads, *(each + joint for each in names for joint in joints)))


def lead_at(text: str, position: int) -> str:
    """What stands right before a secret: a URL's user, or the name of a pair."""
    lead = _LEAD.search(text[max(0, position - _LONGEST_LEAD) : position])
    return lead[0] if lead else ""


def holds_credential(name: str, value: str) -> bool:
    return any(credentials_of(name, value))


def is_plain(name: str, value: str) -> bool:
    """Whether a variable is surely no secret, so that it may be shown and exported.

    Many values are neither this nor a credential: they are kept write-only, and are not masked.
    """
    if holds_credential(name, value):
        return False
    if _SWITCH.fullmatch(value) or looks.is_path(value):
        return True
    if _URL.fullmatch(value):
        return _is_plain_url(value)
    if looks.mentions_a_secret(name) and not _WAY_TO_LOG_IN.fullmatch(value):
        return False
    forms = _NUMBER, _QUANTITY, _NAME_OR_FLAG, _OPTIONS
    if looks.is_plain_word(value) or any(form.fullmatch(value) for form in forms):
        return looks.last_word(name) not in _SHORT_SECRETS
    generated = any(map(looks.looks_generated, looks.RUN.findall(value)))
    return looks.names_a_setting(name) and not generated


def places_in(text: str) -> Iterator[CredentialPlace]:
    """The credentials inside a longer text, the surest first. They may overlap."""
    for match in _PASSWORD.finditer(text):
        yield CredentialPlace(*match.span(match.lastindex or 0), "URL_PASSWORD")
    for match in _USER.finditer(text):
        if looks.looks_generated(match[1]):
            yield CredentialPlace(*match.span(1), "URL_TOKEN")
    yield from _named_values(text)
    for url in _URL.finditer(text):
        yield from _in_url(text, url)
    yield from (CredentialPlace(*match.span(), "TOKEN") for match in looks.JWT.finditer(text))


def _is_plain_url(value: str) -> bool:
    """Whether the value is a URL with no place for a key: no login, query or long segment."""
    has_place = any(mark in value for mark in "?@#") or _SEGMENT.search(value)
    return bool(_URL.fullmatch(value)) and not has_place


def _named_values(text: str) -> Iterator[CredentialPlace]:
    position = 0
    while named := _NAME.search(text, position):
        name, position = named[1] or named[2], named.end()
        if looks.names_a_secret(name):
            start, position = _value_after(text, named)
            # Base64 may end in `Pw==`, which only looks like a pair.
            if text[start:position] != "=" and is_secret_value(name, text[start:position]):
                yield CredentialPlace(start, position, name)


def _value_after(text: str, named: re.Match[str]) -> tuple[int, int]:
    """Where a pair's value is. Its end differs in a query, a connection string and prose."""
    quoted = _QUOTED.match(text, named.end())
    start, end = quoted.span(quoted.lastindex or 0) if quoted else (named.end(), len(text))
    if scheme := looks.SCHEME.match(text, start, end):
        start = scheme.end()
    if quoted:
        return start, end
    in_query = text[named.start() - 1 : named.start()] in ("?", "&")
    extent = _IN_QUERY if in_query else _IN_LIST if ";" in text and not named[1] else _IN_TEXT
    value = extent.match(text, start)
    return start, value.end() if value else start


def _in_url(text: str, url: re.Match[str]) -> Iterator[CredentialPlace]:
    """The keys in a URL's query, or in its path as for a webhook. A UUID is only an id."""
    path = re.match(r"[^/]*//[^/?#]*([^?#]*)", url[0])
    assert path is not None
    start, end = url.start() + path.start(1), url.start() + path.end(1)
    for match in _SEGMENT.finditer(text, start, end):
        if looks.looks_generated(match[0]) and not looks.UUID.fullmatch(match[0]):
            yield CredentialPlace(*match.span(), "URL_KEY")
    for match in _PARAMETER.finditer(text, end, url.end()):
        # A JSON document in base64 is how some hosts take a server's whole configuration.
        if match[2].startswith("eyJ") or is_secret_value(match[1], unquote(match[2])):
            yield CredentialPlace(*match.span(2), match[1])


def _generated_pieces(name: str, value: str) -> Iterator[Credential]:
    """The lines of a private key, and any other word in the value that looks like a key."""
    # Signed tokens and URLs are left to `places_in`, which knows their public parts.
    rest = _URL.sub(" ", looks.JWT.sub(" ", value.replace("\\n", "\n")))
    for key in _KEY_FILE.findall(rest):
        lines = key.split()
        for line, parts in zip(lines, key_files.private_parts(lines), strict=True):
            for run in looks.RUN.findall(line):
                yield Credential(name, run, private_parts=parts)
    rest = looks.AWS_KEY_ID.sub(" ", _PUBLIC_FILE.sub(" ", _KEY_FILE.sub(" ", rest)))
    for run in () if looks.names_an_identifier(name) else looks.RUN.finditer(rest):
        if looks.looks_generated(run[0]):
            is_identifier = looks.names_an_identifier(lead_at(rest, run.start()))
            yield from () if is_identifier else [Credential(name, run[0])]


def _of_basic(name: str, value: str) -> Iterator[Credential]:
    """The password within a `Basic` header, which a server may decode and quote."""
    with suppress(ValueError):
        if value.lower().startswith("basic "):
            user, _, password = base64.b64decode(value[6:]).decode().partition(":")
            yield Credential(name, password or user, (f"{user}:",))


def clean_secret(text: str) -> str:
    """Remove what an editor, a clipboard or `echo` adds to a secret.

    That is a byte order mark, Windows' line ends, and white space at either end. Line breaks
    within it stay, so a PEM key is whole. This applies to secrets from every source.
    """
    return text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
