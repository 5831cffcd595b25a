"""Holds the topics against what was planted. It adds to the chaos audit, and shares no logic with the product."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.chaos.audit import Audit, Result
from benchmarks.chaos.records import Call, Journal, Logged
from benchmarks.upgrade.planting import Planted
from benchmarks.upgrade.releases import NEW, OLD
from fleethealth.schemas.settings import Settings

REPAIRED = ("hardware", "confirmed", "machine", "flapping")


class Observed(NamedTuple):
    settings: Settings
    journal: Journal
    logged: Logged
    planted: list[Planted]
    ran: list[tuple[str, str, str]]  # see Releases.ran
    shown: dict[str, str]  # each host's state, by the API
    resets: dict[str, int]  # by each real agent


class UpgradeAudit(Audit):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed.settings, observed.journal, observed.logged)
        self._observed = observed
        self._to_repair = {each.subject for each in observed.planted if each.rule in REPAIRED}
        self._to_hold = {each.subject for each in observed.planted if each.rule in ("suspect", "silence")}

    def checks(self) -> Sequence[Callable[[], Iterator[str]]]:
        return (
            self.planted_faults, self.innocent_hosts, self.outcomes, self.releases,
            self.signals, self.verdicts, self.transitions, self.actions, self.controller_epochs,
        )  # fmt: skip

    def planted_faults(self) -> Iterator[str]:
        planted = self._observed.planted
        found = Counter((event.blame.rule, event.blame.subject) for event in self._applied if not event.blame.shadow)
        wanted = Counter((rule, subject) for _, rule, subject in planted)
        for phase, rule, subject in dict.fromkeys(planted):
            if found[rule, subject] != wanted[rule, subject]:
                yield f"{subject} has {found[rule, subject]} {rule} verdicts, not {wanted[rule, subject]} ({phase})"
        for event in self._of("withdrawal"):
            if (event.blame.rule, event.blame.subject) in wanted:
                yield f"the {event.blame.rule} verdict on {event.blame.subject} was withdrawn: {event.reason}"
        self._checked = {"verdicts due": len(planted), "phases": len({each.phase for each in planted})}
        self._seen = dict(Counter(each.rule for each in planted))
        self._seen |= Counter(f"unplanted {rule}" for rule, _ in found.keys() - wanted.keys())

    def innocent_hosts(self) -> Iterator[str]:
        guilty, calls = self._to_repair | self._to_hold, self._journal.calls
        touched = {move.subject for move in self._moves} | {call.host for call in calls}
        yield from (f"{host} was innocent, and was touched" for host in sorted(touched - guilty))
        drained = self._drained | {call.host for call in calls if "cordon" not in call.action}
        yield from (f"{host} was only suspect, and was drained" for host in sorted(drained & guilty - self._to_repair))
        self._checked = {
            "innocent hosts": len(self._observed.shown.keys() - guilty),
            "of them under a buggy job or link": len({signal.host for signal in self._acknowledged} - guilty),
        }

    def outcomes(self) -> Iterator[str]:
        states = {name: host.state for name, host in self._logged.hosts.items()}
        marks = {call.host: call.action for call in self._journal.calls if "cordon" in call.action}
        for host in sorted(self._to_repair):
            if host not in self._drained or (states.get(host), marks.get(host)) != ("healthy", "uncordon"):
                yield f"{host} has not been repaired and returned: it is {states.get(host)}"
        for host in sorted(self._to_hold - self._to_repair):
            if (states.get(host), marks.get(host)) != ("suspect", "cordon"):
                yield f"{host} is not held as suspect: it is {states.get(host)}"
        for host, shown in self._observed.shown.items():
            if shown != states.get(host, "healthy"):
                yield f"{host} is {states.get(host, 'healthy')}, and the API shows it as {shown}"
        for host, resets in self._observed.resets.items():
            if resets != (due := sum(each.subject == host for each in self._observed.planted)):
                yield f"the agent of {host} reset its GPU {resets} times, not {due}"
        self._checked = {
            "repairs": len(self._to_repair),
            "suspect hosts": len(self._to_hold - self._to_repair),
            "resets by old agents": sum(self._observed.resets.values()),
        }

    def releases(self) -> Iterator[str]:
        for name, meant, loaded in self._observed.ran:
            if meant != loaded:
                yield f"{name} was meant to run {meant}, and ran {loaded}"
        counts = Counter(loaded for *_, loaded in self._observed.ran)
        self._checked = {f"processes of {release}": counts[release] for release in (OLD, NEW)}


def try_to_fool(observed: Observed) -> Result:
    """Audits spoiled copies of a run. Each must give a finding that the run itself did not."""
    logged, journal, (name, _, _), *others = observed.logged, observed.journal, *observed.ran

    def without(rule: str) -> Observed:
        subject = next(each.subject for each in reversed(observed.planted) if each.rule == rule)
        events = [(at, event) for at, event in logged.events if (event.type, event.subject) != ("verdict", subject)]
        verdicts = [verdict for verdict in logged.verdicts if verdict.blame.subject != subject]
        return observed._replace(logged=replace(logged, events=events, verdicts=verdicts))

    cordon = Call(0, "spoiled", "cordon", min(observed.shown.keys() - {each.subject for each in observed.planted}))
    spoiled = {f"a lost {rule} verdict": ("planted faults", without(rule)) for _, rule, _ in observed.planted} | {
        "an innocent host's cordon": (
            "innocent hosts",
            observed._replace(journal=replace(journal, calls=[*journal.calls, cordon])),
        ),
        "an API that shows no trouble": ("outcomes", observed._replace(shown=dict.fromkeys(observed.shown, "healthy"))),
        "a process of the wrong release": ("releases", observed._replace(ran=[(name, NEW, OLD), *others])),
    }

    def findings(check: str, copy: Observed) -> set[str]:
        return {each for result in UpgradeAudit(copy).results() if result.check == check for each in result.findings}

    missed = [
        f"the audit missed {what}"
        for what, (check, copy) in spoiled.items()
        if findings(check, copy) <= findings(check, observed)
    ]
    return Result("the audit itself", {"spoiled copies": len(spoiled)}, {}, missed)
