"""Each feature, as it is used through each interface that has it."""

from datetime import timedelta
from typing import NamedTuple

from benchmarks.workload import FOLLOWER, MAIN, OLD_FILE, OLD_FOLDER
from paddock_protocol.shapes import now


class Feature(NamedTuple):
    """Every answer must contain `shows`. A field is None if its interface lacks the feature.

    `cli` is a command line. `tui` are the keys that lead from the first screen to the feature.
    `api` is a method of the Python client with its arguments, which also gives the request that is
    sent to the control API. `mcp` is a server, a method and its parameters, for the bridge and for
    HTTP. `tool` is a tool set, a tool and its arguments. A command that `only_reads` has a target.
    """

    title: str
    shows: str
    cli: str | None = None
    tui: str | None = None
    api: tuple | None = None
    mcp: tuple | None = None
    tool: tuple | None = None
    only_reads: bool = True
    exit_statuses: tuple = (0,)
    opens_browser: bool = False


def _search(title, shows, **filters):
    flags = " ".join(f"--{name} {value}" for name, value in filters.items())
    # The tool set has no filter for the project.
    tool = None if "project" in filters else ("observability", "events", filters)
    api = "get_events", filters | {"limit": 100}
    return Feature(title, shows, f"events -n 100 {flags}", api=api, tool=tool, only_reads=False)


def _call(title, server):
    arguments = {"text": "called"}
    return Feature(
        title,
        "called",
        f"call {server} echo text=called",
        mcp=(server, "tools/call", {"name": "echo", "arguments": arguments}),
        tool=("runtime", "call_tool", {"server": server, "tool": "echo", "arguments": arguments}),
        only_reads=False,
    )


def features():
    main, by_id = {"server": MAIN}, {"server_id": MAIN}
    patch = {"toolPolicy": {"mode": "deny", "tools": ["forbidden"]}}
    return [
        Feature("Help", "status", "--help"),
        Feature(
            "List the servers",
            MAIN,
            "list",
            api=("list_servers", {}),
            tool=("management", "list_servers", {}),
        ),
        Feature(
            "Status",
            MAIN,
            "status",
            "",
            ("get_status", {}),
            tool=("observability", "resources", {}),
        ),
        Feature(
            "Show a server",
            MAIN,
            f"show {MAIN}",
            api=("get_config", by_id),
            tool=("management", "get_server", main),
        ),
        Feature(
            "List its tools",
            "Answers according to text",
            f"tools {MAIN}",
            "\r",
            ("list_tools", by_id),
            (MAIN, "tools/list", {}),
        ),
        Feature("Search all tools", "merge_", tool=("runtime", "search_tools", {"query": "merge"})),
        _call("Call a tool", MAIN),
        _call("Call a server that follows the project", FOLLOWER),
        Feature("Rules", "send_*", f"rules {MAIN}", "\r2", ("get_rules", by_id)),
        Feature(
            "Try a call on the rules",
            "ask",
            f"rules {MAIN} test letters",
            api=("try_rules", by_id | {"tool": "letters"}),
        ),
        Feature("Held calls", "letters", "approvals", "2", ("list_approvals", {})),
        Feature("Calls in flight", "letters", "calls", "3", ("list_calls", {})),
        Feature("Marks", "echo", "marks", "5", ("list_marks", {})),
        Feature("Pins", "", f"pins {MAIN}", api=("get_pins", by_id)),
        Feature("Limits", "api.example", f"confine {MAIN}", "\r4", ("get_confinement", by_id)),
        Feature(
            "A server's log",
            "",
            f"logs {MAIN}",
            api=("get_logs", by_id),
            tool=("observability", "logs", main),
        ),
        Feature(
            "Export",
            MAIN,
            "export",
            api=("export_config", {}),
            tool=("management", "export_config", {}),
        ),
        Feature("Tokens", "dashboard", "tokens", api=("list_tokens", {})),
        Feature("Baseline", "", "baseline", api=("get_baseline", {})),
        Feature("Metrics", MAIN, api=("get_metrics", {}), tool=("observability", "metrics", {})),
        Feature(
            "The newest events",
            MAIN,
            "events -n 100",
            "4",
            ("get_events", {"limit": 100}),
            tool=("observability", "events", {}),
        ),
        _search(
            "Search the trail by time",
            MAIN,
            since=f"{now() - timedelta(minutes=30):%FT%TZ}",
        ),
        _search("Search it by project", "tool.", project=OLD_FOLDER),
        _search("Search it for a text", OLD_FILE, mentions=OLD_FILE),
        _search(
            "Search it by three filters",
            "",
            type="tool.denied",
            tool="merge_[p]*",
            server="server-1",
        ),
        Feature(
            "Check a server",
            "connected",
            f"check {MAIN}",
            api=("check_server", by_id),
            tool=("management", "check_server", main),
            only_reads=False,
        ),
        Feature(
            "Preview a change",
            MAIN,
            f"deny {MAIN} forbidden --dry-run",
            api=("preview_patch", by_id | {"patch": patch}),
            only_reads=False,
        ),
        Feature("Hold a Run around `true`", "", "run -- true", only_reads=False),
        Feature("Plan `paddock secure`", "server-7", "secure --dry-run"),
        # It exits with 1 if the machine lets the agent reach a key, as it does with one user.
        Feature("Doctor", "server-7", "doctor", exit_statuses=(0, 1)),
    ]
