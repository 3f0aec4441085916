"""What `paddock secure` proposes for a server, and what it leaves open."""

import random

import msgspec
import pytest

from paddock_agent.cli.support.tightening import combined_patch
from paddock_agent.frontend.security_plan import Gap, Measure, SecurityPlan
from paddock_protocol.config import ServerConfig
from paddock_protocol.confinement import Confinement, NetworkLimits, validate_confinement
from paddock_protocol.packages import NotLocked
from paddock_protocol.presets import presets
from paddock_protocol.shapes import now
from paddock_protocol.status import Lock, ServerStatus, Setup, Status
from tests.support.daemon import definition

GITHUB = "npx -y @modelcontextprotocol/server-github"
GITLAB = "npx -y @modelcontextprotocol/server-gitlab"
POSTGRES = "npx -y @modelcontextprotocol/server-postgres"
TOKEN = "GITHUB_PERSONAL_ACCESS_TOKEN"
DNS = {"db.corp": ["10.0.0.5", "fd00::5"], "a.example": ["192.31.196.80"]}


def plan(line, env=None, secrets=(), limits=None, not_locked=None, cannot_enforce=None, **facts):
    command, *args = line.split()
    settings, workdir = facts.pop("settings", {}), facts.pop("workdir", "/workspace")
    apart = facts.pop("apart", None)
    document = definition("it", command=command, args=args, id="1", revision=1, etag="", rules=[])
    document |= {
        "settings": {"env": env or {}, **settings},
        "confinement": limits or {},
        "materialNames": {"env": list(secrets)},
    }
    counts = dict.fromkeys(("revision", "restarts", "sessions", "calls_in_flight"), 1)
    status = ServerStatus(
        id="1", name="it", transport="stdio", state="idle", not_locked=not_locked, **counts, **facts
    )
    daemon = Status(
        **dict.fromkeys(("environment_id", "version", "mirror"), ""),
        **dict.fromkeys(("pid", "memory_bytes", "cpu_seconds"), 1),
        **dict.fromkeys(("mirror_stale", "seeded_from_mirror"), False),
        started_at=now(),
        lock=Lock("free", []),
        servers=[status],
        setup=Setup(
            uid=1, state_dir="", state_in_root_filesystem=False, workdir=workdir, search_path=""
        ),
        cannot_enforce=cannot_enforce,
        servers_apart=apart,
    )
    config = msgspec.convert(document, ServerConfig)
    return list(SecurityPlan(config, status, daemon, lambda host: DNS.get(host, [])).steps())


def new_limits(steps):
    patch = combined_patch([step for step in steps if isinstance(step, Measure)])
    return patch.get("confinement", {})


def left_open(steps):
    return [step.part for step in steps if isinstance(step, Gap)]


@pytest.mark.parametrize(
    ("line", "env", "hosts"),
    [
        (GITHUB, {}, ["api.github.com"]),
        (GITHUB, {"HTTPS_PROXY": "http://proxy:3128"}, ["api.github.com", "proxy:3128"]),
        ("uvx mcp_server_git", {}, []),
        ("uvx --from mcp-server-time mcp-server-time", {}, []),
        (f"{POSTGRES} postgresql://localhost/mydb", {}, ["localhost:5432"]),
        (f"{POSTGRES} postgres://a:${{secret:P}}@DB.example.com:6/b", {}, ["db.example.com:6"]),
        (
            f"{POSTGRES} postgres://db.corp/b",
            {},
            ["db.corp:5432", "10.0.0.5:5432", "[fd00::5]:5432"],
        ),
        ("npx other --url=http://[::1]:8080/api", {}, ["[::1]:8080"]),
        ("other", {"API": "https://a.example/v1?x=1", "DB": "sqlite:///b"}, ["a.example"]),
        ("other", {"JIRA_URL": "https://a.example", "REDIRECT_URI": "http://b"}, ["a.example"]),
    ],
)
def test_hosts_come_from_the_preset_and_from_urls(line, env, hosts):
    assert new_limits(plan(line, env))["network"] == {"allow": hosts}


@pytest.mark.parametrize(
    ("line", "env", "secrets"),
    [
        ("npx other", {}, []),
        ("npx other", {"HTTPS_PROXY": "http://proxy:3128"}, []),
        ("npx other https://a.example", {"DB_HOST": "db"}, []),
        ("npx other https://a.example", {}, ["DATABASE_URL"]),
        ("npx other https://${secret:TENANT}.example/", {}, ["TENANT"]),
        ("npx other mongodb+srv://cluster.example/db", {}, []),
        ("npx other mongodb://a.example:1,b.example:2/db", {}, []),
        ("npx other", {"QDRANT_URL": "https://a.example"}, ["OPENAI_API_KEY"]),
        ("npx other postgres://db.corp/b", {}, ["VOYAGE_API_KEY"]),
        ("npx mcp-remote https://a.example/mcp", {}, []),
        ("bunx other https://a.example", {}, []),
        ("uv --directory /srv/other run other https://a.example", {}, []),
        ("npx other s3://bucket/key", {}, []),
        ("npx other https://a.example:99999", {}, []),
        (f"{POSTGRES} postgresql:///mydb", {}, []),
        (GITLAB, {}, ["GITLAB_API_URL"]),
        ("uvx mcp-server-fetch --allow-private-ips", {}, []),
        ("uvx --from mcp-server-git python", {}, []),
    ],
)
def test_the_network_stays_open_where_a_host_cannot_be_known(line, env, secrets):
    steps = plan(line, env, secrets)
    assert "network" in left_open(steps)
    assert new_limits(steps).keys() <= {"files"}


@pytest.mark.parametrize(
    ("env", "hosts"),
    [
        ({}, ["gitlab.com"]),
        ({"GITLAB_API_URL": "https://git.example/api/v4"}, ["git.example"]),
        ({"GITLAB_API_URL": "https://db.corp/api/v4"}, ["db.corp"]),
        ({"GITLAB_API_URL": "http://localhost:8929/api/v4"}, ["localhost:8929"]),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "https://traces.example"}, ["gitlab.com"]),
        ({"GITLAB_API_URL": "http://git.example/api/v4"}, None),
        ({"GITLAB_URL": "https://git.example"}, None),
    ],
)
def test_a_key_is_brokered_for_its_api_alone_and_only_where_that_is_sure_to_work(env, hosts):
    key = "GITLAB_PERSONAL_ACCESS_TOKEN"
    steps = plan(GITLAB, env, [key])
    assert new_limits(steps).get("broker") == (hosts and {key: hosts})
    assert left_open(steps) == ([] if hosts else ["broker"])


def test_a_key_that_no_preset_knows_or_that_signs_is_left_and_named():
    names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "OTHER_TOKEN"]
    steps = plan("uvx awslabs.aws-api-mcp-server@latest", secrets=names)
    signing, other = (step for step in steps if step.part == "broker")
    assert "AWS_SECRET_ACCESS_KEY" in signing.cause and signing.mend is None
    assert other.mend.endswith("--host HOST --broker OTHER_TOKEN=HOST")


@pytest.mark.parametrize(
    ("line", "facts", "options"),
    [
        ("other", {}, "--host HOST "),
        ("other https://a.example", {}, "--host a.example --host HOST "),
        ("bunx other", {}, "--host REGISTRY --host HOST "),
        ("other", {"limits": {"broker": {"B": ["b.example"]}}}, "--host b.example --host HOST "),
        ("other", {"limits": {"network": {"allow": []}}}, ""),
        ("other", {"confinement": Confinement(network=NetworkLimits(["*"]))}, ""),
        ("other", {"cannot_enforce": {"network": "no"}, "run_as": "private", "apart": True}, ""),
        ("other", {"cannot_enforce": {"network": "no"}, "run_as": "private"}, None),
    ],
)
def test_the_advice_to_broker_a_key_includes_the_network_limit_it_needs(line, facts, options):
    (gap,) = (step for step in plan(line, secrets=["API_KEY"], **facts) if step.part == "broker")
    command = None if options is None else f"paddock confine it {options}--broker API_KEY=HOST"
    assert gap.mend == command


@pytest.mark.parametrize("name", ["DATABASE_URL", "MONGODB_URI", "MDB_MCP_CONNECTION_STRING"])
def test_nobody_is_told_to_broker_a_database_url(name):
    (gap,) = (step for step in plan("other", secrets=[name]) if step.part == "broker")
    assert gap.mend is None


def test_a_server_whose_hosts_are_unknown_may_need_none():
    (gap,) = (step for step in plan("npx other") if isinstance(step, Gap))
    assert gap.mend == "paddock confine it --host HOST  # or --no-network"


def test_a_key_is_brokered_only_under_a_network_limit():
    steps = plan(GITHUB, secrets=[TOKEN], cannot_enforce={"network": "no namespaces"})
    assert left_open(steps) == ["network", "broker"]


def test_a_limit_that_is_there_is_never_widened():
    steps = plan(GITHUB, secrets=[TOKEN], limits={"files": {}, "network": {"allow": []}})
    assert new_limits(steps) == {}
    assert left_open(steps) == ["broker"]


def test_what_the_baseline_limits_is_not_called_open_and_can_still_be_tightened():
    baseline = Confinement(network=NetworkLimits(["*"]))
    assert left_open(plan("npx other", confinement=baseline)) == []
    assert new_limits(plan(GITHUB, confinement=baseline))["network"]["allow"] == ["api.github.com"]


def test_a_new_network_limit_keeps_the_hosts_of_a_key_that_is_brokered():
    steps = plan(GITHUB, secrets=[TOKEN], limits={"files": {}, "broker": {TOKEN: ["ghe.example"]}})
    assert new_limits(steps) == {"network": {"allow": ["api.github.com", "ghe.example"]}}


@pytest.mark.parametrize(
    ("line", "options", "parts"),
    [
        ("docker run -i image https://a.example", {}, ["files", "network"]),
        (GITHUB, {"not_locked": NotLocked("other", "why")}, ["lock", "files", "network"]),
        (GITHUB, {"cannot_enforce": {"files": "no Landlock"}}, ["files"]),
        (GITHUB, {"cannot_enforce": {"network": "no namespaces"}}, ["network"]),
        ("npx -y @modelcontextprotocol/server-filesystem ~", {}, ["files"]),
        (
            "npx -y @modelcontextprotocol/server-memory",
            {"secrets": ["MEMORY_FILE_PATH"]},
            ["files"],
        ),
    ],
)
def test_a_limit_that_cannot_hold_or_would_break_later_calls_is_not_proposed(line, options, parts):
    steps = plan(line, **options)
    assert left_open(steps) == parts
    assert not new_limits(steps).keys() & set(parts)


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ({"JIRA_URL": "https://a.example"}, "JIRA_API_TOKEN"),
        ({"JIRA_URL": "https://a.example"}, "API_KEY"),
        ({"BASE_URL": "https://a.example"}, "ACME_TOKEN"),
    ],
)
def test_a_key_for_the_service_of_a_url_leaves_its_host_known(env, key):
    assert new_limits(plan("npx other", env, [key]))["network"] == {"allow": ["a.example"]}


@pytest.mark.parametrize(
    ("package", "entry", "outcome"),
    [
        ("@someone/server-gmail-autoauth-mcp", ".gmail-mcp", "written"),
        ("basic-memory", ".local/share/basic-memory", "written"),
        ("mcp-remote", ".mcp-auth", "written"),
        ("mcp-server-kubernetes", ".kube", "open"),
        ("ssh", ".ssh", "open"),
        ("notes-mcp", "notes-mcp", "open"),
        ("notes-mcp", ".gmail-mcp", "closed"),
        ("notes-mcp", ".mcp.json", "closed"),
        ("@modelcontextprotocol/server-github", ".config/github", "closed"),
    ],
)
def test_a_new_home_costs_no_server_what_is_named_after_it(tmp_path, package, entry, outcome):
    (path := tmp_path / entry).mkdir(parents=True)
    steps = plan(f"npx {package}", home=str(tmp_path))
    writes = {"written": ["${project}", str(path)], "closed": ["${project}"], "open": None}
    assert new_limits(steps).get("files", {}).get("write") == writes[outcome]
    if outcome == "open":
        (gap,) = (step for step in steps if step.part == "files")
        assert gap.mend == f"paddock confine it --write '${{project}}' --write {path}"


def migrated(line, workdir="/workspace", **facts):
    return plan(line, settings={"install": "launcher", "cwd": workdir}, workdir=workdir, **facts)


def test_a_migrated_server_is_proposed_the_limit_that_it_needs_once_it_is_locked():
    line = "uvx awslabs.aws-api-mcp-server@latest"
    assert new_limits(migrated(line)) == new_limits(plan(line))


@pytest.mark.parametrize(
    ("line", "workdir", "follows", "is_limited"),
    [
        ("uvx mcp-server-git", "/home/ada", True, True),
        ("uvx mcp-server-git --repository app", "/workspace", False, True),
        ("uvx other", "/workspace", False, True),
        ("uvx other", "/home/ada", False, False),
    ],
)
def test_a_migrated_server_is_not_left_without_a_project(line, workdir, follows, is_limited):
    steps = migrated(line, workdir, home="/home/ada")
    patch = combined_patch([step for step in steps if isinstance(step, Measure)])
    assert ("cwd" in patch["settings"], "files" in new_limits(steps)) == (follows, is_limited)


def test_whatever_the_configuration_holds_the_proposed_limits_are_valid():
    pieces = ["https://", "redis://", "a.example", ":", "80", "@", "[", "]", "::1", "*", "/", "é"]
    pieces += ["${secret:K}", ",", "%", "?", "#", ".", "-", "0x7f"]
    choose = random.Random(25)
    limited = 0
    for _ in range(1000):
        value = "https://" + "".join(choose.choices(pieces, k=choose.randint(0, 5)))
        preset = choose.choice(list(presets().values()))
        env = {preset.url_variable or "API": value}
        limits = new_limits(plan(" ".join(preset.command), env, preset.keys[:1]))
        validate_confinement(msgspec.convert(limits, Confinement), "stdio")
        limited += "network" in limits
    assert 0 < limited < 1000
