"""An entry while it is read: its fields, its references, and what to tell the user of them."""

import re
from collections.abc import Callable, Container
from typing import Final

from paddock_agent.harnesses.common.fields import Fields
from paddock_agent.harnesses.common.variables import Unset, Variables
from paddock_protocol import credentials

_LIKE_A_REFERENCE: Final = re.compile(
    r"(?:^|(?<= ))\$[A-Z_][A-Z0-9_]*$|\$\{(?!secret:)[A-Za-z_][^}]*\}|\{(?:env|file):[^}]+\}"
)
_AROUND_THE_NAME: Final = re.compile(r"^[${]+(?:env:|input:|file:)?|(?::-[^}]*)?\}$")

# Stores a credential under about this name, and gives the text that stands for it.
Conceal = Callable[[str, str], str]


class Entry:
    def __init__(self, fields: Fields, variables: Variables) -> None:
        self.fields = fields
        self.notes: list[str] = []
        # Values that are credentials by where they came from, wherever they end up.
        self.confidential: set[str] = set()
        # The references that were filled into the definition, by their values.
        self.published: dict[str, str] = {}
        self._variables = variables
        self._filled_in: list[str] = []

    def variable(self, name: str) -> str:
        self._filled_in.append(name)
        return self._variables.value(name)

    def if_set(self, name: str) -> str | None:
        if name in self._variables.environ:
            return self.variable(name)
        self.notes.append(f"the variable {name} is not set, so it is left out")
        return None

    def secret(self, text: str) -> str:
        """Fill in a variable, a header or the like."""
        # The text may be a password, so the note does not quote it.
        if _LIKE_A_REFERENCE.search(self._variables.substitute(text, lambda _: "x")):
            self.notes.append(
                "a value that looks like a reference was kept as text, as it is there"
            )
        return self._variables.substitute(text, self._resolve)

    def public(self, text: str, own: Container[str] = (), conceal: Conceal | None = None) -> str:
        """Fill in a field that is no secret. A server such as mcp-remote reads its `own` itself."""

        def replace(reference: str) -> str:
            try:
                value = self._resolve(reference)
            except Unset as unset:
                if unset.name not in own:
                    raise
                self.notes.append(f"{reference} is left for the server to fill in")
                return reference
            if conceal and value in self.confidential:
                return conceal(_variable_in(reference), value)
            if not self._variables.is_public(reference):
                self.published[value] = _variable_in(reference)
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

    def _resolve(self, reference: str) -> str:
        value = self._variables.resolve(reference)
        if not self._variables.is_public(reference):
            name = _variable_in(reference)
            self._filled_in.append(name)
            if value and (
                reference.startswith("{file:") or credentials.is_secret_value(name, value)
            ):
                self.confidential.add(value)
        return value


def _variable_in(reference: str) -> str:
    return _AROUND_THE_NAME.sub("", reference)
