"""The one interface through which the controller acts on the world, and the simulated world behind it."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Protocol

from fleethealth.consumers.lifecycle.lifecycle import Sighting
from fleethealth.consumers.lifecycle.repair import Outcome
from fleethealth.schemas.control import LADDER, HostState, Order, Rung
from fleethealth.schemas.settings import Settings, Simulation, ms


class Actuator(Protocol):
    """No method may block or raise. What becomes of an order is told through `poll`."""

    def rungs(self, host: str) -> Sequence[Rung]:
        """What this host can do."""

    def start(self, order: Order) -> None:
        """Called once the order is committed. Only a drain may be started twice."""

    def watch(self, order: Order) -> None:
        """Looks for the result of an earlier controller's order, and must not carry it out."""

    def cancel(self, order: Order) -> None:
        """Stops what can still be stopped. Also called for an order that has ended."""

    def poll(self, now_ms: int) -> Iterable[Outcome | Sighting]: ...


class Dispatcher:
    """Hands committed orders to the actuator. In `observe` mode nothing gets through."""

    def __init__(self, actuator: Actuator, settings: Settings, inherited: Iterable[HostState] = ()) -> None:
        self._actuator = actuator
        self._settings = settings
        self._orders: dict[str, Order] = {}
        for host in inherited:
            if order := self._order_of(host):
                self._orders[host.host] = order
                (actuator.start if order.action == "drain" else actuator.watch)(order)

    def follow(self, committed: Iterable[HostState]) -> None:
        for host in committed:
            before, order = self._orders.pop(host.host, None), self._order_of(host)
            is_same = before is not None and order is not None and before.id == order.id
            if before is not None and not is_same:
                self._actuator.cancel(before)
            if order is not None:
                self._orders[host.host] = order
                if not is_same:
                    self._actuator.start(order)

    def _order_of(self, host: HostState) -> Order | None:
        return None if self._settings.mode_of(host.cluster) == "observe" else host.order


class SimulatedActuator:
    """Plays `[simulation]`. A result follows from its order alone, so a successor sees the same one."""

    def __init__(self, world: Simulation) -> None:
        self._world = world
        self._running: dict[str, Order] = {}
        self._ends: list[tuple[int, str]] = []

    def rungs(self, host: str) -> Sequence[Rung]:
        return LADDER

    def start(self, order: Order) -> None:
        world = self._world
        seconds = {"drain": world.drain_seconds, "burn_in": world.burn_in_seconds}.get(
            order.action, world.repair_seconds
        )
        self._running[order.id] = order
        heapq.heappush(self._ends, (order.issued_ms + ms(seconds), order.id))

    watch = start

    def cancel(self, order: Order) -> None:
        self._running.pop(order.id, None)

    def poll(self, now_ms: int) -> list[Outcome]:
        outcomes = []
        while (end_ms := self.next_due_ms()) is not None and end_ms <= now_ms:
            order = self._running.pop(heapq.heappop(self._ends)[1])
            fails = order.action == "burn_in" and order.burn_ins_before < self._world.failed_burn_ins.get(order.host, 0)
            outcomes.append(Outcome(order.host, order.id, "failed" if fails else "done"))
        return outcomes

    def next_due_ms(self) -> int | None:
        while self._ends and self._ends[0][1] not in self._running:
            heapq.heappop(self._ends)
        return self._ends[0][0] if self._ends else None
