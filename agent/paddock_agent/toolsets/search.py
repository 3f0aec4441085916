"""Ranking tools against a few words, and keeping the answer small."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Final, NamedTuple

import msgspec
import snowballstemmer  # type: ignore[import-untyped]
from msgspec import Meta

from paddock_agent.toolsets.tool import StrictStruct

MAX_BYTES: Final = 32 * 1024
_LONGEST_DESCRIPTION: Final = 2000
_SYNONYM_WEIGHT: Final = 0.4
_USUAL_TERMS: Final = 20

# Splits `createPullRequest` and `getHTTPStatus`, but not `URLs`.
_CAMEL_HUMP: Final = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese put no spaces between words, so there each character counts as one.
_WORD: Final = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]{1,64}")
_STOP_WORDS: Final = (
    "a an and any are as at be by can do for from how i in into is it me my of on or some that"
    " the this to what which with you"
)
# What a model asks for is often not the word that a terse description uses.
_SYNONYMS: Final = (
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


class FoundTool(StrictStruct):
    server: str
    name: str
    description: str | None = None
    input_schema: Annotated[
        dict[str, Any] | None,
        Meta(description="Left out where there is no room; search for the tool's name to get it"),
    ] = None


class _WeightedTerms(NamedTuple):
    weight: float
    terms: frozenset[str]

    @classmethod
    def of(cls, weight: float, text: str) -> "_WeightedTerms":
        """A long text mentions much in passing, so each of its words counts less."""
        terms = _terms(text[:_LONGEST_DESCRIPTION])
        return cls(weight / math.sqrt(max(1, len(terms) / _USUAL_TERMS)), terms)


def rank(tools: Sequence[FoundTool], query: str, about: Mapping[str, str]) -> list[FoundTool]:
    """Return the tools that match, best first. `about` has what each server says of itself."""
    terms = _terms(query)
    if not terms:
        return list(tools)
    servers = {
        name: [_WeightedTerms.of(2, name), _WeightedTerms.of(1, about.get(name, ""))]
        for name in {tool.server for tool in tools}
    }
    documents = [_fields(tool) + servers[tool.server] for tool in tools]
    scores = [0.0] * len(tools)
    for term in sorted(terms):
        synonyms = _synonyms(term)
        hits = [_hit(fields, term, synonyms) for fields in documents]
        rarity = math.log(1 + len(tools) / max(1, sum(map(bool, hits))))
        # As in BM25, a further word of the query is worth more than the same word found again.
        scores = [score + rarity * hit / (hit + 2) for score, hit in zip(scores, hits, strict=True)]

    def order(pair: tuple[FoundTool, float]) -> tuple[bool, float, int]:
        tool, score = pair
        return tool.name != query.strip(), -score, len(tool.name)

    return [tool for tool, score in sorted(zip(tools, scores, strict=True), key=order) if score]


def fit_in_answer(tools: Sequence[FoundTool]) -> list[FoundTool]:
    """Keep as much as `MAX_BYTES` holds. The best match keeps its schema whatever its size."""
    answer: list[FoundTool] = []
    room = MAX_BYTES
    for tool in tools:
        description = tool.description and tool.description[:_LONGEST_DESCRIPTION]
        whole = msgspec.structs.replace(tool, description=description)
        for form in (whole, msgspec.structs.replace(whole, input_schema=None)):
            size = len(msgspec.json.encode(form))
            if size <= room or not answer:
                answer.append(form)
                room -= size
                break
    return answer


def _fields(tool: FoundTool) -> list[_WeightedTerms]:
    arguments = (tool.input_schema or {}).get("properties")
    return [
        _WeightedTerms.of(3, tool.name),
        _WeightedTerms.of(1, tool.description or ""),
        _WeightedTerms.of(0.5, " ".join(arguments) if isinstance(arguments, dict) else ""),
    ]


def _hit(fields: list[_WeightedTerms], term: str, synonyms: set[str]) -> float:
    return sum(
        weight if term in terms else weight * _SYNONYM_WEIGHT
        for weight, terms in fields
        if not synonyms.isdisjoint(terms)
    )


# Each search reads the same names and descriptions, three for a tool.
@functools.lru_cache(maxsize=1 << 14)
def _terms(text: str) -> frozenset[str]:
    """Return the stems of the words in `text`, and of the parts of those in camel case."""
    words = set(_WORD.findall(f"{text} {_CAMEL_HUMP.sub(' ', text)}".casefold()))
    return frozenset(map(_stem, words.difference(_STOP_WORDS.split()) or words))


def _synonyms(term: str) -> set[str]:
    """The terms that mean much the same, itself included."""
    return {term}.union(*(group for group in map(_terms, _SYNONYMS) if term in group))
