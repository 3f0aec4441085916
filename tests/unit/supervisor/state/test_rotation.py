import pytest

from paddock_protocol.errors import ControlError
from paddock_protocol.servers import Material, ServerSpec, ToolPolicy
from paddock_supervisor.state.records import ServerRecord

OLD, NEW = "old-key-0123456789", "new-key-9876543210"


def remote(variable, headers):
    spec = ServerSpec(
        name="remote",
        transport="http",
        url=f"http://127.0.0.1/mcp?key=$%7Bsecret:{variable}%7D",
        enabled=True,
        authentication="headers",
        tool_policy=ToolPolicy("all", []),
    )
    return ServerRecord.new(spec, Material(headers, {variable: OLD}))


@pytest.mark.parametrize("header", ["API_KEY", "api_key"])
def test_a_variables_name_lets_no_new_header_in(header):
    with pytest.raises(ControlError, match="neither a stored credential nor a missing name"):
        remote("API_KEY", {"Authorization": OLD}).rotated(Material({header: NEW}))


@pytest.mark.parametrize(("variable", "header"), [("API_KEY", "api_key"), ("api_key", "API_KEY")])
def test_a_header_that_is_named_like_a_variable_is_replaced_and_not_doubled(variable, header):
    record = remote(variable, {header: OLD}).rotated(Material({"Api_Key": NEW}))
    assert (record.material.headers, record.material.env) == ({header: NEW}, {variable: OLD})
