"""Published servers in the warm caches of an image, so that npx and uvx start them offline.

Other users may be unable to enter the checkout, so a sandbox shows this folder at `PLACE`.
"""

import os
import subprocess
import sys

from tests.support.node import _installing
from tests.support.paths import CHECKOUT
from tests.support.users import PYTHON, SYSTEM_PATH

PLACE = "/srv"
PATH = f"{PLACE}/bin:{SYSTEM_PATH}"
OFFLINE = {"PATH": PATH, "npm_config_offline": "true", "UV_OFFLINE": "1"}

UV = "uv==0.9.5"
EVERYTHING = "@modelcontextprotocol/server-everything@2026.8.31"
FILESYSTEM = "@modelcontextprotocol/server-filesystem@2026.8.31"
GITLAB = "@modelcontextprotocol/server-gitlab@2025.4.25"
POSTGRES = "@modelcontextprotocol/server-postgres@0.6.2"
GIT = f"{PLACE}/git/bin/mcp-server-git"
ALCHEMY = ["--with", "psycopg2-binary==2.9.10", "mcp-alchemy==2026.10.15.202659"]

# A HOME is a copy of the whole template, so there are several small ones.
SCRIPT = f"""
mount --bind "$1" {PLACE}
cd /
"$2" -m pip install -q --no-compile --target {PLACE}/uv {UV}
mkdir {PLACE}/bin && cp {PLACE}/uv/bin/uv {PLACE}/uv/bin/uvx {PLACE}/bin && rm -r {PLACE}/uv
export PATH={PATH}
npx() {{ command npx --cache {PLACE}/$1/.npm --yes --package $2 --call true; }}
npx everything {EVERYTHING}
npx filesystem {FILESYSTEM}
npx keyed {GITLAB}
npx keyed {POSTGRES}
HOME={PLACE}/alchemy uvx -q --python {PYTHON} --from {ALCHEMY[2]} {" ".join(ALCHEMY[:2])} python -V
uv -q --no-cache venv --python {PYTHON} {PLACE}/git
uv -q --no-cache pip install --python {PLACE}/git --compile-bytecode -c "$3" mcp-server-git
chmod -R go=u-w {PLACE}
"""


def mounts():
    """For a `Sandbox`."""
    with _installing("warm") as (folder, needed):
        if needed:
            folder.mkdir()
            arguments = [folder, sys.executable, CHECKOUT / "constraints.txt"]
            command = ["unshare", "--mount", "sh", "-ec", SCRIPT, "sh", *arguments]
            subprocess.run(command, check=True, env=os.environ | {"UV_LINK_MODE": "copy"})
    return {PLACE: folder}


def give_to(user, template, home):
    """Warm the cache of a user who has a HOME already."""
    subprocess.run(["cp", "-R", mounts()[PLACE] / template / ".npm", home], check=True)
    subprocess.run(["chown", "-R", f"{user.uid}:{user.uid}", home], check=True)
