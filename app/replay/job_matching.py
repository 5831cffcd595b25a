"""Gives faults from the past their jobs, from the scheduler's record of what ran where."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from fleethealth.schemas.host_names import folded, may_share_domain, short_name
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.job_runs import Run, whole_job
from fleethealth.schemas.kinds import HARD
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.settings import ms
from fleethealth.schemas.signals import id_of
from fleethealth.schemas.symptoms import remedy_of
from fleethealth.schemas.wording import counted, duration, utc

_AFTER_END_SECONDS = 60  # a process can fault while it is being torn down
_AFTER_END_IF_SHARED_SECONDS = 15
_DIES_WITHIN_SECONDS = 120
_ZONE_STEP_SECONDS = 900
_WIDEST_SHIFT_SECONDS = 14 * 3600
_MOST_SAMPLED = 200


class Matched(NamedTuple):
    signals: list[Signal]
    summary: str
    doubt: str | None  # that the two records are of the same hosts and times


def with_jobs(signals: Iterable[Signal], runs: Sequence[Run], inventory: Inventory) -> Matched:
    """A job that a signal names is kept, and gets its owner."""
    result: list[Signal] = []
    faults: defaultdict[str, list[Signal]] = defaultdict(list)
    for signal in signals:
        is_of_a_job = signal.kind in ("app_fault", "dead") or signal.kind in HARD
        (faults[inventory.identity(signal.host)] if is_of_a_job else result).append(signal)
    runs_on = _by_host(runs, faults, inventory)
    asked = idle = shared = 0
    for host, some in faults.items():
        some.sort(key=_ts)
        for fault, near in zip(some, _runs_near(some, runs_on[host]), strict=True):
            owners = {run.job: run.owner for run in near if run.owner}
            if fault.job:
                result.append(replace(fault, owner=fault.owner or owners.get(whole_job(fault.job))))
                continue
            jobs = _jobs_of(fault, near)
            asked, idle, shared = asked + 1, idle + (not near), shared + bool(near and not jobs)
            # Under one id, a hard fault that hit several jobs still counts once.
            fault_id = id_of(fault, ms(_ts(fault)))
            result += [replace(fault, id=fault_id, job=job, owner=owners.get(job)) for job in jobs] or [fault]
    summary = f"{idle + shared:,} of {counted(asked, 'fault')} could not be matched to a job"
    if shared:
        summary += f"; for {shared:,} of them, several jobs shared the host"
    doubt = _doubt(faults, runs, runs_on, is_any_matched=idle < asked) if asked else None
    return Matched(result, summary + (". The jobs and the faults do not line up" if doubt else ""), doubt)


def _ts(signal: Signal) -> float:
    return signal.ts or 0


def _by_host(runs: Iterable[Run], hosts: Iterable[str], inventory: Inventory) -> dict[str, list[Run]]:
    """Only for these hosts. Slurm seldom gives a host's domain, and a log may."""
    runs_on: dict[str, list[Run]] = {host: [] for host in hosts}
    by_short_name = defaultdict(list)
    for host in runs_on:
        by_short_name[short_name(folded(host))].append(host)

    @cache
    def list_of(node: str) -> list[Run] | None:
        if (host := inventory.identity(node)) in runs_on or host in inventory:
            return runs_on.get(host)
        alike = [each for each in by_short_name.get(short_name(host), ()) if may_share_domain(each, host)]
        return runs_on[alike[0]] if len(alike) == 1 else None

    @cache
    def lists_of(nodes: str) -> tuple[list[Run], ...]:
        return tuple(each for each in map(list_of, expand(nodes)) if each is not None)

    for run in runs:
        for each in lists_of(run.hosts):
            each.append(run)
    return runs_on


def _runs_near(faults: Sequence[Signal], runs: Iterable[Run]) -> list[list[Run]]:
    """For each fault of one host, in order of time, what ran then or had just ended."""
    times = list(map(_ts, faults))
    near: list[list[Run]] = [[] for _ in faults]
    for run in runs:
        at = bisect_left(times, run.start_ts)
        while at < len(times) and times[at] <= run.end_ts + _AFTER_END_SECONDS:
            near[at].append(run)
            at += 1
    return near


def _jobs_of(fault: Signal, near: list[Run]) -> list[str]:
    """A program's fault is one job's. Of several, it is taken to be the job's that failed with it, or nobody's."""
    jobs = sorted({run.job for run in near})
    if len(jobs) < 2 or (fault.kind != "app_fault" and remedy_of(fault.code) != "restart_job"):
        return jobs
    failed = [(run.job, run.end_ts - _ts(fault)) for run in near if run.has_failed]
    died = {job for job, after in failed if 0 <= after <= _DIES_WITHIN_SECONDS}
    died = died or {job for job, after in failed if -_AFTER_END_IF_SHARED_SECONDS <= after < 0}
    return list(died) if len(died) == 1 else []


def _doubt(
    faults: dict[str, list[Signal]], runs: Sequence[Run], runs_on: dict[str, list[Run]], *, is_any_matched: bool
) -> str | None:
    if not any(runs_on.values()):
        return f"no job ran on a host that has a fault, such as {next(iter(faults))}; are they named alike?"
    if shift := _likely_shift_seconds(faults, runs_on):
        return (
            f"jobs keep ending just {duration(abs(shift))} {'after' if shift > 0 else 'before'} the faults on their "
            "hosts, so the two are probably in different time zones; give --jobs-zone or --logs-zone"
        )
    if is_any_matched:
        return None
    times = [_ts(fault) for some in faults.values() for fault in some]
    starts = [run.start_ts for run in runs]
    spans = (f"{utc(ms(max(min(each), 0)))} to {utc(ms(max(*each, 0)))}" for each in (times, starts))
    return "no fault came while a job ran: the faults are from {}, and the jobs began from {}".format(*spans)


def _likely_shift_seconds(faults: dict[str, list[Signal]], runs_on: dict[str, list[Run]]) -> int:
    """On busy hosts any shift finds some job. But a fault ends its job, and only the right shift shows that."""
    every = [(host, _ts(fault)) for host, some in faults.items() for fault in some]
    sample = every[:: len(every) // _MOST_SAMPLED + 1]
    hosts = {host for host, _ in sample}
    by_end = {host: sorted(runs_on[host], key=_end_ts) for host in hosts}
    ended: defaultdict[int, dict[str, int]] = defaultdict(dict)  # by shift and job, the minute of its fault
    for host, ts in sample:
        runs = by_end[host]
        first = bisect_left(runs, ts - _WIDEST_SHIFT_SECONDS - _AFTER_END_SECONDS, key=_end_ts)
        for run in runs[first : bisect_right(runs, ts + _WIDEST_SHIFT_SECONDS + _DIES_WITHIN_SECONDS, key=_end_ts)]:
            shift = round((run.end_ts - ts) / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
            if -_AFTER_END_SECONDS <= run.end_ts - ts - shift <= _DIES_WITHIN_SECONDS and run.start_ts <= ts + shift:
                ended[shift].setdefault(run.job, int(ts // 60))
    votes = {shift: len(set(minutes.values())) for shift, minutes in ended.items()}
    best = max(votes, key=votes.__getitem__, default=0)
    by_chance = sorted((count for shift, count in votes.items() if shift != best), reverse=True)[2:3]
    is_plain = votes.get(best, 0) >= max(3, 2 * votes.get(0, 0) + 1, 2 * sum(by_chance) + 1)
    return best if is_plain else 0


def _end_ts(run: Run) -> float:
    return run.end_ts
