"""Any order of changes, rules, decisions, leases, sessions, calls and crashes keeps these promises.

No denied, fenced or unapproved call reaches a server, and none reaches it twice or is decided
twice. Each gets exactly one answer unless it was cancelled, and revisions only rise. A refused
patch leaves no trace, and a dry run says what the patch then does. A mark binds every session until
it is cleared, a held call expires, and an allowance for a session covers no other. All of it holds
in each project.
"""

from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.stress.model import (
    ARGUMENTS_DENIED,
    DENIED,
    EXPIRED,
    FENCED,
    HELD,
    OK,
    REJECTED,
    RULED,
    RULES,
    UNAVAILABLE,
)
from tests.stress.world import CANCELLED, FLAWS, TOOLS, World
from tests.support.daemon import ALL_TOOLS, allow, deny
from tests.support.harness import LEGACY, MODERN

# The daemon waits longer after each crash in a row, which would only slow the test.
MOST_CRASHES = 2
MOST_SESSIONS = 4

policies = st.sampled_from(
    [ALL_TOOLS, deny("danger"), deny("echo", "crash"), allow("echo", "hang", RULED), allow()]
)
manners = st.tuples(
    st.sampled_from(["bridge", "http"]),
    st.sampled_from([LEGACY, MODERN]),
    st.sampled_from(["plain", "follow", "revision"]),
    st.sampled_from(["app", "feature"]),
)
quick_tools = st.lists(st.sampled_from(["echo", "danger"]), min_size=1, max_size=6)
patches = st.tuples(
    st.none() | policies,
    st.none() | st.sampled_from(list(RULES)),
    st.none() | st.booleans(),
    st.none() | st.booleans(),
)
servers = st.tuples(st.sampled_from([0, 1]), manners)


class Machine(RuleBasedStateMachine):
    def __init__(self, daemon, outcomes, patched, verdicts):
        super().__init__()
        self.world = World(daemon)
        self.outcomes, self.patched, self.verdicts = outcomes, patched, verdicts
        self.daemon_was_killed = False

    @initialize(policy=policies, rules=st.sampled_from(list(RULES)), manner=manners)
    def begin(self, policy, rules, manner):
        self.world.create(deny("danger"))
        self.world.create(policy)
        # A mark, an expiry and an allowance for a session are as rare as the decisions below.
        self.put_rules((0, manner), "after, ask")
        self.mark((0, manner))
        self.allow_for_session((0, manner))
        self.put_rules((0, manner), "ask briefly")
        self.clear_marks((0, manner), by_run=False)
        for server, name in zip(self.world.servers, ["only good", rules], strict=True):
            self.world.put_rules(server, name)
        # Few histories would reach a decision or a rotation by chance, so each begins with them.
        for decision in ("allow", "deny"):
            self.decide((0, manner), [decision])
        self.world.patch(self.world.servers[1], keyed=True)
        self.rotate((1, manner))

    @rule(choice=servers, rules=st.sampled_from(list(RULES)))
    def put_rules(self, choice, rules):
        with self.in_use(*choice) as server:
            self.world.put_rules(server, rules)

    @rule(choice=servers, decisions=st.permutations(["allow", "deny", "cancel"]))
    def decide(self, choice, decisions):
        with self.in_use(*choice):
            for call, decision in zip(self.world.held, decisions, strict=False):
                if decision == "cancel":
                    self.world.cancel(call)
                else:
                    self.world.decide(call, decision)

    @rule(choice=servers)
    def allow_for_session(self, choice):
        with self.in_use(*choice) as server:
            for call in self.world.held[-1:]:
                self.world.allow_for_session(call)
            for session in self.world.sessions_of(server):
                self.world.call(session, RULED)

    @rule(choice=servers)
    def mark(self, choice):
        with self.in_use(*choice) as server:
            for session in self.world.sessions_of(server)[-1:]:
                self.world.mark(session)

    @rule(choice=servers, by_run=st.booleans())
    def clear_marks(self, choice, by_run):
        with self.in_use(*choice):
            self.world.clear_marks(by_run)

    @rule(choice=servers, policy=policies, enabled=st.sampled_from([True, True, True, False]))
    def put(self, choice, policy, enabled):
        with self.in_use(*choice) as server:
            self.world.put(server, policy, enabled)
            if server.revision > 1:
                self.world.put_stale(server, ALL_TOOLS)

    @rule(choice=servers, tools=quick_tools, policy=policies)
    def call_during_a_put(self, choice, tools, policy):
        with self.in_use(*choice) as server:
            self.world.race(server, tools, policy)

    @rule(choice=servers, isolated=st.booleans())
    def change_settings(self, choice, isolated):
        with self.in_use(*choice) as server:
            self.world.isolate(server, isolated)

    @rule(choice=servers, patch=patches)
    def patch(self, choice, patch):
        with self.in_use(*choice) as server:
            for flaw in (*FLAWS, None):
                self.patched[self.world.patch(server, *patch, flaw)] += 1

    @rule(choice=servers)
    def rotate(self, choice):
        with self.in_use(*choice) as server:
            self.patched[self.world.patch(server, keyed=True)] += 1

    @rule(choice=servers, patch=patches)
    def patch_during_a_run_and_after_it(self, choice, patch):
        with self.in_use(*choice) as server:
            self.world.take_lease("runs")
            self.patched[self.world.patch(server, *patch)] += 1
            self.world.release_leases()
            self.patched[self.world.patch(server, *patch)] += 1

    @rule(choice=servers, policy=policies)
    def replace_server(self, choice, policy):
        with self.in_use(*choice) as server:
            self.world.delete(server)
            self.world.create(policy)

    @rule(choice=servers, suspended=st.booleans())
    def suspend(self, choice, suspended):
        with self.in_use(*choice) as server:
            self.world.suspend(server, suspended)

    @rule(choice=servers)
    def restart(self, choice):
        with self.in_use(*choice) as server:
            self.world.restart(server)

    @rule(choice=servers, tool=st.sampled_from(TOOLS))
    def call(self, choice, tool):
        with self.in_use(*choice) as server:
            for session in self.world.sessions_of(server):
                if tool != "crash" or server.crashes < MOST_CRASHES:
                    self.world.call(session, tool)

    @rule(choice=servers, whole_session=st.booleans())
    def give_up(self, choice, whole_session):
        with self.in_use(*choice):
            for call in self.world.hanging[-1:]:
                if whole_session:
                    self.world.close(call.session)
                else:
                    self.world.cancel(call)

    @rule(choice=servers, kind=st.sampled_from(["runs", "rollbacks"]))
    def take_lease(self, choice, kind):
        with self.in_use(*choice):
            self.world.take_lease(kind)

    @precondition(lambda self: self.world.leases)
    @rule(choice=servers)
    def release_leases(self, choice):
        with self.in_use(*choice):
            self.world.release_leases()

    @precondition(lambda self: not self.daemon_was_killed)
    @rule(choice=servers)
    def kill_daemon(self, choice):
        self.daemon_was_killed = True
        with self.in_use(*choice):
            self.world.kill_daemon()

    @contextmanager
    def in_use(self, index, manner):
        """Open a session with calls in flight before a step, and use every session after it."""
        server = self.world.servers[index]
        if session := self.world.open(server, *manner):
            self.world.call(session, "hang")
            for is_good in (True, False):
                self.world.call(session, RULED, is_good)
        yield server
        for session in self.world.sessions_of(server):
            self.world.list_tools(session)
            self.world.call(session, "danger")
            self.world.call(session, "echo")
        for session in self.world.sessions[:-MOST_SESSIONS]:
            self.world.close(session)

    @invariant()
    def revisions_rise_by_one_at_each_change(self):
        self.world.judge_configuration()

    @invariant()
    def servers_received_only_what_they_should(self):
        self.world.judge_arrivals()

    @invariant()
    def each_project_has_its_own_process(self):
        self.world.judge_processes()

    @invariant()
    def just_the_held_calls_wait_for_a_decision(self):
        self.world.judge_approvals()

    @invariant()
    def marks_last_until_they_are_cleared(self):
        self.world.judge_marks()

    def teardown(self):
        self.world.finish()
        self.verdicts.update(self.world.seen)
        self.outcomes.update(call.outcome for call in self.world.calls.values())
        if any(call.approval_id and call.outcome == OK for call in self.world.calls.values()):
            self.outcomes["approved"] += 1


@pytest.mark.own_daemon
def test_any_history_keeps_the_promises(daemon):
    outcomes, patched, verdicts = Counter(), Counter(), Counter()
    run_state_machine_as_test(
        lambda: Machine(daemon, outcomes, patched, verdicts),
        settings=settings(
            max_examples=8,
            stateful_step_count=15,
            derandomize=True,
            deadline=None,
            # Each attempt at a shorter history costs seconds. The failing one is printed whole.
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    print(outcomes, patched, verdicts)
    assert {"waived", (HELD, "after, ask"), (EXPIRED, "ask briefly")} <= set(verdicts)
    refusals = {DENIED, ARGUMENTS_DENIED, REJECTED, FENCED, UNAVAILABLE}
    assert set(outcomes) == {OK, "approved", CANCELLED, *refusals}
    refused = {"invalid_request", "mcp_revision_conflict", "environment_busy"}
    assert set(patched) == {"fenced", "not fenced", "rotated", *refused}
