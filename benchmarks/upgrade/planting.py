"""The faults, and the verdict that each must get.

A story is told a part at each tick, so its evidence straddles the steps of the upgrade. A role that lost what its
predecessor knew would miss a verdict, or blame a host that an earlier verdict had explained.
"""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.chaos.faults import GaveUp
from benchmarks.chaos.records import Journal
from benchmarks.upgrade.hosts import AgentHost, JsonHosts, rack_of
from fleethealth.schemas.reports import Signal

_HARD_KINDS = ("memory_ecc", "off_bus", "gpu_hardware")


class Planted(NamedTuple):
    phase: str  # in which its story began
    rule: str
    subject: str


class Planter:
    def __init__(self, hosts: JsonHosts, rack_count: int, journal: Journal) -> None:
        self.planted: list[Planted] = []
        self._hosts, self._journal = hosts, journal
        self._racks, self._ids = list(reversed(range(rack_count))), itertools.count()
        self._stories: list[Iterator[bool]] = []

    @property
    def is_done(self) -> bool:
        return not self._stories

    def begin(self, phase: str, *, with_silence: bool) -> None:
        """One story of each kind, on hosts that no other story uses."""
        if len(self._racks) < 3:
            raise GaveUp("there are no racks left to plant faults in")
        sick, under_job, under_link = (self._racks.pop() for _ in range(3))
        hard, soft, confirmed, machine, flapping, silent, *_ = rack_of(sick)
        self._send(hard, _HARD_KINDS[sick // 3 % len(_HARD_KINDS)])
        self._send(soft, "thermal")
        jobs, link = [f"buggy-{under_job}-{n}" for n in range(3)], f"leaf-{under_link}"
        self._stories += [
            self._two_soft_faults(confirmed),
            self._three_jobs_on_one_host(machine),
            self._flapping_host(flapping),
            self._buggy_jobs(jobs, rack_of(under_job)),
            self._bad_link(link, rack_of(under_link)),
        ]
        verdicts = [("hardware", hard), ("suspect", soft), *[("suspect", confirmed)] * 2, ("confirmed", confirmed)]
        verdicts += [("machine", machine), ("flapping", flapping), ("link", link), *(("job", job) for job in jobs)]
        if with_silence:
            self._hosts.silent.add(silent)
            verdicts.append(("silence", silent))
        self.planted += [Planted(phase, *verdict) for verdict in verdicts]

    def break_gpu(self, phase: str, agent: AgentHost) -> None:
        agent.log_hard_fault()
        self.planted.append(Planted(phase, "hardware", agent.name))

    def tick(self) -> None:
        self._stories = [story for story in self._stories if next(story, False)]

    def _two_soft_faults(self, host: str) -> Iterator[bool]:
        self._send(host, "thermal")
        yield True
        self._send(host, "nvlink")

    def _three_jobs_on_one_host(self, host: str) -> Iterator[bool]:
        for n in range(3):
            self._send(host, "app_fault", job=f"sound-{host}-{n}", owner=f"owner-{n}", is_noted=False)
            yield n < 2

    def _flapping_host(self, host: str) -> Iterator[bool]:
        for n in range(3):
            self._send(host, "link_flap", is_noted=False)
            yield n < 2

    def _buggy_jobs(self, jobs: list[str], hosts: list[str]) -> Iterator[bool]:
        for job, host in itertools.product(jobs, hosts[:3]):
            self._send(host, "app_fault", job=job, owner=job)
        yield True
        for job in jobs:  # `machine` would blame this host if the jobs' verdicts had been forgotten
            self._send(hosts[3], "app_fault", job=job, owner=job)

    def _bad_link(self, link: str, hosts: list[str]) -> Iterator[bool]:
        now = time.time()
        for host in hosts[:4]:
            self._send(host, "link_flap", link=link, ts=now)
        for _ in range(2):  # `flapping` would blame this host if the link's verdict had been forgotten
            yield True
            self._send(hosts[0], "link_flap", link=link)
            self._send(hosts[0], "link_flap", link=link)

    def _send(self, host: str, kind: str, *, is_noted: bool = True, **fields: object) -> None:
        """The journal takes each job or link that it is told of for a culprit, so the sound ones are not noted."""
        fields = {"kind": kind, "id": f"planted-{next(self._ids)}", "ts": time.time(), **fields}
        self._hosts.send_signal(host, fields)
        if is_noted:
            self._journal.acknowledged.append(Signal(host, **fields))
