"""What must always hold, judged from committed events and actions alone, with no logic of the code under test."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from fleethealth.schemas.control import Event, Order

_AWAY = ("draining", "remediating", "validating", "quarantined")
_KEPT_BACK = ("suspect", "cordoned")
_AUTOMATIC_MOVES = {
    "healthy": ("suspect", "cordoned"),
    "suspect": ("healthy", "cordoned"),
    "cordoned": ("healthy", "suspect", "draining"),
    "draining": ("remediating", "validating", "quarantined"),
    "remediating": ("remediating", "validating", "quarantined"),
    "validating": ("remediating", "validating", "quarantined", "healthy", "cordoned"),
    "quarantined": ("validating",),
    "retired": ("healthy",),
}


class Violation(Exception):
    pass


def require(holds: object, broken: str) -> None:
    if not holds:
        raise Violation(broken)


def allowance(limit: object, hosts: int) -> int:
    if isinstance(limit, tuple):
        return min(allowance(part, hosts) for part in limit)
    if isinstance(limit, int):
        return limit
    percent = int(str(limit).rstrip("%"))
    return percent and max(hosts * percent // 100, 2)


class Checkers:
    def __init__(self, clusters: Mapping[str, str], limits: Mapping[str, object], *, tests_first: bool) -> None:
        self._tests_first = tests_first
        self.states = dict.fromkeys(clusters, "healthy")
        self.cordoned_by_people: set[str] = set()
        self.hardware_verdicts_ms: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._clusters, self._limits = clusters, limits
        self._counts = Counter((cluster, "healthy") for cluster in clusters.values())
        self._drained_by_people: set[str] = set()
        self._maintenance_ends_ms: dict[str, int] = {}
        self._drains: list[tuple[int, str]] = []
        self._verdict_ids: set[str] = set()
        self._started: set[str] = set()
        self._rungs_begun: defaultdict[str, set[str]] = defaultdict(set)
        self._last = (0, 0)

    def on_event(self, event: Event, hold_ms: int = 0) -> None:
        """`hold_ms` is the duration that a maintenance command asked for."""
        require((event.epoch, event.at_ms) >= self._last, "the epoch or the time went back")
        self._last = (event.epoch, event.at_ms)
        host = event.subject
        if event.type == "transition":
            self._on_move(event)
        elif event.type == "command" and not event.refused:
            self._on_command(event, hold_ms)
        elif event.type == "verdict" and event.blame:
            require(event.blame.id not in self._verdict_ids, f"the {event.blame.rule} verdict on {host} came twice")
            self._verdict_ids.add(event.blame.id)
            if event.blame.rule == "hardware":
                self.hardware_verdicts_ms[host, event.evidence[0].kind].append(event.evidence[0].at_ms)
        elif event.type == "page":
            require(event.at_ms >= self._maintenance_ends_ms.get(host, 0), f"{host} paged during maintenance")
        elif event.type == "order" and host not in self._drained_by_people:
            require(event.at_ms >= self._maintenance_ends_ms.get(host, 0), f"{host} was acted on during maintenance")
            is_repair = event.action != "burn_in"
            require(
                not is_repair or host not in self.cordoned_by_people, f"{host} was repaired under a person's cordon"
            )

    def on_action(self, order: Order, begins: bool) -> None:
        state, action, host = self.states[order.host], order.action, order.host
        expected = {"drain": "draining", "burn_in": "validating"}.get(action, "remediating")
        is_first_test = self._tests_first and (action, state) == ("burn_in", "draining")
        require(state == expected or is_first_test, f"{action} started on {host}, whose committed state is {state}")
        if action != "drain":
            require(order.id not in self._started, f"the order {order.id} was carried out twice")
            self._started.add(order.id)
        if begins and state == "remediating":
            require(action not in self._rungs_begun[host], f"{host} had a second {action} in one repair")
            self._rungs_begun[host].add(action)

    def _on_command(self, event: Event, hold_ms: int) -> None:
        host, verb = event.subject, event.action
        if verb == "cordon":
            self.cordoned_by_people.add(host)
        elif verb in ("uncordon", "retire"):
            self.cordoned_by_people.discard(host)
        elif verb == "maintenance":
            self._maintenance_ends_ms[host] = event.at_ms + hold_ms
        if verb == "drain":
            self._drained_by_people.add(host)
        elif verb == "cordon" or hold_ms:
            self._drained_by_people.discard(host)

    def _on_move(self, event: Event) -> None:
        host, before, after = event.subject, str(event.from_state), str(event.to_state)
        cluster = self._clusters[host]
        require(self.states[host] == before, f"{host} moved from {before}, but was {self.states[host]}")
        if host in self.cordoned_by_people:
            require(after not in ("healthy", "suspect"), f"a person's cordon on {host} was lifted")
        if event.actor == "fleethealth":
            require(after in _AUTOMATIC_MOVES[before], f"{host} jumped from {before} to {after}")
            if before == "healthy":
                self._check_cordon_room(cluster)
            if after == "draining":
                self._check_drain_room(cluster, event.at_ms)
        self.states[host] = after
        self._counts[cluster, before] -= 1
        self._counts[cluster, after] += 1
        if "new hardware" in event.reason:  # the ladder starts afresh
            self._rungs_begun.pop(host, None)
        if before in _AWAY and after not in ("draining", "remediating", "validating"):
            self._rungs_begun.pop(host, None)
            self._drained_by_people.discard(host)

    def _allowed(self, limit: str, cluster: str | None) -> int:
        hosts = sum(n for (c, state), n in self._counts.items() if state != "retired" and cluster in (None, c))
        return allowance(self._limits[limit], hosts)

    def _check_cordon_room(self, cluster: str) -> None:
        by_people = sum(self._clusters[h] == cluster and self.states[h] == "cordoned" for h in self.cordoned_by_people)
        held = sum(self._counts[cluster, state] for state in _KEPT_BACK) - by_people
        require(held < self._allowed("max_cordoned", cluster), f"max_cordoned was exceeded in {cluster}")

    def _check_drain_room(self, cluster: str, now_ms: int) -> None:
        away = sum(self._counts[cluster, state] for state in _AWAY)
        require(away < self._allowed("max_out_of_service", cluster), f"max_out_of_service was exceeded in {cluster}")
        self._drains = [(at_ms, c) for at_ms, c in self._drains if now_ms - at_ms < 3_600_000] + [(now_ms, cluster)]
        in_cluster = sum(c == cluster for _, c in self._drains)
        require(len(self._drains) <= self._allowed("fleet_drains_per_hour", None), "fleet_drains_per_hour was exceeded")
        require(in_cluster <= self._allowed("cluster_drains_per_hour", cluster), "cluster_drains_per_hour was exceeded")
