"""The terms by which a query and a tool are compared."""

import functools
import re
from collections.abc import Callable
from typing import Final

import snowballstemmer  # type: ignore[import-untyped]

# Splits `createPullRequest` and `getHTTPStatus`, but not `URLs`.
_CAMEL_HUMP: Final = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese put no spaces between words, so there each character counts as one.
_WORD: Final = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]{1,64}")
_FILLER: Final = (
    "a an and any are as at be by can do for from how i in into is it me my of on or some that"
    " the this to what which with you"
)
# What a model asks for is often not the word that a terse description uses.
_KINDRED: Final = (
    "database db sql postgres postgresql mysql sqlite mongodb",
    "directory folder dir",
    "repository repo",
    "image picture photo screenshot",
    "issue ticket bug",
    "email mail",
    "documentation docs",
    "web website webpage url",
    "create add",
    "delete remove",
    "edit update modify",
    "search find",
    "run execute",
)

_stem: Final[Callable[[str], str]] = functools.lru_cache(maxsize=1 << 16)(
    snowballstemmer.stemmer("english").stemWord
)


def terms(text: str) -> set[str]:
    """The stems of its words, and of the parts of those in camel case."""
    words = set(_WORD.findall(f"{text} {_CAMEL_HUMP.sub(' ', text)}".casefold()))
    return set(map(_stem, words.difference(_FILLER.split()) or words))


def kindred(term: str) -> set[str]:
    """The terms that mean much the same, itself included."""
    return {term}.union(*(group for group in map(terms, _KINDRED) if term in group))
