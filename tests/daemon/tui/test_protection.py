"""The table of servers says how each is protected."""

from tests.support.tui import operating, under_asyncio
from tests.support.users import confine


@under_asyncio
async def test_the_row_follows_the_limits(daemon):
    server = daemon.add("api", command="true", material={"env": {"KEY": "0123456789abcdef"}})
    async with operating(daemon) as user:
        await user.sees("all tools none")
        confine(daemon, server, files={})
        await user.sees("all tools files only")
        hosts = ["api.example.test"]
        confine(daemon, server, files={}, network={"allow": hosts}, broker={"KEY": hosts})
        await user.sees("all tools confined, brokered")
