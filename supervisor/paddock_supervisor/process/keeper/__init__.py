"""The keeper: one process between the daemon and each server, which adopts the server's orphans.

A waiting interpreter costs megabytes and a waiting shell a twentieth of that, so the keeper changes
its program as it goes. Its pid, its children and its role as subreaper survive each exec.

    adopt.py  ->  wait.sh  ->  sweep.py         the keeper
                    `-> launch.py -> command    the server

These modules run in a bare interpreter, as the top-level package `keeper`. They import the standard
library and each other, and nothing else.
"""

# The server's process sends its pid, receives what to run, and answers only if it cannot.
LAUNCH_FD = 3
# Sent there with each listener of a network namespace. No failure's text begins with it.
LISTENER = b"\0"
# The keeper sends the server's exit status, as a shell reports it. The end of file is its own exit.
STATUS_FD = 4

TERM_SECONDS = 2

# The temporary folder within a HOME of a server's own.
TEMPORARY = ".tmp"


class Refused(Exception):
    """The command is not run. The message goes to the daemon."""
