"""Load a daemon for ten minutes, and fail if anything of it has grown or stalled."""

import argparse
import sys
from functools import partial

from tests.stress.soak.run import soak
from tests.support.fixture import RemoteFixture
from tests.support.shared_daemon import shared_daemon

parser = argparse.ArgumentParser(prog="python -m tests.stress.soak", description=__doc__)
parser.add_argument("--seconds", type=int, default=600)
parser.add_argument("--sessions", type=int, default=10_000, help="how many to abandon")
parser.add_argument("--rounds", type=int, default=10, help="how often to measure")
options = parser.parse_args()

with RemoteFixture() as remote, shared_daemon() as daemon:
    done, growth = soak(
        daemon, remote.at("dual"), **vars(options), report=partial(print, flush=True)
    )
print(", ".join(f"{count:,} {what}" for what, count in sorted(done.items())))
if growth:
    sys.exit("\n".join(growth))
print("nothing grew")
