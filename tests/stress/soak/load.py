"""The kinds of work in a soak. Each method does one piece of it, and checks what came back."""

import http.client
import itertools
import os
import secrets
import signal
import sys
from collections import Counter
from contextlib import closing, suppress

from tests.support.daemon import ALL_TOOLS, SERVERS, deny
from tests.support.harness import (
    LEGACY,
    MODERN,
    BridgeHarness,
    HttpHarness,
    refusal_of,
    text_of,
)

FENCED, UNAVAILABLE = "mcp_revision_fenced", "mcp_unavailable"

# What may befall a call to each server. A leak in one that nothing disturbs has nowhere to hide.
EXCUSES = {
    "steady": (),
    "changed": (FENCED,),
    "killed": (UNAVAILABLE,),
    "isolated": (FENCED,),
    "remote": (FENCED,),
}
BURST = 16


class Load:
    def __init__(self, daemon, remote):
        self.daemon = daemon
        scripted = {"command": sys.executable, "args": ["-S", str(SERVERS / "scripted.py")]}
        self.servers = {
            name: daemon.add(name, **(remote if name == "remote" else scripted)) for name in EXCUSES
        }
        daemon.put_settings(self.servers["isolated"], isolation="session")
        self.done = Counter()
        manners = itertools.product((BridgeHarness, HttpHarness), (LEGACY, MODERN), EXCUSES)
        self._manners = itertools.cycle(manners)
        self._changed = itertools.cycle(("changed", "remote", "changed", "isolated"))
        # Few go to the killed server, for which `initialize` often has to wait.
        self._abandoned = itertools.cycle(["steady", "steady", "changed"] * 33 + ["killed"])

    def converse(self, bursts=4):
        """One session: bursts of calls, a denied one or not, and one that is given up."""
        kind, version, name = next(self._manners)
        with closing(kind(self.daemon, name, version, follow=True)) as harness:
            if version == LEGACY and not self._initialize(harness, name):
                return
            for _ in range(bursts):
                self.burst(harness, name)
            harness.call("danger")
            if name != "remote":
                harness.cancel(harness.send_call("hang"))
            if (kind, version) == (HttpHarness, LEGACY):
                _end_session(harness)

    def burst(self, harness, name):
        texts = [secrets.token_hex(64) for _ in range(BURST)]
        sent = [harness.send_call("echo", {"text": text}) for text in texts]
        for request_id, text in zip(sent, texts, strict=True):
            if self._succeeded(response := harness.response(request_id), name):
                assert text_of(response) == text
                self.done["calls"] += 1

    def put(self):
        name = next(self._changed)
        changes = {"toolPolicy": deny("danger") if self.done["PUTs"] % 3 else ALL_TOOLS}
        if name != "remote":
            changes["material"] = {"env": {"TOKEN": secrets.token_hex(32)}}
        self.daemon.put(self.servers[name], **changes)
        self.done["PUTs"] += 1

    def kill(self):
        server = self.servers["killed"]
        if pid := self.daemon.status(server).get("pid"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self.done["kills"] += 1
        # An operator's restart ends the pause that follows a run of crashes.
        if self.done["kills"] % 3 == 0:
            assert self.daemon.api.post(f"mcp-servers/{server['id']}/restart").is_success

    def abandon(self):
        """An HTTP session that is never ended. One in ten is left with a call in flight."""
        name = next(self._abandoned)
        with closing(HttpHarness(self.daemon, name, LEGACY)) as harness:
            if not self._initialize(harness, name):
                return
            if self.done["abandoned sessions"] % 10 == 0:
                harness.send_call("hang")
        self.done["abandoned sessions"] += 1

    def _initialize(self, harness, name):
        hello = {"protocolVersion": LEGACY, "capabilities": {}}
        return self._succeeded(harness.request("initialize", hello), name)

    def _succeeded(self, response, name):
        if "error" in response:
            assert refusal_of(response) in EXCUSES[name], (name, response)
            self.done["interrupted requests"] += 1
        return "result" in response


def _end_session(harness):
    """Under `isolation: session`, an abandoned session would rightly keep its process."""
    with closing(http.client.HTTPConnection(harness.address)) as connection:
        connection.request("DELETE", harness.path, headers=harness.headers)
        assert connection.getresponse().status == 200
