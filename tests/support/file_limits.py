"""Servers that run any code, confined or free, as the agent of a `Sandbox`."""

import itertools

from tests.support.users import confine, pry

PROJECT = "${project}"

_numbers = itertools.count()


def new_name(stem):
    return f"{stem}{next(_numbers)}"


def new_project(sandbox, script="true"):
    """A git repository of the agent's, in which `script` has run."""
    folder = sandbox.workspace / new_name("project")
    first = "git -c user.name=First -c user.email=first@localhost commit -qm First --allow-empty"
    sandbox.as_agent(f"git init -qb main {folder}; cd {folder}; {first}; {script}")
    return folder


def prying(sandbox, daemon, cwd=None, **limits):
    """A session with a new server that works in `cwd`. Without `limits`, it is free."""
    server = daemon.add(new_name("prying"), **sandbox.server("prying"))
    daemon.put_settings(server, cwd=str(cwd or sandbox.workspace))
    if limits:
        confine(daemon, server, **limits)
    harness = daemon.harness(server["name"], "http")
    harness.server = server
    return harness


def shell(harness, script):
    """The output of a script that the server runs, after `failed: ` if it fails."""
    code = f"code, out = subprocess.getstatusoutput({f'set -e; {script}'!r})"
    return pry(harness, f"{code}\nresult = 'failed: ' * bool(code) + out")


def fails(harness, script):
    return shell(harness, script).startswith("failed: ")
