"""What a secret looks like: the words in its name, and how random its value is."""

import base64
import re
from itertools import pairwise
from typing import Final

# As a whole word of a name, or as its end: GITHUB_PAT, PGPASSWORD, apiKey.
_SECRET_WORD: Final = re.compile(
    "pat|pw|pwd|otp|totp|passcode|pem|jwt|sig|signature|bearer|cookies?|creds?|authorization|mnemonic|"
    "(?!by|com).*pass|"
    ".*(token|secrets?|password|passwd|passphrase|credentials?|(api|access|secret|private)key)"
)
_KIND_OF_OPEN_KEY: Final = re.compile(
    "project|space|issue|sort|partition|primary|foreign|public|cache|row|range|object|group"
)
# A name that ends in one of these describes a credential, and is not one: TOKEN_URL, AUTH_MODE.
_ABOUT_WORD: Final = re.compile(
    "url|uri|endpoint|host|hostname|domain|port|path|file|dir|directory|folder|home|root|type|mode|"
    "method|scheme|name|user|username|email|prefix|region|scopes?|provider|format|version|limit|"
    "length|size|count|timeout|ttl|expiry|enabled|disabled|required|env|var|level|model|"
    "audience|issuer|realm|authority|encoding|algorithms?|alg|claims?|strategy|policy|backend|"
    "lifetime|expiration|interval|budget|seconds|minutes|hours|days|ms"
)
# A value with such a name turns up in results, and has to be passed back in calls.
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
    r"(sk|rk|gh[pous]|github_pat|glpat|xox[a-z]|hf|npm|ntn)[-_]"
    r"(?=.*[0-9A-Z])(?=.*[A-Za-z0-9]{16})"
)
_PLAIN_WORD: Final = re.compile(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}|[0-9]{1,11}")
# A URL, a document or a list of pairs. Its credentials are taken out of it one by one.
_STRUCTURED: Final = re.compile(r"\s|://|^[{\[]\"|=[^=]*[;&]\w+=|,\w+=|@(tcp|unix)\(")
_HOST: Final = re.compile(r"(?<![a-z0-9-])(?:[a-z0-9-]++\.){2,}[a-z]{2,}\b(?::\d+)?")
# What a key has in common with others, or with a user's name: `sk-ant-api03-`, `xoxb-1234567-`.
_PUBLIC_PREFIX: Final = re.compile(r"[\w.+-]+@[\w.-]+[:/]|(?:(?:[a-z]{2,}\d{0,2}|\d{9,})[-_.:])*")
# This much of a prefix is kept, since it may have been the chance beginning of a random key.
_KEPT_OF_PREFIX: Final = 4

SCHEME: Final = re.compile(r"(?:Bearer|Basic|Token) +(?=\S)", re.IGNORECASE)
RUN: Final = re.compile(r"[A-Za-z0-9+/_=-]{20,}")
UUID: Final = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
JWT: Final = re.compile(r"(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]{8,}+")
# It says which key signed a request, and so is a part of every presigned link.
AWS_KEY_ID: Final = re.compile(r"A[KS]IA[A-Z0-9]{16}")


def last_word(name: str) -> str:
    return "".join(_words(name)[-1:])


def mentions_a_secret(name: str) -> bool:
    words = _words(name)
    return "auth" in words or any(_is_secret_word(words, place) for place in range(len(words)))


def names_a_secret(name: str) -> bool:
    last = last_word(name)
    only_describes_one = _ABOUT_WORD.fullmatch(last) or last in ("id", "ids")
    return mentions_a_secret(name) and not only_describes_one


def ends_in_a_secret(name: str) -> bool:
    """The last word says what a thing is. An earlier one may only say what it is for."""
    words = _words(name)
    return bool(words) and _is_secret_word(words, len(words) - 1)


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


def is_plain_word(text: str) -> bool:
    """Whether it is one word or a short number, which ordinary text may hold as well."""
    return bool(_PLAIN_WORD.fullmatch(text))


def generated_parts(credential: str, shortest: int) -> list[str]:
    """The stretches of a credential that nobody could know or guess, if they are that long.

    A public part must stay out of them, and not only because ordinary text holds it too. An agent
    could have a tool echo it with one more character, and learn from the mask if that was right.
    """
    if JWT.fullmatch(credential):
        parts = credential.split(".")[1:]
    elif not credential.isascii() or _STRUCTURED.search(credential) or _is_phrase(credential):
        parts = []
    elif text := _text_in_base64(credential):
        runs = (run for run in RUN.finditer(text) if looks_generated(run[0]))
        parts = [credential[-(-run.start() * 4 // 3) : run.end() * 4 // 3] for run in runs]
    elif RUN.fullmatch(credential) or _is_jumbled(credential):
        prefix = _PUBLIC_PREFIX.match(credential)
        public = (prefix.end() if prefix else 0) - _KEPT_OF_PREFIX
        parts = _HOST.split(credential[max(0, min(public, len(credential) - shortest - 1)) :])
    else:
        parts = []
    return [part for part in parts if len(part) >= shortest]


def is_path(value: str) -> bool:
    """Whether it names a file. A key in base64 may begin with a slash too, and is no path."""
    if not _PATH.fullmatch(value):
        return bool(_FILE_NAME.fullmatch(value))
    in_base64 = RUN.fullmatch(value) and _is_jumbled(value.replace("/", ""), one_in=3)
    return not in_base64 or value.startswith(_USUAL_ROOTS)


def _is_phrase(text: str) -> bool:
    """Whether it is made of words, as `acme-production-database` is."""
    words = re.split("[-_./]", text)
    return all(map(is_plain_word, words)) and not looks_generated(text) and not text[0].isdigit()


def _text_in_base64(value: str) -> str | None:
    try:
        text = base64.b64decode(value.rstrip("=") + "==", altchars="-_").decode("ascii")
    except ValueError:
        return None
    return text if RUN.fullmatch(value) and "".join(text.split()).isprintable() else None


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
