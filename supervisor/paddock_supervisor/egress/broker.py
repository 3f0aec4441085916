"""Gives a server stand-ins for its keys, and puts the real ones into its requests.

A stand-in is no secret. It is worth something only at the server's own proxy, which nobody else
can use, and only in a request to one of the hosts that are listed for it.
"""

import base64
import binascii
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Final
from urllib.parse import quote

from paddock_protocol.confinement import Destination
from paddock_protocol.credentials import Credential, credentials_of, declared
from paddock_protocol.secret_looks import is_plain_word
from paddock_supervisor.base.secret_needles import SHORTEST
from paddock_supervisor.egress.hosts import Hosts
from paddock_supervisor.egress.scrubbing import Scrubber

if TYPE_CHECKING:
    from paddock_supervisor.base.http1 import Fields

_FORMER_VALUES: Final = 8
_LEAD_BYTES: Final = 6
_MOST_LEADS: Final = 32


class Broker:
    """Serves one process. Each mapping is by a key's label. `values` includes rotations."""

    def __init__(
        self,
        hosts: Mapping[str, list[str]],
        stand_ins: Mapping[str, str],
        values: Callable[[], Mapping[str, str]],
    ) -> None:
        self._hosts = {name: Hosts(entries) for name, entries in hosts.items()}
        self._stand_ins = stand_ins
        self._values = values
        # Maps values to their names. A host may remember what it was sent before a rotation.
        self._used: dict[str, str] = {}
        # What has stood before a stand-in in requests. A password that is a plain word is taken for
        # an echo only behind one of these, or behind its name.
        self._leads: dict[str, None] = {}
        self._scrubber: Scrubber | None = None
        self._note_values()

    def serves(self, destination: Destination) -> bool:
        return any(destination in hosts for hosts in self._hosts.values())

    def scrubber(self) -> Scrubber:
        self._note_values()
        if self._scrubber is None:
            credentials: list[Credential] = []
            for value, name in self._used.items():
                credentials += [declared(name, value, *self._leads), *credentials_of(name, value)]
            self._scrubber = Scrubber(credentials, self._stand_ins)
        return self._scrubber

    def fill(
        self, destination: Destination, target: bytes, fields: "Fields"
    ) -> tuple[bytes, "Fields"]:
        """A request's target and headers, with the real values that this host may have."""
        values = self._values()
        for name, hosts in self._hosts.items():
            if destination in hosts and (value := values.get(name)):
                stand_in = self._stand_ins[name].encode()
                if len(value) < SHORTEST or is_plain_word(value):
                    self._note_leads(stand_in, target, fields)
                in_url = quote(value, safe=":@").encode()
                target = _insert_value(target, stand_in, in_url)
                fields = [
                    (key, _fill_header(text, stand_in, value.encode())) for key, text in fields
                ]
                # In a URL, a client may have escaped the stand-in's separators.
                if (escaped := quote(stand_in, safe="").encode()) != stand_in:
                    target = _insert_value(target, escaped, quote(value, safe="").encode())
        return target, fields

    def _note_values(self) -> None:
        values = self._values()
        current = {values[name]: name for name in self._stand_ins if values.get(name)}
        if not current.keys() <= self._used.keys():
            former = [pair for pair in self._used.items() if pair[0] not in current]
            self._used = dict(former[-_FORMER_VALUES:]) | current
            self._scrubber = None

    def _note_leads(self, stand_in: bytes, target: bytes, fields: "Fields") -> None:
        texts = [b"%b: %b" % (key, text) for key, text in fields]
        texts += [target, *(_login_in(text) for _, text in fields)]
        for before in (part for text in texts for part in text.split(stand_in)[:-1]):
            if (lead := before[-_LEAD_BYTES:].decode(errors="ignore")) not in self._leads:
                self._leads = dict.fromkeys([*self._leads, lead][-_MOST_LEADS:])
                self._scrubber = None


def _fill_header(text: bytes, stand_in: bytes, value: bytes) -> bytes:
    if stand_in in text:
        return _insert_value(text, stand_in, value)
    if stand_in not in (login := _login_in(text)):
        return text
    return text[:6] + base64.b64encode(_insert_value(login, stand_in, value))


def _login_in(header: bytes) -> bytes:
    """The user and the password of `Basic` authentication. Empty for any other header."""
    try:
        return base64.b64decode(header[6:]) if header[:6].lower() == b"basic " else b""
    except binascii.Error:
        return b""


def _insert_value(text: bytes, stand_in: bytes, value: bytes) -> bytes:
    """Replace each stand-in by the value, except after an unfinished escape.

    That would swallow the value's first letters, and the scrubber would miss an echo of the rest.
    """
    return re.sub(rb"(?<![%\\])(?<!%[0-9A-Fa-f])" + re.escape(stand_in), lambda _: value, text)
