"""`paddock-connect`: a stdio MCP server that relays to the daemon's socket.

Each harness starts one for each server, so it loads next to nothing: no third-party package, no
`typing` or `argparse`, and the C modules in place of `socket`, `threading` and `signal`.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

from paddock_agent import runtime
from paddock_agent.connect.arguments import parse
from paddock_agent.connect.bridge import Bridge


def main() -> None:
    hello = parse(sys.argv[1:])
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    sys.set_int_max_str_digits(0)
    runtime_dir = hello.pop("runtime_dir")
    hello["cwd"] = runtime.project_folder(hello["cwd"])
    given = {key: value for key, value in hello.items() if value is not None}
    Bridge(runtime_dir, {"version": runtime.HELLO_VERSION, **given}).run()
    # Without waiting for a thread that is blocked on the socket.
    os._exit(0)
