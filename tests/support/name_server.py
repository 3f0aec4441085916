"""A sandbox whose only name server is a mock, for tests in a network namespace of their own."""

import contextlib
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.support.confined import confined_sandbox
from tests.support.mock_api import MockApi


class _Answer(socketserver.BaseRequestHandler):
    def handle(self):
        packet, udp = self.request
        reply = dns.message.make_response(dns.message.from_wire(packet), recursion_available=True)
        (question,) = reply.question
        name = question.name.to_text(omit_final_dot=True)
        self.server.asked.append(name)
        if texts := self.server.records.get((name, question.rdtype.name)):
            reply.answer.append(
                dns.rrset.from_text(question.name, 0, "IN", question.rdtype, *texts)
            )
        elif name not in self.server.names:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            address = self.server.names[name]
            reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", address))
        udp.sendto(reply.to_wire(), self.client_address)


class NameServer(socketserver.UDPServer):
    """`names` maps a name to its IPv4 address, and `asked` has each name that was looked up.

    `records` maps a name and another type to the texts of its records.
    """

    def __init__(self, address, names):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, 53), _Answer)
        self.names, self.records, self.asked = dict(names), {}, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class PublicApi(MockApi):
    """A `MockApi` on one port of every address. Use it only inside `sandbox_with_dns`."""

    def __init__(self, port, *arguments):
        self.server_port = port
        super().__init__(*arguments)

    def server_bind(self):
        self.socket.close()
        self.socket = socket.create_server(
            ("::", self.server_port), family=socket.AF_INET6, dualstack_ipv6=True
        )


def add_address(address):
    options = ["nodad"] if ":" in address else []
    subprocess.run(["ip", "address", "add", address, "dev", "lo", *options], check=True)


@contextlib.contextmanager
def sandbox_with_dns(names, *flags, at="10.53.0.1", mounts=None, **options):
    """A `confined_sandbox` with a `name_server`. Call it inside `loopback_only`."""
    add_address(at)
    files = {
        "resolv.conf": f"nameserver {at}\nsearch corp.test\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }
    with tempfile.TemporaryDirectory() as folder, NameServer(at, names) as name_server:
        for name, text in files.items():
            Path(folder, name).write_text(text)
            Path(folder, name).chmod(0o644)
        mounts = {f"/etc/{name}": Path(folder, name) for name in files} | (mounts or {})
        with confined_sandbox(*flags, mounts=mounts, names=["localhost"], **options) as confined:
            confined.name_server = name_server
            yield confined
