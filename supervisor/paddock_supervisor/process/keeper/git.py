"""Reads git's configuration, and finds in it who the agent is.

Git itself is not run. That would cost milliseconds at every start, and need git to be installed.
"""

import os

from .worktrees import read_text

_INCLUDES = ("include.path", "includeif.path")
_DEEPEST_INCLUDE = 4
_MOST_FILES = 256
# What decides the content and the author of a commit. None of it is a secret or names a program.
_PERSONAL = (
    *("user.name", "user.email", "user.useconfigonly", "author.name", "author.email"),
    *("committer.name", "committer.email", "init.defaultbranch", "core.autocrlf", "core.eol"),
    "safe.directory",
)


class GitIdentity:
    """The harmless part of the global configuration in `home`, to be written to `folder`.

    Includes are copied with their conditions, so a name that is set for some projects applies to
    just those. `files` has the text of each copy, and `ignored` the global lists of ignored files.
    """

    def __init__(self, home: str, folder: str) -> None:
        self._home = home
        self._folder = folder
        self.files: dict[str, str] = {}
        self.ignored = list(filter(os.path.isfile, [f"{home}/.config/git/ignore"]))
        self.text = "".join(f"[core]\n\texcludesfile = {_quoted(each)}\n" for each in self.ignored)
        for path in global_files(home):
            self.text += self._filtered(path, 0)

    def _filtered(self, path: str, depth: int) -> str:
        here, text = os.path.dirname(path), ""
        for header, key, value in entries(path):
            if key == "core.excludesfile":
                self.ignored.append(path_in(value, here, self._home))
                kept = _quoted(self.ignored[-1])
            elif key in _INCLUDES and depth < _DEEPEST_INCLUDE:
                included = self._filtered(path_in(value, here, self._home), depth + 1)
                self.files[copy := f"{self._folder}/gitconfig-{len(self.files)}"] = included
                kept = _quoted(copy)
            elif key in _PERSONAL:
                kept = value
            else:
                continue
            section = header.replace(":~/", f":{self._home}/").replace(":./", f":{here}/")
            text += f"[{section}]\n\t{key.partition('.')[2]} = {kept}\n"
        return text


def global_files(home: str) -> list[str]:
    return [f"{home}/.config/git/config", f"{home}/.gitconfig"]


def with_includes(paths: list[str], home: str) -> dict[str, list[tuple[str, str, str]]]:
    """The entries of these files and of all that they include, whatever the condition."""
    found: dict[str, list[tuple[str, str, str]]] = {}
    pending = list(paths)
    for path in pending:
        if path not in found and len(found) < _MOST_FILES:
            found[path] = entries(path)
            named = (value for _, key, value in found[path] if key in _INCLUDES)
            pending += (path_in(value, os.path.dirname(path), home) for value in named)
    return found


def entries(path: str) -> list[tuple[str, str, str]]:
    """Each setting's section header, its key without any subsection, and its value as written."""
    text = read_text(os.path.realpath(path)).removeprefix("\ufeff").replace("\r\n", "\n")
    found, header = [], ""
    for line in map(str.strip, text.replace("\\\n", "").split("\n")):
        setting = line
        if line.startswith("["):
            end = line.find('"]') + 1 if '"' in line.partition("]")[0] else line.find("]")
            header, setting = line[1:end], line[end + 1 :]
        name, equals, value = setting.partition("=")
        if equals:
            key = f"{header.partition(' ')[0]}.{name.strip()}".lower()
            found.append((header, key, value.strip()))
    return found


def path_in(value: str, start: str, home: str) -> str:
    if value.startswith('"'):
        path = value[1:].partition('"')[0]
    else:
        path = value.partition("#")[0].partition(";")[0].strip()
    return os.path.join(start, home + path[1:] if path.startswith("~/") else path)


def _quoted(path: str) -> str:
    """Quotes are added only where they must be, since GitPython keeps them in an include."""
    escaped = path.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"' if "#" in path or ";" in path else escaped
