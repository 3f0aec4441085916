"""Stand-ins for the sessions and the connection of a router, and ways to drive it."""

import json

from msgspec import Raw

from paddock_protocol import rawjson


class Session:
    """Hears what is its own, with a call or without."""

    closed = False

    def __init__(self, *, stateless=False):
        self.stateless = stateless
        self.heard = []
        self.asked = []
        self.ask = self.asked.append

    def notify(self, method, params):
        self.heard.append((method, json.loads(rawjson.encode(params))))


class Listener:
    """Stands for a call's caller, and for the router's connection."""

    peer = None
    is_private = False

    def __init__(self, session=None):
        self.session = session
        self.heard = session.heard if session else []

    notify = broadcast = Session.notify

    def answer_for_folder(self, question):
        return False

    def take_question(self, question):
        return False

    def start(self, method, params, client):
        return self.router.start(method, params)

    def call_failed(self, call, failure):
        self.heard.append(("failed", call.id))

    def router_closed(self, failure):
        self.heard.append(("closed", failure.cause))


def start(router, *sessions, method="tools/call", **params):
    """A letter stands for a session that the test has no other use for."""
    named = {each: Session() if isinstance(each, str) else each for each in sessions}
    params = {key: rawjson.raw(value) for key, value in params.items()}
    return [
        router.start(method, params, Listener(named[each]), Raw(b'"mine"')) for each in sessions
    ]


def start_task(router, wire, session, task_id="t", **state):
    (call,) = start(router, session)
    wire.say(id=call.id, result={"task": {"taskId": task_id, "status": "working", **state}})
    return call


def is_refused(wire, cause=None, **params):
    """Whether a question that the server asks now is refused at once."""
    before = len(wire.sent)
    wire.say(cause, id=f"q{before}", method="elicitation/create", params=params)
    return any("error" in message for message in wire.sent[before:])
