"""The client that the conformance suite runs: a Paddock daemon, an operator and a harness.

The suite gives the server's URL as the argument, and its own settings in variables. This adds
that server through the control API, logs in when Paddock says so, and uses all that is listed.
"""

import json
import os
import sys
import tempfile

from tests.support.daemon import Daemon
from tests.support.harness import MODERN
from tests.support.oauth_provider import login

LOGINS = 3
CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"
CAPABILITIES = {"elicitation": {}, "sampling": {}, "roots": {}}
SAMPLES = {"string": "text", "number": 2, "integer": 3, "boolean": True}


class LoginNeeded(Exception):
    pass


def main(url):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    fields = {"authentication": "oauth"} if scenario.startswith("auth/") else {}
    if "client_id" in context:
        fields["oauth"] = {"clientId": context["client_id"]}
        secret = context.get("client_secret") or context["private_key_pem"]
        fields["material"] = {"clientSecret": secret}
    # Given this URL, another scenario would try to fetch it, and nobody serves it.
    flags = ["--oauth-client-metadata-url", CLIENT_METADATA_URL] * (scenario == "auth/basic-cimd")
    # One scenario's server lists a tool, but answers no call.
    calls = [] if scenario == "json-schema-ref-no-deref" else context.get("toolCalls")
    with tempfile.TemporaryDirectory(prefix="paddock-") as home, Daemon(home, *flags) as daemon:
        server = daemon.add("judge", url=url, **fields)
        if scenario.startswith("auth/client-credentials"):
            daemon.put_settings(server, oauth={"grant": "client_credentials"})
        for logins in range(LOGINS + 1):
            try:
                use(daemon, calls)
                break
            except LoginNeeded:
                if logins == LOGINS:
                    raise
                login(daemon, server)


def use(daemon, calls):
    version = os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"]
    harness = daemon.harness("judge", "bridge", version, greet=False, capabilities=CAPABILITIES)
    try:
        harness.greet()
    except AssertionError:
        result_of(harness.greeting)
    offered = harness.greeting["result"]["capabilities"]
    tools = ask(harness, "tools/list")["tools"]
    if calls is None:
        calls = [{"name": tool["name"], "arguments": filled(tool["inputSchema"])} for tool in tools]
    for call in calls:
        ask(harness, "tools/call", call)
    if version == MODERN and "resources" in offered:
        for resource in ask(harness, "resources/list")["resources"]:
            ask(harness, "resources/read", {"uri": resource["uri"]})
    if version == MODERN and "prompts" in offered:
        for prompt in ask(harness, "prompts/list")["prompts"]:
            ask(harness, "prompts/get", {"name": prompt["name"]})


def ask(harness, method, params=None):
    """One request, with the questions that it brings answered in the way of either era."""
    request_id = harness.send(method, params)
    while "method" in (
        message := harness.take(lambda m: "id" in m and ("method" in m or m["id"] == request_id))
    ):
        harness.answer(message, accepted(message))
    result = result_of(message)
    if result.get("resultType") != "input_required":
        return result
    again = {"inputResponses": {key: accepted(q) for key, q in result["inputRequests"].items()}}
    if "requestState" in result:
        again["requestState"] = result["requestState"]
    return ask(harness, method, params | again)


def result_of(response):
    if response.get("error", {}).get("data", {}).get("code") == "mcp_authentication_required":
        raise LoginNeeded(response["error"]["message"])
    assert "result" in response, response
    return response["result"]


def accepted(elicitation):
    return {"action": "accept", "content": filled(elicitation["params"]["requestedSchema"])}


def filled(schema):
    """A form's defaults, and a sample for each other field that it requires."""
    return {
        name: field.get("default", SAMPLES.get(field.get("type")))
        for name, field in schema.get("properties", {}).items()
        if "default" in field or name in schema.get("required", ())
    }


if __name__ == "__main__":
    main(sys.argv[1])
