"""A real daemon beside the model. Each action is done to both, and its effects are compared."""

import itertools
import sys
from collections import Counter

from tests.stress.model import (
    ARGUMENTS_DENIED,
    DENIED,
    EXPIRED,
    FENCED,
    HELD,
    MARKING,
    OK,
    REJECTED,
    RULED,
    RULES,
    UNAVAILABLE,
    Call,
    Edition,
    Server,
    Session,
    tag_of,
)
from tests.support.daemon import SERVERS, data, definition, error
from tests.support.governing import approvals
from tests.support.harness import MODERN, refusal_of, text_of
from tests.support.waiting import eventually

TOOLS = ("echo", "danger", "hang", "crash")
CANCELLED = "cancelled"
RACING = "racing"
BUSY = (409, "environment_busy")
FLAWS = {
    "stale": ({"etag": "of another time"}, (409, "mcp_revision_conflict")),
    "invalid": ({"confinement": {"broker": {"ABSENT": ["a.test"]}}}, (400, "invalid_request")),
}

_numbers = itertools.count()


def outcome_of(response):
    return OK if "result" in response else refusal_of(response)


def _rules_named(name):
    return [{"tools": [RULED], **rule} for rule in RULES[name][0]]


class World:
    def __init__(self, daemon):
        self.daemon = daemon
        self.servers, self.sessions, self.editions, self.leases = [], [], [], []
        self.calls = {}
        self.marks = set()
        self.seen = Counter()

    @property
    def hanging(self):
        return [call for call in self.calls.values() if call.outcome is None]

    @property
    def held(self):
        return [call for call in self.calls.values() if call.outcome == HELD]

    @property
    def rolling_back(self):
        return any(lease.startswith("rollbacks") for lease in self.leases)

    def create(self, policy):
        name = f"server{next(_numbers)}"
        edition, body = self._define(name, policy, enabled=True)
        if created := self._unless_locked(self.daemon.api.post("mcp-servers", json=body), 201):
            self.servers.append(Server(data(created, 201)["id"], name, edition, self.marks))

    def put(self, server, policy, enabled):
        edition, body = self._define(server.name, policy, enabled)
        reply = self.daemon.api.put(server.path, json=body | {"revision": server.revision})
        if self._unless_locked(reply, 200):
            server.edition, server.keyed = edition, False
            self._fence(server)

    def put_stale(self, server, policy):
        _, body = self._define(server.name, policy, enabled=True)
        reply = self.daemon.api.put(server.path, json=body | {"revision": server.revision - 1})
        error(reply, 409, "environment_busy" if self.leases else "mcp_revision_conflict")

    def isolate(self, server, isolated):
        body = {"revision": server.revision, "isolation": "session" if isolated else "shared"}
        if self._unless_locked(self.daemon.api.put(f"{server.path}/settings", json=body), 200):
            server.isolated = isolated
            self._fence(server)

    def patch(self, server, policy=None, rules=None, isolated=None, keyed=None, flaw=None):
        """Parts that are None stay. Returns the code of the refusal, or what the patch did."""
        path, api = f"{server.path}/config", self.daemon.api
        before = self._traces(server)
        body, edition = {"etag": before[0]["etag"]}, server.edition
        if policy is not None:
            edition, given = self._define(server.name, policy, enabled=True)
            body |= given | {"material": None}
        if rules is not None:
            body["rules"] = _rules_named(rules) or None
        if isolated is not None:
            body["settings"] = {"isolation": "session" if isolated else None}
        if keyed is not None:
            body["material"] = {"env": {"API_KEY": f"key-{next(_numbers):016}" if keyed else None}}
        has_key = server.keyed and policy is None if keyed is None else keyed
        fences = bool(policy) or isolated not in (None, server.isolated) or has_key != server.keyed
        flawed, refusal = FLAWS.get(flaw, ({}, None))
        refusal = refusal or (BUSY if fences and self.leases else None)
        rotates = keyed and not fences and not refusal
        if rotates:
            # The model has one process where a rotation would leave the old one running too.
            for call in self.hanging:
                if call.session.server is server:
                    self.cancel(call)

        foreseen = api.patch(path, json=body | flawed, params={"dryRun": True})
        assert self._traces(server) == before
        reply = api.patch(path, json=body | flawed)

        if refusal:
            error(foreseen, *refusal)
            error(reply, *refusal)
            assert self._traces(server) == before
            return refusal[1]
        consequences = [each["code"] for each in data(foreseen)["consequences"]]
        if has_key and not server.keyed:
            assert consequences.pop() == "runs_apart"
        drops_key = server.keyed and not has_key
        if keyed and server.keyed:
            consequences.remove("credentials_replaced")
        assert consequences == ["sessions_fenced"] * fences + ["credentials_dropped"] * drops_key
        stored = data(api.get(f"{server.path}/credentials"))
        assert stored == {"stored": ["API_KEY"] * has_key, "missing": []}
        assert data(reply) == self._traces(server)[0]
        assert data(reply)["revision"] == server.revision + fences
        server.edition, server.keyed = edition, has_key
        server.isolated = server.isolated if isolated is None else isolated
        if fences:
            self._fence(server)
        if rules not in (None, server.rules):
            self._bind_held_calls(server, rules)
        return "fenced" if fences else "rotated" if rotates else "not fenced"

    def delete(self, server):
        if self._unless_locked(self.daemon.api.delete(server.path), 204):
            server.deleted = True
            self.servers.remove(server)
            self._fence(server)

    def suspend(self, server, suspended):
        verb = "PUT" if suspended else "DELETE"
        assert self.daemon.api.request(verb, f"{server.path}/suspension").is_success
        server.suspended = suspended
        self._fail(UNAVAILABLE, lambda session: suspended and session.server is server)
        self._withdraw(UNAVAILABLE, lambda session: suspended and session.server is server)

    def put_rules(self, server, name):
        """It works while the lock is held."""
        body = {"version": server.rules_version, "rules": _rules_named(name)}
        data(self.daemon.api.put(f"{server.path}/rules", json=body))
        error(self.daemon.api.put(f"{server.path}/rules", json=body), 409, "mcp_revision_conflict")
        self._bind_held_calls(server, name)

    def decide(self, call, decision):
        data(self.daemon.api.put(f"approvals/{call.approval_id}", json={"decision": decision}))
        self._decide_in_vain(call)
        self._settle(call, self._admit(call, approved=True) if decision == "allow" else {REJECTED})

    def allow_for_session(self, call):
        body = {"decision": "allow", "for": "session"}
        data(self.daemon.api.put(f"approvals/{call.approval_id}", json=body))
        session = call.session
        if not session.stateless:
            session.waived.append(call.asked_by)
        for each in self.held:
            if each is call or (each.session is session and each.asked_by in session.waived):
                self._settle(each, self._admit(each, approved=True))

    def mark(self, session):
        call, expected = self._send(session, MARKING)
        self._settle(call, expected)
        if call.outcome == OK:
            self.marks.add(session.server.name)
            self._judge_held_calls()

    def clear_marks(self, by_run):
        if not by_run:
            assert self.daemon.api.delete("marks").status_code == 204
        is_cleared = not (by_run and self.leases)
        if by_run:
            self.take_lease("runs", fresh=True)
        if is_cleared:
            self.marks.clear()

    def restart(self, server):
        assert self.daemon.api.post(f"{server.path}/restart").is_success
        self._fail(UNAVAILABLE, lambda session: session.server is server)

    def take_lease(self, kind, **options):
        reply = self.daemon.api.post(kind, json=options)
        if self.rolling_back or (self.leases and kind == "rollbacks"):
            error(reply, 409, "environment_busy")
            return
        self.leases.append(f"{kind}/{data(reply, 201)['id']}")
        self._fail(UNAVAILABLE, lambda session: self.rolling_back)

    def release_leases(self):
        while self.leases:
            assert self.daemon.api.delete(self.leases.pop()).status_code == 204

    def kill_daemon(self):
        """A bridge outlives the daemon. An HTTP client has lost its address."""
        for session in [session for session in self.sessions if session.face == "http"]:
            self.close(session)
        self.daemon.kill()
        self._fail(UNAVAILABLE, lambda session: True)
        self._withdraw(UNAVAILABLE, lambda session: True)
        for session in self.sessions:
            session.waived.clear()
        self.daemon.start()

    def open(self, server, face, version, binding, project):
        (folder := self.daemon.home / project).mkdir(exist_ok=True)
        options = {
            "plain": {},
            "follow": {"follow": True},
            "revision": {"revision": server.revision},
        }
        harness = self.daemon.harness(
            server.id, face, version, greet=False, cwd=folder, **options[binding]
        )
        session = Session(harness, server, face, binding, server.revision, folder)
        if refusals := session.refusals(None, rolling_back=self.rolling_back):
            hello = {"protocolVersion": version, "capabilities": {}}
            greeting = ("server/discover",) if version == MODERN else ("initialize", hello)
            assert outcome_of(harness.request(*greeting)) in refusals
            harness.close()
            return None
        harness.greet()
        self.sessions.append(session)
        return session

    def sessions_of(self, server):
        return [session for session in self.sessions if session.server is server]

    def close(self, session):
        session.harness.close()
        self.sessions.remove(session)
        for call in self.hanging + self.held:
            if call.session is session:
                self._see_cancelled(call)

    def list_tools(self, session):
        refusals = session.refusals(None, rolling_back=self.rolling_back)
        response = session.harness.request("tools/list")
        assert outcome_of(response) in (refusals or {OK}), (session, response)
        if not refusals:
            listed = {tool["name"] for tool in response["result"]["tools"]}.intersection(TOOLS)
            assert listed == set(filter(session.server.edition.allows, TOOLS)), (session, listed)

    def call(self, session, tool, is_good=True):
        call, expected = self._send(session, tool, is_good)
        if expected == {HELD}:
            call.asked_by = session.server.asking_rule
            call.outcome, call.approval_id = (
                HELD,
                eventually(lambda: self._approvals().get(call.tag)),
            )
        elif expected == {OK} and tool == "hang":
            eventually(call.has_arrived)
        elif expected == {OK} and tool == "crash":
            session.server.crashes += 1
            self._fail(UNAVAILABLE, lambda other: other.process == session.process)
            assert call.has_arrived()
        else:
            self._settle(call, expected)

    def race(self, server, tools, policy):
        """Calls on their way during a PUT may meet either side of it."""
        sent = [self._send(each, tool) for tool in tools for each in self.sessions_of(server)]
        for call, _ in sent:
            call.outcome = RACING
        before = server.revision
        hanging = [call for call in self.hanging if call.session.server is server]
        self.put(server, policy, enabled=True)
        for call, expected in sent:
            if server.revision != before:
                expected.update({FENCED}, self._admit(call))
            self._settle(call, expected)
        # A process that answers a fenced call is killed, perhaps before it reads any cancellation.
        fenced = [call for call, _ in sent if call.outcome == FENCED and call.may_reach]
        if server.revision != before and not any(call.has_arrived() for call in fenced):
            for call in hanging:
                eventually(call.was_cancelled_at_server)

    def cancel(self, call):
        call.session.harness.cancel(call.request_id)
        self._see_cancelled(call)

    def judge_configuration(self):
        stored = {each["id"]: each["revision"] for each in data(self.daemon.api.get("mcp-servers"))}
        assert stored == {server.id: server.revision for server in self.servers}, stored

    def judge_processes(self):
        """A call in flight has a process in its own folder, unless its server has a key."""
        for server in self.servers:
            shown = self.daemon.status({"id": server.id}).get("projects", [])
            folders = {each["project"] for each in shown}
            hanging = (call.session for call in self.hanging if call.session.server is server)
            needed = {str(session.folder) for session in hanging}
            assert not folders if server.keyed else needed <= folders, (server, shown)

    def judge_approvals(self):
        assert self._approvals() == {call.tag: call.approval_id for call in self.held}

    def judge_marks(self):
        is_named = any(server.rules.startswith("after") for server in self.servers)
        listed = {mark["server"] for mark in data(self.daemon.api.get("marks"))}
        assert listed == (self.marks if is_named else set())

    def judge_arrivals(self):
        arrivals = Counter()
        for edition in self.editions:
            for tag in filter(None, map(tag_of, edition.received())):
                call = self.calls[tag]
                assert edition.allows(call.tool), f"a denied call reached {edition}: {call}"
                assert edition in call.may_reach, f"a refused call reached {edition}: {call}"
                arrivals[call] += 1
        for call in self.calls.values():
            permitted = {OK: (1,), DENIED: (0,)}.get(call.outcome, (0, 1))
            assert arrivals[call] in permitted, f"{arrivals[call]} arrivals of {call}"

    def finish(self):
        """Ends every call, and judges the whole history once no process can add to it."""
        self.release_leases()
        for server in list(self.servers):
            self.delete(server)
        self.clear_marks(by_run=False)
        # A rollback is granted only when every process has gone.
        self.take_lease("rollbacks")
        self.release_leases()
        for session in list(self.sessions):
            self.list_tools(session)
            self.close(session)
        self.judge_arrivals()
        for call in self.calls.values():
            assert call.count_answers() == (call.outcome != CANCELLED), call
            if call.approval_id:
                self._decide_in_vain(call)

    def _define(self, name, policy, enabled):
        edition = Edition(self.daemon.home / f"{next(_numbers)}.record", policy, enabled)
        self.editions.append(edition)
        args = ["-S", str(SERVERS / "scripted.py"), "--record", str(edition.record)]
        fields = {"command": sys.executable, "args": args, "toolPolicy": policy, "enabled": enabled}
        return edition, definition(name, **fields, material={})

    def _bind_held_calls(self, server, rules):
        server.rules, server.rules_version = rules, server.rules_version + 1
        self._judge_held_calls()

    def _judge_held_calls(self):
        for call in self.held:
            verdict = call.session.server.verdict(call)
            if verdict == HELD:
                call.asked_by = call.session.server.asking_rule
            elif verdict != OK:
                self._settle(call, {REJECTED if verdict == EXPIRED else verdict})

    def _traces(self, server):
        """All that a change of its configuration would alter."""
        api = self.daemon.api
        events = [
            data(api.get("events", params={"server": server.id, "type": kind, "limit": 1}))
            for kind in ("*.updated", "credentials.*")
        ]
        return data(api.get(f"{server.path}/config")), data(api.get(f"{server.path}/rules")), events

    def _unless_locked(self, reply, status):
        if self.leases:
            error(reply, 409, "environment_busy")
            return None
        assert reply.status_code == status, reply.text
        return reply

    def _send(self, session, tool, is_good=True):
        tag = f"call{next(_numbers)}"
        arguments = {"echo": {"text": tag}, RULED: {"value": {"tag": tag, "good": is_good}}}.get(
            tool
        )
        request_id = session.harness.send_call(tool, arguments, _meta={"tag": tag})
        call = self.calls[tag] = Call(session, tool, tag, request_id, is_good=is_good)
        return call, self._admit(call)

    def _admit(self, call, approved=False):
        """The outcomes that the call may have if the daemon reads it now."""
        refusals = call.session.refusals(call.tool, rolling_back=self.rolling_back)
        verdict = OK if approved else call.session.server.verdict(call)
        if verdict == HELD and call.session.server.asking_rule in call.session.waived:
            verdict = OK
            self.seen["waived"] += 1
        if verdict in (HELD, EXPIRED) and not refusals:
            self.seen[verdict, call.session.server.rules] += 1
            return {HELD if verdict == HELD else REJECTED}
        refusals |= {verdict} & {DENIED, ARGUMENTS_DENIED}
        if not refusals:
            call.may_reach.append(call.session.server.edition)
        return refusals or {OK}

    def _settle(self, call, expected):
        response = call.session.harness.response(call.request_id)
        call.outcome = outcome_of(response)
        assert call.outcome in expected, (call, response)
        if call.outcome == OK and call.tool == "echo":
            assert text_of(response) == call.tag, (call, response)

    def _fail(self, refusal, affects):
        failed = [call for call in self.hanging if affects(call.session)]
        for call in failed:
            self._settle(call, {refusal})
        return failed

    def _withdraw(self, refusal, affects):
        for call in self.held:
            if affects(call.session):
                self._settle(call, {refusal})

    def _approvals(self):
        return {each["arguments"]["value"]["tag"]: each["id"] for each in approvals(self.daemon)}

    def _decide_in_vain(self, call):
        reply = self.daemon.api.put(f"approvals/{call.approval_id}", json={"decision": "allow"})
        error(reply, 404, "approval_not_found")

    def _fence(self, server):
        server.revision += 1
        server.crashes = 0
        self._withdraw(FENCED, lambda session: session.server is server)
        failed = self._fail(FENCED, lambda session: session.server is server)
        # In a race, `race` checks the cancellations once it knows what else the process received.
        if not any(call.outcome == RACING for call in self.calls.values()):
            for call in failed:
                eventually(call.was_cancelled_at_server)

    def _see_cancelled(self, call):
        was_held, call.outcome = call.outcome == HELD, CANCELLED
        eventually(
            lambda: (
                call.tag not in self._approvals() if was_held else call.was_cancelled_at_server()
            )
        )
