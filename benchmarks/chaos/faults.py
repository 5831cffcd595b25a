"""The faults. Each is a generator that yields while it waits, so that faults of different targets overlap."""

import random
import signal
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import psutil

from benchmarks.chaos.cluster import NODES, SESSION_SECONDS, Cluster
from benchmarks.chaos.supervisor import Supervisor
from fleethealth.infra.processes import Child

ROLES = ("gateway", "scanner", "triage", "controller", "api", "metrics")
ROUND_SECONDS = 180  # each round has every kind of fault once
PATIENCE_SECONDS = 180
_SHARING_ROLES = ("scanner", "triage", "controller")


class GaveUp(Exception):
    """A fault left no proof, or the system did not come back from it."""


class Fault(NamedTuple):
    due_seconds: float
    target: str
    kind: str
    pick: float  # from 0 to 1: which of the target's processes


def schedule(seconds: float, seed: int) -> list[Fault]:
    """A run that is shorter than a round has only the kills."""
    chance, targets = random.Random(f"faults {seed}"), ("broker", *ROLES)
    deck = [(target, "kill") for target in targets]
    if seconds >= ROUND_SECONDS:
        deck += [(target, kind) for target in targets for kind in ("short pause", "long pause")]
        deck += [(target, kind) for target in ("scanner", "triage") for kind in ("scale up", "scale down")]
    gap_seconds, faults = min(seconds, ROUND_SECONDS) / len(deck), []
    while len(faults) * gap_seconds < seconds:
        for target, kind in chance.sample(deck, len(deck)):
            faults.append(Fault((len(faults) + chance.random()) * gap_seconds, target, kind, chance.random()))
    return [fault for fault in faults if fault.due_seconds < seconds]


def until(condition: Callable[[], object], what: str) -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise GaveUp(f"waited {PATIENCE_SECONDS} s for {what}")
        yield


def _hold(seconds: float) -> Iterator[None]:
    end = time.monotonic() + seconds
    yield from until(lambda: time.monotonic() >= end, "time to pass")


class Faults:
    def __init__(self, cluster: Cluster, supervisor: Supervisor, tell: Callable[[str], None]) -> None:
        self.done: list[Fault] = []
        self._cluster, self._supervisor, self._tell = cluster, supervisor, tell

    def play(self, faults: list[Fault]) -> Iterator[None]:
        """A target has one fault at a time, so a slow recovery puts its next one off."""
        start, waiting = time.monotonic(), list(faults)
        running: dict[str, Iterator[None]] = {}
        while waiting or running:
            for fault in list(waiting):
                if fault.target not in running and start + fault.due_seconds <= time.monotonic():
                    waiting.remove(fault)
                    running[fault.target] = self._inflict(fault)
            for target, steps in list(running.items()):
                if next(steps, "ended") == "ended":
                    del running[target]
            yield

    def _inflict(self, fault: Fault) -> Iterator[None]:
        yield from self._recovery(fault.target, time.time() - SESSION_SECONDS)
        proof = yield from (self._scale if fault.kind.startswith("scale") else self._strike)(fault)
        ended_at = time.time()
        yield from self._recovery(fault.target, ended_at)
        self.done.append(fault)
        self._tell(f"{fault.kind} of {proof}; all at work {time.time() - ended_at:.0f} s later")

    def _recovery(self, target: str, since: float) -> Iterator[None]:
        if target == "broker":
            yield from self._ask_brokers(self._cluster.is_in_sync, "all brokers to be in sync")
        else:
            yield from until(lambda: self._supervisor.is_working(target, since), f"every {target} to be at work")

    def _ask_brokers(self, condition: Callable[[], bool], what: str) -> Iterator[None]:
        for _ in until(condition, what):
            yield from _hold(1)

    def _victim(self, fault: Fault) -> Child:
        children = self._supervisor.of(fault.target)
        if fault.target == "controller":
            children = [child for child in children if (status := self._supervisor.status(child)) and status.active]
        return children[int(fault.pick * len(children))]

    def _strike(self, fault: Fault) -> Generator[None, None, str]:
        child, began_at = self._victim(fault), time.time()
        self._tell(f"{fault.kind} of {child.name}")
        self._supervisor.left_down.add(child)
        child.send(signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        yield from until(lambda: not child.running or _is_stopped(child), f"{child.name} to stop")
        if child.exit_status != (-signal.SIGKILL if fault.kind == "kill" else None):  # it had just exited by itself
            self._supervisor.left_down.discard(child)
            yield from self._recovery(fault.target, time.time())
            return (yield from self._strike(fault))
        proof = "it died of signal 9" if fault.kind == "kill" else "the kernel showed it stopped"
        yield from _hold({"kill": 1, "short pause": SESSION_SECONDS / 3, "long pause": SESSION_SECONDS * 2}[fault.kind])
        if fault.kind != "short pause" and fault.target == "broker":
            node = NODES[self._supervisor.of("broker").index(child)]
            yield from self._ask_brokers(lambda: self._cluster.has_dropped(node), f"{child.name} to be dropped")
            proof += ", and it was dropped from every partition"
        elif fault.kind == "long pause" and fault.target in _SHARING_ROLES and self._supervisor.of(fault.target)[1:]:
            what = f"the work of {child.name} to move"
            yield from until(lambda: self._supervisor.is_working(fault.target, began_at, without=child), what)
            proof += ", and its work moved"
        if fault.kind == "kill":
            self._supervisor.start(child)
        else:
            self._supervisor.left_down.discard(child)
            child.send(signal.SIGCONT)
        return f"{child.name}, for {time.time() - began_at:.0f} s: {proof}"

    def _scale(self, fault: Fault) -> Generator[None, None, str]:
        """The recovery that follows is its proof: every worker has partitions, and each partition has one worker."""
        supervisor = self._supervisor
        if fault.kind == "scale up":
            supervisor.add_role(fault.target)
        else:
            child = self._victim(fault)
            supervisor.left_down.add(child)
            child.send(signal.SIGTERM)
            yield from until(lambda: not child.running, f"{child.name} to leave")
            supervisor.children.remove(child)
            if child.exit_status:
                supervisor.note_exit(child)
        return f"{fault.target} to {len(supervisor.of(fault.target))}: the partitions were shared out again"


def _is_stopped(child: Child) -> bool:
    return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
