"""The first sentence of each command's help, for `paddock --help` and for completion.

To read them from the commands, it would have to load them all, which takes three times as long.
A test keeps the two equal.
"""

from typing import Final

SUMMARIES: Final = {
    "list": "List the configured servers.",
    "show": "Show a server's definition.",
    "status": "Show the lock, and each server's state and usage.",
    "doctor": "Find what lets the agent reach a credential or get round the policy.",
    "tui": "Watch and manage everything on one live screen.",
    "events": "Show the audit trail: changes, calls, denials, fences and exits.",
    "logs": "Show a server's stderr, with secrets redacted.",
    "add": "Add a server.",
    "edit": "Change a server's definition, secrets or settings.",
    "enable": "Offer a server to harnesses.",
    "disable": "Withdraw a server, and keep its definition and credentials.",
    "allow": "Let harnesses list and call these tools.",
    "deny": "Hide these tools from harnesses, and refuse calls to them.",
    "secure": "Lock, confine, broker and pin servers, as far as that is known to work.",
    "confine": "Limit a stdio server's files, hosts, keys, memory and processes.",
    "upgrade": "Give a locked server, or each one, the newest releases that its command allows.",
    "remove": "Remove a server, with its credentials and processes.",
    "rotate": "Give credentials new values, even during a Run.",
    "login": "Authorize a remote server with OAuth.",
    "logout": "Forget all of a server's credentials and grants.",
    "rules": "Limit calls by their arguments or rate, or hold them for approval.",
    "approvals": "Show the calls that wait for a decision, with all of their arguments.",
    "approve": "Let held calls go on.",
    "reject": "Fail held calls, which the server then never sees.",
    "marks": "Show the earlier calls that have put rules with --after in force.",
    "calls": "List the tool calls in flight.",
    "cancel": "Cancel calls at their servers, and fail them.",
    "check": "Connect to a server and list the tools that its policy allows.",
    "tools": "List the tools that a harness sees, or describe one.",
    "call": "Call a tool as a harness would, through the policy.",
    "restart": "End a server's connections and start afresh.",
    "suspend": "Cut a server off at once, even during a Run.",
    "resume": "End a server's suspension.",
    "pins": "Show the tools that differ from the approved ones.",
    "release": "End a Run's or a rollback's lease that its holder left behind.",
    "tokens": "Give others limited access to the control API.",
    "baseline": (
        "Show which servers may be configured, and the rules and limits that all of them have."
    ),
    "dial-stdio": "Join standard input and output to the control API.",
    "import": "Add the servers of a harness's own configuration.",
    "export": "Export the configuration, with no ids, revisions or credentials.",
    "apply": "Make the configuration equal an exported one, all or nothing.",
    "harness": "Register the enabled servers with a harness.",
    "serve": "Run the daemon.",
    "autostart": "Have systemd start your own daemon, now and whenever you log in.",
    "prepare": "Install and list an export's servers, for an image.",
    "run": "Hold a Run for as long as a command lives.",
    "shell": "Take the same commands at a prompt, with completion and history.",
    "completion": "Print the script that sets up tab completion.",
}
