"""Reads the baseline, and judges servers by it. Only a daemon that has one imports this.

Whoever configures servers is not trusted to keep to the baseline. So a server is judged by all that
decides which code it runs, and not by its command alone. The rules and limits are enforced where a
server's own are: see `StoredServer`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from paddock_protocol import references, shapes
from paddock_protocol.baseline import AllowedServers, Baseline, Violation, depends_on_folder
from paddock_protocol.confinement import PROJECT, FileLimits, lies_in, validate_confinement
from paddock_protocol.engines import engine_of
from paddock_protocol.errors import ControlError
from paddock_protocol.package_commands import PackageRequest, normalize_pypi_name, read_command
from paddock_protocol.rules import matches_any, validate_rules
from paddock_protocol.url_patterns import UrlPattern, climbs
from paddock_supervisor.base.files import CannotServe
from paddock_supervisor.environment.editor import check_schema
from paddock_supervisor.process.variables import files_named_by
from paddock_supervisor.state.mirror import refuse_if_forgeable
from paddock_supervisor.state.records import ServerRecord

_PYTHON_VERSION: Final = re.compile(r"(cpython@?|python)?[0-9<>=!~][0-9.,<>=!~]*")


def read_baseline(path: Path) -> Baseline:
    """A daemon that ran without its baseline would allow everything, so any fault stops it."""
    try:
        refuse_if_forgeable(path)
        baseline = shapes.decode(path.read_bytes(), Baseline)
        _validate(baseline)
    except (ControlError, OSError, CannotServe) as error:
        raise CannotServe(f"cannot use the baseline {path}: {error}") from None
    return baseline


def find_violation(baseline: Baseline, workdir: str, record: ServerRecord) -> Violation | None:
    """No cause repeats an argument or a URL, since those can hold a secret."""
    found = list(_outside_allowed(baseline.allow, record)) if baseline.allow else []
    if baseline.allow and baseline.rules and record.settings.methods:
        found.append(Violation("settings.methods", "rules cannot judge other methods than MCP's"))
    if record.spec.transport == "stdio":
        found += _ways_round_limits(baseline, workdir, record)
    return found[0] if found else None


def _outside_allowed(allowed: AllowedServers, record: ServerRecord) -> Iterator[Violation]:
    spec, settings = record.spec, record.settings
    if spec.transport != "stdio":
        yield from _outside_urls(allowed.urls, record)
    elif (entry := allowed.entry_for(spec)) is None:
        yield from _outside_packages(allowed.packages, record)
    elif depends_on_folder(entry) and settings.cwd and not record.has_migrated_cwd:
        yield Violation("settings.cwd", "the folder could decide which code this command runs")
    for field, names in ("settings.env", settings.env), ("material.env", record.material_names.env):
        for name in names or ():
            if not matches_any(name, allowed.variables):
                yield Violation(field, f"the variable {name} is not among the allowed ones")


def _outside_urls(patterns: Sequence[str], record: ServerRecord) -> Iterator[Violation]:
    url = record.spec.url or ""
    if not any(UrlPattern.parse(each).matches(url) for each in patterns):
        yield Violation("url", "its URL is not among the allowed ones")
    values = dict.fromkeys(record.missing.env, "_") | (record.material.env or {})
    if climbs(references.filled_url(url, values)):
        yield Violation("material.env", "a value leads its URL out of the allowed path")
    if "host" in map(str.lower, record.material_names.headers):
        yield Violation("material.headers", "a Host header could reach another site at its address")


def _outside_packages(patterns: Sequence[str], record: ServerRecord) -> Iterator[Violation]:
    command = record.spec.command or ""
    request = read_command(command, record.spec.args)
    if request is None or not patterns:
        yield Violation("command", "its command is not among the allowed ones")
    elif not isinstance(request, PackageRequest):
        yield Violation("args", f"only a locked package is allowed, and {request.cause}")
    elif refused := [
        key for key in request.keys if not matches_any(key, map(_canonical, patterns))
    ]:
        yield Violation("args", f"the package {refused[0]} is not among the allowed ones")
    elif record.package_request is None:
        yield Violation("settings.install", "only a locked package is allowed")
    # The installer is the package manager that lies beside the launcher.
    elif "/" in command and not _is_on_path(os.path.dirname(command)):
        yield Violation("command", "its launcher is not on the daemon's PATH")
    elif not _runs_own_program(request):
        yield Violation("args", f"it names another program than that of {request.name}")
    elif request.python and not _PYTHON_VERSION.fullmatch(request.python):
        yield Violation("args", "its --python names a program rather than a version")


def _is_on_path(folder: str) -> bool:
    return os.path.isabs(folder) and folder in os.get_exec_path()


def _runs_own_program(request: PackageRequest) -> bool:
    """`npx -p NAME sh` and `uvx --from NAME python` would run anything at all."""
    if request.program is None:
        return True
    if request.ecosystem == "pypi":
        return normalize_pypi_name(request.program) == request.name
    return request.program == request.name.rpartition("/")[2]


def _ways_round_limits(
    baseline: Baseline, workdir: str, record: ServerRecord
) -> Iterator[Violation]:
    limits, spec = baseline.confinement, record.spec
    if limits and (engine := engine_of(spec.command, spec.args)):
        yield Violation("command", f"what {engine} runs would be outside the limits")
    if not limits.files:
        return
    if limits.files.opens_project:
        for field, folder in ("cwd", record.settings.cwd), ("project", record.settings.project):
            if folder and not _may_be_project(folder, workdir, limits.files):
                cause = f"{PROJECT} must be {workdir}, or an ordinary folder in it"
                yield Violation(f"settings.{field}", cause)
    # A file limit lets a server read what these variables name.
    for name, value in record.variables().items():
        if files_named_by({name: value}) and value != os.environ.get(name):
            field = "material.env" if name in record.material_names.env else "settings.env"
            yield Violation(field, f"the variable {name} would open a path beyond the file limit")


def _may_be_project(folder: str, workdir: str, limit: FileLimits) -> bool:
    """Links are left to the keeper, since one can be planted at any time.

    A part of the workspace that the limit closes would be open if it were the project itself. That
    includes git's folder and the harnesses', whose names begin with a dot.
    """
    closed = (path.replace(PROJECT, workdir.rstrip("/"), 1) for path in limit.exceptions)
    return (
        lies_in(folder, workdir)
        and "/." not in folder.removeprefix(workdir.rstrip("/"))
        and not any(lies_in(os.path.normpath(folder), path) for path in closed)
    )


def _canonical(pattern: str) -> str:
    return normalize_pypi_name(pattern) if pattern.startswith("pypi:") else pattern


def _validate(baseline: Baseline) -> None:
    with shapes.within("allow"):
        _validate_allowed(baseline.allow or AllowedServers())
    with shapes.within("confinement"):
        validate_confinement(baseline.confinement, "stdio")
        if baseline.confinement.broker or baseline.confinement.stand_ins:
            raise shapes.InvalidField(
                "broker", "a key belongs to one server, and is brokered there"
            )
    validate_rules(baseline.rules, runs_here=True)
    for index, rule in enumerate(baseline.rules):
        check_schema(index, rule)


def _validate_allowed(allowed: AllowedServers) -> None:
    for index, (program, *_) in enumerate(allowed.commands):
        if not os.path.isabs(program):
            raise shapes.InvalidField(f"commands[{index}]", "must begin with an absolute path")
    for index, pattern in enumerate(allowed.packages):
        if not re.fullmatch(r"(npm|pypi|\*):.[^@=<>~\s]*|\*", pattern):
            problem = "must be npm:NAME or pypi:NAME, with no version"
            raise shapes.InvalidField(f"packages[{index}]", problem)
    for index, pattern in enumerate(allowed.urls):
        try:
            UrlPattern.parse(pattern)
        except ValueError as error:
            raise shapes.InvalidField(f"urls[{index}]", str(error)) from None
