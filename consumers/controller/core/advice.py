"""What a person should do next, as `explain` and every page say it, and what a ticket holds."""

import shlex
from collections.abc import Sequence
from functools import partial
from typing import Any

from fleethealth.consumers.controller.core import blame, measured
from fleethealth.schemas.control import CORDONED, IN_REPAIR, OUT_OF_SERVICE, Event, HostState, Pause
from fleethealth.schemas.event_json import evidence_json, seconds
from fleethealth.schemas.host_ranges import looks_like_a_range
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.obstacles import Obstacle
from fleethealth.schemas.settings import Mode

NOTHING = "Nothing."


def run(verb: str, subject: str = "") -> str:
    """A command that reaches this subject and no other, whatever its name looks like."""
    name = f" {shlex.quote(subject)}" if subject else ""
    if subject.startswith("-"):
        return f"`fleethealth {verb} --reason ... --{name}`"
    return f"`fleethealth {verb}{name} --reason ...`"


def run_on_group(verb: str, name: str, cluster: str | None) -> str:
    """With no cluster, it reaches the group of that name in every cluster."""
    if not cluster or cluster == name:
        return run(verb, name)
    return run(f"{verb} --cluster={shlex.quote(cluster)}", name)


def _run_on_host(host: str, verb: str) -> str:
    return run(f"{verb} --literal" if looks_like_a_range(host) else verb, host)


def next_for_host(host: HostState, mode: Mode, pauses: Sequence[Pause] = ()) -> str:
    """It names only commands that the host would take in this mode, and says to wait only where that ends."""
    host_next = _Next(host, mode, pauses)
    return host_next.out_of_reach() or host_next.stuck() or host_next.held() or host_next.going_on()


class _Next:
    def __init__(self, host: HostState, mode: Mode, pauses: Sequence[Pause]) -> None:
        self.pauses = pauses
        self.host, self.mode, self.do = host, mode, partial(_run_on_host, host.host)
        self.obstacle = host.obstacle or (host.order.obstacle if host.order else None)
        self.kind = self.obstacle.kind if self.obstacle else None
        step, verb = ("test", "burn-in") if _wants_only_a_test(host) else ("repair", "drain")
        self.by_hand = f"{step} it yourself" if mode == "observe" else f"{self.do(verb)} to {step} it"
        self.if_fine = f"{self.do('uncordon')} if it is fine"
        condemning = blame.condemning(host) if host.state not in OUT_OF_SERVICE else []
        self.is_old = bool(condemning) and all(verdict.stale for verdict in condemning)

    def out_of_reach(self) -> str | None:
        host, do = self.host, self.do
        if host.stray_work:
            return "Move that work off it, and tell its owner that the host was not fit for it."
        if self.kind == "gone":
            return f"It goes on if its node comes back. If it is gone for good, {do('retire')}."
        if self.kind == "still_off":
            return f"It is tested once it is up. If nobody is at work on it, {self.by_hand}."
        if self.kind == "asleep":
            return f"It goes on once its scheduler has it back in use; or {do('retire')}."
        if host.state == "retired" or (host.state == "quarantined" and not host.cordon_error):
            retire = f"; or {do('retire')}" if host.state == "quarantined" else ""
            untested = " The mode is observe, so it then waits for you to test it." * (self.mode == "observe")
            return f"Once it is repaired, {do('release')}{retire}.{untested}"
        if host.cordon_error:
            by_hand = f"until then, {'lift its cordon' if host.state == 'healthy' else 'cordon it'} there by hand"
            return f"Restore the controller's access to the scheduler; {by_hand}. If it is gone, {do('retire')}."
        return None

    def stuck(self) -> str | None:
        host, order, do = self.host, self.host.order, self.do
        if order and order.stalled and measured.AGAIN in order.stalled and not host.paged:
            return "Wait for the second run."
        if order and order.stalled and measured.DOUBT in order.stalled:
            return f"Look at `fleethealth outliers`. If it is sound, {do('uncordon')}; if not, {do('quarantine')}."
        if order and order.stalled:
            way_out = "uncordon" if host.state == "validating" else "quarantine"
            return f"Fix that, and it goes on by itself; or {do(way_out)}."
        if self.kind == "no_proof":
            give_up = f"; or {do('quarantine')}" * (self.mode != "observe")
            return f"Check by hand. If it worked, {do('release')} starts the burn-in{give_up}."
        if order and order.action == "drain" and host.paged and not self.obstacle:
            stop = "maintenance --cancel" if blame.moving_work_off(host) else "uncordon"
            return f"Clear what is in the way, and it goes on by itself; or {do(stop)} to stop the drain."
        if host.cordoned_by == "recovery" and host.state == "cordoned":
            return f"Find out why it was cordoned. Then {self.by_hand}, or {self.if_fine}."
        return "Start its agent." if self.kind == "agent_down" else None

    def held(self) -> str | None:
        """By someone's decision, or by the budget."""
        host, obstacle, kind, do = self.host, self.obstacle, self.kind, self.do
        if host.is_out_for_maintenance and host.state == "remediating" and not obstacle:
            if not blame.moving_work_off(host):
                return "It is empty. It is tested when its reservation ends."
            end = do("maintenance --cancel")
            return f"It is empty. It is tested when its maintenance ends, or at once after {end}."
        if host.cordoned_by and (host.state == "cordoned" or kind == "operator_cordon"):
            return f"Ask {host.cordoned_by}, then {do('uncordon')}."
        if host.scheduler_cordon == "theirs" and not host.order and (host.state in CORDONED or kind):
            return f"Ask whoever cordoned it in the scheduler to lift that, or {self.by_hand} under theirs."
        if kind == "pause" and self.mode == "observe" and blame.wanted(host) == "cordoned":
            return None  # resuming would do nothing for it
        if obstacle and kind in ("correlation", "pause"):
            return f"Once the cause is understood, {self._resume(obstacle)}.{self._even_then()}"
        if kind == "maintenance":
            return self._in_maintenance() + self._even_then()
        if obstacle and kind == "limit" and blame.moving_work_off(host):
            again = "plan its maintenance again with the same `--start` and with `--ignore-budget`"
            return f"Wait, or {again}." if obstacle.allowed else f"The budget allows none, so {again}."
        if obstacle and kind in ("limit", "old_evidence") and self.mode != "observe":
            return self._blocked(obstacle)
        return None

    def _resume(self, obstacle: Obstacle) -> str:
        """A pause that was given for every cluster at once can be lifted only that way."""
        name, cluster = obstacle.group or "", self.host.cluster
        is_local = obstacle.kind == "correlation" or any((p.name, p.cluster) == (name, cluster) for p in self.pauses)
        return run_on_group("resume", name, cluster if is_local else None)

    def _in_maintenance(self) -> str:
        host = self.host
        if not any(each.actor is None and each.stage == "begun" for each in host.windows):
            return f"It goes on when its maintenance ends, or at once after {self.do('maintenance --for 0')}."
        if not blame.kept_out_by(host) or host.state not in CORDONED or blame.moving_work_off(host):
            return "It goes on when its reservation ends, or is deleted in the scheduler."
        skip = f"{self.do('uncordon')}, which skips the test"
        return f"It is tested when its reservation ends. To run jobs in that, {skip}."

    def _even_then(self) -> str:
        is_news = self.is_old and self.mode in ("repair", "simulate") and not blame.moving_work_off(self.host)
        return f" Its evidence is old, so even then it waits for {self.do('drain')}." * is_news

    def _blocked(self, obstacle: Obstacle) -> str:
        takes_work = "It still takes work. " * (self.host.state == "healthy" and self.host.hold is None)
        if self.is_old or obstacle.allowed == 0:
            why = "Its evidence is old" if self.is_old else "The budget allows none"
            ways = f"If it is still sick, {self.by_hand}; {self.if_fine}"
            return f"{takes_work}{why}, so waiting never drains it. {ways}."
        if self.host.state == "healthy" and (self.mode == "cordon" or blame.wanted(self.host) == "suspect"):
            return f"{takes_work}It is cordoned once the budget has room, or {self.do('cordon')} now; {self.if_fine}."
        return f"{takes_work}Wait, or {self.do('drain')} now; {self.if_fine}."

    def going_on(self) -> str:
        """Nothing but the mode is in its way."""
        host, mode, do = self.host, self.mode, self.do
        if host.state in IN_REPAIR:
            return self._in_repair()
        if blame.moving_work_off(host) and mode == "observe":
            return f"The mode is observe, so it is not emptied. {do('maintenance --cancel')} calls its maintenance off."
        if mode == "observe" and blame.wanted(host) == "cordoned":
            return f"The mode is observe, so nothing is done to it: {self.by_hand}, then {do('uncordon')}."
        if blame.kept_out_by(host) and not blame.condemning(host):
            call_off = f" {do('maintenance --cancel')} calls that off." * bool(blame.moving_work_off(host))
            return f"Nothing: it is tested after its maintenance.{call_off}"
        if host.state == "cordoned" and mode == "cordon":
            return f"The mode is cordon, so {self.by_hand}; {self.if_fine}."
        if host.state == "cordoned" and self.is_old:
            return self._blocked(Obstacle("old_evidence"))
        if host.state == "cordoned":
            return "Nothing: it is drained once the scheduler shows its cordon and the budget has room."
        if blame.awaits_its_neighbours(host):
            return f"{do('uncordon')}, then certify it with other hosts of its switch; or {self.by_hand}."
        if blame.is_silent(host):
            return "Check its power, its network and its agent. It clears once its heartbeats are back."
        if host.planned:
            return self._when_idle()
        return "Nothing: it clears if no more signals come." if host.verdicts else NOTHING

    def _when_idle(self) -> str:
        if self.mode == "observe":
            return f"The mode is observe, so {self.by_hand} when it is idle; {self.do('uncordon')} drops the warning."
        step = "cordoned" if self.mode == "cordon" else blame.planned_step(self.host)
        return f"It is {step} when next idle. Or {self.do('drain')} now; {self.do('uncordon')} calls it off."

    def _in_repair(self) -> str:
        host, is_draining = self.host, self.host.state == "draining"
        if self.kind == "mode":
            return f"The mode is {self.mode}, so it goes no further until that is changed."
        if host.quarantine_reason:
            when = "its jobs are gone" if is_draining else "the step under way has ended"
            return f"It is quarantined once {when}, and then stays out until a person releases it."
        if is_draining and host.is_out_for_maintenance:
            call_off = f" {self.do('maintenance --cancel')} calls that off." * bool(blame.moving_work_off(host))
            return f"Nothing: it is being emptied, and is tested after its maintenance.{call_off}"
        if is_draining and host.asked_for == "nothing":
            return f"Once its jobs are gone it stays cordoned, with no repair, until {self.do('uncordon')}."
        then = f"it stays cordoned, as {host.cordoned_by} asked" if host.cordoned_by else "it returns to service"
        if host.state == "validating":
            return f"Nothing: it is being tested, and if it passes {then}."
        if is_draining:
            first = "repaired and " if host.rung else "updated and " if blame.awaits_update(host) else ""
            return f"Nothing: once its jobs are gone it is {first}tested, and if it passes {then}."
        what = "update" if host.order and host.order.action == "update" else "repair"
        return f"Nothing: its {what} is under way. It is then tested, and if it passes {then}."


def _wants_only_a_test(host: HostState) -> bool:
    """A person's `drain` always takes a rung, whatever the verdicts call for."""
    wanted = blame.condemning(host) or host.planned
    tests = (blame.is_only_tested(each) or each.rule in (blame.NEW_HARDWARE, blame.UNTESTED) for each in wanted)
    return bool(wanted) and all(tests)


def news(event: Event, mode: Mode) -> str | None:
    """A line for a chat, where a host has left service or come back."""
    before, after = event.from_state, event.to_state
    if event.type != "transition" or event.action == "rename":
        return None
    if after == "cordoned" and before in ("healthy", "suspect"):
        what = "would be cordoned, but the mode is observe" if mode == "observe" else "is cordoned"
    elif after == "healthy" and before not in ("suspect", "retired"):
        what = "is back in service"
    elif after == "quarantined":
        what = "is quarantined"
    elif event.action == "maintenance":
        what = "is ready for its maintenance"
    else:
        return None
    who = "" if event.actor == "fleethealth" else f" ({event.actor})"
    return f"{event.subject} {what}: {event.reason}{who}"


def ticket(host: HostState, reason: str, inventory: Inventory) -> dict[str, Any]:
    profile, reported = inventory.profile(host.host), inventory.reported.get(host.host)
    return {
        "host": host.host,
        "cluster": host.cluster,
        "pool": host.pool,
        "reason": reason,
        **ticket_weight(host, inventory),
        **{name: getattr(profile, name) for name in ("rack", "model", "gpu_type", "driver", "firmware")},
        "serials": reported.serials.splitlines() if reported else [],
        "evidence": evidence_json(host.evidence),
        "tried": host.tried,
    }


def ticket_weight(host: HostState, inventory: Inventory) -> dict[str, Any]:
    """The fields that it is ranked by."""
    cluster_hosts = inventory.budget_size(host.cluster)
    return {"ts": seconds(host.since_ms), "cluster_hosts": cluster_hosts, "job_hosts": host.job_hosts}


def ticket_rank(fields: dict[str, Any]) -> tuple[float, ...]:
    """The largest cluster first, then the largest job, then the oldest."""
    return -fields["cluster_hosts"], -fields["job_hosts"], fields["ts"]
