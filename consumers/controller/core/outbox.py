"""Pages, tickets and word for jobs' owners: opened by events, closed by the state, and kept until delivered."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from fleethealth.consumers.controller.core import advice, measured, owners, policy
from fleethealth.consumers.controller.core.blame import CERTIFY, IDLE_TEST
from fleethealth.consumers.controller.core.fleet import Fleet
from fleethealth.consumers.controller.core.idle import brakes, stuck
from fleethealth.consumers.controller.core.reports import Delivered
from fleethealth.schemas.control import Event, Notice
from fleethealth.schemas.scopes import FLEET, Scope


class Outbox:
    def __init__(self, fleet: Fleet, notices: Iterable[Notice]) -> None:
        self._fleet = fleet
        self.notices = {notice.key: notice for notice in notices}
        self._checked_ms = 0

    def on_delivered(self, report: Delivered) -> None:
        sent = report.notice
        if self.notices.get(sent.key) == sent:
            self._put(sent.key, replace(sent, delivered=True) if sent.is_open else None)

    def follow_changes(self) -> None:
        fleet = self._fleet
        stalled = owners.last_stall_verdicts(fleet.changes.events)
        for index, event in enumerate(fleet.changes.events):
            self._tell_owner(event, is_replaced=stalled.get(event.subject, -1) > index)
            for notice in self._notices_of(event):
                # While its end is undelivered, a page that comes back is still the same page.
                known = self.notices.get(notice.key)
                self._put(notice.key, replace(notice, opened_ms=known.opened_ms) if known else notice)
        if fleet.changes.notices or abs(fleet.now_ms - self._checked_ms) >= 1000:
            self._checked_ms = fleet.now_ms
            for key, notice in list(self.notices.items()):
                if not self._is_configured(notice):
                    self._put(key, None)
                elif notice.channel == "owner":
                    if notice.is_open and not owners.is_still_kept(notice, fleet.now_ms):
                        self._put(key, None)
                elif notice.is_open and not self._lasts(notice):
                    self._put(key, replace(notice, is_open=False, delivered=False))

    def _tell_owner(self, event: Event, *, is_replaced: bool) -> None:
        word = owners.word_of(event, self.notices, is_replaced=is_replaced)
        for key in word.ends:
            self._put(key, None)
        for notice in filter(self._is_configured, word.notices):
            self._put(notice.key, notice)

    def _put(self, key: str, notice: Notice | None) -> None:
        self._fleet.changes.notices[key] = notice
        if notice is None:
            del self.notices[key]
        else:
            self.notices[key] = notice

    def _is_configured(self, notice: Notice) -> bool:
        settings, cluster = self._fleet.settings, notice.cluster or ""
        own = settings.of(cluster, notice.pool)
        if notice.channel == "owner":
            return not policy.may_reach(own, "notify_owner") and settings.scheduler_of(cluster).kind != "none"
        has_way = settings.pages.alertmanagers if notice.channel == "alertmanager" else notice.channel in own.hooks
        return bool(has_way) and not policy.may_reach(own, "page")

    def _notices_of(self, event: Event) -> Iterator[Notice]:
        fleet, blame = self._fleet, event.blame
        channels: tuple[Any, ...] = ("alertmanager", "page")
        fields: dict[str, Any] = {"about": event.subject, "text": event.reason}
        if news := advice.news(event, fleet.settings.mode_of(event.cluster or "", event.pool)):
            channels = ("chat",)
            fields = {"kind": "news", "about": f"{event.subject}/{event.version}", "text": news}
            fields |= {"next": "", "is_open": False}
        elif event.type not in ("page", "ticket"):
            return
        elif blame is not None and blame.rule == IDLE_TEST:
            look = "`fleethealth explain HOST` shows a host's failure. Fix what they share, then "
            fields |= {"kind": "incident", "about": blame.id, "next": f"{look}{advice.run('close', event.subject)}."}
        elif blame is not None:
            look = f"`fleethealth history {shlex.quote(event.subject)}` lists its hosts. "
            resume, close = (advice.run_on_group(verb, event.subject, blame.cluster) for verb in ("resume", "close"))
            mend = f"Once the cause is understood, {resume}."
            ends = f"If it is over and stays open, {close}."
            what = mend if blame.effect == "pause" else f"Check its power and network; no host is touched. {ends}"
            if blame.rule == CERTIFY:
                look = "`fleethealth certify --status` has the report. "
                what = f"Check the switch and its uplinks. Then certify again, or {close}."
            fields |= {"kind": "incident", "about": blame.id, "next": look + what}
        elif event.action == "mode":
            look = f"`fleethealth mode repair --{'pool' if event.pool else 'cluster'} {shlex.quote(event.subject)}`"
            about = f"pool {event.pool} in {event.cluster}" if event.pool else event.subject
            fields |= {
                "kind": "mode",
                "about": about,
                "next": f"Look at {look}, then {advice.run('resume', event.subject)}.",
            }
        elif event.action == "scheduler":
            look = "Restore the controller's access to it. Until then its new nodes and others' holds are not seen."
            fields |= {"kind": "scheduler", "about": event.cluster or "", "next": look}
        elif event.action == "demotion":
            look = (
                f"`fleethealth rules` shows its score. Fix its settings, then {advice.run('promote', event.subject)}."
            )
            fields |= {"kind": "rule", "next": look}
        elif event.action == "peers":
            look = "`fleethealth outliers` lists the slow hosts. Look for what they share, such as a driver or cooling."
            fields |= {"kind": "peers", "next": look}
        elif event.action == brakes.PAGE:
            look = "Fix that, or set `idle_tests.enabled = false`. One test is tried at least every hour."
            fields |= {"kind": "idle", "next": look}
        elif event.action == stuck.PAGE:
            look = (
                "`fleethealth doctor` lists every such host, and `fleethealth explain HOST` says why. Fix or drain it."
            )
            fields |= {"kind": "idle", "about": f"hosts of {event.subject}", "next": look}
        elif event.action == "rollout":
            ways = f"{advice.run('rollout roll-back', event.subject)} or {advice.run('rollout resume', event.subject)}"
            fields |= {"kind": "rollout", "next": f"`fleethealth rollout status` names the hosts. Then {ways}."}
        elif event.version is None:
            look = "`fleethealth hosts --state cordoned` shows who waits. Ask why so many failed, then `drain` by hand."
            fields |= {
                "kind": "limit",
                "about": f"pool {event.pool}" if event.pool else event.cluster or "",
                "next": look,
            }
        else:
            host = fleet.hosts[event.subject]
            fields["kind"] = event.action if event.action in ("mark", "work") else "host"
            fields["next"] = advice.next_for_host(host, fleet.settings_of(host).mode, fleet.pauses)
            if event.type == "ticket":
                ticket = msgspec.json.encode(advice.ticket(host, event.reason, fleet.inventory)).decode()
                channels = ("ticket",) if "ticket" in fleet.settings_of(host).hooks else channels
                fields |= {"kind": "ticket", "ticket_json": ticket}
        notices = (
            Notice(
                channel, subject=event.subject, cluster=event.cluster, pool=event.pool, opened_ms=event.at_ms, **fields
            )
            for channel in channels
        )
        yield from filter(self._is_configured, notices)

    def _lasts(self, notice: Notice) -> bool:
        fleet, about = self._fleet, notice.about
        if notice.kind == "incident":
            return about in fleet.incidents
        if notice.kind == "limit":
            over = Scope("pool", notice.pool) if notice.pool else Scope("cluster", about) if about else FLEET
            reached = fleet.budget.reached((notice.cluster or "", notice.pool), fleet.now_ms, "drains")
            return any(use.cap.over == over for use in reached)
        if notice.kind == "mode":
            return any(p.is_for_mode and (p.name, p.cluster) == (notice.subject, notice.cluster) for p in fleet.pauses)
        if notice.kind == "rule":
            return about in fleet.demoted_ms
        if notice.kind == "peers":
            return measured.is_in_doubt(fleet, about)
        if notice.kind == "idle" and about != notice.cluster:
            return bool(stuck.hosts_in(fleet.limit_pages_ms, "no_test", notice.cluster))
        if notice.kind == "idle":
            return brakes.is_paged(fleet, about)
        if notice.kind == "rollout":
            return about in fleet.rollouts and fleet.rollouts[about].state == "paused"
        if notice.kind == "scheduler":
            return about not in fleet.followed and about in fleet.settings.scheduler_names()
        host = fleet.peek(fleet.inventory.renamed.get(about, about))  # a repair of the topics may have removed it
        if notice.kind == "mark":
            return host.cordon_error is not None and host.state != "retired"
        if notice.kind == "work":
            return host.stray_work is not None
        if notice.kind == "ticket":
            return host.state == "quarantined"
        return host.paged and fleet.inventory.absence(host.host) != "gone"
