"""Signals from saved kernel logs, for a replay with nothing installed on any host."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fleethealth.infra import progress
from fleethealth.inputs.saved_files import SavedFile, events_in
from fleethealth.producers.agent.jobs import Jobs
from fleethealth.producers.agent.kernel.attribution import Attribution, signal_fields
from fleethealth.producers.agent.kernel.incidents import Sighted
from fleethealth.producers.agent.kernel.lines import Calendar
from fleethealth.producers.agent.kernel.saved import SavedLogs
from fleethealth.schemas.errors import BadInput, Problems
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.settings import Agent
from fleethealth.schemas.signals import signal_from
from fleethealth.schemas.wording import listed

_BETTER = "`journalctl -k -o json` saves exact times"
_ASSUMPTIONS = {
    "uptime": "only times since boot, so all hosts are taken to have booted at time 0, and a later boot to follow "
    f"the last fault of the one before; {_BETTER}",
    "report": "faults with only times since boot, so the last of them is taken to be from when the report was made",
    "none": f"faults with no time that can be read, so each is taken to be from the time of the one before, "
    f"or 0; {_BETTER}",
}


class Logged(NamedTuple):
    signal: Signal
    is_a_monitors: bool  # a fault of a program such as nvidia-smi, and so of no job


def signals_from_logs(
    files: Sequence[SavedFile], settings: Agent, calendar: Calendar, note: Callable[[str], None]
) -> list[Signal]:
    """A log knows no jobs, so a process's name stands in."""
    return [logged.signal for logged in read_logs(files, settings, calendar, note)]


def read_logs(
    files: Sequence[SavedFile], settings: Agent, calendar: Calendar, note: Callable[[str], None]
) -> list[Logged]:
    """What had to be assumed about times is noted."""
    logs, boots, jobs = SavedLogs(settings, calendar), _Boots(), Jobs(Path(), settings.monitors)
    attribution = Attribution(jobs)
    signals, assumed = [], {name: list[str]() for name in _ASSUMPTIONS}
    with progress.reading((file.path for file in files), "Reading logs") as on_read:
        for file in files:
            found = list(_timed(events_in(file, logs, note, on_read), file.host, boots))
            undated = [fields for _, fields, clock in found if clock != "date"]
            if logs.report_ts and undated:
                shift = logs.report_ts - max(fields["ts"] for fields in undated)
                for fields in undated:
                    fields["ts"] += shift
            problems = Problems(str(file.path))
            for (number, sighted), fields, clock in found:
                fields |= attribution.job_fields(sighted.event, age=None)
                is_a_monitors = sighted.event.is_one_jobs and jobs.is_monitor(sighted.event.process or "")
                try:
                    signals.append(Logged(signal_from(signal_fields(sighted, settings) | fields), is_a_monitors))
                except BadInput as error:
                    problems.add(f"line {number}", error)
                if clock != "date":
                    assumed["report" if logs.report_ts else clock].append(str(file.path))
            problems.raise_any()
    for name, paths in assumed.items():
        if paths:
            note(f"{listed(paths)}: {_ASSUMPTIONS[name]}")
    return signals


class _Boots:
    """Lays each host's boots end to end."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, float]] = {}  # when the boot began, and its latest uptime

    def start_of(self, host: str, uptime: float) -> float:
        start, latest = self._latest.get(host, (0, 0))
        if uptime < latest - 60:
            start += latest
        self._latest[host] = start, uptime
        return start


def _timed(
    events: Iterable[tuple[int, Sighted]], files_host: str, boots: _Boots
) -> Iterator[tuple[tuple[int, Sighted], dict[str, Any], str]]:
    """Each event that gives a signal, with its host and time, and the clock that it had."""
    latest: dict[str, float] = {}
    for number, sighted in events:
        event = sighted.event
        if event.signal is None:
            continue
        host = event.host or files_host
        if event.ts is not None:
            clock, latest[host] = "date", sighted.at
        elif event.uptime is not None:
            clock, latest[host] = "uptime", boots.start_of(host, event.uptime) + sighted.at
        else:
            clock = "none"
        yield (number, sighted), {"host": host, "ts": latest.get(host, 0)}, clock
