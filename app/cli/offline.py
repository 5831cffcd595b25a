"""Replay and export: looking at the past, from files or from the topics."""

import argparse
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import orjson
from msgspec.structs import replace

from fleethealth.cli.options import (
    Commands,
    Options,
    check_output,
    command,
    moment_from,
    print_json,
    print_note,
    settings_from,
)
from fleethealth.infra import progress
from fleethealth.replay.ending import Ending
from fleethealth.replay.narrowing import Filter
from fleethealth.schemas.control import Event
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.event_json import as_json, seconds
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.settings import Mode, Settings, ms
from fleethealth.schemas.times import parse_duration, parse_zone
from fleethealth.schemas.wording import counted, listed, printable
from fleethealth.timeline import AT_THE_END, Rows, Timeline, clock

if TYPE_CHECKING:
    from fleethealth.inputs.saved_files import SavedFile
    from fleethealth.replay.topics import Span

_HALF_A_YEAR_SECONDS = 183 * 86_400


def register(commands: Commands) -> None:
    parser = command(commands, "replay", _replay)
    parser.add_argument(
        "files",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="kernel logs, folders of logs, or signals as JSON Lines or CSV",
    )
    parser.add_argument(
        "--inventory",
        type=Path,
        metavar="FILE",
        help="when replaying files, take the hosts' racks and links from this CSV, JSON or TOML file",
    )
    parser.add_argument(
        "--heartbeats",
        type=Path,
        metavar="FILE",
        help="also try early warnings and thresholds on the heartbeats in this JSON Lines file",
    )
    parser.add_argument(
        "--jobs",
        type=Path,
        action="append",
        metavar="FILE",
        help="match each fault to its job with this saved output of sacct; you may give it several times",
    )
    for name, source in (("jobs", "sacct's output"), ("logs", "the logs")):
        parser.add_argument(
            f"--{name}-zone",
            metavar="ZONE",
            help=f"the time zone of the times in {source} that name no zone, such as Europe/Paris (default: UTC)",
        )
    _add_span_options(parser, required=False)
    parser.add_argument(
        "--warm-up",
        default="1d",
        metavar="SPAN",
        help="also read this much time before --from, so that the rules know what led up to it (default: 1d)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with one event on each line")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report to this file, as a web page")

    parser = command(commands, "export", _export)
    parser.add_argument("file", type=Path, metavar="FILE", help="write the signals to this file, as JSON Lines")
    parser.add_argument("--inventory", type=Path, metavar="FILE", help="also write the inventory to this file, as JSON")
    _add_span_options(parser, required=True)


def _add_span_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--from",
        dest="start",
        required=required,
        metavar="T",
        help="read Kafka from this time: a date, seconds since 1970, or a time ago such as 2h",
    )
    parser.add_argument(
        "--to", dest="end", default="now", metavar="T", help="read Kafka until this time (default: now)"
    )
    for name in ("host", "job", "link", "cluster"):
        parser.add_argument(f"--{name}", help=f"keep only what concerns this {name}")


def _span(options: Options) -> "Span":
    from fleethealth.replay.topics import Span

    now = time.time()
    span = Span(ms(moment_from("--from", options.start, now)), ms(moment_from("--to", options.end, now)))
    if span.from_ms >= span.to_ms:
        raise BadInput("--from must be before --to")
    return span


def _filter(options: Options) -> Filter:
    return Filter(options.host, options.job, options.link, options.cluster)


def _write(path: Path, parts: Iterable[bytes]) -> None:
    try:
        with path.open("wb") as file:
            file.writelines(parts)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _simulated(settings: Settings) -> Settings:
    """A replay stands in for the world, unless the settings ask only to observe."""

    def stand_in(mode: Mode) -> Mode:
        return "observe" if mode == "observe" else "simulate"

    clusters = {name: replace(own, mode=own.mode and stand_in(own.mode)) for name, own in settings.clusters.items()}
    pools = {name: replace(own, mode=own.mode and stand_in(own.mode)) for name, own in settings.pools.items()}
    return replace(settings, mode=stand_in(settings.mode), clusters=clusters, pools=pools)


@progress.showing()
def _replay(options: Options) -> None:
    has_files = bool(options.files or options.heartbeats)
    if has_files == (options.start is not None):
        raise BadInput("give either files to replay, or --from for the topics")
    if (options.jobs or options.logs_zone) and not options.files:
        raise BadInput("--jobs and --logs-zone are for files; the topics know their jobs and times")
    if options.jobs_zone and not options.jobs:
        raise BadInput("--jobs-zone needs --jobs")
    inputs = (*options.files, *(options.jobs or ()), options.inventory, options.heartbeats, options.config)
    check_output("--html", options.html, inputs)
    settings = _simulated(settings_from(options, mode="simulate"))
    (_replay_files if has_files else _replay_topics)(options, settings)


def _read(paths: Sequence[Path], settings: Settings) -> tuple[list[Signal], list["SavedFile"]]:
    """The signals of signal files, and the kernel logs, which are still to be read."""
    from fleethealth.inputs.files import read_signals
    from fleethealth.inputs.saved_files import LOGS, saved_files

    logs, signals, passed_over, has_read = [], [], [], False
    for file in saved_files(paths, settings.agent, print_note):
        is_sheet = file.is_given and file.path.suffix.lower() == ".csv"
        if file.content in LOGS and not is_sheet:
            logs.append(file)
        elif not file.is_given or file.content in ("nvidia_smi", "dcgm", "smi_summary"):
            passed_over.append(file.complaint)
            continue
        else:
            try:
                signals += read_signals(file.path)
            except BadInput as error:
                if file.content in ("other", "scrap") and not is_sheet:
                    raise BadInput(f"{error}\n{file.path} is not a kernel log either") from None
                raise
        has_read = True
    if paths and not has_read:
        raise BadInput("\n".join(map(printable, passed_over)) or "found no files to replay")
    for complaint in passed_over:
        print_note(complaint)
    return signals, logs


def _signals(options: Options, settings: Settings, inventory: Inventory) -> tuple[list[Signal], int, str]:
    """With how many were read, and a line on how many could not be matched to a job."""
    from fleethealth.inputs.sacct import read_runs
    from fleethealth.producers.agent.kernel.lines import Calendar
    from fleethealth.replay.job_matching import with_jobs
    from fleethealth.replay.logs import read_logs, signals_from_logs

    calendar = Calendar(time.time(), parse_zone(options.logs_zone or "UTC", "--logs-zone"))
    jobs_zone = parse_zone(options.jobs_zone or "UTC", "--jobs-zone")
    signals, logs = _read(options.files, settings)
    if not options.jobs:
        signals += signals_from_logs(logs, settings.agent, calendar, print_note)
        return signals, len(signals), ""
    runs = [run for path in options.jobs for run in read_runs(path, jobs_zone, print_note)]
    # A log's dates may have no year, and are then from the same year as the jobs.
    if (last_ts := max(run.start_ts for run in runs)) > 2 * _HALF_A_YEAR_SECONDS:
        calendar = calendar._replace(now=min(calendar.now, last_ts + _HALF_A_YEAR_SECONDS))
    logged = read_logs(logs, settings.agent, calendar, print_note)
    of_monitors = [each.signal for each in logged if each.is_a_monitors]
    signals += (replace(each.signal, job=None) for each in logged if not each.is_a_monitors)
    matched = with_jobs(signals, runs, inventory)
    if matched.doubt:
        print_note(matched.doubt)
    return matched.signals + of_monitors, len(signals) + len(of_monitors), matched.summary


def _replay_files(options: Options, settings: Settings) -> None:
    from fleethealth.inputs.files import read_heartbeats, read_inventory
    from fleethealth.replay.pipeline import replay, sampled

    hosts = read_inventory(options.inventory, settings) if options.inventory else []
    inventory = Inventory(hosts)
    signals, count, jobs = _signals(options, settings, inventory)
    if options.heartbeats:
        samples = list(sampled(read_heartbeats(options.heartbeats), settings.rules))
        signals, count = signals + samples, count + len(samples)
    spellings = map(inventory.admit, dict.fromkeys(signal.host for signal in signals))
    names = {inventory.identity(name): name for name in spellings}
    if hosts and (unlisted := [name for name in names.values() if name not in inventory]):
        print_note(f"not in the inventory, and so in no group: {listed(unlisted)}")
    wanted, ending, events = _filter(options), Ending(), list(replay(signals, hosts, settings))
    wanted.check(inventory, names.values(), events)
    for signal in sorted(signals, key=lambda signal: signal.ts or 0):
        ending.take_fault(names[inventory.identity(inventory.admit(signal.host))], signal.kind)
    kept = [event for event in events if wanted.keeps(event, inventory)] if str(wanted) else events
    rows = {AT_THE_END: ["no signal was read, so nothing is known of any host"]}
    if signals:
        last_ms = max(ms(signal.ts or 0) for signal in signals)
        rows = _ending_rows(ending, events, last_ms, lambda: wanted.ending(ending, kept, inventory))
    host_count = len(names.keys() | inventory.listed.keys())
    title = f"{counted(count, 'signal')}, {counted(host_count, 'host')}, {settings.mode} mode"
    _present(options, title, kept, {}, rows, jobs)


def _ending_rows(ending: Ending, events: list[Event], last_ms: int, lines: Callable[[], list[str]]) -> Rows:
    """A replay plays on after its files end, and must not pass off what it then makes up as known."""
    for event in takewhile(lambda event: event.at_ms <= last_ms, events):
        ending.take(event)
    at_last_signal = lines()
    for event in dropwhile(lambda event: event.at_ms <= last_ms, events):
        ending.take(event)
    if (at_the_end := lines()) == at_last_signal:
        return {AT_THE_END: at_the_end}
    return {
        "Last signal": [f"at {clock(last_ms)}", *at_last_signal],
        "Assumed": [f"that no signal follows; the replay plays on by itself until {clock(events[-1].at_ms)}"],
        AT_THE_END: at_the_end,
    }


def _replay_topics(options: Options, settings: Settings) -> None:
    from fleethealth.infra.kafka.clients import Unreadable
    from fleethealth.replay.topics import Recording

    span, what_if, warm_up_ms = _span(options), options.config is not None, ms(parse_duration(options.warm_up))
    recording, wanted = Recording(settings), _filter(options)
    replayed = recording.replay(span, warm_up_ms, wanted, what_if=what_if)
    unknown = []
    try:
        recording.add_what_lasted(replayed.ending, span.to_ms, what_if=what_if)
    except Unreadable as error:
        unknown.append(f"hosts that were down or out of service before the span may be missing, as {error}")
    wanted.check(recording.inventory, replayed.ending.hosts, replayed.events)
    ending = wanted.ending(replayed.ending, replayed.events, recording.inventory) + unknown
    if what_if:
        ending.append("this replay took every host to be in service when its warm-up began")
    how = f"under {options.config}, with repairs simulated" if what_if else "under the settings of the time"
    differences = {
        "Happened, and not in this replay": replayed.only_live,
        "Only in this replay": replayed.only_replayed,
    }
    if not replayed.events and recording.is_empty(span):
        ending.append("the topics have no record of this span, so what happened in it is not known")
        differences = {}
    elif span.to_ms > (now_ms := ms(time.time())):
        ending.append(f"the span has not ended, and nothing is known after {clock(now_ms)}")
    title = f"{clock(span.from_ms)} to {clock(span.to_ms)}, {how}"
    _present(options, title, replayed.events, differences, {AT_THE_END: ending})


def _present(
    options: Options,
    title: str,
    events: Sequence[Event],
    differences: Mapping[str, Sequence[Event]],
    ending: Rows,
    jobs: str = "",
) -> None:
    narrowed = printable(str(_filter(options)))
    title += f"; {narrowed}" * bool(narrowed)
    width = max((len(event.subject) for event in events), default=0)
    timeline = Timeline(width)
    lines = [*filter(None, map(timeline.line, events))] if options.html or not options.json else []
    if options.html:
        from fleethealth.replay.html import html_report

        _write(options.html, [html_report(title, timeline.summary_rows(jobs, ending), events, differences).encode()])
    if options.json:
        for event in events:
            print_json(as_json(event))
        for side, some in zip(("live", "replay"), differences.values(), strict=False):
            for event in some:
                print_json({"ts": seconds(event.at_ms), "type": "difference", "only": side, "event": as_json(event)})
        if jobs:
            print_note(jobs)
        return
    print(title, "", *lines, "", timeline.summary(jobs, ending), sep="\n")
    for name, some in differences.items():
        if some:
            print("", name, *filter(None, map(Timeline(width).line, some)), sep="\n")
    if differences and not any(differences.values()):
        print("\nIts verdicts and drains are the ones that happened.")


@progress.showing()
def _export(options: Options) -> None:
    from fleethealth.replay.topics import Recording

    span, wanted, recording = _span(options), _filter(options), Recording(settings_from(options))
    inventory, lines, heard = recording.inventory, {}, set()
    for cluster, fault in recording.faults(span):
        heard.add(fault.host)
        if wanted.keeps_fault(fault, cluster, inventory):
            link = fault.links[0].name if len(fault.links) == 1 else None
            fields = {name: getattr(fault, name) for name in ("host", "kind", "id", "owner", "gpu", "code", "detail")}
            for job in fault.jobs or [None]:  # the same id, so that they still count as one
                line = {"ts": seconds(fault.at_ms), **fields, "job": job, "link": link}
                lines[fault.host, fault.id, job] = (
                    orjson.dumps({k: v for k, v in line.items() if v is not None}) + b"\n"
                )
    if not lines:
        wanted.check(inventory, heard)
    _write(options.file, lines.values())
    if options.inventory:
        names = [name for name in {**inventory.listed, **inventory.reported} if name not in inventory.retired]
        hosts = [
            {"host": name, "pool": inventory.pool(name)} | msgspec.structs.asdict(inventory.profile(name))
            for name in names
        ]
        _write(options.inventory, [orjson.dumps(hosts, option=orjson.OPT_INDENT_2)])
    print(f"Saved {counted(len(lines), 'signal')} in {options.file}")
