"""The scanner, the rules and the lifecycle in virtual time, with no broker."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec
from msgspec.structs import replace

from fleethealth.consumers.controller.backends.simulated import SimulatedActuator
from fleethealth.consumers.controller.core.clock import Reading
from fleethealth.consumers.controller.core.lifecycle import Input, Lifecycle
from fleethealth.consumers.controller.executor.dispatch import Dispatcher
from fleethealth.consumers.controller.loop import Loop
from fleethealth.infra import progress
from fleethealth.schemas.control import Event
from fleethealth.schemas.fault_limits import trimmed
from fleethealth.schemas.faults import Fault, Faults, FaultsRecord, Progress, RuleChange, Scanned
from fleethealth.schemas.host_names import folded
from fleethealth.schemas.inventory import Inventory, InventoryRecord, ListedHost
from fleethealth.schemas.reports import Heartbeat, Signal
from fleethealth.schemas.rule_settings import Rules
from fleethealth.schemas.settings import Settings, ms
from fleethealth.streams.scanner.partition import PartitionScanner
from fleethealth.streams.scanner.sampling import Sampler, Samples
from fleethealth.streams.triage.engine import Triage


class VirtualPipeline:
    """Every record arrives the moment that it is sent, and time jumps from one deadline to the next."""

    def __init__(self, settings: Settings, hosts: Iterable[InventoryRecord] = ()) -> None:
        inventory = Inventory(hosts)
        self.now_ms = 0
        self._scanner = PartitionScanner(0, settings, inventory)
        self._triage = Triage()
        self._offset = 0
        self._actuator = SimulatedActuator(settings.simulation)
        self.lifecycle = Lifecycle(settings, inventory)
        self._loop = Loop(self.lifecycle, Dispatcher(self._actuator))
        self._for_controller: list[Input] = []
        self._append(RuleChange(msgspec.json.encode(settings.rules).decode()))

    def run_until(self, end_ms: int | None = None) -> Iterator[Event]:
        """Plays the deadlines before `end_ms`; with none, until nothing more can happen by itself."""
        while (due_ms := self._next_due_ms()) is not None and (end_ms is None or due_ms < end_ms):
            yield from self.step(due_ms)

    def step(self, at_ms: int, inputs: Iterable[Signal | Input] = ()) -> list[Event]:
        """One instant. Inputs that share it are all known before anything is decided."""
        self.now_ms = now_ms = max(self.now_ms, at_ms)
        self._scanner.on_tick(now_ms)
        for item in inputs:
            if isinstance(item, Signal):
                self._scanner.on_signal(item, now_ms)
            else:
                self._for_controller.append(item)
                if isinstance(item, ListedHost):
                    self.lifecycle.fleet.inventory.apply(item)  # which the scanner shares
                    self._scanner.reread(item.host)
        output = self._scanner.take_output()
        for cluster, faults in output.faults.items():
            self._append(Faults(cluster, _joined(faults)))
        for moved in output.notes:
            self._append(moved)
        if (due_ms := self._triage.next_due_ms()) is not None and due_ms <= now_ms:
            self._append(Progress(1, (Scanned(0, now_ms, 0),)))
        waiting, self._for_controller = self._for_controller, []
        changes = self._loop.turn(Reading(now_ms), [(now_ms, item) for item in waiting])
        for note in changes.notes:
            self._append(note)
        return changes.events

    def _append(self, record: FaultsRecord) -> None:
        self._offset += 1
        self._for_controller += self._triage.apply(record, self._offset, self.now_ms).findings

    def _next_due_ms(self) -> int | None:
        if self._for_controller:  # a note has brought a finding
            return self.now_ms
        times_ms = (self._triage.next_due_ms(), self.lifecycle.next_due_ms(), self._actuator.next_due_ms())
        return min((at_ms for at_ms in times_ms if at_ms is not None), default=None)


def _joined(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    """A signal names one job, so a fault that hit several comes as several signals with one id."""
    by_id: dict[object, Fault] = {}
    for fault in faults:
        first = by_id.setdefault(key := (fault.host, fault.id, fault.kind, fault.at_ms), fault)
        if first is not fault and (jobs := [j for j in fault.jobs if j not in first.jobs]):
            owner = first.owner if first.owner == fault.owner else None
            by_id[key] = trimmed(replace(first, jobs=(*first.jobs, *jobs), owner=owner))
    return tuple(by_id.values())


def replay(signals: Iterable[Signal], hosts: Iterable[InventoryRecord], settings: Settings) -> Iterator[Event]:
    """The events that these signals lead to. Each signal needs a `ts`; their order does not matter."""

    def time_ms(signal: Signal) -> int:
        return ms(signal.ts or 0)

    pipeline = VirtualPipeline(settings, hosts)
    for at_ms, together in groupby(progress.counted(sorted(signals, key=time_ms), "Replaying", "signals"), key=time_ms):
        yield from pipeline.run_until(at_ms)
        yield from pipeline.step(at_ms, together)
    yield from pipeline.run_until()


def sampled(heartbeats: Iterable[tuple[int, Heartbeat]], rules: Rules) -> Iterator[Signal]:
    """What a scanner's samples of these heartbeats would say. Each comes with its time, and each host's in order."""
    sampler = Sampler(rules)
    memories: defaultdict[str, Samples] = defaultdict(Samples)
    due_ms: dict[str, int] = {}
    for at_ms, heartbeat in heartbeats:
        if sampler.period_ms is not None and at_ms >= due_ms.get(host := folded(heartbeat.host), 0):
            due_ms[host] = at_ms + sampler.period_ms
            signals = sampler.sample(heartbeat.host, memories[host], heartbeat, at_ms)
            yield from (replace(signal, ts=at_ms / 1000) for signal in signals)
