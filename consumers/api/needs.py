"""What needs a person now, the most urgent first. Like things share a line, so that a storm is a few lines."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import islice
from typing import Any

import msgspec

from fleethealth.consumers.api import groups, limits, planning, views
from fleethealth.consumers.api.events import Json
from fleethealth.consumers.api.health import Problem
from fleethealth.consumers.api.host_lists import since_ms
from fleethealth.consumers.api.model import ReadModel
from fleethealth.consumers.api.names import JobVerdict
from fleethealth.schemas.conditions import Need
from fleethealth.schemas.control import Incident
from fleethealth.schemas.event_json import seconds
from fleethealth.schemas.wording import counted, utc

JOBS_SHOWN_SECONDS = 3600
_OWN_LINES = 3  # more of a kind share one
_NAMED = 5
_MOST_PAUSES = 10

# What is said of one host and of several, and what to do about several.
_OF_HOSTS: dict[Need, tuple[str, str, str]] = {
    "stray_work": (
        "has work on it though it was emptied",
        "have work on them though they were emptied",
        "Move that work off, and tell its owners that the hosts were not fit for it.",
    ),
    "cordon_error": (
        "has a cordon that cannot be placed, checked or lifted",
        "have cordons that cannot be placed, checked or lifted",
        "Restore the controller's access to the scheduler. Until then, cordon them there by hand.",
    ),
    "observed": (
        "is blamed and still takes work, as its mode is observe",
        "are blamed and still take work, as their mode is observe",
        "Take them out of the scheduler and repair them yourself, then uncordon them here.",
    ),
    "budget": (
        "waits for room in the budget",
        "wait for room in the budget",
        "Ask why so many failed. Drain those that cannot wait, whatever the budget, and uncordon those that are fine.",
    ),
    "stalled": (
        "has a repair that is stalled",
        "have repairs that are stalled",
        "Each host says what is in its way. Fix that, and the repair goes on by itself.",
    ),
    "person": ("waits for a person", "wait for a person", "No wait ends this. Each host says what to do."),
    "pause": (
        "is held up by a pause",
        "are held up by a pause",
        "Resume the pause or the correlated incident once its cause is understood.",
    ),
    "ticket": (
        "is quarantined, with a ticket",
        "are quarantined, each with a ticket",
        "Repair them in the order of the tickets, then release them.",
    ),
}
# The title of one incident and of several, and what to do.
_OF_INCIDENTS = {
    "outage": ("Outage", "outages", "Check power and network. No host is touched."),
    "pause": (
        "Correlated faults",
        "groups have correlated faults",
        "Find what the hosts share. Their drains wait until a person resumes them.",
    ),
    "incident": ("Trouble", "links are blamed", "Check the switch and its cables. No host is touched."),
}


def needs(model: ReadModel, problems: Iterable[Problem]) -> list[Json]:
    by_effect: defaultdict[str, list[Incident]] = defaultdict(list)
    for incident in model.incidents.values():
        by_effect[incident.blame.effect].append(incident)
    stalled, blamed = _jobs_in_trouble(model)
    found = [
        *_incidents(by_effect["outage"], "outage"),
        *_incidents(by_effect["pause"], "pause"),
        *_hosts(model, "stray_work", "cordon_error", "observed", "budget"),
        *_silent(model, by_effect["outage"]),
        *_incidents(by_effect["incident"], "incident"),
        *_jobs(stalled, "stalled", "Look at the ranks that the others wait for, or restart it. No host is touched."),
        *_hosts(model, "stalled", "person"),
        *_late_maintenance(model),
        *_pauses(model),
        *_hosts(model, "pause"),
        *_rollouts(model),
        *_rules(model),
        *_jobs(blamed, "blamed", "Tell its owner, as the faults are the job's own. No host needs repair."),
        *_hosts(model, "ticket"),
        *_unobserved(model),
        *_problems(problems),
    ]
    return sorted(found, key=lambda need: ("bad", "warn", "off").index(need["tone"]))


def _line(kind: str, key: str, tone: str, title: str, to: Json | None, next: str, **more: Any) -> Json:
    """`to` is the page that has all of it, and `links` lead to a few of its parts."""
    blank: Json = {"detail": "", "since": None, "links": [], "count": 1, "unnamed": 0}
    return blank | {"kind": kind, "key": f"{kind}/{key}", "tone": tone, "title": title, "to": to, "next": next} | more


def _link(page: str, name: str = "", text: str | None = None, **query: str | None) -> Json:
    return {"page": page, "name": name, "query": query, "text": text or name}


def _why(reason: str) -> str:
    """It may begin with a name, whose case must stay."""
    return reason and f"Why: {reason.removesuffix('.')}."


def _several(links: Iterable[Json], count: int) -> Json:
    return {"links": list(islice(links, _NAMED)), "count": count, "unnamed": max(count - _NAMED, 0)}


def _incidents(incidents: list[Incident], effect: str) -> Iterator[Json]:
    one, several, what_to_do = _OF_INCIDENTS[effect]
    tone = "warn" if effect == "incident" else "bad"
    largest = nlargest(_NAMED, incidents, key=lambda each: (each.host_count, -each.opened_ms))
    if len(incidents) > _OWN_LINES:
        links = (_link("incident", b.id, f"{b.subject} in {b.cluster}") for b in (each.blame for each in largest))
        since = seconds(min(each.opened_ms for each in incidents))
        title, parts = f"{len(incidents):,} {several}", _several(links, len(incidents))
        yield _line("incident", effect, tone, title, _link("incidents"), what_to_do, since=since, **parts)
        return
    for incident in largest:
        blame, kind = incident.blame, incident.blame.group_kind or incident.blame.blames
        near = [_link("cluster", blame.cluster, f"cluster {blame.cluster}")]
        if kind in ("rack", "link"):
            near.append(_link(kind, blame.subject, f"{kind} {blame.subject}", cluster=blame.cluster))
        near.append(_hosts_of(blame.cluster, kind, blame.subject))
        title = f"{one} {'on' if kind in ('link', 'driver', 'firmware') else 'in'} {kind} {blame.subject}"
        title += f", {counted(incident.host_count, 'host')}"
        more = {"since": seconds(incident.opened_ms), "links": near, "incident": groups.incident_json(incident)}
        yield _line("incident", blame.id, tone, title, _link("incident", blame.id), what_to_do, **more)


def _hosts_of(cluster: str, kind: str, name: str) -> Json:
    if kind in ("rack", "link"):
        return _link("hosts", "", "its hosts", cluster=cluster, **{kind: name})
    return _link("hosts", "", "the cluster's hosts in trouble", cluster=cluster, condition="troubled")


def _hosts(model: ReadModel, *wanted: Need) -> Iterator[Json]:
    for need in wanted:
        if not (hosts := model.census.by_need[need]):
            continue
        one, several, what_to_do = _OF_HOSTS[need]
        first, page = model.rows[next(iter(hosts))], "ticket" if need == "ticket" else "host"
        at_work = model.census.need_conditions[need, "blamed"]
        tone = "bad" if at_work or need in ("stray_work", "cordon_error") else "warn"
        detail = []
        if need == "budget" and first.stored and (obstacle := limits.obstacle_of(model, first.stored)):
            detail.append(f"For {first.host}, {limits.in_words(obstacle)}.")
        elif len(hosts) == 1 and need != "ticket":
            detail.append(_why(views.host_view(model, first)["why"]))
        if at_work and need != "observed":
            still = "is blamed and still takes" if at_work == 1 else "are blamed and still take"
            detail.insert(0, f"{'It' if len(hosts) == 1 else f'{at_work:,} of them'} {still} work.")
        if len(hosts) == 1:
            what_to_do = views.next_for_host(model, first)
        title = f"{counted(len(hosts), 'host')} {one if len(hosts) == 1 else several}"
        to = _link("tickets") if need == "ticket" else _link("hosts", need=need)
        parts = _several((_link(page, host) for host in hosts), len(hosts))
        began_ms = since_ms(first) if len(hosts) == 1 else None
        since = began_ms and seconds(began_ms)
        yield _line(need, "", tone, title, to, what_to_do, detail=" ".join(detail), since=since, **parts)


def _silent(model: ReadModel, outages: list[Incident]) -> Iterator[Json]:
    """Unless outages account for them all."""
    hosts = model.census.by_condition["silent"]
    if len(hosts) > _silent_in(model, outages):
        title = f"{counted(len(hosts), 'host')} {'is' if len(hosts) == 1 else 'are'} silent"
        what_to_do = "Check their power, network and agents. Nothing is known of them meanwhile."
        parts = _several((_link("host", host) for host in reversed(hosts)), len(hosts))
        detail = "That includes those in the outages." if outages else ""
        yield _line("silent", "", "bad", title, _link("hosts", condition="silent"), what_to_do, detail=detail, **parts)


def _silent_in(model: ReadModel, outages: list[Incident]) -> int:
    """At least, since a cluster's outage includes those of its racks."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for blame in (each.blame for each in outages):
        if (kind := blame.group_kind) in ("cluster", "rack"):
            found = model.census.named(kind, blame.subject, blame.cluster)
            counts[blame.cluster][kind] += sum(group.conditions.get("silent", 0) for group in found)
    return sum(max(by_kind.values()) for by_kind in counts.values())


def _unobserved(model: ReadModel) -> Iterator[Json]:
    if hosts := model.census.by_condition["unobserved"]:
        title = f"{counted(len(hosts), 'host')} never sent a heartbeat"
        what_to_do = "Start `fleethealth agent` there, and see its log for a refused token or a mistaken name."
        parts = _several((_link("host", host) for host in hosts), len(hosts))
        yield _line("unobserved", "", "warn", title, _link("hosts", condition="unobserved"), what_to_do, **parts)


def _jobs_in_trouble(model: ReadModel) -> tuple[list[JobVerdict], list[JobVerdict]]:
    """The stalled and the blamed, the newest first. A stall stays for as long as its job is in a heartbeat."""
    names, since = model.job_names, model.now_ms / 1000 - JOBS_SHOWN_SECONDS
    standing = [
        each
        for each in names.verdicts.values()
        if not each.is_withdrawn and (each.ts >= since or (each.is_stall and each.job in names.running))
    ]
    latest = {(each.job, each.is_stall): each for each in sorted(standing)}
    newest_first = sorted(latest.values(), reverse=True)
    return [each for each in newest_first if each.is_stall], [each for each in newest_first if not each.is_stall]


def _jobs(verdicts: list[JobVerdict], what: str, what_to_do: str) -> Iterator[Json]:
    if len(verdicts) > _OWN_LINES:
        parts = _several((_link("job", each.job) for each in verdicts), len(verdicts))
        title = f"{len(verdicts):,} jobs are {what}"
        yield _line("job", what, "warn", title, _link("jobs"), f"For each: {what_to_do}", **parts)
        return
    for each in verdicts:
        title, more = f"Job {each.job} is {what}", {"since": each.ts, "detail": _why(each.reason)}
        yield _line("job", f"{what}/{each.job}", "warn", title, _link("job", each.job), what_to_do, **more)


def _late_maintenance(model: ReadModel) -> Iterator[Json]:
    if late := planning.late(model):
        count = len(late)
        start_ms = min(window.start_ms for _, window in late)
        title = f"{counted(count, 'host')} {'is' if count == 1 else 'are'} not empty, though maintenance has begun"
        what_to_do = "Keep hands off them until they are. Each host says what is in its way."
        more = _several((_link("host", row.host) for row, _ in late), count)
        more["detail"] = f"It began at {utc(start_ms)}."
        yield _line("maintenance", "", "bad", title, _link("maintenance"), what_to_do, **more)


def _pauses(model: ReadModel) -> Iterator[Json]:
    pauses = sorted(model.checkpoint.pauses, key=lambda pause: pause.name is not None)
    for pause in pauses[:_MOST_PAUSES]:
        what = " ".join(filter(None, (pause.group_kind, pause.name))) or "all automation"
        where = f" in {pause.cluster}" if pause.cluster not in (None, pause.name) else ""
        to = _link("search", pause.name) if pause.name else None
        what_to_do = "Resume it once the cause is understood. Until then no repair starts there by itself."
        if pause.is_for_mode:
            what_to_do = "Its mode has become repair. Look at `fleethealth mode repair`, then resume."
        title, fields = f"{pause.actor} paused {what}{where}", msgspec.to_builtins(pause)
        yield _line("paused", title, "warn" if pause.name else "bad", title, to, what_to_do, pause=fields)
    if rest := pauses[_MOST_PAUSES:]:
        parts = _several((_link("search", pause.name or "") for pause in rest), len(rest))
        to, what_to_do = _link("events", type="command"), "Each can be resumed on its own page."
        yield _line("paused", "", "warn", f"{counted(len(rest), 'more group')} paused", to, what_to_do, **parts)


def _rollouts(model: ReadModel) -> Iterator[Json]:
    paused = [each for each in model.rollouts.values() if each.state == "paused"]
    what_to_do = "Resume it, roll it back or abort it. Its page lists any hosts that failed."
    if len(paused) > _OWN_LINES:
        parts = _several((_link("rollout", each.name) for each in paused), len(paused))
        yield _line(
            "rollout", "", "warn", f"{len(paused):,} rollouts are paused", _link("rollouts"), what_to_do, **parts
        )
        return
    for each in paused:
        title, to = f"Rollout {each.name} is paused", _link("rollout", each.name)
        yield _line("rollout", each.name, "warn", title, to, what_to_do, detail=_why(each.why))


def _rules(model: ReadModel) -> Iterator[Json]:
    if demoted := model.checkpoint.demoted_ms:
        title = f"{counted(len(demoted), 'rule')} demoted for false alarms"
        what_to_do = "A demoted rule's verdicts are not acted on. Correct its settings, then promote it."
        parts = _several((_link("rules", text=rule, filter=rule) for rule in demoted), len(demoted))
        yield _line("rule", "", "warn", title, _link("rules"), what_to_do, **parts)


def _problems(problems: Iterable[Problem]) -> Iterator[Json]:
    for each in problems:
        yield _line("doctor", each.problem, "warn" if each.serious else "off", each.problem, None, f"{each.mend}.")
