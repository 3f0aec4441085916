"""Reads an `npx` or `uvx` command: the packages that it asks for, or why they cannot be locked.

Only forms whose meaning is certain are accepted. Any other runs through its launcher, as written.
"""

import hashlib
import re
from collections.abc import Sequence
from posixpath import basename
from typing import Final, NamedTuple

from paddock_protocol.packages import NPM_NAME, PYPI_NAME, Ecosystem, NotLocked

_PROGRAM: Final = re.compile(r"\w[\w.+-]*", re.ASCII)
_ARCHIVE: Final = re.compile(r".*\.(tgz|tar|tar\.gz|whl|zip)", re.IGNORECASE)
_NPM_SPEC: Final = re.compile(rf"({NPM_NAME})(?:@([\w^~<>=*][\w .^~<>=*|+-]*)?)?", re.ASCII)
_CLAUSE: Final = r"(?:[<>]=?|[~!=]=)[0-9][\w.*+!-]*"
_PYPI_SPEC: Final = re.compile(
    rf"({PYPI_NAME})(\[[\w.,-]*\])?(?:@latest|@([0-9][\w.+!-]*)|({_CLAUSE}(?:,{_CLAUSE})*))?",
    re.ASCII,
)
_PYTHON: Final = re.compile(r"[\w<>=~/][\w.,<>=!~@/+-]*", re.ASCII)

# These only concern prompts, messages and the launcher's cache, none of which a locked server has.
_NPM_IGNORED: Final = re.compile(
    r"-[yqs]+|--(yes(=true)?|quiet|silent|prefer-(on|off)line|loglevel=\w+)|"
    r"--no-(audit|fund|progress|update-notifier)"
)
_UV_IGNORED: Final = re.compile(
    r"-[qnU]+|--(quiet|isolated|refresh|reinstall|upgrade|no-cache|no-progress)"
)
_UV_OPTIONS: Final = {
    **dict.fromkeys(("-w", "--with"), "with"),
    **dict.fromkeys(("-p", "--python"), "python"),
    "--from": "from",
    "--refresh-package": "ignored",
}


class Requirement(NamedTuple):
    """`range` may be empty, or a tag of npm's. `extras` is written as in `[cli,server]`."""

    name: str
    range: str = ""
    extras: str = ""


class PackageRequest(NamedTuple):
    """What a launcher is asked to install and run. The first requirement is the server's package.

    `program` is None if the command leaves its choice to that package. Otherwise it need not belong
    to any of the packages, as in `uvx --from NAME python`. `argument_indexes` says which of the
    command's arguments go to the program.
    """

    ecosystem: Ecosystem
    requirements: tuple[Requirement, ...]
    program: str | None
    argument_indexes: tuple[int, ...]
    python: str | None = None

    @property
    def name(self) -> str:
        return self.requirements[0].name

    @property
    def keys(self) -> list[str]:
        """`npm:NAME` or `pypi:NAME` for each requirement. PyPI's names are normalized."""
        return [f"{self.ecosystem}:{each.name}" for each in self.requirements]

    @property
    def digest(self) -> str:
        """Changes with anything that needs a new lock, and not with the program's arguments."""
        # Adding or removing `@latest` is no reason to give up a lock.
        wanted = (
            each._replace(range="") if each.range == "latest" else each
            for each in self.requirements
        )
        parts = [self.ecosystem, self.python or "", *map(" ".join, wanted)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


class _CannotLock(Exception):
    """Its arguments are the code and the cause of a `NotLocked`."""


def read_command(
    command: str | None, args: Sequence[str] | None
) -> PackageRequest | NotLocked | None:
    """None if the command is neither npm's launcher nor uv's."""
    args = args or ()
    try:
        match basename(command or ""), *args:
            case "npx", *_:
                return _read_npm(args, 0, options_end_at_program=True)
            case "npm", "exec" | "x", *_:
                return _read_npm(args, 1, options_end_at_program=False)
            case "uvx", *_:
                return _read_uv(args, 0)
            case "uv", "tool", "run", *_:
                return _read_uv(args, 2)
            case "cmd" | "cmd.exe", "/c" | "/C", "npx" | "npx.cmd" | "uvx", *_:
                raise _CannotLock("windows_command", "`cmd /c` starts a command only on Windows")
    except _CannotLock as reason:
        return NotLocked(*reason.args)
    return None


def request_of(
    command: str | None, args: Sequence[str] | None, install: object = None
) -> PackageRequest | None:
    """The request of a server that is to be locked. `install` is its `settings.install`."""
    request = read_command(command, args)
    return request if isinstance(request, PackageRequest) and install != "launcher" else None


def normalize_pypi_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _read_npm(args: Sequence[str], start: int, *, options_end_at_program: bool) -> PackageRequest:
    options = {"--package": "package", "--loglevel": "ignored"}
    if options_end_at_program:
        # To npm itself, -p means --parseable.
        options["-p"] = "package"
    values, (first, *rest) = _split(args, start, options, _NPM_IGNORED, options_end_at_program)
    named = values.get("package")
    requirements = tuple(map(_npm_requirement, named or [args[first]]))
    return _request("npm", requirements, args[first] if named else None, rest)


def _read_uv(args: Sequence[str], start: int) -> PackageRequest:
    values, (first, *rest) = _split(args, start, _UV_OPTIONS, _UV_IGNORED, True)
    source, python = values.get("from"), values.get("python", [None])[-1]
    if python is not None and not _PYTHON.fullmatch(python):
        raise _CannotLock("unknown_flag", "its --python is neither a version nor an absolute path")
    # A comma separates requirements, unless it is among extras or between the clauses of a range.
    lists = (re.split(r",(?! *[<>=!~]|[^\[]*\])", each) for each in values.get("with", ()))
    specs = [source[-1] if source else args[first], *(spec for each in lists for spec in each)]
    requirements = tuple(map(_pypi_requirement, specs))
    return _request("pypi", requirements, args[first] if source else None, rest, python)


def _request(
    ecosystem: Ecosystem,
    requirements: tuple[Requirement, ...],
    program: str | None,
    indexes: list[int],
    python: str | None = None,
) -> PackageRequest:
    if program is not None and not _PROGRAM.fullmatch(program):
        raise _CannotLock("not_from_registry", "its program is not given by a plain name")
    return PackageRequest(ecosystem, requirements, program, tuple(indexes), python)


def _split(
    args: Sequence[str],
    start: int,
    options: dict[str, str],
    ignored: re.Pattern[str],
    options_end_at_program: bool,
) -> tuple[dict[str, list[str]], list[int]]:
    """The values of the launcher's options, and the indexes of the program and its arguments."""
    values: dict[str, list[str]] = {}
    positional: list[int] = []
    remaining = iter(range(start, len(args)))
    for index in remaining:
        flag, has_value, value = args[index].partition("=")
        if args[index] == "--":
            break
        if not flag.startswith("-"):
            positional.append(index)
            if options_end_at_program:
                break
        elif flag in options:
            following = None if has_value else next(remaining, None)
            values.setdefault(options[flag], []).append(
                value if following is None else args[following]
            )
        elif not ignored.fullmatch(args[index]):
            # Only a long flag's name is repeated, since a value could be a secret.
            shown = flag[:40] if flag.startswith("--") else flag[:2]
            raise _CannotLock("unknown_flag", f"Paddock does not know its launcher's flag {shown}")
    if not (positional := [*positional, *remaining]):
        raise _CannotLock("not_from_registry", "its command names no program")
    return values, positional


def _npm_requirement(spec: str) -> Requirement:
    return Requirement(*_match(_NPM_SPEC, spec).groups(""))


def _pypi_requirement(spec: str) -> Requirement:
    name, extras, version, clauses = _match(_PYPI_SPEC, spec.replace(" ", "")).groups("")
    if re.fullmatch(r"(python|pypy)[0-9.]*", name):
        raise _CannotLock("not_from_registry", "its command names an interpreter, not a package")
    return Requirement(normalize_pypi_name(name), f"=={version}" if version else clauses, extras)


def _match(pattern: re.Pattern[str], spec: str) -> re.Match[str]:
    if (match := pattern.fullmatch(spec)) and not _ARCHIVE.fullmatch(spec):
        return match
    cause = "its command names a URL, a path or an alias rather than a registry's package"
    raise _CannotLock("not_from_registry", cause)
