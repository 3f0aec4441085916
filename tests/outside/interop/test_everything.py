"""npm's server-everything over each transport, with the official SDK as client in each era."""

import contextlib

import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError

from tests.support.daemon import deny
from tests.support.harness import LEGACY, MODERN
from tests.support.published import RemoteEverything, npm_server, on_asyncio, sdk_client
from tests.support.shared_daemon import shared_daemon


@pytest.fixture(scope="module", params=["stdio", "http", "sse"])
def everything(request):
    with contextlib.ExitStack() as stack:
        if request.param == "stdio":
            fields = npm_server("everything", "stdio")
        else:
            fields = stack.enter_context(RemoteEverything(request.param)).fields
        daemon = stack.enter_context(shared_daemon())
        yield daemon, daemon.add("everything", **fields, toolPolicy=deny("get-env"))


@pytest.fixture(params=[LEGACY, MODERN])
def version(request):
    return request.param


@pytest.fixture
def connect(everything, face, version):
    mode = "auto" if version == MODERN else "legacy"
    return lambda **options: sdk_client(*everything, face, mode=mode, **options)


def test_a_check_lists_what_the_policy_allows(everything):
    daemon, server = everything
    check = daemon.check(server)
    assert check["status"] == "connected"
    names = {tool["name"] for tool in check["tools"]}
    assert "echo" in names
    assert "get-env" not in names


@on_asyncio
async def test_tools(connect, version):
    reports = []

    async def note_progress(progress, total, message):
        reports.append(progress)

    async with connect() as client:
        assert client.protocol_version == version
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert "get-sum" in names
        assert "get-env" not in names
        with pytest.raises(MCPError) as denial:
            await client.call_tool("get-env")
        assert denial.value.data == {"code": "mcp_tool_denied"}
        assert "42" in (await client.call_tool("get-sum", {"a": 40, "b": 2})).content[0].text
        assert "image" in {part.type for part in (await client.call_tool("get-tiny-image")).content}
        weather = await client.call_tool("get-structured-content", {"location": "Chicago"})
        assert "temperature" in weather.structured_content
        slow = {"duration": 0.3, "steps": 3}
        await client.call_tool("trigger-long-running-operation", slow, None, note_progress)
        assert reports[:2] == [1, 2]


@on_asyncio
async def test_resources_prompts_and_completion(connect):
    async with connect() as client:
        first = (await client.list_resources()).resources[0]
        assert (await client.read_resource(first.uri)).contents[0].text
        assert (await client.list_resource_templates()).resource_templates
        prompt = await client.get_prompt("args-prompt", {"city": "Oslo"})
        assert "Oslo" in prompt.messages[0].content.text
        reference = types.PromptReference(name="completable-prompt")
        completed = await client.complete(reference, {"name": "department", "value": "Eng"})
        assert completed.completion.values == ["Engineering"]


@on_asyncio
async def test_elicitation_and_sampling(connect):
    async def fill_in(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def sample(context, params):
        content = types.TextContent(text=params.messages[0].content.text.upper())
        return types.CreateMessageResult(role="assistant", content=content, model="parrot")

    async with connect(elicitation_callback=fill_in, sampling_callback=sample) as client:
        elicited = await client.call_tool("trigger-elicitation-request")
        assert any("Ada" in part.text for part in elicited.content)
        sampled = await client.call_tool("trigger-sampling-request", {"prompt": "neigh"})
        assert "NEIGH" in sampled.content[0].text
