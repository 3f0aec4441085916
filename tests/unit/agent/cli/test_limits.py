"""How the options of `confine` change a confinement."""

from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from paddock_agent.cli.commands.confine import LimitOptions, confine, registry_advice
from paddock_protocol.confinement import Confinement, FileLimits, NetworkLimits, describe
from paddock_protocol.settings import Settings

BEFORE = Confinement(
    files=FileLimits(["/data"]),
    network=NetworkLimits(["a.test", "b.test"]),
    broker={"KEY": ["a.test"]},
    processes=4,
)


def changed(*words):
    flags = confine.make_context("confine", ["server", *words]).params
    options = LimitOptions(**{name: flags[name] for name in LimitOptions.__annotations__})
    return options.apply_to(BEFORE)


@pytest.mark.parametrize(
    ("words", "difference"),
    [
        ("", {}),
        ("--write /out", {"files": "reads /data; writes /out"}),
        ("--write /data", {"files": "writes /data"}),
        ("--hide ${project}/.env", {"files": "reads /data; hides ${project}/.env"}),
        ("--no-files", {"files": "only its own"}),
        ("--drop /data --drop b.test", {"files": "only its own", "network": "a.test"}),
        ("--drop /data/ --drop B.test.", {"files": "only its own", "network": "a.test"}),
        ("--no-network", {"network": "none"}),
        ("--lift network --host c.test", {"network": "c.test"}),
        ("--lift network --lift processes", {"network": None, "processes": None}),
        ("--lift network --host c.test --broker KEY=a.test", {"network": "c.test, a.test"}),
        ("--drop KEY", {"broker": None}),
    ],
)
def test_only_what_is_named_changes(words, difference):
    expected = {part: text for part, text in (describe(BEFORE) | difference).items() if text}
    assert describe(changed(*words.split())) == expected


@pytest.mark.parametrize(
    ("entry", "complaint"), [("a.test", "hands the server the real value"), ("c.test", "not among")]
)
def test_a_drop_neither_unbrokers_a_key_nor_misses_quietly(entry, complaint):
    with pytest.raises(click.UsageError, match=complaint):
        changed("--drop", entry)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--host https://a.test/", "not a URL"),
        ("--broker KEY", "NAME=HOST"),
        ("--memory lots", "512M"),
        ("--memory 0", "512M"),
        ("--no-network --host a.test", "neither"),
    ],
)
def test_a_mistake_is_named(words, complaint):
    result = CliRunner().invoke(confine, ["server", *words.split()])
    assert result.exit_code == 2
    assert complaint in result.output


def test_sizes():
    sizes = [changed("--memory", size).memory_mib for size in ("512", "512M", "2g", "1.5 GiB")]
    assert sizes == [512, 512, 2048, 1536]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/usr/bin/uvx --no-config server", "--host pypi.org --host files.pythonhosted.org"),
        ("npm exec --no server", "--host registry.npmjs.org"),
        ("npx -y locked-server", None),
        ("npx --offline server", None),
        ("node server.js", None),
    ],
)
def test_a_package_runner_is_told_of_its_registry(command, expected):
    program, *args = command.split()
    server = SimpleNamespace(name="s", command=program, args=args, confinement=BEFORE)
    server.settings = Settings()
    warning = registry_advice(server)
    assert expected in warning if expected else warning is None
