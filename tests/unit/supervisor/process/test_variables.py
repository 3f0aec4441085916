"""Which of the daemon's variables reach a command."""

import os
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paddock_protocol.remedies import Remedy
from paddock_supervisor.process import Account, CannotStart
from paddock_supervisor.process.variables import variables_for

SHARED = Account("server", "mcp", "/home/mcp", None)
PRIVATE = Account("private", "paddock-60706", "/homes/60706/home", None, has_own_home=True)


def given_to(daemon, argv=("server",), own=None, passed=(), account=SHARED):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", daemon)
        return variables_for(account, argv, own or {}, passed)


@pytest.mark.parametrize("account", [SHARED, PRIVATE])
def test_where_packages_come_from_is_passed_on(account):
    daemon = {
        "npm_config_registry": "https://npm.example/",
        "NPM_CONFIG_OFFLINE": "true",
        "npm_config_@corp:registry": "https://npm.example/corp",
        "UV_INDEX_URL": "https://pypi.example/simple",
        "UV_INDEX": "one=https://a.example/simple two=https://b.example/~x@y/simple",
        "UV_OFFLINE": "1",
        "PIP_EXTRA_INDEX_URL": "https://pypi.example/simple",
    }
    for command in "npx", "uvx", "pipx":
        assert daemon.items() <= given_to(daemon, [command], account=account).items()


def test_other_variables_pass_by_name_or_pattern_alone():
    daemon = dict.fromkeys(["DISPLAY", "CORP_A", "CORP_B", "NPM_TOKEN", "UV_PUBLISH_TOKEN"], "x")
    assert not given_to(daemon, ["npx"]).keys() & daemon.keys()
    got = given_to(daemon, passed=["DISPLAY", "CORP_*"], own={"CORP_B": "its own"})
    assert {name: got.get(name) for name in daemon if name in got} == {
        "DISPLAY": "x",
        "CORP_A": "x",
        "CORP_B": "its own",
    }


def test_no_pattern_passes_the_daemons_own_settings_or_its_identity():
    daemon = dict.fromkeys(["PADDOCK_MIRROR", "NOTIFY_SOCKET", "LISTEN_FDS", "HOME", "USER"], "x")
    assert "x" not in given_to(daemon, passed=["*"]).values()


@pytest.mark.parametrize(
    "name",
    [
        *("NODE_OPTIONS", "npm_config_node_options", "npm_config_cache", "NPM_CONFIG_CACHE"),
        *("UV_CACHE_DIR", "PIP_CACHE_DIR", "XDG_CACHE_HOME", "YARN_CACHE_FOLDER", "UV_TOOL_DIR"),
    ],
)
def test_what_decides_the_code_never_reaches_a_server_with_its_own_uid(name):
    daemon = {name: "/shared"}
    assert name not in given_to(daemon)
    assert name in given_to(daemon, passed=[name])
    assert name not in given_to(daemon, passed=[name, "*"], account=PRIVATE)
    assert given_to(daemon, own={name: "/mine"}, account=PRIVATE)[name] == "/mine"


def test_node_is_told_to_heed_a_proxy():
    assert "NODE_USE_ENV_PROXY" not in given_to({"NO_PROXY": "*", "HTTP_PROXY": ""})
    assert given_to({"https_proxy": "http://proxy"})["NODE_USE_ENV_PROXY"] == "1"
    assert given_to({}, own={"HTTP_PROXY": "http://proxy"})["NODE_USE_ENV_PROXY"] == "1"
    daemon = {"https_proxy": "http://proxy", "NODE_USE_ENV_PROXY": "0"}
    assert given_to(daemon)["NODE_USE_ENV_PROXY"] == "0"


def test_node_does_not_reach_the_proxy_through_the_proxy():
    assert given_to({"https_proxy": "http://me:word@proxy"})["NO_PROXY"] == "proxy:80"
    given = given_to({"https_proxy": "proxy:3128", "no_proxy": ".corp", "NO_PROXY": "*"})
    assert (given["no_proxy"], given["NO_PROXY"]) == (".corp,proxy:3128", "*")


@pytest.mark.parametrize(
    ("name", "value", "argv"),
    [
        ("UV_INDEX_URL", "https://me:hunter2@pypi.example/simple", ["uvx", "server"]),
        ("UV_DEFAULT_INDEX", "https://hunter2@pypi.example/simple", ["/usr/bin/uv", "run"]),
        ("UV_INDEX", "a=https://a.example b=https://b.example/?token=hunter2", ["uvx"]),
        ("UV_INDEX_CORP_PASSWORD", "hunter2", ["env", "A=1", "uvx", "server"]),
        ("npm_config_//npm.example/:_authToken", "hunter2", ["npx", "server"]),
        ("NPM_CONFIG__AUTH", "hunter2", ["sh", "-c", "cd /x&&npx server"]),
        ("npm_config_registry", "https://me:hunter2@npm.example", ["pnpm", "dlx", "server"]),
        ("PIP_INDEX_URL", "https://me:hunter2@pypi.example/simple", ["pipx", "run", "server"]),
    ],
)
def test_a_registrys_credential_passes_only_when_asked_for(name, value, argv):
    daemon = {name: value}
    with pytest.raises(CannotStart) as refused:
        given_to(daemon, argv)
    assert refused.value.remedy == Remedy("pass_env", values=(name,))
    assert "hunter2" not in str(refused.value) + str(given_to(daemon, ["another", "npx", "uvx"]))
    assert given_to(daemon, argv, passed=[name])[name] == value
    assert given_to(daemon, argv, own={name: "its own"})[name] == "its own"


def test_one_package_managers_credential_holds_up_no_other():
    assert given_to({"UV_INDEX_CORP_PASSWORD": "hunter2"}, ["npx"])


@settings(derandomize=True, max_examples=100)
@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=20))
def test_whatever_the_password_a_script_still_gets_the_private_registry(password):
    # Digits and a slash after the colon are a port and a path, for any reader.
    assume(not re.match(r"[0-9]+/", password))
    got = given_to({"UV_INDEX_URL": f"https://me:{password}@pypi.example/simple"})
    assert got["UV_INDEX_URL"] == "https://pypi.example/simple"
