"""What a secret looks like: the words in its name, and the texture of its value."""

import re
from itertools import pairwise
from typing import Final

# As a whole word of a name, or as its end: GITHUB_PAT, PGPASSWORD, apiKey.
_SECRET_WORD: Final = re.compile(
    "pat|pw|pwd|pem|jwt|sig|signature|bearer|cookies?|creds?|authorization|mnemonic|"
    "(?!by|com).*pass|"
    ".*(token|secrets?|password|passwd|passphrase|credentials?|(api|access|secret|private)key)"
)
_KIND_OF_OPEN_KEY: Final = re.compile(
    "project|space|issue|sort|partition|primary|foreign|public|cache|row|range|object|group"
)
# A name that ends so tells of a credential, but is none: TOKEN_URL, AUTH_MODE.
_ABOUT_WORD: Final = re.compile(
    "url|uri|endpoint|host|hostname|domain|port|path|file|dir|directory|folder|home|root|type|mode|"
    "method|scheme|name|user|username|email|prefix|region|scopes?|provider|format|version|limit|"
    "length|size|count|timeout|ttl|expiry|enabled|disabled|required|env|var|level|model"
)
# What is called so turns up in results, and has to be passed back in calls.
_IDENTIFIER_WORD: Final = re.compile(
    "ids?|uuid|sha|hash|digest|commit|rev|revision|ref|model|tenant|account|address|subscription|"
    "zone|project|workspace|team|org|bucket|image"
)
_ORDINARY_WORD: Final = re.compile(
    "tz|timezone|lang|language|locale|debug|verbose|environment|stage|profile|project|workspace|"
    "database|db|schema|transport|browser|headless|readonly|only|unbuffered|encoding|toolsets|"
    "tools|dirs|directories|paths|hosts|branch|repo|owner|org|color|ms|seconds|pythonpath"
)
_WORDS: Final = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_PATH: Final = re.compile(r"(~|\.{1,2})?/[\w .,:@+=~()/-]*|[A-Za-z]:\\[^\n]*")
_FILE_NAME: Final = re.compile(
    r"[\w./-]*\.(json|pem|env|key|txt|ya?ml|toml|p12|pfx|crt|cer|ini|conf|cfg|db|sqlite3?)"
)
_USUAL_ROOTS: Final = ("/tmp/", "/home/", "/var/", "/run/", "/opt/", "/nix/", "/workspace/")
_HEX: Final = re.compile(r"[0-9a-f]{24}", re.IGNORECASE)
_ISSUED: Final = re.compile(
    r"((sk|rk|gh[pous]|github_pat|glpat|xox[a-z]|hf|npm|ntn)[-_]|A[KS]IA)"
    r"(?=.*[0-9A-Z])(?=.*[A-Za-z0-9]{16})"
)

RUN: Final = re.compile(r"[A-Za-z0-9+/_=-]{20,}")
UUID: Final = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
JWT: Final = re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]{8,}+")


def last_word(name: str) -> str:
    return "".join(_words(name)[-1:])


def mentions_a_secret(name: str) -> bool:
    words = _words(name)
    return "auth" in words or any(_is_secret_word(words, place) for place in range(len(words)))


def names_a_secret(name: str) -> bool:
    last = last_word(name)
    tells_of_one = _ABOUT_WORD.fullmatch(last) or last in ("id", "ids")
    return mentions_a_secret(name) and not tells_of_one


def names_an_identifier(name: str) -> bool:
    return bool(_IDENTIFIER_WORD.fullmatch(last_word(name)))


def names_a_setting(name: str) -> bool:
    last = last_word(name)
    return bool(_ABOUT_WORD.fullmatch(last) or _ORDINARY_WORD.fullmatch(last))


def is_issued(text: str) -> bool:
    """Whether it begins as the keys of a well-known provider do."""
    return bool(RUN.fullmatch(text) and _ISSUED.match(text))


def looks_generated(text: str) -> bool:
    """Whether it is one long word that no person would have made up."""
    if not RUN.fullmatch(text):
        return bool(JWT.fullmatch(text))
    if UUID.fullmatch(text) or _HEX.search(text) or is_issued(text):
        return True
    one_in = 3 if text.islower() or text.isupper() else 4
    return any(map(_is_jumbled, re.split("[-_/]", text))) or _is_jumbled(text, one_in)


def is_path(value: str) -> bool:
    """A key in base64 may begin with a slash too."""
    if not _PATH.fullmatch(value):
        return bool(_FILE_NAME.fullmatch(value))
    in_base64 = RUN.fullmatch(value) and _is_jumbled(value.replace("/", ""), one_in=3)
    return not in_base64 or value.startswith(_USUAL_ROOTS)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def _is_secret_word(words: list[str], place: int) -> bool:
    if words[place] not in ("key", "keys"):
        return bool(_SECRET_WORD.fullmatch(words[place]))
    # Not SORT_KEY, and not KEY_VAULT.
    return not _KIND_OF_OPEN_KEY.fullmatch(words[place - 1]) if place else len(words) == 1


def _is_jumbled(text: str, one_in: int = 4) -> bool:
    """Whether capitals, small letters and digits take turns too often for words."""
    kinds = [(each.isdigit(), each.isupper()) for each in text if each.isalnum()]
    # A capital before a small letter is how a word begins.
    word_start = ((False, True), (False, False))
    turns = sum(pair[0] != pair[1] and pair != word_start for pair in pairwise(kinds))
    return len(kinds) >= 16 and turns * one_in >= len(kinds)
