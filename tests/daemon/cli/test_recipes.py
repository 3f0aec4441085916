"""The commands in docs/recipes.md are accepted, and lead to what the page says."""

import json

from paddock_protocol.presets import presets
from tests.manual.recipes import add_arguments


def test_each_recipe_adds_a_server_that_can_be_secured_in_every_part(paddock, monkeypatch):
    for preset in presets().values():
        for name in preset.variables:
            monkeypatch.setenv(name, "sk-live-9fQ2xL7pVb31mZ0cT8")
        paddock(*add_arguments(preset))
    reports = json.loads(paddock("secure", "--dry-run", "--json").stdout)["servers"]
    steps = {each["name"]: {step["part"]: step for step in each["steps"]} for each in reports}
    for preset in presets().values():
        parts = steps[preset.title.lower()]
        assert {step["state"] for step in parts.values()} == {"proposed"}
        assert all(host in parts["network"]["text"] for host in preset.hosts if host != "*")
        assert ("broker" in parts) == bool(preset.keys)
