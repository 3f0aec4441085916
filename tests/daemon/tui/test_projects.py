from tests.support.resident import add_resident, ask
from tests.support.tui import operating, under_asyncio


@under_asyncio
async def test_each_projects_process_is_shown(daemon, scratch):
    add_resident(daemon)
    shown = []
    for name in ("app", "[red]feature"):
        (scratch / name).mkdir()
        pid = ask(daemon.harness("resident", cwd=scratch / name))["pid"]
        shown.append(f"{scratch / name} pid {pid}")
    async with operating(daemon) as user:
        await user.sees(*shown)
