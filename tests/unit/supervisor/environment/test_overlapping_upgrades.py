"""Only in one process can two requests be made to arrive in the same instant."""

import trio

from paddock_protocol.errors import ControlError
from paddock_protocol.packages import UpgradeRequest


async def test_of_two_upgrades_that_arrive_together_only_one_begins(environment, scratch):
    for program in ("npx", "npm"):
        (scratch / program).write_text("#!/bin/sh\nexit 1\n")
        (scratch / program).chmod(0o755)
    patch = {"command": str(scratch / "npx"), "args": ["notes"]}
    await environment.editor.patch("s", patch, dry_run=False)
    codes = []

    async def upgrade():
        try:
            await environment.upgrade("s", UpgradeRequest())
        except ControlError as error:
            codes.append(error.code)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(upgrade)
        nursery.start_soon(upgrade)
    assert sorted(codes) == ["environment_busy", "package_not_found"]
