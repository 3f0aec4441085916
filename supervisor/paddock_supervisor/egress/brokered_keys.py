"""Finds a process's brokered keys, and puts stand-ins in their place in what it starts with."""

from collections.abc import Mapping
from urllib.parse import quote

from paddock_protocol.extraction import places_in_argument
from paddock_protocol.secret_looks import is_plain_word
from paddock_protocol.stand_ins import keys_in, stand_ins_for, with_stand_ins
from paddock_supervisor.base.secret_needles import SHORTEST
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer


class BrokeredKeys:
    """Keys, `stand_ins` and `hosts` are by a key's label, since a variable may hold several keys.

    `variables` are the secret ones as the process gets them. `absent` names those without a value.
    """

    def __init__(self, record: ServerRecord, stored: StoredServer) -> None:
        limits, values = record.confinement, record.material.env or {}
        self._stored = stored
        self._revision = record.revision
        self._brokered = limits.broker or {}
        self._material = record.material
        self._first = self._current = self._keys_in(values)
        self.absent = self._brokered.keys() - values.keys()
        self.stand_ins: dict[str, str] = {}
        self.hosts: dict[str, list[str]] = {}
        replaced = {}
        for name in self._brokered.keys() & values.keys():
            chosen = (limits.stand_ins or {}).get(name)
            stand_ins = stand_ins_for(record.id, name, values[name], chosen)
            replaced[name] = with_stand_ins(name, values[name], stand_ins)
            self.stand_ins |= stand_ins
            self.hosts |= dict.fromkeys(stand_ins, self._brokered[name])
        self.variables = self.hide_in_variables(values) | replaced

    def current(self) -> Mapping[str, str]:
        """The rotated keys. There are none after a new revision, whose hosts may be others."""
        record = self._stored.record
        if record.revision != self._revision:
            return {}
        if record.material is not self._material:
            self._material = record.material
            self._current = self._keys_in(record.material.env or {})
        return self._current

    def hide_in_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._hide(value, f"--{name}") for name, value in variables.items()}

    def hide_in_arguments(self, arguments: list[str]) -> list[str]:
        return list(map(self._hide, arguments, ["", *arguments]))

    def _keys_in(self, values: Mapping[str, str]) -> dict[str, str]:
        found = (keys_in(name, values[name]) for name in self._brokered if name in values)
        return {label: key for keys in found for label, key in keys.items()}

    def _hide(self, text: str, flag: str) -> str:
        """Put stand-ins for the real values, since a key may also be in another variable or a URL.

        A password such as `postgres` may also be the user or the database, so a short value or a
        word is replaced only in the place of a credential. `flag` is what names the text.
        """
        # The longest first, or one that holds another would be left in part.
        for name, value in sorted(self._first.items(), key=lambda pair: -len(pair[1])):
            for spelling in (value, quote(value, safe="")) if value else ():
                if len(value) >= SHORTEST and not is_plain_word(value):
                    text = text.replace(spelling, self.stand_ins[name])
                    continue
                places = {(end, start) for start, end, _ in places_in_argument(text, flag)}
                for end, start in sorted(places, reverse=True):
                    # It may follow a scheme, such as `Bearer`.
                    if f" {text[start:end]}".endswith(f" {spelling}"):
                        text = text[: end - len(spelling)] + self.stand_ins[name] + text[end:]
        return text
