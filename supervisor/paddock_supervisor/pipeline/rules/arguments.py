"""Reads a call's arguments, and checks them against the rules' schemas and paths.

The server gets the arguments byte for byte. So anything that two JSON parsers could read in two
ways is refused: a repeated key, a number that is not finite, and a key that a lenient server would
take for one that a rule names.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

from msgspec import Raw, Struct

from paddock_protocol import rawjson, rule_schemas
from paddock_protocol.policy import skeleton
from paddock_protocol.rules import Rule
from paddock_supervisor.pipeline.rules.drafts import refuse_ignored_keywords

# Each rule with its number, from 1.
NumberedRules: TypeAlias = Sequence[tuple[int, Rule]]

CHECK_SECONDS: Final = 10

_MOST_PATHS: Final = 1024
_LONGEST_PATH: Final = 4096
_LONGEST_PATHS: Final = 128 * 1024
_KEYS_REMEMBERED: Final = 64
_PATTERN_BYTES: Final = 256 * 1024
# These two are in the unit of a schema's weights, which is some tens of nanoseconds.
_WEIGHT_OF_READING: Final = 20
_WORK_AT_ONCE: Final = 200_000
_BYTES_IN_PART: Final = 64


class CannotCheck(Exception):
    """The call is refused, even by a rule that would otherwise ask."""


class ArgumentViolation(Struct):
    rule: int
    problem: str


class PathsToCheck(Struct):
    rule: int
    name: str
    paths: list[str]
    folders: tuple[str, ...]
    excepted: tuple[str, ...] = ()


class Findings(Struct):
    violations: list[ArgumentViolation]
    paths: list[PathsToCheck]


def compile_schema(schema: dict[str, Any]) -> Any:
    """Raises `ValueError` unless every limit in the schema will be enforced."""
    import jsonschema_rs  # 9 MiB, which rules without a schema do not need.

    survey = rule_schemas.survey(schema)
    draft = {key: schema[key] for key in schema.keys() & {"$schema"}}
    try:
        validator = jsonschema_rs.validator_for(
            schema,
            offline=True,
            pattern_options=jsonschema_rs.RegexOptions(size_limit=_PATTERN_BYTES),
            validate_formats=True,
            ignore_unknown_formats=False,
            mask="it",
        )
        # A $ref can lead to a place that the meta-schema has not looked at.
        for target in survey.targets.values():
            jsonschema_rs.meta.validate(target | draft)
    except jsonschema_rs.ValidationError as error:
        where = "/".join(map(str, error.instance_path)) or "the schema"
        if '"regex"' in error.message:
            problem = "it is malformed, too large, or has a look-around or a back-reference"
            raise ValueError(f"{where:.200} is no usable pattern: {problem}") from None
        raise ValueError(f"{where:.200} is not valid: {error.message:.300}") from None
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(error.message[:300]) from None
    refuse_ignored_keywords(schema, survey)
    return validator


class ArgumentChecker:
    """Checks by the rules of one tool. `validators` are their schemas, if already compiled."""

    def __init__(self, rules: NumberedRules, validators: Mapping[int, Any] | None = None) -> None:
        self._validators = []
        self._paths = [
            (number, name, tuple(folders), tuple(rule.except_ or ()))
            for number, rule in rules
            for name, folders in (rule.paths or {}).items()
        ]
        self._weights: Counter[str | None] = Counter({None: _WEIGHT_OF_READING})
        names = defaultdict(set, {0: {name for _, name, _, _ in self._paths}})
        for number, rule in rules:
            if rule.arguments is not None:
                survey = rule_schemas.survey(rule.arguments)
                self._weights += survey.weights
                for depth, named in survey.names.items():
                    names[depth] |= named
                validator = validators[number] if validators else compile_schema(rule.arguments)
                self._validators.append((number, validator))
        deepest = max((depth for depth in names if names[depth]), default=0)
        self._levels = [_Level(names[depth]) for depth in range(deepest + 1)]
        self._surely_quick = _WORK_AT_ONCE // self._weights.total()

    def is_quick(self, data: bytes) -> bool:
        """Whether `check` is sure to take no more than some milliseconds."""
        if len(data) < self._surely_quick:
            return True
        if len(data) > _WORK_AT_ONCE // _WEIGHT_OF_READING * _BYTES_IN_PART:
            return False
        if (work := self._weights[None] * _parts_in(data)) > _WORK_AT_ONCE:
            return False
        for name, value in rawjson.members_or_none(Raw(data)).items():
            work += name in self._weights and self._weights[name] * _parts_in(bytes(value))
        return work <= _WORK_AT_ONCE

    def check(self, data: bytes) -> Findings:
        """Raises `CannotCheck`."""
        violations, to_check = [], []
        try:
            arguments = _decode(data.decode())[0]
            if not isinstance(arguments, dict):
                raise ValueError("they are not an object")
            if len(self._levels) > 1 or not self._levels[0].harmless.issuperset(arguments):
                self._refuse_lookalikes(arguments)
            for number, validator in self._validators:
                if not validator.is_valid(arguments):
                    violations.append(
                        ArgumentViolation(number, _first_problem(validator, arguments))
                    )
        except (ValueError, RecursionError) as error:
            problem = "they are nested too deeply" if isinstance(error, RecursionError) else error
            raise CannotCheck(f"the arguments cannot be judged: {problem!s:.300}") from None
        for number, name, folders, excepted in self._paths:
            if given := _paths_in(arguments, name):
                to_check.append(PathsToCheck(number, name, given, folders, excepted))
            else:
                problem = f"argument `{name}` must be given, as a path or a list of paths"
                violations.append(ArgumentViolation(number, problem))
        return Findings(violations, to_check)

    def _refuse_lookalikes(self, arguments: dict[str, Any]) -> None:
        values: Iterable[object] = (arguments,)
        for level in self._levels:
            below: list[object] = []
            for value in values:
                if isinstance(value, dict):
                    below += value.values()
                    for key in value.keys() - level.harmless:
                        level.check(key)
                elif isinstance(value, list):
                    below += value
            values = below


class _Level:
    """The names that rules mention at one depth of the arguments.

    `harmless` are those names, and some other keys that are known not to look like one of them.
    """

    def __init__(self, names: set[str]) -> None:
        self._by_skeleton = {skeleton(name): name for name in names}
        self.harmless = set(names)

    def check(self, key: str) -> None:
        if name := self._by_skeleton.get(skeleton(key)):
            raise ValueError(f"the key {key!r:.80} could be read as `{name}`")
        if len(self.harmless) < _KEYS_REMEMBERED and len(key) <= _KEYS_REMEMBERED:
            self.harmless.add(key)


def _parts_in(data: bytes) -> int:
    """Returns an upper bound. Each value is one part, and so is each piece of a long string."""
    return 1 + len(data) // _BYTES_IN_PART + sum(map(data.count, b",[{"))


def _first_problem(validator: Any, arguments: dict[str, Any]) -> str:
    """The text quotes no argument's value, since it also goes to the audit trail."""
    try:
        validator.validate(arguments)
    except ValueError as error:
        where = ".".join(map(str, getattr(error, "instance_path", ())))
        subject = f"argument `{where:.200}`" if where else "the arguments"
        return f"{subject}: {getattr(error, 'message', error)!s:.500}"
    return "the arguments do not satisfy the schema"


def _paths_in(arguments: dict[str, Any], name: str) -> list[str]:
    value = arguments.get(name)
    if isinstance(value, str) and len(value) <= _LONGEST_PATH:
        return [value]
    paths: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        return []
    lengths = [0, *map(len, paths)]
    if len(paths) > _MOST_PATHS or max(lengths) > _LONGEST_PATH or sum(lengths) > _LONGEST_PATHS:
        most = f"{_MOST_PATHS} paths, {_LONGEST_PATH} characters in one and {_LONGEST_PATHS} in all"
        raise CannotCheck(f"argument `{name}` may have at most {most}")
    return paths


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} is given twice")
    return members


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError("a number is not finite")
    return number


_decode: Final = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
).raw_decode
