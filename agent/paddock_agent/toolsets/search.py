"""Ranking tools against a few words, and keeping the answer small."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final, NamedTuple

import msgspec
from msgspec import Meta

from paddock_agent.toolsets import words
from paddock_agent.toolsets.tool import Closed

MOST_BYTES: Final = 32 * 1024
_LONGEST_DESCRIPTION: Final = 2000
_KINDRED_SHARE: Final = 0.4
_USUAL_TERMS: Final = 20


class FoundTool(Closed):
    server: str
    name: str
    description: str | None = None
    input_schema: Annotated[
        dict[str, Any] | None,
        Meta(description="Left out where there is no room; search for the tool's name to get it"),
    ] = None


class _Field(NamedTuple):
    weight: float
    terms: set[str]

    @classmethod
    def of(cls, weight: float, text: str) -> "_Field":
        """A long text mentions much in passing, so each of its words counts less."""
        terms = words.terms(text[:_LONGEST_DESCRIPTION])
        return cls(weight / math.sqrt(max(1, len(terms) / _USUAL_TERMS)), terms)


def ranked(tools: Sequence[FoundTool], query: str, about: Mapping[str, str]) -> list[FoundTool]:
    """The tools that match, best first. `about` has what each server says of itself."""
    terms = words.terms(query)
    if not terms:
        return list(tools)
    servers = {
        name: [_Field.of(2, name), _Field.of(1, about.get(name, ""))]
        for name in {tool.server for tool in tools}
    }
    documents = [_fields(tool) + servers[tool.server] for tool in tools]
    scores = [0.0] * len(tools)
    for term in sorted(terms):
        kindred = words.kindred(term)
        hits = [_hit(fields, term, kindred) for fields in documents]
        rarity = math.log(1 + len(tools) / max(1, sum(map(bool, hits))))
        # As in BM25, a further word of the query is worth more than the same word found again.
        scores = [score + rarity * hit / (hit + 2) for score, hit in zip(scores, hits, strict=True)]

    def order(pair: tuple[FoundTool, float]) -> tuple[bool, float, int]:
        tool, score = pair
        return tool.name != query.strip(), -score, len(tool.name)

    return [tool for tool, score in sorted(zip(tools, scores, strict=True), key=order) if score]


def fitted(tools: Sequence[FoundTool]) -> list[FoundTool]:
    """As much as `MOST_BYTES` holds. The best match has its schema whatever its size."""
    answer: list[FoundTool] = []
    room = MOST_BYTES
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


def _fields(tool: FoundTool) -> list[_Field]:
    arguments = (tool.input_schema or {}).get("properties")
    return [
        _Field.of(3, tool.name),
        _Field.of(1, tool.description or ""),
        _Field.of(0.5, " ".join(arguments) if isinstance(arguments, dict) else ""),
    ]


def _hit(fields: list[_Field], term: str, kindred: set[str]) -> float:
    return sum(
        weight if term in terms else weight * _KINDRED_SHARE
        for weight, terms in fields
        if not kindred.isdisjoint(terms)
    )
