"""An entry while it is read: its fields, its references, and what to tell the user of them."""

import re
from collections.abc import Container
from typing import Final

from paddock_agent.harnesses.common.fields import Fields
from paddock_agent.harnesses.common.variables import Unset, Variables

_LIKE_A_VARIABLE: Final = re.compile(r"(?:^| )(\$[A-Z_][A-Z0-9_]*)$")


class Entry:
    def __init__(self, fields: Fields, variables: Variables) -> None:
        self.fields = fields
        self.notes: list[str] = []
        self._variables = variables
        self._filled_in: list[str] = []

    def is_set(self, variable: str) -> bool:
        return variable in self._variables.environ

    def variable(self, name: str) -> str:
        self._filled_in.append(name)
        return self._variables.value(name)

    def secret(self, text: str) -> str:
        """Fill in a field that will be stored write-only."""
        if (like := _LIKE_A_VARIABLE.search(text)) and not self._variables.is_reference(like[1]):
            self.notes.append("a value like $NAME was kept as text; ${NAME} would be filled in")

        def replace(reference: str) -> str:
            value = self._variables.resolve(reference)
            if value != reference:
                self._filled_in.append(reference.partition(":-")[0].strip("${}"))
            return value

        return self._variables.substitute(text, replace)

    def public(self, text: str, own: Container[str] = ()) -> str:
        """Fill in a field that is no secret. A server such as mcp-remote reads its `own` itself."""

        def replace(reference: str) -> str:
            try:
                value = self._variables.resolve(reference)
            except Unset as unset:
                if unset.name not in own:
                    raise
                self.notes.append(f"{reference} is left for the server to fill in")
                return reference
            if value != reference and not self._variables.is_public(reference):
                self.notes.append(
                    f"the value of {reference} is now in the definition, which is no secret"
                )
            return value

        return self._variables.substitute(text, replace)

    def report(self) -> list[str]:
        """The notes, and then what was filled in and which fields nobody took."""
        notes = list(self.notes)
        if self._filled_in:
            notes.append(f"filled in: {', '.join(dict.fromkeys(self._filled_in))}")
        if left_over := self.fields.left_over():
            notes.append(f"not carried over: {', '.join(left_over)}")
        return list(dict.fromkeys(notes))
