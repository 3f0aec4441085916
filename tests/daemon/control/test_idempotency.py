import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.daemon import BIN, data, definition, error
from tests.support.waiting import eventually

CHILD = {"environmentId": "child", "controlToken": "the-token-of-the-child"}


@pytest.fixture
def key(request):
    return {"Idempotency-Key": request.node.name}


def holders(daemon):
    return daemon.status()["lock"]["holders"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("runs", {"label": "nightly"}),
        ("rollbacks", {}),
        ("tokens", {"name": "metrics", "role": "read"}),
        ("mcp-servers", definition("one", command="true")),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_requests_with_one_key_have_one_effect_and_one_reply(daemon, key, path, body):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: daemon.api.post(path, json=body, headers=key), range(4)))
    respelled = json.dumps(dict(reversed(body.items())), indent=1)
    replies.append(daemon.api.post(path, content=respelled, headers=key))
    assert {(r.status_code, r.text, r.headers["X-Request-Id"]) for r in replies} == {
        (201, replies[0].text, replies[0].headers["X-Request-Id"])
    }
    assert sum("Idempotent-Replayed" not in reply.headers for reply in replies) == 1
    assert len([event for event in daemon.events() if "by" in event]) == 1


def test_the_same_key_with_another_request_is_refused(daemon, key):
    run = data(daemon.api.post("runs", json={"label": "a"}, headers=key), 201)
    for path, body in ("runs", {"label": "b"}), ("rollbacks", {}):
        error(daemon.api.post(path, json=body, headers=key), 422, "idempotency_key_reused")
    assert [(each["id"], each["label"]) for each in holders(daemon)] == [(run["id"], "a")]


def test_a_deletion_and_a_refusal_are_repeated_too(daemon, key):
    path = f"runs/{data(daemon.api.post('runs'), 201)['id']}"
    other = {"Idempotency-Key": "a refused rollback"}
    refused = error(daemon.api.post("rollbacks", headers=other), 409, "environment_busy")
    assert [daemon.api.delete(path, headers=key).status_code for _ in range(2)] == [204, 204]
    error(daemon.api.delete(path), 404, "lease_not_found")
    assert daemon.api.post("rollbacks", headers=other).json()["error"] == refused


def test_a_request_whose_client_has_left_runs_on_for_the_retry(daemon, key):
    server = daemon.add(
        "slow", command="sh", args=["-c", f"until [ -e {daemon.home}/go ]; do sleep .05; done"]
    )
    path = f"mcp-servers/{server['id']}/check"
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(daemon.runtime_dir / "control.sock"))
        client.sendall(
            f"POST /v1/environments/local/{path} HTTP/1.1\r\nHost: paddock\r\n"
            f"Authorization: Bearer {daemon.token('control')}\r\n"
            f"Idempotency-Key: {key['Idempotency-Key']}\r\n\r\n".encode()
        )
        eventually(lambda: daemon.status(server)["state"] == "starting")
    (daemon.home / "go").touch()
    reply = daemon.api.post(path, headers=key)
    (daemon.home / "go").unlink()
    assert (reply.status_code, reply.headers["Idempotent-Replayed"]) == (200, "true")
    assert len(daemon.events("server.checked")) == 1


def test_a_key_gives_no_token_the_reply_to_another(daemon, key):
    request = {"name": "alice", "role": "approve"}
    token = data(daemon.api.post("tokens", json=request, headers=key), 201)["token"]
    as_alice = key | {"Authorization": f"Bearer {token}"}
    error(daemon.api.post("tokens", json=request, headers=as_alice), 403, "forbidden")
    as_nobody = key | {"Authorization": ""}
    error(daemon.api.post("tokens", json=request, headers=as_nobody), 401, "unauthorized")
    # Nor does she learn that the key is in use, or take it from its owner.
    error(daemon.api.delete("calls/none", headers=as_alice), 404, "call_not_found")
    assert data(daemon.api.post("tokens", json=request, headers=key), 201)["token"] == token


def test_an_approver_cannot_push_the_control_planes_replies_out(start_daemon, key):
    with_little_room = (
        "import runpy, sys; from paddock_protocol import limits; limits.KEPT_REPLY_BYTES = 4096; "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    daemon = start_daemon(launcher=[sys.executable, "-c", with_little_room])

    def issue():
        request = {"name": "alice", "role": "approve"}
        return data(daemon.api.post("tokens", json=request, headers=key), 201)["token"]

    def fill_cache(token):
        for number in range(4):
            headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": str(number)}
            error(daemon.api.delete("calls/none", headers=headers), 404, "call_not_found")

    fill_cache(token := issue())
    assert issue() == token
    fill_cache(daemon.token("control"))
    assert issue() != token


@pytest.mark.own_daemon
def test_a_lease_is_found_by_its_key_after_a_kill(daemon):
    daemon.add_scripted()
    for path in "runs", "rollbacks":
        key = {"Idempotency-Key": path}
        first = data(daemon.api.post(path, json={"ttlSeconds": 600}, headers=key), 201)
        daemon.kill()
        daemon.start()
        error(daemon.api.post(path, json={}, headers=key), 422, "idempotency_key_reused")
        again = data(daemon.api.post(path, json={"ttlSeconds": 600}, headers=key), 201)
        # The daemon listens on another port now.
        for server in (*first.get("servers", ()), *again.get("servers", ())):
            del server["url"]
        assert again == first
        assert [each["id"] for each in holders(daemon)] == [first["id"]]
        daemon.api.delete(f"{path}/{first['id']}")


@pytest.mark.own_daemon
def test_a_fork_that_names_the_childs_token_can_be_repeated(daemon, key):
    parent_token, as_child = (
        daemon.token("control"),
        {"Authorization": "Bearer " + CHILD["controlToken"]},
    )
    for known in parent_token, daemon.token("harness"), "two words", "line\n":
        reply = daemon.api.post("fork", json=CHILD | {"controlToken": known})
        assert error(reply, 400, "invalid_request")["details"] == {"field": "controlToken"}
    assert data(daemon.api.post("fork", json=CHILD, headers=key)) == CHILD
    parent = daemon.api
    daemon.kill()
    daemon.start()
    assert daemon.token("control") == CHILD["controlToken"]
    for headers in key, key | as_child:
        assert data(parent.post("fork", json=CHILD, headers=headers)) == CHILD
    # The parent's token opens nothing else, and nobody else can test a guess at the child's.
    for body in {"environmentId": "child"}, CHILD | {"controlToken": "guess"}:
        error(parent.post("fork", json=body, headers=key), 401, "unauthorized")
    error(parent.post("fork", json=CHILD, headers=key | {"Authorization": ""}), 401, "unauthorized")
    error(parent.get("../child/status"), 401, "unauthorized")


@pytest.mark.own_daemon
def test_a_repeated_fork_is_answered_only_once_the_fork_is_complete(daemon, key):
    server = daemon.add_scripted()
    daemon.check(server)
    # The fork waits for the parent's processes to end, which needs their keeper.
    keeper = psutil.Process(daemon.status(server)["pid"]).parent()
    keeper.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(daemon.api.post, "fork", json=CHILD, headers=key)
            eventually(lambda: daemon.token("control") == CHILD["controlToken"])
            with pytest.raises(httpx.ReadTimeout):
                daemon.api.post("fork", json=CHILD, headers=key, timeout=0.3)
        finally:
            keeper.resume()
    assert data(first.result()) == data(daemon.api.post("fork", json=CHILD, headers=key)) == CHILD


@pytest.mark.own_daemon
def test_the_parents_token_is_never_given_the_childs(daemon, key):
    data(daemon.api.post("fork", json={"environmentId": "child"}, headers=key))
    again = daemon.api.post("fork", json={"environmentId": "child"}, headers=key)
    error(again, 401, "unauthorized")


def test_credentials_that_are_stored_already_can_be_sent_again(daemon):
    values = {"API_KEY": "a-long-secret-value", "REGION": "eu"}
    server = daemon.add_scripted(material={"env": values})
    data(daemon.api.post("runs"), 201)
    assert data(daemon.rotate(server, env=values))["missing"] == []
    assert daemon.events("credentials.rotated") == []
    data(daemon.rotate(server, env=values | {"API_KEY": "another-secret-value"}))
    error(daemon.rotate(server, env={"REGION": "us"}), 400, "invalid_request")
    assert daemon.get(server)["revision"] == 1


def test_the_cli_gives_a_run_a_label_and_shows_it(daemon):
    shown = daemon.cli("run", "--label", "night\nly", "--", BIN / "paddock", "status")
    assert "(night ly): held for" in shown.stdout


@pytest.mark.parametrize("value", ["", "k" * 256, "é".encode()])
def test_a_malformed_key_is_refused(daemon, value):
    reply = daemon.api.post("runs", headers={"Idempotency-Key": value})
    assert error(reply, 400, "invalid_request")["details"] == {"field": "Idempotency-Key"}
