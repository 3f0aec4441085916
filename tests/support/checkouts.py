"""Real git repositories and worktrees."""

import os
import subprocess

_VARIABLES = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
_OPTIONS = ("user.name=Test", "user.email=test@localhost", "protocol.file.allow=always")


def git(folder, *args):
    options = [word for option in _OPTIONS for word in ("-c", option)]
    command = ["git", *options, "-C", folder, *args]
    return subprocess.run(
        command, env=_VARIABLES, check=True, capture_output=True, text=True
    ).stdout


def new_checkout(folder):
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--message=First")
    return folder


def new_worktree(checkout, folder):
    git(checkout, "worktree", "add", "-b", folder.name.replace(" ", "-"), folder)
    return folder
