"""The ways to use Paddock. Each turns a `Feature` into a function that uses it once."""

import functools
import shlex
import subprocess
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import httpx
import pexpect

from benchmarks.clients import PATIENCE_SECONDS, BadAnswer, HttpClient, LineClient
from benchmarks.workload import FOLLOWER, MAIN
from paddock_agent.client import Client
from paddock_agent.client.address import ControlIdentity
from tests.support.daemon import BIN
from tests.support.terminal import environment
from tests.support.toolsets import toolset_command

_DRAWING_SECONDS = 0.1
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


class Interfaces(ExitStack):
    """Each public method takes a feature, uses it once, and returns the seconds that it took."""

    def __init__(self, daemon):
        super().__init__()
        self._daemon = daemon
        self.client = self.enter_context(Client(daemon.runtime_dir))
        self._browser = self.enter_context(httpx.Client(follow_redirects=True, trust_env=False))
        self._project = daemon.home / "project"
        self._project.mkdir(exist_ok=True)
        self._over_stdio = functools.cache(self._start_stdio)
        self._over_http = functools.cache(self._start_http)
        self._tui = functools.cache(lambda: self.enter_context(closing(Tui(daemon))))

    def cli(self, feature):
        command = [BIN / "paddock", *shlex.split(feature.cli)]
        options = {"env": environment(self._daemon), "cwd": self._project, "text": True}

        def run():
            with subprocess.Popen(
                command, stderr=subprocess.STDOUT, **_PIPES, **options
            ) as process:
                if feature.opens_browser:
                    url = next(line for line in process.stdout if line.startswith("http"))
                    self._browser.get(url.strip()).raise_for_status()
                printed, _ = process.communicate()
            if process.returncode not in feature.exit_statuses:
                raise BadAnswer(f"{feature.title}: {printed[-300:]}")
            return printed

        return _timed(feature, run)

    def tui(self, feature):
        if feature.tui:
            return self._tui().time_last_key(feature.tui, feature.shows)
        began = time.perf_counter()
        with closing(Tui(self._daemon)):
            return time.perf_counter() - began

    def python(self, feature):
        method, arguments = feature.api
        return _timed(feature, functools.partial(getattr(self.client, method), **arguments))

    def control_api(self, feature):
        method, arguments = feature.api
        call = getattr(_Describing(self._daemon.runtime_dir), method)(**arguments)
        request = call.request(ControlIdentity("local", self._daemon.token("control")), keyed=False)
        send = functools.partial(
            self._daemon.api.request, content=request.body, headers=request.headers
        )
        url = f"http://paddock{request.target}"
        return _timed(feature, lambda: send(request.method, url).raise_for_status().text)

    def bridge(self, feature):
        server, *request = feature.mcp
        client = self._over_stdio(*self._daemon.bridge_command(server))
        return _timed(feature, client.request, *request)

    def http(self, feature):
        server, *request = feature.mcp
        return _timed(feature, self._over_http(server).request, *request)

    def tool_set(self, feature):
        name, tool, arguments = feature.tool
        client = self._over_stdio(*toolset_command(self._daemon.runtime_dir, name))

        def call():
            result = client.request("tools/call", {"name": tool, "arguments": arguments})
            if result.get("isError"):
                raise BadAnswer(f"{tool}: {result!s:.300}")
            return result

        return _timed(feature, call)

    def _start_stdio(self, *command):
        process = self.enter_context(subprocess.Popen(command, cwd=self._project, **_PIPES))
        self.callback(process.terminate)
        return LineClient(process.stdout, process.stdin).initialize()

    def _start_http(self, server):
        port = urlsplit(self._daemon.endpoints["mcpUrl"]).port
        query = f"?cwd={self._project}" if server == FOLLOWER else ""
        client = HttpClient(port, f"/mcp/{server}{query}", self._daemon.token("harness"))
        return self.enter_context(closing(client)).initialize()


class _Describing(Client):
    """Its methods return their requests and send nothing."""

    def _send(self, call):
        return call


class Tui(pexpect.spawn):
    """`paddock tui` on a pseudo-terminal, once it shows the servers."""

    def __init__(self, daemon):
        options = {"dimensions": (40, 120), "encoding": "utf-8", "timeout": PATIENCE_SECONDS}
        super().__init__(str(BIN / "paddock"), ["tui"], env=environment(daemon), **options)
        self.delaybeforesend, self.maxread = None, 65536
        self.expect_exact(MAIN)

    def time_last_key(self, keys, shows):
        """The time from the last key until the text is drawn. Then it goes to the first screen."""
        self.wait_for(_DRAWING_SECONDS)
        self.press(*keys[:-1])
        began = time.perf_counter()
        self.send(keys[-1])
        self.expect_exact(shows)
        seconds = time.perf_counter() - began
        self.press("\x1b" if keys[0] == "\r" else "1")
        return seconds

    def press(self, *keys):
        for key in keys:
            self.send(key)
            self.expect_exact("Paddock" if key in "\r\x1b" else "\x1b")
            self.wait_for(_DRAWING_SECONDS)

    def wait_for(self, seconds):
        """Reads what is drawn meanwhile, and forgets it."""
        self.expect(pexpect.TIMEOUT, timeout=seconds)
        self.expect("(?s).*")


def _timed(feature, function, *arguments):
    began = time.perf_counter()
    answer = function(*arguments)
    seconds = time.perf_counter() - began
    if feature.shows not in str(answer):
        raise BadAnswer(f"{feature.title}: {feature.shows!r} is not in {answer!s:.300}")
    return seconds
