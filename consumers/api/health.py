"""The health of fleethealth itself: `doctor`'s findings, and the fleet's metrics."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from confluent_kafka import murmur2
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fleethealth.consumers.api.model import ReadModel
from fleethealth.consumers.api.views import STATES
from fleethealth.schemas.control import Notice
from fleethealth.schemas.roles import RoleStatus
from fleethealth.schemas.wording import counted, duration, listed


class Ailment(NamedTuple):
    problem: str
    mend: str
    serious: bool = True


def ailments(model: ReadModel, partition_counts: dict[str, int]) -> Iterator[Ailment]:
    """`partition_counts` is of what scanners and triage workers share out."""
    roles = model.roles()
    for role in ("scanner", "triage", "controller"):
        running = [status for status in roles if status.role == role]
        unread = set(range(partition_counts.get(role, 0))).difference(*(status.partitions for status in running))
        if not any(status.active for status in running):
            yield Ailment(f"no {role} is at work", f"start `fleethealth {role}`")
        elif unread:
            yield Ailment(f"no {role} has the partitions {sorted(unread)}", "wait for the rebalance, or see their logs")
    for status in roles:
        if not status.ready:
            behind = f"the {status.role} {status.name} is {duration(status.lag_seconds)} behind"
            yield Ailment(behind, "see its log and that of the role before it; add workers if it is busy")
    yield from _differing_settings(roles)
    if late := undelivered(model):
        channels = listed(notice.channel for notice in late)
        yield Ailment(f"{counted(len(late), 'notice')} cannot be delivered ({channels})", "see the controller's log")
    busy = {murmur2(cluster.encode(), partition_counts["triage"]) for cluster in model.clusters()}
    for status in roles:
        if status.role == "triage" and busy and busy.isdisjoint(status.partitions):
            mend = "it only stands by: a cluster is never split between workers, so run fewer or use more clusters"
            yield Ailment(f"the triage worker {status.name} has no cluster to serve", mend, serious=False)
    if never := [row.host for row in model.in_order() if row.presence == "never" and row.state != "retired"]:
        mend = "start `fleethealth agent` there, and see its log for a refused token or a name that is a near miss"
        yield Ailment(f"{counted(len(never), 'host')} never sent a heartbeat: {listed(never)}", mend)


def undelivered(model: ReadModel) -> list[Notice]:
    return [each for each in model.notices.values() if not each.delivered and model.now_ms - each.opened_ms > 60_000]


def _differing_settings(roles: list[RoleStatus]) -> Iterator[Ailment]:
    for section in roles[0].settings if roles else ():
        camps: defaultdict[str | None, list[str]] = defaultdict(list)
        for status in roles:
            camps[status.settings.get(section)].append(f"{status.role} {status.name}")
        if len(camps) > 1:
            sides = " differs from ".join(f"({listed(names)})" for names in camps.values())
            yield Ailment(f"the setting `{section}` of {sides}", "restart them with the same settings")


def fleet_metrics(model: ReadModel) -> list[Metric]:
    hosts = GaugeMetricFamily("fleethealth_hosts", "Hosts in each state", labels=["cluster", "state"])
    for cluster in model.clusters():
        for state in STATES:
            hosts.add_metric([cluster, state], model.counts[cluster, state])
    used = GaugeMetricFamily("fleethealth_budget_used", "Use of each limit", labels=["cluster", "limit"])
    allowed = GaugeMetricFamily("fleethealth_budget_allowed", "Each limit", labels=["cluster", "limit"])
    for use in model.budget():
        used.add_metric([use["cluster"] or "", use["limit"]], use["used"])
        allowed.add_metric([use["cluster"] or "", use["limit"]], use["allowed"])
    events = CounterMetricFamily("fleethealth_events", "Events on the topic", labels=["type", "rule"])
    for labels, count in sorted(model.event_counts.items()):
        events.add_metric(labels, count)
    incidents = GaugeMetricFamily("fleethealth_incidents", "Open incidents", labels=["rule"])
    for rule in ("link", "outage", "correlated"):
        incidents.add_metric([rule], sum(each.blame.rule == rule for each in model.incidents.values()))
    blocked = sum(bool(row.stored and row.stored.blocked_since_ms is not None) for row in model.not_healthy.values())
    tick_seconds = model.checkpoint.now_ms / 1000
    return [
        *(hosts, used, allowed, events, incidents),
        GaugeMetricFamily("fleethealth_blocked_hosts", "Hosts that wait for room or for a person", blocked),
        GaugeMetricFamily(
            "fleethealth_undelivered_notices", "Pages and tickets that are late", len(undelivered(model))
        ),
        GaugeMetricFamily("fleethealth_controller_time_seconds", "The controller's last committed time", tick_seconds),
    ]
