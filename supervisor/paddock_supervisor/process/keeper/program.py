"""Finds a command's executable, and the other files that make up its program."""

import os

_INTERPRETERS = ("node", "nodejs", "bun", "deno", "python", "ruby", "perl", "sh", "bash", "dash")
_CODE_OF_A_PREFIX = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg")
_MAX_LINKS = 40


def find(command: str, path: str) -> str | None:
    """Look a command up on `path`. Unlike execvp, this skips folders that the user cannot enter."""
    if "/" in command:
        return command
    candidates = (os.path.join(directory, command) for directory in path.split(":"))
    files = filter(os.path.isfile, candidates)
    return max(files, key=lambda file: os.access(file, os.X_OK), default=None)


def files_of(argv: list[str], path: str, untrusted: list[str]) -> list[str]:
    """The executable, its interpreter or its script, and what is installed along with each.

    No link or `#!` line within the `untrusted` folders is followed.
    """
    files = [find(argv[0], path)]
    if os.path.basename(argv[0]).rstrip("0123456789.") in _INTERPRETERS:
        files += [word for word in argv[1:] if not word.startswith("-")][:1]
    found: list[str] = []
    for file in files:
        # Scripts can name each other as their interpreter.
        if not file or not os.path.isfile(file) or len(files) > _MAX_LINKS:
            continue
        links, real = resolve_links(file)
        steps = [*links, real]
        if any(is_within(step, untrusted) for step in steps):
            continue
        found.append(file)
        for step in filter(os.path.isfile, steps):
            found += [step, *_installed_with(step)]
        files += [find(word, path) for word in _interpreter_of(real)]
    return found


def tools_in(search_path: list[str], closed: list[str]) -> list[str]:
    """The folders of a search path and what is installed along with each, such as nvm's Node.

    The system's are readable anyway. Any that contains a `closed` folder is left out.
    """
    others = (each for each in search_path if not is_within(each, ["/usr", "/bin", "/sbin"]))
    found = (place for each in others for place in (each, *_installed_with(f"{each}/tool")))
    return [at for at in found if not any(is_within(c, [os.path.realpath(at)]) for c in closed)]


def resolve_links(path: str) -> tuple[list[str], str]:
    """The links that are followed on the way to `path`, and the real path that they lead to.

    Both come from one pass, because a link could be planted between two passes.
    """
    links: list[str] = []
    here = "/" if os.path.isabs(path) else os.getcwd()
    names = path.split("/")
    while names and len(links) < _MAX_LINKS:
        step = os.path.normpath(f"{here.rstrip('/')}/{names.pop(0)}")
        if os.path.islink(step):
            links.append(step)
            target = os.readlink(step)
            here = "/" if os.path.isabs(target) else here
            names[:0] = target.split("/")
        else:
            here = step
    return links, here


def is_within(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _installed_with(file: str) -> list[str]:
    above, within, _ = file.partition("/node_modules/")
    if within:
        return [above + within]
    prefix, folder = os.path.split(os.path.dirname(file))
    if folder != "bin":
        return []
    if os.path.isdir(f"{prefix}/conda-meta"):
        return [prefix]
    # Not the whole prefix, which may be somebody's home.
    return [os.path.join(prefix, name) for name in _CODE_OF_A_PREFIX]


def _interpreter_of(script: str) -> list[str]:
    """The program on its `#!` line, and the one that `env` is asked for there."""
    try:
        with open(script, "rb", buffering=0) as file:
            line = os.fsdecode(file.read(256).partition(b"\n")[0])
    except OSError:
        return []
    words = [word for word in line[2:].split() if not word.startswith("-") and "\0" not in word]
    if not (line.startswith("#!") and words):
        return []
    return words[:2] if os.path.basename(words[0]) == "env" else words[:1]
