"""Moves the data of a package that would keep it in its own folder, which the store does not allow.

The package's preset names a variable for each such file, and that is pointed into the server's
HOME. A file that is missing there begins as a copy of what the server had before: under its
launcher, or in the HOME that it had before it got a file limit.
"""

import hashlib
import os
from typing import Final

from paddock_protocol.package_commands import request_of
from paddock_protocol.presets import preset_for
from paddock_supervisor.packages.command import with_variables
from paddock_supervisor.process import Launcher
from paddock_supervisor.process.helpers import run_helper
from paddock_supervisor.state.records import ServerRecord

_DATA: Final = ".local/share/paddock-data"
# This runs as the server's user, and prints something if the server is to use the file. npx keeps
# a folder for each spelling of a request. Older releases named a .jsonl file .json.
_ADOPT: Final = """
relative=$1 packaged=$2 spelling=$3 earlier_home=$4 is_locked=$5 file=$HOME/$1
[ -e "$file" ] && exec echo use
[ "$is_locked" ] || exit 0
mkdir -p "${file%/*}" || exit
old=$earlier_home/$relative
for folder in "$spelling" '*'; do
    for name in "$packaged" "${packaged%l}"; do
        [ -f "$old" ] || old=$(ls -t "$HOME"/.npm/_npx/$folder/"$name" \\
            "$earlier_home"/.npm/_npx/$folder/"$name" 2>/dev/null | head -n 1)
    done
done
if [ -f "$old" ]; then cp "$old" "$file.$$" && mv "$file.$$" "$file" || exit; fi
echo use
"""


async def keep_outside(
    launcher: Launcher, record: ServerRecord, *, is_locked: bool
) -> ServerRecord:
    """A server that goes back to its launcher keeps the files that it had while it was locked."""
    request = request_of(record.spec.command, record.spec.args)
    preset = request and preset_for(request.ecosystem, request.name)
    if not (request and preset and preset.data_files):
        return record
    launcher.users.require_server_user()
    account, variables = launcher.users.account_of(record), {}
    usual = launcher.users.usual_account_of(account)
    earlier_home = usual.home if usual.uid == account.uid else account.home
    spec = next((arg for arg in record.spec.args or () if arg.startswith(request.name)), "")
    spelling = hashlib.sha512(spec.encode()).hexdigest()[:16]
    for variable, default in preset.data_files.items():
        given = record.variables().get(variable) or os.path.basename(default)
        if os.path.isabs(given):
            continue
        inside = os.path.normpath(os.path.join(request.name, os.path.dirname(default), given))
        file = f"{_DATA}/{inside}"
        arguments = [file, f"node_modules/{inside}", spelling, earlier_home, "yes" * is_locked]
        argv = ["/bin/sh", "-c", _ADOPT, "sh", *arguments]
        if os.path.exists(f"{account.home}/{file}") or await run_helper(launcher, account, argv):
            variables[variable] = f"{account.home}/{file}"
    return with_variables(record, variables)
