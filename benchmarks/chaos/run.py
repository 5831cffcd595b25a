"""One run: start everything, play the faults under load, let it settle, and audit."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.chaos.audit import Audit, Result
from benchmarks.chaos.cluster import NODES, Cluster, free_ports
from benchmarks.chaos.faults import PATIENCE_SECONDS, ROLES, Faults, GaveUp, schedule, until
from benchmarks.chaos.load import Load
from benchmarks.chaos.plan import Plan
from benchmarks.chaos.records import Journal, read_topics
from benchmarks.chaos.site import Site
from benchmarks.chaos.supervisor import Supervisor
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.kafka.inventory import update_inventory
from fleethealth.infra.processes import stop_all

_QUIET_SECONDS = 3
_PENDING_CHECKS = ("signals", "verdicts", "settled")  # time may still clear their findings


class Run(ExitStack):
    def __init__(self, folder: Path, seconds: float, host_count: int, seed: int, stop: threading.Event) -> None:
        super().__init__()
        self._folder, self._stop, self._began = folder, stop, time.monotonic()
        self._schedule, self._plan = schedule(seconds, seed), Plan(host_count, seconds, seed)
        self._seconds = seconds
        self._journal = Journal(self._plan.cluster_of)
        ports = free_ports(2 * len(NODES) + 4)
        self._cluster = Cluster(folder, ports)
        failed_burn_ins = {sickness.host: sickness.failed_burn_ins for sickness in self._plan.sicknesses}
        self._site = self.enter_context(Site(ports.pop(), failed_burn_ins, self._journal))
        self.callback(self._site.shutdown)
        self._api_port, *self._gateway_ports = ports
        self._settings = self._plan.settings(self._cluster.bootstrap, self._site.url, folder)
        self.supervisor = Supervisor(self._settings, folder, self._tell)
        self.callback(self.supervisor.close)
        self.faults = Faults(self._cluster, self.supervisor, self._tell)

    def play(self) -> list[Result]:
        self._start_brokers()
        self._load = Load(self._settings, self._plan, self._site, self._journal, self._gateway_ports, self._api_port)
        self.callback(self._load.close)
        findings = []
        try:
            for stage in (self._start_roles(), self._make_trouble(), self._settle()):
                for _ in stage:
                    if self._stop.wait(0.1):
                        raise GaveUp("the run was interrupted")
                    self.supervisor.poll()
                    self._load.check()
        except GaveUp as error:
            findings.append(str(error))
        self._load.close()
        stop_all([child for role in ROLES for child in self.supervisor.of(role)])
        results = self._audit()[0]
        (self._folder / "journal.json").write_bytes(msgspec.json.encode(self._journal))

        partitions = max((self._cluster.partitions(node) for node in NODES), key=len)
        findings += [f"{name} lacks a replica" for name, each in partitions.items() if len(each.replicas) < len(NODES)]
        if not self._site.metrics_writes:
            findings.append("the metrics role wrote nothing")
        checked = {"faults": len(self.faults.done), "partitions with three replicas": len(partitions)}
        return [
            Result("run", checked, {**self._load.counts, "metrics writes": self._site.metrics_writes}, findings),
            *results,
        ]

    def _tell(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:6.0f} s  {text}", flush=True)

    def _start_brokers(self) -> None:
        self._tell(f"starting three brokers at {self._cluster.bootstrap}")
        self._cluster.format()
        for broker in self._cluster.brokers.values():
            self.supervisor.add(broker.process)
        for broker in self._cluster.brokers.values():
            broker.wait_until_up()
        # Topics get as many replicas as there are brokers.
        for _ in until(lambda: len(Admin(self._settings).client.list_topics(timeout=30).brokers) == 3, "three brokers"):
            time.sleep(0.2)
        Admin(self._settings).create_topics()
        update_inventory(self._settings, self._plan.hosts)

    def _start_roles(self) -> Iterator[None]:
        self._tell("starting the roles")
        for role in ("scanner", "triage", "controller") * 2:
            self.supervisor.add_role(role)
        for port in self._gateway_ports:
            self.supervisor.add_role("gateway", port)
        self.supervisor.add_role("api", self._api_port)
        self.supervisor.add_role("metrics")
        for role in ROLES:
            yield from until(partial(self.supervisor.is_working, role, 0), f"every {role} to start")

    def _make_trouble(self) -> Iterator[None]:
        self._tell(f"{len(self._schedule)} faults in {self._seconds:g} s, on {len(self._plan.hosts):,} hosts")
        end = time.monotonic() + self._seconds
        self._load.start_trouble()
        yield from self.faults.play(self._schedule)
        yield from until(lambda: time.monotonic() > end, "the end of the run")
        yield from until(self._load.wind_down, "every request to be answered")

    def _settle(self) -> Iterator[None]:
        """Until nothing is pending and nothing has happened for a moment. If that never comes, the audit says why."""
        self._tell("settling")
        deadline, count_before = time.monotonic() + PATIENCE_SECONDS, None
        while time.monotonic() < deadline:
            results, count = self._audit()
            if count == count_before and not any(each.findings for each in results if each.check in _PENDING_CHECKS):
                return
            count_before, again_at = count, time.monotonic() + _QUIET_SECONDS
            while time.monotonic() < again_at:
                yield

    def _audit(self) -> tuple[list[Result], int]:
        """With the number of events."""
        logged = read_topics(self._settings)
        self._journal.fences = self._load.fences()
        return Audit(self._settings, self._journal, logged).results(), len(logged.events)
