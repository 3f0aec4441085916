"""tests/servers/sleeper.py behind a daemon."""

import json
import shutil
import sys

from tests.support.daemon import SERVERS, data
from tests.support.waiting import eventually


class Sleeper:
    """It has a copy of the script, which a test may upgrade or remove."""

    def __init__(self, tenant, folder, settings=None, fields=None, **plan):
        self.tenant, self.daemon, self.folder = tenant, tenant.daemon, folder
        folder.mkdir()
        self.script = shutil.copyfile(SERVERS / "sleeper.py", folder / "server.py")
        self.command = folder / "python"
        self.command.symlink_to(sys.executable)
        self.plan(**plan)
        args = ["-S", str(self.script), str(folder)]
        fields = {"command": str(self.command), "args": args, **(fields or {})}
        self.server = self.daemon.add(**fields) if "name" in fields else tenant.add(**fields)
        self.path = f"mcp-servers/{self.server['id']}"
        self.file = self.daemon.state_dir / "remembered" / self.server["id"]
        if settings:
            self.daemon.put_settings(self.server, **settings)

    def plan(self, **plan):
        (self.folder / "plan.json").write_text(json.dumps(plan))

    @property
    def diary(self):
        diary = self.folder / "diary"
        return diary.read_text().split() if diary.exists() else []

    @property
    def starts(self):
        return self.diary.count("start")

    @property
    def status(self):
        return self.daemon.status(self.server)

    def check(self):
        assert self.daemon.check(self.server)["status"] == "connected"
        return self

    def put_to_sleep(self):
        """A suspension stops the process, and forgets nothing."""
        data(self.daemon.api.put(f"{self.path}/suspension"))
        self.wait_until_stopped()
        data(self.daemon.api.delete(f"{self.path}/suspension"))
        return self

    def wait_until_stopped(self):
        eventually(lambda: not self.status.get("pid"))

    def harness(self, *args, **options):
        return self.tenant.harness(self.server, *args, **options)
