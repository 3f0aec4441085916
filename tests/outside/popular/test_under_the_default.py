"""Published servers do the same work under the limit that `paddock add` gives as without it."""

import contextlib
import json

import pytest

from tests.outside.popular.test_popular_servers import SERVERS
from tests.support.harness import text_of
from tests.support.users import needs_root

pytestmark = [needs_root, pytest.mark.timeout(1200)]

COMMIT = "git log -1 --format='%an <%ae> %cn <%ce> %s' --stat"


def in_project(machine, script):
    return machine.sandbox.as_agent(f"cd {machine.project}; {script}")


def results_of(machine, name, *flags):
    """What the server answers in a new project, and the last commit there afterwards."""
    machine.sandbox.as_agent(
        "git config --global user.name 'Ada Lovelace';"
        "git config --global user.email ada@example.com; rm -rf app; git init -q app"
    )
    in_project(machine, "git commit -qm Begin --allow-empty; echo Hello > README")
    server = json.dumps(SERVERS[name]).replace("{project}", str(machine.project))
    command, _, _, work = json.loads(server)
    added = f"{name}-{len(flags)}"
    machine.paddock("add", added, *flags, "--", *command.split())
    machine.paddock("check", added)
    assert ("files" in json.loads(machine.paddock("confine", added, "--json"))) == (not flags)
    machine.paddock("harness", "claude")
    with contextlib.closing(machine.connect(added)) as harness:
        replies = [harness.call(tool, arguments) for tool, arguments, _ in work]
    logs = machine.paddock("logs", added)
    for reply, (_, _, expected) in zip(replies, work, strict=True):
        assert not reply["result"].get("isError") and expected in json.dumps(reply), logs
    machine.paddock("remove", added)
    return list(map(text_of, replies)), in_project(machine, COMMIT)


@pytest.mark.parametrize("name", ["filesystem", "memory", "fetch"])
def test_it_gives_the_same_answers(machine, name):
    assert results_of(machine, name) == results_of(machine, name, "--unconfined")


def test_git_makes_the_same_commit(machine):
    (_, confined), (_, free) = (
        results_of(machine, "git"),
        results_of(machine, "git", "--unconfined"),
    )
    assert confined == free
    assert free.startswith("Ada Lovelace <ada@example.com> Ada Lovelace <ada@example.com> Add a")


def test_the_browser_sees_the_same_page(machine):
    confined, _ = results_of(machine, "playwright")
    free, _ = results_of(machine, "playwright", "--unconfined")
    # The browser asks for a favicon in its own time, and the next reply lists that as an event.
    assert confined[-1].partition("\n### Events")[0] == free[-1].partition("\n### Events")[0]
