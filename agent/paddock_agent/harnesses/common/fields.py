"""An entry's fields, taken one by one, so that those that nobody took can be reported."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from paddock_agent.harnesses.formats.files import ConfigError

T = TypeVar("T")

_WORDS: Mapping[type, str] = {str: "text", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """Each method takes the spellings that harnesses have for one field. A null is absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix
        self._parts: list[Fields] = []

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def take(self, kind: type[T], *keys: str) -> T | None:
        for key in keys:
            if key in self._values:
                value = self._values.pop(key)
                if not isinstance(value, kind):
                    # Some programs write an empty table as a list, or the other way round.
                    if value in ([], {}) and kind in (list, dict):
                        continue
                    raise ConfigError(f"`{self._prefix}{key}` must be {_WORDS[kind]}")
                return value
        return None

    def take_if(self, kind: type[T], *keys: str) -> T | None:
        """For a key that means something else to some harnesses. That is left over."""
        return self.take(kind, *(key for key in keys if isinstance(self.peek(key), kind)))

    def words(self, key: str) -> list[str] | None:
        items = self.take(list, key)
        return None if items is None else [self._word(key, item) for item in items]

    def table(self, key: str) -> dict[str, str]:
        pairs = (self.take(dict, key) or {}).items()
        return {name: self._word(f"{key}.{name}", item) for name, item in pairs if item is not None}

    def part(self, key: str) -> "Fields":
        part = Fields(self.take(dict, key) or {}, f"{self._prefix}{key}.")
        self._parts.append(part)
        return part

    def left_over(self) -> list[str]:
        own = [self._prefix + key for key, value in self._values.items() if value not in ([], {})]
        return own + [key for part in self._parts for key in part.left_over()]

    def _word(self, key: str, value: object) -> str:
        # A fraction is refused because its spelling is lost: 1.10 would become 1.1.
        if not isinstance(value, str | int):
            raise ConfigError(f"`{self._prefix}{key}` must hold text; put the value in quotes")
        return value if isinstance(value, str) else json.dumps(value)
