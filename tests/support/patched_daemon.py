"""Runs `paddock` with changes that only a test wants: PATCH[,PATCH] ARGUMENTS..."""

import json
import os
import signal
import sys
from functools import partial

import trio
import trio.testing

from paddock_agent.cli.main import main
from paddock_protocol import eras, rawjson
from paddock_supervisor.downstream.session import Session
from paddock_supervisor.pipeline import filters
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.upstream import unmatched


class Probe(Filter):
    """Logs each step of a tool call, and raises in the step that its `_meta.raiseIn` names.

    It holds a call until the file `_meta.holdUntil` exists, and lets later ones pass it if
    `_meta.mayBePassed`. It rewrites a question's `message`.
    """

    def __init__(self):
        self.raises_in = {}

    def admit(self, exchange):
        if exchange.record in self.raises_in:
            return None
        meta = eras.meta_of(exchange.request.params)
        self.raises_in[exchange.record] = rawjson.get(meta, "raiseIn")
        self.note("admit", exchange.record)

        async def hold():
            while gate and not os.path.exists(gate):  # noqa: ASYNC110
                await trio.sleep(0.02)
            self.note("hold", exchange.record)

        gate = rawjson.get(meta, "holdUntil")
        if gate or self.raises_in[exchange.record] == "hold":
            return Wait(hold, keeps_place=not rawjson.get(meta, "mayBePassed"))
        return None

    def before_send(self, exchange, attempt):
        self.note("before_send", exchange.record)

    def rewrite_reply(self, exchange, reply):
        self.note("rewrite_reply", exchange.record)
        return reply

    def rewrite_message(self, exchange, method, params):
        if exchange:
            self.note("rewrite_message", exchange.record)
            if "message" in params:
                return {**params, "message": rawjson.raw("probed")}
        elif rawjson.get(params, "data") == "raise":
            raise RuntimeError("the probe was told to fail")
        return params

    def ended(self, call):
        self.note("ended", call, call.outcome)

    def note(self, step, call, *details):
        if call.tool is not None:
            os.write(2, json.dumps({"probe": [step, call.tool, *details]}).encode() + b"\n")
        if self.raises_in.get(call) == step:
            raise RuntimeError("the probe was told to fail")


def probe():
    filters_for = filters.filters_for
    filters.filters_for = lambda *parts: [Probe(), *filters_for(*parts)]


def tasks_only():
    """Every request waits in a task before it is relayed, and those waits end in any order."""
    relay = Session._relay

    def relay_after_wait(session, exchange):
        exchange.step_after(Wait(trio.lowlevel.checkpoint), partial(relay, session))

    Session._relay = relay_after_wait


def impatient():
    unmatched.SILENCE_SECONDS = 1


def jumping_clock():
    """Each SIGUSR1 moves the daemon's clock five seconds ahead."""
    clock = trio.testing.MockClock(rate=1)
    signal.signal(signal.SIGUSR1, lambda *_: clock.jump(5))
    trio.run = partial(trio.run, clock=clock)


if __name__ == "__main__":
    for patch in sys.argv.pop(1).split(","):
        globals()[patch.replace("-", "_")]()
    main()
