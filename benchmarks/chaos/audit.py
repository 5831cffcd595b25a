"""Holds the topics against what was noted outside Kafka. It shares no logic with the rules or the controller."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.chaos.records import Journal, Logged
from fleethealth.schemas.control import Event
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.verdicts import Verdict

HARD = ("memory_ecc", "off_bus", "gpu_hardware")
HELD = ("suspect", "cordoned")
OUT = ("draining", "remediating", "validating", "quarantined")
LIMITS = ("max_out_of_service", "max_cordoned", "cluster_drains_per_hour", "fleet_drains_per_hour")
_HOUR_MS = 3_600_000
# The load never asks for more than a release, so a person's other moves are not here.
_NEXT_STATES = {
    "healthy": HELD,
    "suspect": ("healthy", "cordoned"),
    "cordoned": ("healthy", "suspect", "draining"),
    "draining": ("remediating", "quarantined"),
    "remediating": ("remediating", "validating", "quarantined"),
    "validating": ("healthy", "remediating", "quarantined"),
    "quarantined": ("validating",),
}


class Result(NamedTuple):
    check: str
    checked: dict[str, int]  # none may be zero
    seen: dict[str, int]  # for the reader alone
    findings: list[str]


class Use:
    """How much of the budget the transitions so far have taken."""

    def __init__(self, cluster_of: dict[str, str]) -> None:
        self._cluster_of = cluster_of
        self._states: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._drains: list[tuple[int, str]] = []

    def follow(self, move: Event) -> None:
        cluster = self._cluster_of[move.subject]
        self._states[cluster][move.subject] = move.to_state
        if move.to_state == "draining":
            self._drains.append((move.at_ms, cluster))

    def around(self, host: str, now_ms: int) -> dict[str, int]:
        cluster = self._cluster_of[host]
        states = self._states[cluster].values()
        drains = [where for at_ms, where in self._drains if now_ms - at_ms < _HOUR_MS]
        counts = (sum(s in OUT for s in states), sum(s in HELD for s in states), drains.count(cluster), len(drains))
        return dict(zip(LIMITS, counts, strict=True))


class Audit:
    """Each check yields its findings, and counts what it looked at. The budget's limits must be plain counts."""

    def __init__(self, settings: Settings, journal: Journal, logged: Logged) -> None:
        self._settings, self._journal, self._logged = settings, journal, logged
        self._limits = {name: getattr(settings.budget, name) for name in LIMITS}
        self._events = [event for _, event in logged.events]
        self._moves = self._of("transition")
        self._applied = [*self._of("verdict"), *self._repeats()]
        self._acknowledged = list(dict.fromkeys(journal.acknowledged))
        self._sick = {signal.host for signal in self._acknowledged if signal.kind in HARD}
        self._drained = {move.subject for move in self._moves if move.to_state in OUT}
        self._checked: dict[str, int] = {}
        self._seen: dict[str, int] = {}

    def checks(self) -> Sequence[Callable[[], Iterator[str]]]:
        return (
            self.signals, self.verdicts, self.grounds, self.budget, self.transitions,
            self.actions, self.controller_epochs, self.job_epochs, self.settled,
        )  # fmt: skip

    def results(self) -> list[Result]:
        results = []
        for check in self.checks():
            self._checked, self._seen = {}, {}
            findings = list(check())
            findings += [f"there were no {what} to check" for what, count in self._checked.items() if not count]
            results.append(Result(check.__name__.replace("_", " "), self._checked, self._seen, findings))
        return results

    def _of(self, event_type: str) -> list[Event]:
        return [event for event in self._events if event.type == event_type]

    def _repeats(self) -> Iterator[Verdict]:
        """They have no events of their own. The counts of their host, rule and kind say how many were applied."""
        counts = {event.blame.id: event.count for event in self._of("repeats")}
        counts |= {streak.blame.id: streak.count for host in self._logged.hosts.values() for streak in host.streaks}
        told, counted, untold = {event.blame.id for event in self._of("verdict")}, Counter(), defaultdict(list)
        for verdict in {verdict.blame.id: verdict for verdict in self._logged.verdicts}.values():
            alike = verdict.blame.subject, verdict.blame.rule, verdict.evidence[-1].kind
            if verdict.blame.id in told:
                counted[alike] += counts.get(verdict.blame.id, 1) - 1
                untold[alike].append(verdict)  # so that a count that is too high shows as one applied twice
            else:
                untold[alike].insert(0, verdict)
        for alike, count in counted.items():
            yield from untold[alike][:count]

    def signals(self) -> Iterator[str]:
        times_ms = defaultdict(list)  # of each copy
        for append_ms, signal in self._logged.signals:
            times_ms[signal.host, signal.id].append(append_ms - (signal.age_ms or 0))
        evidence = defaultdict(list)
        for event in self._applied:
            if event.blame.rule == "hardware":
                evidence[event.blame.subject] += event.evidence
        fold_ms, hard, folded = self._settings.rules.fold_seconds * 1000, 0, 0
        for signal in self._acknowledged:
            name, copies_ms = f"the acknowledged signal {signal.id} of {signal.host}", times_ms[signal.host, signal.id]
            if not copies_ms:
                yield f"{name} is not on `signals`"
            elif signal.kind in HARD:
                hard += 1
                alike = [item for item in evidence[signal.host] if item.kind == signal.kind]
                if (count := sum(item.id == signal.id for item in alike)) > 1:
                    yield f"{name} is in {count} applied verdicts"
                elif not count and any(abs(item.at_ms - at_ms) < fold_ms for item in alike for at_ms in copies_ms):
                    folded += 1
                elif not count:
                    yield f"{name} is covered by no applied verdict"
        for letter in self._logged.dead_letters:
            yield f"a record of {letter.topic} became a dead letter: {letter.reason}"
        self._checked = {"acknowledged signals": len(self._acknowledged), "hard signals": hard}
        self._seen = {"folded": folded, "appended more than once": sum(len(each) > 1 for each in times_ms.values())}

    def verdicts(self) -> Iterator[str]:
        sent = Counter(verdict.blame for verdict in self._logged.verdicts)
        applied = Counter(event.blame for event in self._applied)
        for blame in sent | applied:
            name = f"the {blame.rule} verdict {blame.id} on {blame.subject}"
            if blame not in sent:
                yield f"{name} was applied and is not on `verdicts`"
            elif applied[blame] != 1:
                yield f"{name} was applied {applied[blame]} times"
        culprits = {("job", s.job) for s in self._acknowledged if s.kind == "app_fault"}
        culprits |= {("link", s.link) for s in self._acknowledged if s.kind == "link_flap"}
        for rule, subject in sorted(culprits - {(blame.rule, blame.subject) for blame in applied}):
            yield f"the {rule} {subject} was never blamed"
        self._checked = {"verdicts": len(sent), "buggy jobs and links": len(culprits)}
        self._seen = {"sent more than once": sum(count > 1 for count in sent.values())}

    def grounds(self) -> Iterator[str]:
        touched = self._drained | {call.host for call in self._journal.calls if "cordon" not in call.action}
        for host in sorted(touched - self._sick):
            yield f"{host} gave no ground and was drained"
        bystanders = {signal.host for signal in self._acknowledged} - self._sick
        self._checked = {"drained hosts": len(touched), "hosts under a buggy job or switch": len(bystanders)}
        self._seen = {"sound hosts held for a while": len({move.subject for move in self._moves} - self._sick)}

    def budget(self) -> Iterator[str]:
        """Only a transition changes what is in use, so a limit that holds after each one holds at every event."""
        use, full = Use(self._journal.cluster_of), dict.fromkeys(LIMITS, 0)
        for move in self._moves:
            use.follow(move)
            for name, used in use.around(move.subject, move.at_ms).items():
                full[name] += used == self._limits[name]
                if used > self._limits[name]:
                    yield f"{name} is {self._limits[name]}, and was at {used} once {move.subject} was {move.to_state}"
        self._checked = {"transitions": len(self._moves), "waits for room": len(self._of("blocked"))}
        self._seen = {f"with {name} ({self._limits[name]}) full": count for name, count in full.items()}

    def transitions(self) -> Iterator[str]:
        last: dict[str, tuple[str, int]] = {}
        for move in self._moves:
            state, version = last.get(move.subject, ("healthy", 0))
            if move.from_state != state:
                yield f"{move.subject} was {state}, and moved from {move.from_state}"
            elif move.to_state not in _NEXT_STATES.get(state, ()):
                yield f"{move.subject} may not move from {state} to {move.to_state}"
            if move.version != version + 1:
                yield f"{move.subject} went from version {version} to {move.version}"
            last[move.subject] = move.to_state, move.version
        stored = {name: (host.state, host.version) for name, host in self._logged.hosts.items()}
        for name in sorted(last | stored):
            if (told := last.get(name, ("healthy", 0))) != (kept := stored.get(name, ("healthy", 0))):
                yield f"{name} is {told} by `events` and {kept} by `hosts`"
        self._checked = {"transitions": len(self._moves), "hosts": len(last)}

    def actions(self) -> Iterator[str]:
        grounds = {}  # when each call's ground was appended
        for append_ms, event in self._logged.events:
            if event.type == "order":
                if (key := (event.ref, event.action, event.subject)) in grounds:
                    yield f"the order {event.ref} was given twice"
                grounds[key] = append_ms
            elif event.type == "transition":
                action = "uncordon" if event.to_state == "healthy" else "cordon"
                grounds[f"{event.subject}/{action}/{event.version}", action, event.subject] = append_ms
        cordoned, done = set(), set()
        for call in self._journal.calls:
            order_id = call.id.partition("@")[0]
            if grounds.get((order_id, call.action, call.host), float("inf")) > call.at_ms:
                yield f"the {call.action} of {call.host} ({call.id}) follows no committed order"
            if call.action == "cordon":
                cordoned.add(call.host)
            elif call.action == "uncordon":
                cordoned.discard(call.host)
            else:
                if call.host not in cordoned:
                    yield f"{call.host} was not cordoned at its {call.action} ({call.id})"
                if order_id in done and call.action != "drain":  # a successor starts a drain again
                    yield f"the {call.action} order {order_id} was carried out twice"
                done.add(order_id)
        counts = Counter(call.action for call in self._journal.calls)
        self._checked = {f"{action} calls": counts[action] for action in self._settings.hooks}
        orders = self._of("order")
        # A successor's new order for a step whose result it never heard has the same version of the host.
        steps = Counter((order.action, order.subject, order.version) for order in orders if order.ref in done)
        again = Counter(action for (action, *_), count in steps.items() if count > 1)
        self._seen = {"orders never carried out": sum(order.ref not in done for order in orders)}
        self._seen |= {f"{action} done again under a new order": count for action, count in again.items()}

    def controller_epochs(self) -> Iterator[str]:
        epoch = 0
        for event in self._events:
            if event.epoch < epoch:
                yield f"an event of epoch {event.epoch} follows one of epoch {epoch}"
            epoch = max(epoch, event.epoch)
        leaders = Counter(event.epoch for event in self._of("leader"))
        yield from (f"epoch {epoch} had {count} leaders" for epoch, count in leaders.items() if count > 1)
        self._checked = {"events": len(self._events), "takeovers": max(len(leaders) - 1, 0)}

    def job_epochs(self) -> Iterator[str]:
        keys = {assignment.id: assignment.key for assignment in self._logged.assignments}
        granted, highest = {}, Counter()
        for event in self._of("assignment"):
            job, key, epoch = event.subject, keys.get(event.ref), event.job_epoch
            if event.refused:
                continue
            if key is None:
                yield f"{job} was given epoch {epoch}, which nobody asked for"
            elif (job, key) not in granted and epoch <= highest[job]:
                yield f"{job} was given epoch {epoch} after epoch {highest[job]}"
            if (first := granted.setdefault((job, key), epoch)) != epoch:
                yield f"{key} of {job} was given epoch {first} and then {epoch}"
            highest[job] = max(highest[job], epoch)
        answers = self._journal.answers
        for job, key, epoch, fence in answers:
            if granted.get((job, key)) != epoch:
                yield f"{key} of {job} was answered {epoch}, and `events` has {granted.get((job, key))}"
            if fence < epoch:
                yield f"the fence of {job} was {fence} after the answer {epoch}"
        for job, epoch in highest.items():
            if (fence := self._journal.fences.get(job, 0)) < epoch:
                yield f"the fence of {job} ended at {fence}, under epoch {epoch}"
        repeats = len(answers) - len({(answer.job, answer.key) for answer in answers})
        self._checked = {"epochs": len(granted), "repeated keys": repeats}

    def settled(self) -> Iterator[str]:
        """A host may end well, or waiting for room that really is not there."""
        use, hosts, waiting = Use(self._journal.cluster_of), self._logged.hosts, 0
        for move in self._moves:
            use.follow(move)
        end_ms = max((event.at_ms for event in self._events), default=0)
        for name in sorted(self._sick | hosts.keys()):
            host = hosts.get(name)
            state = host.state if host else "healthy"
            full = {limit for limit, used in use.around(name, end_ms).items() if used >= self._limits[limit]}
            has_no_room = "max_cordoned" in full if state == "healthy" else bool(full - {"max_cordoned"})
            if host and host.verdicts and state in ("healthy", "cordoned") and has_no_room:
                waiting += 1
            elif state != "healthy" or (host and (host.verdicts or host.order)):
                yield f"{name} has not settled: it is {state}, and waits for {host.obstacle or 'nothing'}"
            elif name in self._sick - self._drained:
                yield f"{name} had a hard fault, and is in service with no repair"
        last_marks = {call.host: call.action for call in self._journal.calls if "cordon" in call.action}
        cordoned = {name for name, action in last_marks.items() if action == "cordon"}
        for name in sorted(cordoned ^ {name for name, host in hosts.items() if host.state != "healthy"}):
            yield f"{name} is {'' if name in cordoned else 'not '}cordoned at the site, unlike its state"
        self._checked = {"hosts": len(hosts), "hosts that the site has cordoned": len(last_marks)}
        self._seen = {"still waiting for room": waiting, "still cordoned": len(cordoned)}
