"""Which values are credentials, judged by their name and their shape.

A control plane may put every variable into a server's material, `NODE_ENV` beside the API key.
Masking them all would damage ordinary results, so only credentials are kept from the agent.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Final, NamedTuple
from urllib.parse import unquote

# As a whole word of a name, or as its end: GITHUB_PAT, PGPASSWORD, apiKey.
_SECRET_WORD: Final = re.compile(
    "pat|pw|pwd|pass|keys?|auth|jwt|sig|signature|bearer|cookies?|creds?|authorization|"
    ".*(token|secrets?|password|passwd|passphrase|credentials?|(api|access|secret|private)key)"
)
# A name that ends so tells of a credential, but is none: TOKEN_URL, AUTH_MODE.
_ABOUT_WORD: Final = re.compile(
    "url|uri|endpoint|host|hostname|domain|port|path|file|dir|directory|folder|home|root|type|mode|"
    "method|scheme|name|user|username|email|header|prefix|region|scopes?|provider|format|version|"
    "limit|length|size|count|timeout|ttl|expiry|enabled|disabled|required|env|var|level|model"
)
_ORDINARY_WORD: Final = re.compile(
    "tz|timezone|lang|language|locale|debug|verbose|environment|stage|profile|project|workspace|"
    "database|db|schema|transport|browser|headless|readonly|only|unbuffered|encoding|toolsets|"
    "tools|dirs|directories|paths|hosts|branch|repo|owner|org|color|ms|seconds|pythonpath"
)
_WORDS: Final = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PATH: Final = re.compile(r"(~|\.{1,2})?/[^\n]*|[A-Za-z]:\\[^\n]*")
_URL: Final = re.compile(r"[a-z][a-z0-9+.:-]*://\S*", re.IGNORECASE)
_SWITCH: Final = re.compile("true|false|yes|no|on|off|none|null|0|1|", re.IGNORECASE)
_SCHEME: Final = re.compile(r"(?:[A-Za-z][A-Za-z-]{2,15}) +(\S+)")
_RUN: Final = re.compile(r"[A-Za-z0-9+/_=-]{20,}")
_SEGMENT: Final = re.compile(r"[A-Za-z0-9+_=-]{20,}")
_UUID: Final = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_HEX: Final = re.compile(r"[0-9a-f]{24,}", re.IGNORECASE)
_ISSUED: Final = re.compile(
    r"(sk|rk|ghp|gho|ghu|ghs|github_pat|glpat|xox[a-z]|hf|npm|ntn)[-_]|AKIA"
)

URL_PASSWORD: Final = re.compile(r"://[^\s/:@]*:(?P<value>[^\s/]+)@")
URL_USER: Final = re.compile(r"://(?P<value>[^\s/:@]+):?@")
# In a query, a connection string, a cookie or a JSON document.
PAIR: Final = re.compile(
    r"""(?<![\w-])(?P<name>[A-Za-z_][\w-]*+)(?:=["']?|"\s*:\s*")"""
    r"""(?:(?:Bearer|Basic|[Tt]oken) +)?(?P<value>[^\s&;"'#]+)"""
)


class Credential(NamedTuple):
    """`leads` are texts right after which it is recognized, even if it is short or a plain word."""

    name: str
    value: str
    leads: tuple[str, ...] = ()


def names_a_secret(name: str) -> bool:
    words = _words(name)
    return any(map(_SECRET_WORD.fullmatch, words)) and not _ABOUT_WORD.fullmatch(words[-1])


def looks_generated(text: str) -> bool:
    """Whether it is one long word that no person would have made up."""
    if not _RUN.fullmatch(text):
        return False
    if _UUID.fullmatch(text) or _HEX.search(text) or _ISSUED.match(text):
        return True
    one_case = text.islower() or text.isupper()
    return any(map(_is_jumbled, re.split("[-_/]", text))) or _is_jumbled(text, 3 if one_case else 4)


def is_path(value: str) -> bool:
    """A key in base64 may begin with a slash too, but then it has few others and no dot."""
    if not _PATH.fullmatch(value):
        return False
    return not (_RUN.fullmatch(value) and _is_jumbled(value.replace("/", ""), one_in=3)) or (
        value.startswith(("/tmp/", "/home/", "/var/", "/run/", "/opt/", "/nix/", "/workspace/"))
    )


def is_secret_value(name: str, value: str) -> bool:
    """Whether the value as a whole is a credential."""
    if _SWITCH.fullmatch(value) or is_path(value):
        return False
    if names_a_secret(name):
        return True
    # What a name calls an identifier turns up in results, and has to be passed back in calls.
    return looks_generated(value) and _words(name)[-1:] not in (["id"], ["ids"], ["sha"], ["model"])


def credentials_of(name: str, value: str) -> Iterator[Credential]:
    """What has to be masked of one variable or header: all of it, parts of it, or nothing."""
    value = value.strip()
    if is_secret_value(name, value):
        yield declared(name, value)
        if with_scheme := _SCHEME.fullmatch(value):
            yield Credential(name, with_scheme[1], (value[: with_scheme.start(1)],))
        # A key file or a signed token is often printed in pieces.
        yield from (Credential(name, run) for run in _RUN.findall(value) if looks_generated(run))
    elif (with_scheme := _SCHEME.fullmatch(value)) and looks_generated(with_scheme[1]):
        yield Credential(name, with_scheme[1])
    yield from _embedded(name, value)


def declared(name: str, value: str, *leads: str) -> Credential:
    """A value that is known to be a credential, whatever it looks like."""
    joints = ("=", ": ", ":", " = ", '="', "='", '":"', '": "', "': '", ": '")
    names = dict.fromkeys((name, name.lower()))
    return Credential(name, value, (*leads, *(each + joint for each in names for joint in joints)))


def holds_credential(name: str, value: str) -> bool:
    return any(credentials_of(name, value))


def is_plain(name: str, value: str) -> bool:
    """Whether a variable is surely no secret, so that it may be shown and exported."""
    if holds_credential(name, value):
        return False
    if _SWITCH.fullmatch(value) or is_path(value):
        return True
    last = "".join(_words(name)[-1:])
    expected = _ABOUT_WORD.fullmatch(last) or _ORDINARY_WORD.fullmatch(last)
    if _URL.fullmatch(value):
        return not any(mark in value for mark in "?@#") and not _SEGMENT.search(value)
    return bool(expected) and not any(map(looks_generated, _RUN.findall(value)))


def generated_segments(url: str) -> Iterator[re.Match[str]]:
    """The parts of a URL's path that are keys, as in a webhook's. An id in UUID form is none."""
    path = re.match(r"[^/]*//[^/?#]*([^?#]*)", url)
    for match in _SEGMENT.finditer(url, *path.span(1)) if path else ():
        if looks_generated(match[0]) and not _UUID.fullmatch(match[0]):
            yield match


def _embedded(name: str, value: str) -> Iterator[Credential]:
    found = [(match, match["value"]) for match in URL_PASSWORD.finditer(value)]
    found += [(m, m["value"]) for m in URL_USER.finditer(value) if looks_generated(m["value"])]
    for match, secret in found:
        for spelling in {secret, unquote(secret)}:
            yield Credential(name, spelling, (value[match.start() : match.start("value")],))
    for match in PAIR.finditer(value):
        if names_a_secret(match["name"]) and is_secret_value(match["name"], match["value"]):
            lead = value[match.start() : match.start("value")]
            for spelling in {match["value"], unquote(match["value"])}:
                yield Credential(name, spelling, (lead,))
    if _URL.fullmatch(value) and {"webhook", "hook"} & set(_words(name)):
        yield from (Credential(name, match[0]) for match in generated_segments(value))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def _is_jumbled(text: str, one_in: int = 4) -> bool:
    """Whether capitals, small letters and digits take turns too often for words."""
    kinds = [(each.isdigit(), each.isupper()) for each in text if each.isalnum()]
    # A capital before a small letter is how a word begins.
    word_start = ((False, True), (False, False))
    turns = sum(pair[0] != pair[1] and pair != word_start for pair in pairwise(kinds))
    return len(kinds) >= 16 and turns * one_in >= len(kinds)
