"""What a confined start hides from the process, and what it loads while calls go on."""

import json
import subprocess
import sys

import pytest

from paddock_protocol.confinement import Confinement, NetworkLimits
from paddock_protocol.servers import Material, ServerSpec
from paddock_supervisor.egress.confined_network import ConfinedNetwork
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer

FIRST_USE = """
import json, sys, threading, trio
from types import SimpleNamespace
from paddock_protocol.confinement import Confinement, Destination
from paddock_supervisor.state.records import ServerRecord

on_loop = {}
def note(event, arguments):
    if event == "import":
        on_loop.setdefault(arguments[0], threading.current_thread() is threading.main_thread())
sys.addaudithook(note)

async def main():
    from paddock_supervisor.egress import confined_network

    confined_network.replace = lambda record, **_: record
    limits = Confinement(broker={"KEY": ["api.example.test"]})
    record = SimpleNamespace(
        id="S1", revision=1, confinement=limits, variables=dict,
        spec=SimpleNamespace(name="demo", args=[]), material=SimpleNamespace(env={"KEY": "value"}),
    )
    stored = SimpleNamespace(record=record)
    network = confined_network.ConfinedNetwork(record, stored, None, lambda _: None, set())
    async with network.open({}, 1):
        from paddock_supervisor.egress import dialing, hosts

        dialing.getaddrinfo = lambda *_, **__: []
        route = hosts.HostRoute(Destination("api.example.test", 443))
        try:
            await dialing.Dialer(None).dial(route, "tls")
        except dialing.Unreachable:
            print(json.dumps(on_loop))

trio.run(main)
"""


def imported_on_the_loop(**env):
    done = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_httpx_is_not_imported_where_the_sandbox_has_no_proxy():
    assert "httpx" not in imported_on_the_loop()


def test_the_large_modules_are_not_imported_on_the_event_loop():
    on_loop = imported_on_the_loop(HTTPS_PROXY="http://proxy.example.test")
    large = ("cryptography", "httptools", "httpx", "paddock_supervisor.egress.proxy")
    assert [name for name in large if on_loop[name]] == []
    assert "dns" not in on_loop


def record_with(limits, env=None, args=None, revision=1):
    spec = ServerSpec(
        name="demo",
        transport="stdio",
        enabled=True,
        authentication="none",
        tool_policy=None,
        args=args,
    )
    return ServerRecord(
        id="S1", revision=revision, spec=spec, material=Material(env=env), confinement=limits
    )


def started_with(brokered, env, args=None):
    """The variables and the arguments that the process gets."""
    limits = Confinement(broker={name: ["api.example.test"] for name in brokered})
    record = record_with(limits, brokered | env, args)
    record = ConfinedNetwork(record, None, None, None, set()).record
    return record.material.env, record.spec.args


def test_a_process_of_an_earlier_revision_does_not_get_a_dropped_host_back():
    def listing(*hosts, revision=1):
        return record_with(Confinement(network=NetworkLimits(list(hosts))), revision=revision)

    stored = StoredServer(listing("dropped.test"), None)
    network = ConfinedNetwork(stored.record, stored, None, None, set())
    for stored.record in (listing(), listing("later.test", revision=2)):
        network.update_hosts()
        assert not any(map(network._allowed.ports_of, ("dropped.test", "later.test")))


def test_a_brokered_value_that_holds_another_is_hidden_whole():
    brokered = {"KEY_ID": "key-12345", "LOGIN": "key-12345:the-password"}
    given, _ = started_with(brokered, {"URL": f"https://{brokered['LOGIN']}@api.example.test"})
    assert given["URL"] == f"https://{given['LOGIN']}@api.example.test"


@pytest.mark.parametrize("word", ["postgres", "admin"])
def test_a_brokered_word_is_hidden_only_in_the_place_of_a_credential(word):
    env = {
        "PGUSER": "{word}",
        "DATA": "/var/lib/{word}/data",
        "URL": "{word}://{word}:{secret}@{word}/{word}?password={secret}",
        "ADMIN_PASSWORD": "{secret}",
        "HEADER": "Bearer {secret}",
    }
    args = ["{word}-mcp", "--user", "{word}", "--password", "{secret}", "--token={secret}"]

    def filled(secret):
        texts = [each.format(word=word, secret=secret) for each in (*env.values(), *args)]
        return dict(zip(env, texts, strict=False)), texts[len(env) :]

    given, arguments = started_with({"PGPASSWORD": word}, *filled(word))
    stand_in = given.pop("PGPASSWORD")
    assert stand_in != word
    assert (given, arguments) == filled(stand_in)
