"""Against no gateway."""

import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks import install, report, usage
from benchmarks.clients import BadAnswer
from benchmarks.comparison import prepared
from benchmarks.subjects import Subject
from tests.support.daemon import BIN, Daemon, definition, deny
from tests.support.node import CACHE, node_bin
from tests.support.users import open_sandbox

# Those that Paddock declares to a server, since one of the servers lists tools by them.
CAPABILITIES = {"roots": {}, "sampling": {}, "elicitation": {"form": {}, "url": {}}}
THOUGHT = {"thought": "-", "nextThoughtNeeded": False, "thoughtNumber": 1, "totalThoughts": 1}
# A call for each server, in the order in which they come into use.
CALLS = {
    "filesystem": ("list_allowed_directories", {}),
    "everything": ("echo", {"message": "-"}),
    "memory": ("read_graph", {}),
    "sequential-thinking": ("sequentialthinking", THOUGHT),
    "git": ("git_status", {"repo_path": "."}),
    "time": ("get_current_time", {"timezone": "UTC"}),
}
TITLES = {
    "launchers": "No gateway, by `npx -y` and `uvx`",
    "direct": "No gateway, run directly",
    "warm": "Paddock, listings remembered",
    "image": "Paddock, in a new sandbox from a prepared image",
    "cold": "Paddock, nothing remembered",
}
KEYED_SERVERS = 10


class Boot(NamedTuple):
    lists_ms: float
    one_mib: float
    six_mib: float


class Servers(Subject):
    """The six, with their launchers' caches and a prepared image."""

    def __init__(self, home):
        super().__init__(home)
        subprocess.run(["git", "init", "--quiet", home], check=True)
        self.by_launcher = {
            name: ["npx", "-y", f"@modelcontextprotocol/server-{name}"]
            if name in install.NPM_SERVERS
            else ["uvx", f"mcp-server-{name}"]
            for name in CALLS
        }
        self.by_launcher["filesystem"].append(str(home))
        path = f"{node_bin()}:{install.from_pypi('uv').parent}:{os.defpath}"
        self.env = os.environ | {"PATH": path, "HOME": str(CACHE / "launchers-home")}
        self.mirror = home / "image/servers.json"
        flags = ["--mirror", self.mirror, "--workdir", home, "--min-release-age", 0]
        self.daemon = Daemon(home, *flags, env=self.env)
        self.bridges = {name: self.daemon.bridge_command(name) for name in CALLS}
        entries = [
            definition(name, command=command, args=args, toolPolicy=deny("forbidden"))
            for name, (command, *args) in self.by_launcher.items()
        ]
        document = json.dumps({"version": 1, "servers": entries})
        command = [BIN / "paddock", "prepare", "-", *self.daemon.command[2:]]
        subprocess.run(command, input=document, text=True, env=self.env, stdout=2, check=True)

    def without_gateway(self, commands):
        with Subject(self.home) as harness:
            return _boot(harness, commands, self.env)

    def through_paddock(self, way):
        if way == "image":
            shutil.rmtree(self.daemon.state_dir)
        elif way == "cold":
            shutil.rmtree(f"{self.mirror}.remembered")
        with self.daemon as daemon, Subject(self.home) as harness:
            # A daemon in service has had a control request, and has loaded what that needs.
            if way != "image":
                daemon.status()
            harness.processes.append(daemon.process)
            return _boot(harness, self.bridges, self.env)

    def launchers_start_ms(self, name):
        """From the launch of this server alone to the answer to a call."""
        with Subject(self.home) as harness:
            began = time.perf_counter()
            _call(harness.over_stdio(self.by_launcher[name], self.env).initialize(), name)
            return 1000 * (time.perf_counter() - began)


def measure(options):
    boots = {way: [] for way in TITLES}
    starts = {name: [] for name in CALLS}
    with prepared(Servers) as servers:
        direct = install.published_servers(servers.home)
        # Starts that are not counted fill the caches, and say which tools to expect.
        for name in CALLS:
            servers.launchers_start_ms(name)
        _, expected, _ = servers.without_gateway(servers.by_launcher)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}: six servers", file=sys.stderr)
            boots["launchers"].append(servers.without_gateway(servers.by_launcher)[0])
            boots["direct"].append(servers.without_gateway(direct)[0])
            for way in "warm", "image", "cold":
                boot, tools, calls_ms = servers.through_paddock(way)
                if tools != expected:
                    raise BadAnswer(f"{way}: the tools differ from those without a gateway")
                boots[way].append(boot)
                for name in CALLS if way == "warm" else ():
                    starts[name].append((servers.launchers_start_ms(name), calls_ms[name]))
    medians = {way: Boot(*_medians(each)) for way, each in boots.items()}
    base = medians["launchers"]
    ratios = {way: Boot(*map(float.__truediv__, boot, base)) for way, boot in medians.items()}
    head = ["Six servers", "To all lists, ms", "MiB, one in use", "MiB, six in use"]
    yield report.table(
        head, [[TITLES[way], *map(_with_ratio, boot, base)] for way, boot in medians.items()]
    )
    first = {name: _medians(each) for name, each in starts.items()}
    first["All six"] = launched, called = [sum(each) for each in zip(*first.values(), strict=True)]
    head = ["To the first call's answer, ms", "By its launcher", "Started by Paddock"]
    yield report.table(
        head, [[name, f"{a:,.0f}", _with_ratio(b, a)] for name, (a, b) in first.items()]
    )
    one, ten = _disk_mib()
    yield f"One keyed server takes {one:.1f} MiB of disk, and ten of its package {ten:.1f} MiB."
    yield report.Target("A harness's start", ratios["warm"].lists_ms, 0.05)
    yield report.Target("A harness's start in a new sandbox", ratios["image"].lists_ms, 0.05)
    yield report.Target("Memory with one of six servers in use", ratios["warm"].one_mib, 0.25)
    yield report.Target("Memory with all six in use", ratios["warm"].six_mib, 0.6)
    yield report.Target("First calls that start their servers", called / launched, 0.55)
    yield report.Target("Disk for ten keyed servers, against one", ten / one, 1.1)


def _medians(samples):
    return [statistics.median(each) for each in zip(*samples, strict=True)]


def _with_ratio(figure, base):
    return f"{figure:,.0f} ({figure / base:.2f})"


def _boot(harness, commands, env):
    """Start all servers at once and list them as Claude Code does, and then call each in turn.

    Returns the figures, each server's tools, and how long each first call took.
    """

    def list_all(client):
        offered = client.initialize(CAPABILITIES).offered
        for kind in filter(offered.__contains__, ("prompts", "resources")):
            client.request(f"{kind}/list", {})
        return {tool["name"] for tool in client.request("tools/list", {})["tools"]}

    began = time.perf_counter()
    clients = {name: harness.over_stdio(commands[name], env) for name in CALLS}
    with ThreadPoolExecutor(len(clients)) as threads:
        tools = dict(zip(clients, threads.map(list_all, clients.values()), strict=True))
    lists_ms = 1000 * (time.perf_counter() - began)
    calls_ms, mib = {}, []
    for name, client in clients.items():
        began = time.perf_counter()
        _call(client, name)
        calls_ms[name] = 1000 * (time.perf_counter() - began)
        mib.append(usage.memory_mib(*harness.processes))
    return Boot(lists_ms, mib[0], mib[-1]), tools, calls_ms


def _call(client, name):
    tool, arguments = CALLS[name]
    result = client.request("tools/call", {"name": tool, "arguments": arguments})
    if result.get("isError") or not result["content"]:
        raise BadAnswer(f"{tool}: {result!s:.300}")


def _disk_mib():
    """What the store and the HOMEs take with one server that has a key and a uid, and with ten."""
    sizes = []
    with ExitStack() as stack:
        sandbox = stack.enter_context(open_sandbox())
        store = sandbox.root / "daemon/packages"
        daemon = sandbox.daemon("--connect-timeout", 300, "--server-packages", store)
        stack.enter_context(daemon)
        for number in range(KEYED_SERVERS):
            material = {"env": {"API_TOKEN": secrets.token_urlsafe(30)}}
            args = ["-y", "@modelcontextprotocol/server-everything"]
            server = daemon.add(f"keyed{number}", command="npx", args=args, material=material)
            if (check := daemon.check(server))["status"] != "connected":
                raise BadAnswer(f"{server['name']}: {check}")
            total = subprocess.check_output(["du", "-skc", sandbox.homes, store])
            sizes.append(int(total.split()[-2]) / 1024)
    return sizes[0], sizes[-1]
