"""The fleet: a few real agents of the old release, and many hosts that send its JSON over HTTP."""

import http.client
import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos.load import Closed
from benchmarks.chaos.site import Site

HOSTS_PER_RACK = 8  # each rack has a link of its own
_CLUSTERS = 4
_HEARTBEAT_SECONDS = 10
_SENDERS = 8
_GPUS = [{"temperature_c": 61, "power_w": 540, "utilization_pct": 97}] * 8


def rack_of(number: int) -> list[str]:
    return [f"host-{n:05}" for n in range(number * HOSTS_PER_RACK, (number + 1) * HOSTS_PER_RACK)]


def inventory_csv(rack_count: int, agents: list[str]) -> str:
    rows = [f"{host},cluster-{n % _CLUSTERS},rack-{n},leaf-{n},8" for n in range(rack_count) for host in rack_of(n)]
    return "\n".join(["host,cluster,rack,link,gpu_count", *rows, *(f"{host},cluster-0,,," for host in agents), ""])


class AgentHost:
    """The files that a real agent reads. It has no GPU, and its reset command only leaves a mark."""

    def __init__(self, name: str, folder: Path, gateway_port: int) -> None:
        self.name, self.config, self._folder = name, folder / "agent.json", folder
        self._lines = itertools.count()
        (folder / "proc/sys/kernel/random").mkdir(parents=True)
        (folder / "proc/sys/kernel/random/boot_id").write_text("boot-0")
        (folder / "proc/uptime").write_text("1000 0")
        (folder / "kmsg").touch()
        agent = {"host": name, "host_root": str(folder), "kernel_log": str(folder / "kmsg"), "interval_seconds": 2}
        agent |= {"state_dir": str(folder / "state"), "gpu_source": "none", "gpu_services": []}
        agent |= {"orders": ["reset_gpu"], "reset_command": ["mktemp", str(folder / "reset-XXXXXX")]}
        self.config.write_text(json.dumps({"url": f"http://127.0.0.1:{gateway_port}", "agent": agent}))

    def log_hard_fault(self) -> None:
        number = next(self._lines)
        uptime_seconds = 1000 * (number + 1)  # far enough from the last line not to be folded into it
        (self._folder / "proc/uptime").write_text(f"{uptime_seconds} 0")
        line = f"NVRM: Xid (PCI:0000:1{number}:00): 48, pid='<unknown>', name=<unknown>, A double bit error"
        with (self._folder / "kmsg").open("a") as log:
            log.write(f"4,{number},{uptime_seconds * 10**6},-;{line}\n")

    def resets(self) -> int:
        return len(list(self._folder.glob("reset-*")))


class JsonHosts:
    """When a gateway does not answer they try the other, as a load balancer would."""

    def __init__(self, rack_count: int, gateway_ports: list[int], site: Site) -> None:
        self.silent: set[str] = set()
        self.heard: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.names = [host for number in range(rack_count) for host in rack_of(number)]
        self._ports, self._site = gateway_ports, site
        self._closed, self._pool = threading.Event(), ThreadPoolExecutor(_SENDERS)
        self.senders = [self._pool.submit(self._beat, number) for number in range(_SENDERS)]

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown()

    def send_signal(self, host: str, fields: dict[str, object]) -> None:
        """Returns once a gateway has acknowledged it."""
        connections = self._connections(int(host[-1]))
        while not self._post(connections, f"/v1/hosts/{host}/signals", fields):
            if self._closed.wait(0.3):
                raise Closed
        self.counts["signals"] += 1
        for connection in connections:
            connection.close()

    def _beat(self, number: int) -> None:
        connections, hosts, due = self._connections(number), self.names[number::_SENDERS], time.monotonic()
        for host in itertools.cycle(hosts):
            due = max(due + _HEARTBEAT_SECONDS / len(hosts), time.monotonic() - 1)
            if self._closed.wait(due - time.monotonic()):
                return
            fields = {"boot_id": f"boot-{self._site.boots[host]}", "gpu": _GPUS, "ecc_errors": 0}
            if host not in self.silent and self._post(connections, f"/v1/hosts/{host}/heartbeat", fields):
                self.heard.add(host)
                self.counts["heartbeats"] += 1

    def _connections(self, number: int) -> list[http.client.HTTPConnection]:
        ports = self._ports if number % 2 else self._ports[::-1]
        return [http.client.HTTPConnection("127.0.0.1", port, timeout=8) for port in ports]

    def _post(self, connections: list[http.client.HTTPConnection], path: str, fields: dict[str, object]) -> bool:
        for connection in connections:
            try:
                connection.request("POST", path, json.dumps(fields), {"Content-Type": "application/json"})
                response = connection.getresponse()
                text = response.read()
            except (OSError, http.client.HTTPException):
                connection.close()
                continue
            if response.status < 300:
                return True
            if response.status not in (429, 503):
                raise RuntimeError(f"{path} was answered {response.status}: {text[:300]!r}")
        return False
