import msgspec
import pytest

from paddock_agent.toolsets.search import MOST_BYTES, FoundTool, fitted, ranked

TOOLS = [
    FoundTool(server=server, name=name, description=description)
    for server, name, description in [
        ("fs", "write_file", "Write a file. Read it first."),
        ("fs", "read_file", "Give the contents of a file."),
        ("fs", "read", None),
        ("github", "createPullRequest", "Propose a change to a repository."),
        ("github", "list_issues", "List the issues of a repository."),
        ("maps", "weather", "查询城市的天气预报"),
    ]
]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("read a file", "read_file"),
        ("read", "read"),
        ("PULL request", "createPullRequest"),
        ("createpullrequest", "createPullRequest"),
        ("github issue", "list_issues"),
        ("the contents", "read_file"),
        ("天气", "weather"),
    ],
)
def test_the_best_match_comes_first(query, best):
    assert ranked(TOOLS, query)[0].name == best


def test_no_query_matches_all_and_a_strange_one_nothing():
    assert ranked(TOOLS, " ") == TOOLS
    assert ranked(TOOLS, "kubernetes") == []


def test_the_answer_is_bounded_by_leaving_schemas_out():
    schema = {"description": "x" * 5000}
    tools = [FoundTool(server="s", name=f"t{n}", input_schema=schema) for n in range(50)]
    answer = fitted(tools)
    assert [tool.name for tool in answer] == [tool.name for tool in tools]
    assert (answer[0].input_schema, answer[-1].input_schema) == (schema, None)
    assert sum(len(msgspec.json.encode(tool)) for tool in answer) <= MOST_BYTES


def test_the_best_match_keeps_its_schema_but_not_an_endless_description():
    schema = {"description": "x" * MOST_BYTES}
    (only,) = fitted(
        [FoundTool(server="s", name="t", description="y" * 10**6, input_schema=schema)]
    )
    assert only.input_schema == schema
    assert len(only.description) == 2000
