"""The health of fleethealth itself: `doctor`'s findings, and the fleet's metrics."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import NamedTuple, get_args

from confluent_kafka import murmur2
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fleethealth.consumers.api import limits, load_tests
from fleethealth.consumers.api.model import ReadModel
from fleethealth.consumers.api.views import STANDINGS
from fleethealth.consumers.controller.core.blame import IDLE_TEST
from fleethealth.consumers.controller.core.idle import brakes, stuck
from fleethealth.infra.kafka.state_topics import REPAIR_COMMAND
from fleethealth.schemas.control import Notice
from fleethealth.schemas.roles import RoleStatus
from fleethealth.schemas.standing import Unavailability
from fleethealth.schemas.wording import counted, duration, listed


class Problem(NamedTuple):
    problem: str
    mend: str
    serious: bool = True


def problems(model: ReadModel, partition_counts: dict[str, int]) -> Iterator[Problem]:
    """`partition_counts` is of what scanners and triage workers share out."""
    roles = model.roles()
    for role in ("scanner", "triage", "controller"):
        running = [status for status in roles if status.role == role]
        unread = set(range(partition_counts.get(role, 0))).difference(*(status.partitions for status in running))
        if not any(status.active for status in running):
            yield Problem(f"no {role} is at work", f"start `fleethealth {role}`")
        elif unread:
            yield Problem(f"no {role} has the partitions {sorted(unread)}", "wait for the rebalance, or see their logs")
    for status in roles:
        if not status.ready:
            behind = f"the {status.role} {status.name} is {duration(status.lag_seconds)} behind"
            yield Problem(behind, "see its log and that of the role before it; add workers if it is busy")
    yield from set_up_problems(model, partition_counts)
    unheard = (row for row in model.in_order() if row.presence == "never" and row.state != "retired")
    if never := [row.host for row in unheard if row.hold not in ("asleep", "gone")]:
        mend = "start `fleethealth agent` there, and see its log for a refused token or a name that is a near miss"
        yield Problem(f"{counted(len(never), 'host')} never sent a heartbeat: {listed(never)}", mend)
    yield from _unread_gpus(model)
    for status in roles:
        if count := status.counts.get("dead letters"):
            refused = f"the {status.role} {status.name} has refused {counted(count, 'record')} since it started"
            yield Problem(refused, "its log says why, such as a host's name that is a near miss", serious=False)


def set_up_problems(model: ReadModel, partition_counts: dict[str, int]) -> Iterator[Problem]:
    """Those that leave the API's answers true."""
    roles = model.roles()
    if model.damaged:
        places = listed(f"{topic} offset {offset}" for (topic, _), offset in model.damaged.items())
        yield Problem(f"damaged state at {places} may stop a role at its next start", f"run `{REPAIR_COMMAND}`")
    if stale := [f"{status.role} {status.name}" for status in roles if status.has_old_keys]:
        mend = "let its user read the file that `http.key_file` names; its log says what is wrong"
        yield Problem(f"{listed(stale)} cannot read the key file, and may still accept revoked tokens", mend)
    yield from _differing_settings(roles)
    yield from _unmatched_sections(model)
    if late := undelivered(model):
        channels = listed(notice.channel for notice in late)
        yield Problem(f"{counted(len(late), 'notice')} cannot be delivered ({channels})", "see the controller's log")
    busy = {murmur2(cluster.encode(), partition_counts["triage"]) for cluster in model.clusters()}
    for status in roles:
        if status.role == "triage" and busy and busy.isdisjoint(status.partitions):
            mend = "it only stands by: a cluster is never split between workers, so run fewer or use more clusters"
            yield Problem(f"the triage worker {status.name} has no cluster to serve", mend, serious=False)
    yield from _scheduler_problems(model)
    yield from _idle_test_problems(model)


def undelivered(model: ReadModel) -> list[Notice]:
    return [each for each in model.notices.values() if not each.delivered and model.now_ms - each.opened_ms > 60_000]


def near_miss(name: str, known: Iterable[str]) -> str | None:
    by_lower = {each.lower(): each for each in known}
    return next((by_lower[each] for each in get_close_matches(name[:300].lower(), by_lower, n=1)), None)


def _unread_gpus(model: ReadModel) -> Iterator[Problem]:
    """Only a note, since a host may have no GPU, or have given them all to virtual machines."""
    inventory = model.inventory
    agents = (each for each in inventory.reported.values() if each.boot_id and each.host not in inventory.retired)
    if hosts := sorted(each.host for each in agents if not each.profile.gpu_type):
        mend = "`fleethealth check` on such a host says what it cannot read"
        yield Problem(f"the agent has read no GPU on {counted(len(hosts), 'host')}: {listed(hosts)}", mend, False)


def _scheduler_problems(model: ReadModel) -> Iterator[Problem]:
    paged = {each.about: each.text for each in model.notices.values() if each.kind == "scheduler" and each.is_open}
    for name, why in (paged | model.unfollowed).items():
        mend = "restore the controller's access to it; until then its new nodes and others' holds are not seen"
        yield Problem(f"in cluster {name}, {why}" if name else why, mend)
    inventory = model.inventory
    if strays := sorted(model.by_hold["stray"]):
        mend = "`fleethealth uncordon` lifts it from a host that is fine, and `fleethealth drain` repairs one"
        what = "a cordon of fleethealth's that it has no record of"
        yield Problem(f"the scheduler has {what} on {counted(len(strays), 'host')}: {listed(strays)}", mend)
    lacking = (host for host, entry in inventory.scheduled.items() if entry.status == "missing")
    if missing := sorted(host for host in lacking if host in inventory.filed and host not in inventory.retired):
        mend = "give the node's name among the host's `aliases`, correct its `cluster`, or `fleethealth retire` it"
        yield Problem(f"the scheduler has no node for {counted(len(missing), 'listed host')}: {listed(missing)}", mend)
    if model.settings.scheduler_names() and (
        unlisted := sorted(inventory.reported.keys() - inventory.listed.keys() - inventory.retired)
    ):
        mend = "make the agent's name that of its node, or list the host with `fleethealth setup --inventory`"
        what = f"{counted(len(unlisted), 'host')} that no scheduler or inventory lists"
        yield Problem(f"repairs would stall on {what}: {listed(unlisted)}", mend)


def _idle_test_problems(model: ReadModel) -> Iterator[Problem]:
    kept, settings = model.checkpoint.limit_pages_ms, model.settings
    for cluster in sorted(each.blame.cluster for each in model.incidents.values() if each.blame.rule == IDLE_TEST):
        mend = f"`fleethealth history {cluster}` names the hosts; fix the cause, then `fleethealth close {cluster}`"
        yield Problem(f"in cluster {cluster}, idle tests have stopped because many failed", mend)
    for cluster in brakes.paged_clusters(kept):
        yield Problem(f"in cluster {cluster}, idle tests cannot run", f"`fleethealth history {cluster}` says why")
    look = "`fleethealth explain HOST` says why"
    if hosts := stuck.hosts_in(kept, "no_test"):
        yield Problem(f"idle tests keep proving nothing on {listed(hosts)}", look)
    if hosts := stuck.hosts_in(kept, "busy"):
        yield Problem(f"idle tests keep failing to start on {listed(hosts)}, though they seem idle", look, False)
    if settings.idle_tests.enabled and not any(map(settings.tests_idle_hosts, ("", *settings.clusters))):
        mend = "they run only in `cordon` or `repair` mode, under a scheduler"
        yield Problem("`idle_tests.enabled` is set, and no host gets idle tests", mend, serious=False)


def _unmatched_sections(model: ReadModel) -> Iterator[Problem]:
    """Only a note, since settings may rightly come before their hosts."""
    settings = model.settings
    for kind, names, known in (
        ("pool", settings.pools, model.pools()),
        ("cluster", settings.clusters, model.clusters()),
    ):
        spelling = str.casefold if kind == "pool" else str
        for name in sorted(name for name in names if spelling(name) not in map(spelling, known)):
            mend = f"remove it, or list hosts in that {kind}"
            if near := near_miss(name, known):
                mend = f"did you mean {near!r}?" + " Letter case counts" * (near.lower() == name.lower())
            yield Problem(f"[{kind}s.{name}] matches no host, so its settings do nothing", mend, serious=False)


def _differing_settings(roles: list[RoleStatus]) -> Iterator[Problem]:
    for section in roles[0].settings if roles else ():
        by_digest: defaultdict[str | None, list[str]] = defaultdict(list)
        for status in roles:
            by_digest[status.settings.get(section)].append(f"{status.role} {status.name}")
        if len(by_digest) > 1:
            sides = " differs from ".join(f"({listed(names)})" for names in by_digest.values())
            yield Problem(f"the setting `{section}` of {sides}", "restart them with the same settings")


def fleet_metrics(model: ReadModel) -> list[Metric]:
    hosts = GaugeMetricFamily("fleethealth_hosts", "Hosts in each state", labels=["cluster", "state"])
    held = GaugeMetricFamily(
        "fleethealth_held_hosts", "Hosts in any state that their scheduler keeps work off", labels=["cluster", "kind"]
    )
    for cluster in model.clusters():
        for state in STANDINGS:
            hosts.add_metric([cluster, state], model.counts[cluster, state])
        for kind in get_args(Unavailability):
            if kind != "gone":
                held.add_metric([cluster, kind], model.hold_counts[cluster, kind])
    used = GaugeMetricFamily("fleethealth_budget_used", "Use of each limit", labels=["cluster", "limit"])
    allowed = GaugeMetricFamily("fleethealth_budget_allowed", "Each limit", labels=["cluster", "limit"])
    for use in limits.fleet_limits(model):
        used.add_metric([use["cluster"] or "", use["limit"]], use["used"])
        allowed.add_metric([use["cluster"] or "", use["limit"]], use["allowed"])
    place = ["cluster", "pool", "limit"]
    own_used = GaugeMetricFamily("fleethealth_own_budget_used", "Use of a cluster's or pool's own limit", labels=place)
    own_allowed = GaugeMetricFamily("fleethealth_own_budget_allowed", "A cluster's or pool's own limit", labels=place)
    for use in limits.own_limits(model):
        own_used.add_metric([use[label] or "" for label in place], use["used"])
        own_allowed.add_metric([use[label] or "" for label in place], use["allowed"])
    events = CounterMetricFamily(
        "fleethealth_events", "Events, which a new API may count from 0", labels=["type", "rule"]
    )
    for labels, count in sorted(model.event_counts.items()):
        events.add_metric(labels, count)
    incidents = GaugeMetricFamily("fleethealth_incidents", "Open incidents", labels=["rule"])
    for rule in ("link", "outage", "correlated", "idle_test"):
        incidents.add_metric([rule], sum(each.blame.rule == rule for each in model.incidents.values()))
    blocked = sum(bool(row.stored and row.stored.blocked_since_ms is not None) for row in model.not_healthy.values())
    tick_seconds = model.checkpoint.now_ms / 1000
    return [
        *(hosts, held, used, allowed, own_used, own_allowed, events, incidents, load_tests.overdue(model)),
        GaugeMetricFamily("fleethealth_blocked_hosts", "Hosts that wait for room or for a person", blocked),
        GaugeMetricFamily(
            "fleethealth_undelivered_notices", "Pages and tickets that are late", len(undelivered(model))
        ),
        GaugeMetricFamily("fleethealth_controller_time_seconds", "The controller's last committed time", tick_seconds),
    ]
