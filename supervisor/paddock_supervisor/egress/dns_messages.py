"""Reads DNS queries and writes their replies. It loads dnspython, so it is imported at need."""

from collections.abc import Sequence
from typing import Final

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdatatype
import dns.rdtypes.IN.A
import dns.rrset

_TTL_SECONDS: Final = 10


class Query:
    """Raises ValueError for anything but a query with one question."""

    def __init__(self, packet: bytes) -> None:
        try:
            self._message = message = dns.message.from_wire(packet, question_only=True)
        except dns.exception.DNSException as error:
            raise ValueError(str(error)) from None
        is_query = message.opcode() == dns.opcode.QUERY and not message.flags & dns.flags.QR
        if not is_query or len(message.question) != 1:
            raise ValueError("not a query with one question")
        self._question = message.question[0]
        self.name = self._question.name.to_text(omit_final_dot=True)
        self.wants_ipv4 = self._question.rdtype == dns.rdatatype.A

    def reply(self, addresses: Sequence[str] | None) -> bytes:
        """With None, the reply says that the name does not exist."""
        reply = dns.message.make_response(self._message, recursion_available=True)
        if addresses is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif addresses:
            name = self._question.name
            reply.answer.append(dns.rrset.from_text_list(name, _TTL_SECONDS, "IN", "A", addresses))
        return reply.to_wire(want_shuffle=False)
