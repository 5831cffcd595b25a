"""Starts a test on each idle host in turn, the oldest result first, and acts on what it finds."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial

import msgspec

from fleethealth.consumers.controller.core import blame, measured, policy
from fleethealth.consumers.controller.core.budget import Place, place_of
from fleethealth.consumers.controller.core.findings import Findings
from fleethealth.consumers.controller.core.fleet import Fleet
from fleethealth.consumers.controller.core.idle import brakes, results
from fleethealth.consumers.controller.core.idle.brakes import Brakes
from fleethealth.consumers.controller.core.idle.line import Line
from fleethealth.consumers.controller.core.idle.stuck import Stuck
from fleethealth.consumers.controller.core.loads import Loads
from fleethealth.schemas.control import HostState
from fleethealth.schemas.load_jobs import LoadEnded, LoadJob
from fleethealth.schemas.measured_hosts import kind_of
from fleethealth.schemas.measurements import BurnInReport
from fleethealth.schemas.reports import MAX_DETAIL_CHARS
from fleethealth.schemas.settings import ms, resolve_limit
from fleethealth.schemas.verdicts import Blame, Evidence, Origin, Verdict

_LOOKS_PER_TURN = 1000
_STARTS_PER_TURN = 50
_AGAIN_MS = 300_000  # until a host that may not be tested is looked at again
_BLIND_MS = 300_000
_TRIES = 3  # of one host with no result, before anything is made of that


@dataclass
class _Tries:
    """A host's, since its last result."""

    next_ms: int = 0
    busy: int = 0  # in a row
    no_tests: int = 0
    first_no_test_ms: int | None = None
    hangs: int = 0
    first_hang_ms: int = 0


class IdleTests:
    def __init__(self, fleet: Fleet, loads: Loads, findings: Findings) -> None:
        self._fleet, self._loads, self._findings = fleet, loads, findings
        self._line, self._brakes, self._stuck = Line(), Brakes(fleet), Stuck(fleet)
        settings = fleet.settings
        clusters = filter(settings.tests_idle_hosts, ("", *settings.clusters)) if fleet.live else ()
        self._schedulers = [*dict.fromkeys(map(settings.scheduler_name, clusters))]
        self._running: dict[str, tuple[str, Place]] = {}  # by host, its job's id
        self._counts: Counter[Place] = Counter()
        self._tries: dict[str, _Tries] = {}
        self._result_ms: dict[Place, int] = {}  # the latest
        self._passed_ms: dict[tuple[Place, str], int] = {}  # the latest, by kind of host too
        self._blind_since_ms: dict[str, int] = {}
        self._number, self._has_more = 0, False

    def advance(self) -> None:
        """A turn does a bounded amount of work, whatever the size of the fleet."""
        fleet, line = self._fleet, self._line
        self._stuck.tidy()
        if not self._schedulers:
            return
        for name in self._schedulers:
            self._watch(name)
        for host in [host for host, (_, at) in self._running.items() if self._brakes.is_stopped(at[0])]:
            self._loads.cancel(self._running[host][0])
            self._forget(host)
        looks = [*map(fleet.inventory.resolve, self._loads.newly_idle(_LOOKS_PER_TURN)), *fleet.changes.scheduled]
        while len(looks) < _LOOKS_PER_TURN and (name_due := line.to_look_at(fleet.now_ms)):
            looks.append(name_due)
        for host in looks:
            self._place_in_line(host)
        # Until every host that is due stands in line, the first in it may not have the oldest result.
        self._has_more = len(looks) >= _LOOKS_PER_TURN or self._start_some()

    def next_due_ms(self) -> int | None:
        if self._has_more:
            return self._fleet.now_ms + 1
        return min(filter(None, (self._line.next_look_ms(), self._brakes.next_due_ms())), default=None)

    def follow_step(self) -> None:
        """Every idle host is found anew."""
        self._line, self._tries, self._blind_since_ms = Line(), {}, {}
        self._result_ms, self._passed_ms = {}, {}
        self._brakes.follow_step()

    def _watch(self, scheduler: str) -> None:
        fleet = self._fleet
        self._loads.watch(scheduler)
        # One that does not answer at all has a page of its own.
        if not ((problem := self._loads.problem_of(scheduler)) and scheduler in fleet.followed):
            self._blind_since_ms.pop(scheduler, None)
        elif fleet.now_ms - self._blind_since_ms.setdefault(scheduler, fleet.now_ms) >= _BLIND_MS:
            self._blind_since_ms[scheduler] = fleet.now_ms
            clusters = {fleet.inventory.cluster(host) for host in fleet.inventory.scheduled}
            for cluster in sorted(filter(fleet.settings.tests_idle_hosts, clusters)):
                if fleet.settings.scheduler_name(cluster) == scheduler:
                    self._brakes.page(cluster, f"nothing shows which hosts are idle: {problem}")

    def _place_in_line(self, name: str) -> None:
        if (due_ms := self._due_ms(host := self._fleet.peek(name))) is None:
            return
        if due_ms > self._fleet.now_ms:
            self._line.look_at(name, due_ms)
        else:
            self._line.join(name, place_of(host), measured.last_tested_ms(self._fleet, name))

    def _due_ms(self, host: HostState) -> int | None:
        """None for a host that is not idle, since it is looked at when it next is."""
        fleet, wanted = self._fleet, self._fleet.settings_of(host).idle_tests
        if (idle_since_ms := self._loads.idle_since_ms(host.host)) is None or host.host in self._running:
            return None
        if not wanted.enabled:
            return fleet.now_ms + _AGAIN_MS  # it may be moved to another pool
        known = fleet.measured.hosts.get(host.host)
        last = known.results[0] if known else None
        # It failed while tests were stopped, and so has no verdict.
        is_unsettled = last and last.outcome in ("failed", "outlier") and last.at_ms > host.cleared_ms
        is_fresh = (
            last and last.outcome != "marginal" and not (is_unsettled and blame.IDLE_TEST not in fleet.demoted_ms)
        )
        return max(
            last.at_ms + ms(wanted.interval_seconds) if last and is_fresh else 0,
            idle_since_ms + ms(wanted.idle_seconds),
            tries.next_ms if (tries := self._tries.get(host.host)) else 0,
        )

    def _start_some(self) -> bool:
        """Whether there may be more to start at once."""
        fleet, line = self._fleet, self._line
        room = resolve_limit(fleet.settings.idle_tests.max_running, fleet.inventory.budget_size(None))
        started = 0
        for _ in range(_LOOKS_PER_TURN):
            if len(self._running) >= room:
                return False
            first = line.take(lambda place: self._brakes.allows(place, self._counts[place]), self._brakes.is_in_trouble)
            if first is None:
                return False
            host = fleet.peek(name := first[0])
            is_as_it_joined = first[1:] == (place_of(host), measured.last_tested_ms(fleet, name))
            if not is_as_it_joined or (due_ms := self._due_ms(host)) is None or due_ms > fleet.now_ms:
                self._place_in_line(name)
            elif host.planned or policy.may(fleet, host, "idle_test") or not self._loads.is_free(name):
                line.look_at(name, fleet.now_ms + _AGAIN_MS)
            else:
                self._start(host)
                if (started := started + 1) == _STARTS_PER_TURN:
                    break
        return True

    def _start(self, host: HostState) -> None:
        fleet, wanted = self._fleet, self._fleet.settings_of(host).idle_tests
        self._number += 1
        values = {"seconds": wanted.load_seconds, "host": host.host, "cluster": host.cluster, "pool": host.pool or ""}
        argv = (
            re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), part) for part in wanted.command
        )
        job_id = f"idle-{fleet.epoch}-{fleet.now_ms // 1000:x}-{self._number}"
        job = LoadJob(job_id, host.cluster, (host.host,), tuple(argv), wanted.limit_seconds, must_yield=True)
        self._running[host.host] = job_id, place_of(host)
        self._counts[place_of(host)] += 1
        self._loads.start(job, partial(self._on_end, host.host))

    def _forget(self, name: str) -> Place:
        _, place = self._running.pop(name)
        self._counts[place] -= 1
        self._line.look_at(name, self._fleet.now_ms)
        return place

    def _on_end(self, name: str, ended: LoadEnded) -> None:
        fleet, place, report = self._fleet, self._forget(name), results.report_of(ended)
        host, tries = fleet.peek(name), self._tries.setdefault(name, _Tries())
        tries.busy = tries.busy + 1 if ended.ending == "busy" else 0
        if ended.ending == "timed_out":
            tries.hangs, tries.first_hang_ms = tries.hangs + 1, tries.first_hang_ms or fleet.now_ms
            if tries.hangs >= _TRIES and self._passed_ms.get(self._like(name, place), 0) > tries.first_hang_ms:
                why = f"it ran past `idle_tests.limit_seconds` {tries.hangs} times, while a similar host passed"
                report = BurnInReport("failed", why)
        if report.outcome != "no_test":
            self._on_result(host, place, report, ended.id)
            return
        why, doublings = report.detail.removeprefix(f"{name}: "), 0
        if ended.ending == "preempted":
            fleet.emit_for(host, "idle_test", f"its idle test gave way: {why}", action="preempted", ref=ended.id)
        elif ended.ending == "busy":
            fleet.emit_for(host, "idle_test", f"its idle test did not start: {why}", action="busy", ref=ended.id)
            doublings = tries.busy - 1  # or hosts that never start one would hold every place in turn
            if tries.busy >= _TRIES:
                self._stuck.add(host, "busy", why)
        else:
            fleet.emit_for(host, "idle_test", f"its idle test proved nothing: {why}", action="no_test", ref=ended.id)
            doublings = tries.no_tests
            self._on_no_test(host, place, tries, why, is_refused=ended.ending == "refused")
        wanted = fleet.settings_of(host).idle_tests
        tries.next_ms = fleet.now_ms + ms(min(wanted.retry_seconds * 2 ** min(doublings, 20), wanted.interval_seconds))

    def _on_no_test(self, host: HostState, place: Place, tries: _Tries, why: str, *, is_refused: bool) -> None:
        """Once another host has given a result, the trouble is this host's own, and must not slow its pool."""
        tries.no_tests += 1
        if tries.first_no_test_ms is None:
            tries.first_no_test_ms = self._fleet.now_ms
        if self._result_ms.get(place, -1) <= tries.first_no_test_ms:
            self._brakes.on_no_test(place, host.host, why, needs_a_person=is_refused)
        if tries.no_tests >= _TRIES and not brakes.is_paged(self._fleet, place[0]):
            self._stuck.add(host, "no_test", why)

    def _like(self, name: str, place: Place) -> tuple[Place, str]:
        return place, kind_of(self._fleet.inventory.profile(name))

    def _on_result(self, host: HostState, place: Place, report: BurnInReport, job_id: str) -> None:
        fleet = self._fleet
        outlier = measured.record(fleet, host.host, report, "idle")
        failure = outlier or (report.detail or "it gave no reason" if report.outcome == "failed" else None)
        outcome = "outlier" if outlier else report.outcome
        what = "found it slow" if outlier else report.outcome
        reason = f"its idle test {what}" + (f": {words}" if (words := failure or report.detail) else "")
        fleet.emit_for(host, "idle_test", reason, action=outcome, ref=job_id)
        self._brakes.on_result(place, host.host, failure)
        self._stuck.drop(host.host)
        self._result_ms[place] = fleet.now_ms
        if failure:
            self._tries[host.host] = _Tries(fleet.now_ms + ms(fleet.settings_of(host).idle_tests.retry_seconds))
        else:
            del self._tries[host.host]
            self._passed_ms[self._like(host.host, place)] = fleet.now_ms
        if failure and not self._brakes.is_stopped(place[0]):
            said = Blame(job_id, blame.IDLE_TEST, "machine", host.host, host.cluster, "repair")
            # Not a hard fault, so a job that has landed since the test ended may finish.
            evidence = Evidence(job_id, host.host, "degraded", fleet.now_ms, detail=failure[:MAX_DETAIL_CHARS])
            settings_json = msgspec.json.encode({"command": fleet.settings_of(host).idle_tests.command}).decode()
            self._findings.take_own(Verdict(Origin(0, 0, 0, fleet.now_ms), said, reason, (evidence,), settings_json))
