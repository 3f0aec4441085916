"""Reads DNS queries and writes their replies. It loads dnspython, so it is imported at need."""

import os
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

from paddock_supervisor.egress import resolver

_TTL_SECONDS: Final = 10
# These hold no address, so they can be passed on unjudged. `mongodb+srv://` needs the first two.
_FORWARDED: Final = (dns.rdatatype.SRV, dns.rdatatype.TXT, dns.rdatatype.MX)


class Query:
    """A query and its reply, which says that the name does not exist until it is answered.

    Raises ValueError for anything but a query with one question.
    """

    def __init__(self, packet: bytes) -> None:
        try:
            message = dns.message.from_wire(packet, question_only=True)
        except dns.exception.DNSException as error:
            raise ValueError(str(error)) from None
        is_query = message.opcode() == dns.opcode.QUERY and not message.flags & dns.flags.QR
        if not is_query or len(message.question) != 1:
            raise ValueError("not a query with one question")
        self._question = message.question[0]
        self.name = self._question.name.to_text(omit_final_dot=True)
        self.wants_ipv4 = self._question.rdtype == dns.rdatatype.A
        self.is_forwarded = self._question.rdtype in _FORWARDED
        self._reply = dns.message.make_response(message, recursion_available=True)
        self._reply.set_rcode(dns.rcode.NXDOMAIN)

    def answer_with(self, addresses: Sequence[str]) -> None:
        self._reply.set_rcode(dns.rcode.NOERROR)
        if addresses:
            records = dns.rrset.from_text(self._question.name, _TTL_SECONDS, "IN", "A", *addresses)
            self._reply.answer.append(records)

    def forward(self, name: str) -> None:
        """Ask the machine's name server about `name`, and take its answer. This blocks.

        The query is made anew, so nothing else that the process put into its own is passed on.
        """
        from dns.resolver import NXDOMAIN, Resolver

        try:
            found = Resolver(os.fspath(resolver.RESOLV_CONF)).resolve(
                f"{name}.", self._question.rdtype, raise_on_no_answer=False
            )
        except dns.exception.DNSException as error:
            is_absent = isinstance(error, NXDOMAIN)
            self._reply.set_rcode(dns.rcode.NXDOMAIN if is_absent else dns.rcode.SERVFAIL)
            return
        if found.rrset:
            found.rrset.name = self._question.name
            self._reply.answer.append(found.rrset)

    def reply(self, most_bytes: int) -> bytes:
        """A reply that does not fit is marked as truncated, and the client then asks over TCP."""
        return self._reply.to_wire(max_size=most_bytes, prefer_truncation=True, want_shuffle=False)
