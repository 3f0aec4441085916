import json

from paddock_agent.client.wire import ApiCall, ReplyHead
from paddock_protocol import operations


def test_fields_that_a_newer_daemon_adds_are_ignored_at_any_depth():
    server = {"name": "s", "transport": "stdio", "enabled": True, "authentication": "none"}
    server["toolPolicy"] = {"mode": "all", "tools": [], "newer": 1}
    server["settings"] = {"newer": 1, "env": {"newer": "kept"}, "oauth": {"newer": 1}}
    reply = {"data": {"version": 1, "servers": [server | {"newer": 1}], "newer": 1}}
    (read,) = (
        ApiCall(operations.EXPORT_CONFIG).result(ReplyHead(200), json.dumps(reply).encode()).servers
    )
    assert read.settings.env == {"newer": "kept"}
