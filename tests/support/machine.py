"""A made-up host with a real agent on it, which the test can reboot."""

import json
import os
import sys

from fleethealth.infra.processes import Child
from support.host import FakeHost, nvml_environment

# Notes that it ran, and lasts for as long as the file `NAME-goes-on` is there.
_NOTED = 'echo "$1" >> "$0/done"; while [ -e "$0/$1-goes-on" ]; do sleep 0.05; done'


class Machine:
    def __init__(self, live, name, **agent):
        self.folder = folder = live.folder / name
        folder.mkdir()
        (folder / "done").touch()
        self.host, self.boots = FakeHost(folder), 1

        def noted(what):
            return ["sh", "-c", _NOTED, str(folder), what]

        own = {"host": name, "gpu_source": "nvml", "interval_seconds": 0.2, "gpu_services": []}
        own |= {f"{what}_command": noted(what) for what in ("diagnostics", "reset", "reboot")}
        own["orders"] = ["diagnostics", "reset_gpu", "reboot", "burn_in"]
        settings = {"url": live.settings.url, "agent": self.host.settings | own | agent}
        (folder / "agent.json").write_text(json.dumps(settings | {"burn_in": {"command": noted("burn-in")}}))
        argv = [sys.executable, "-m", "fleethealth", "agent", "--config", str(folder / "agent.json")]
        self.agent = Child(f"agent-{name}", argv, folder / "agent.log", os.environ | nvml_environment(folder))
        live.children[self.agent.name] = self.agent
        self.agent.start()

    @property
    def done(self):
        return (self.folder / "done").read_text().split()

    def prolong(self, what):
        """Returns the function that lets it end."""
        (self.folder / f"{what}-goes-on").touch()
        return (self.folder / f"{what}-goes-on").unlink

    def reboot(self):
        self.agent.kill()
        self.boots += 1
        self.host.boot(f"boot-{self.boots}")
        self.agent.start()
