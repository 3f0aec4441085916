"""The bridge's command line. argparse is slow to load, so it gets only the unusual ones."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def parse(arguments: list[str]) -> dict[str, Any]:
    return parse_plain(arguments) or parse_any(arguments)


def parse_plain(arguments: list[str]) -> dict[str, Any] | None:
    found: dict[str, Any] = dict.fromkeys(("server", "revision", "runtime_dir", "cwd"))
    found.update(follow=False, text=False)
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if word in ("--follow", "--text"):
            found[word[2:]] = True
        elif flag in ("--revision", "--runtime-dir", "--cwd"):
            value = value if equals else next(words, "-")
            is_revision = flag == "--revision"
            if value.startswith("-") or (is_revision and not value.isdecimal()):
                return None
            found[flag[2:].replace("-", "_")] = int(value) if is_revision else value
        elif word.startswith("-") or found["server"] is not None:
            return None
        else:
            found["server"] = word
    conflicts = found["follow"] and found["revision"] is not None
    return None if conflicts or found["server"] is None else found


def parse_any(arguments: list[str]) -> dict[str, Any]:
    import argparse

    from paddock_protocol import __version__

    parser = argparse.ArgumentParser(
        prog="paddock-connect",
        description="A stdio MCP server that relays to a server of the Paddock daemon.",
    )
    parser.add_argument("server", metavar="SERVER", help="the server's name or id")
    fencing = parser.add_mutually_exclusive_group()
    fencing.add_argument("--revision", type=int, metavar="N", help="only this revision of that id")
    fencing.add_argument("--follow", action="store_true", help="move to each new revision")
    parser.add_argument("--text", action="store_true", help="add text to structured-only results")
    parser.add_argument("--cwd", metavar="DIR", help="the project, in place of the current folder")
    parser.add_argument("--runtime-dir", metavar="DIR", help="the daemon's runtime directory")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return vars(parser.parse_args(arguments))
