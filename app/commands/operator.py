"""The operator's verbs. They speak to the controller through the `commands` and `events` topics."""

import getpass
import re
import sys
import uuid
from functools import partial
from typing import get_args

from fleethealth.commands.options import Commands, Options, command, print_json, settings_from
from fleethealth.schemas.control import MAX_MAINTENANCE_MS, Command, HostState, State, Verb
from fleethealth.schemas.errors import BadInput, shown
from fleethealth.schemas.faults import GroupKind
from fleethealth.schemas.fields import checked
from fleethealth.schemas.settings import ms
from fleethealth.schemas.wording import printable

_HOST_VERBS: dict[Verb, str] = {
    "cordon": "keep new work off hosts until you uncordon them",
    "uncordon": "return hosts to service, voiding the evidence against them",
    "drain": "drain and repair hosts now, whatever the budget",
    "release": "send quarantined or retired hosts to a burn-in",
    "retire": "take hosts out of the fleet",
    "maintenance": "hold hosts for a time: no actions, no pages, no counting toward outages",
}
_GROUP_VERBS: dict[Verb, str] = {
    "pause": "stop automation, for a group or for everything",
    "resume": "lift a pause, yours or the `correlated` rule's",
}
_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def register(commands: Commands) -> None:
    parser = command(commands, "hosts", _hosts, "list hosts with their state and the reason for it")
    parser.add_argument("--state", type=str.lower, choices=get_args(State))
    parser.add_argument("--json", action="store_true", help="one host a line")

    parser = command(commands, "history", _history, "show what has happened to a host, job, link or group, or to all")
    parser.add_argument("subject", nargs="?")
    parser.add_argument("--json", action="store_true", help="one event a line")

    for verb, summary in (_HOST_VERBS | _GROUP_VERBS).items():
        parser = command(commands, verb, partial(_give, verb), summary)
        parser.set_defaults(expected_version=None, duration=None, kind=None, cluster=None)
        parser.add_argument("--reason", required=True)
        if verb in _HOST_VERBS:
            parser.add_argument("subjects", nargs="+", metavar="HOST")
            parser.add_argument("--expected-version", type=int, metavar="N", help="fail if the host has moved on")
        else:
            parser.add_argument("subjects", nargs="*", metavar="GROUP", help="default: all automation")
            parser.add_argument("--kind", choices=get_args(GroupKind), help="if groups of several kinds have that name")
            parser.add_argument("--cluster", help="if several clusters have such a group")
        if verb == "maintenance":
            parser.add_argument("--for", dest="duration", required=True, help="such as 90m or 2h; 0 ends the hold")


def _duration_ms(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if match is None or (match[2] not in _UNIT_SECONDS and float(match[1])):
        raise BadInput(f"--for: {shown(text)} is not a duration such as 90m, 2h or 1d")
    duration_ms = ms(float(match[1]) * _UNIT_SECONDS.get(match[2], 0))
    if duration_ms > MAX_MAINTENANCE_MS:
        raise BadInput("--for: a hold may last a year at most")
    return duration_ms


def _actor() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"


def _give(verb: Verb, options: Options) -> int:
    from fleethealth.consumers.client import give_commands

    fields = {
        "verb": verb,
        "actor": _actor(),
        "reason": options.reason,
        "expected_version": options.expected_version,
        "duration_ms": 0 if options.duration is None else _duration_ms(options.duration),
        "group_kind": options.kind,
        "cluster": options.cluster,
    }
    commands = [checked(fields | {"id": uuid.uuid4().hex, "subject": s}, Command) for s in options.subjects or [None]]
    answers = give_commands(settings_from(options), commands)
    for answer in answers:
        if answer.refused:
            print(printable(f"{answer.subject}: {verb} refused: {answer.reason}"), file=sys.stderr)
        else:
            state = f"; it is {answer.to_state}, at version {answer.version}" if answer.to_state else ""
            print(printable(f"{answer.subject}: {verb} done{state}"))
    return int(any(answer.refused for answer in answers))


def _why(host: HostState, now_ms: int) -> str:
    from fleethealth.consumers.lifecycle import standing
    from fleethealth.timeline import clock

    parts = (
        host.cordoned_by and f"cordoned by {host.cordoned_by}",
        host.maintenance_until_ms > now_ms and f"in maintenance until {clock(host.maintenance_until_ms)}",
        host.standing and standing.reason(host),
        host.order and f"{host.order.action} is under way",
        host.waiting_for and f"waiting: {host.waiting_for}",
    )
    return "; ".join(part for part in parts if isinstance(part, str))


def _hosts(options: Options) -> None:
    from fleethealth.consumers.store import read_committed
    from fleethealth.infra.admin import Admin
    from fleethealth.infra.inventory_topic import read_inventory_topic

    settings = settings_from(options)
    Admin(settings).check_topics()
    inventory, committed = read_inventory_topic(settings), read_committed(settings)
    hosts = {name: HostState(name, inventory.cluster(name)) for name in (*inventory.listed, *inventory.reported)}
    hosts |= {host.host: host for host in committed.hosts}
    rows = [
        {
            "host": h.host,
            "cluster": h.cluster,
            "state": h.state,
            "version": h.version,
            "why": _why(h, committed.checkpoint.now_ms),
        }
        for h in hosts.values()
        if options.state in (None, h.state)
    ]
    if options.json:
        for row in rows:
            print_json(row)
        return
    table = [
        ["HOST", "CLUSTER", "STATE", "VERSION", "WHY"],
        *([printable(str(v)) for v in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())


def _history(options: Options) -> None:
    from fleethealth.consumers.client import read_events
    from fleethealth.infra.admin import Admin
    from fleethealth.timeline import Timeline, as_json

    settings, timeline, count = settings_from(options), Timeline(), 0
    Admin(settings).check_topics()
    for count, event in enumerate(read_events(settings, options.subject), 1):  # noqa: B007 - read after the loop
        if options.json:
            print_json(as_json(event))
        elif line := timeline.line(event):
            print(line)
    if not count:
        print(f"Nothing has happened{f' to {shown(options.subject)}' if options.subject else ''}", file=sys.stderr)
