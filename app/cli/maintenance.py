"""`maintenance`: planning it, calling it off, listing it, and leaving hosts alone."""

import sys
from typing import Any

from fleethealth.cli.api_client import Api, api_command, who_and_why
from fleethealth.cli.operator import SUBJECTS_AT_ONCE, print_answer
from fleethealth.cli.options import Commands, Options, print_json, print_table
from fleethealth.schemas.control import MAX_MAINTENANCE_MS
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.settings import ms
from fleethealth.schemas.times import parse_duration
from fleethealth.schemas.wording import counted, duration, printable, utc

_NO_REASON = "no reason was given"


def register(commands: Commands) -> None:
    parser = api_command(commands, "maintenance", _maintenance)
    parser.add_argument("subjects", nargs="*", metavar="HOST", help="a host's name, or a range such as gpu-[001-064]")
    parser.add_argument(
        "--literal", action="store_true", help="take each HOST as one name, even if it has brackets or commas"
    )
    parser.add_argument("--rack", help="take all the hosts of this rack")
    parser.add_argument("--pool", help="take all the hosts of this pool")
    parser.add_argument("--cluster", help="take only this cluster's part of the rack or pool")
    parser.add_argument(
        "--reason", default=_NO_REASON, metavar="TEXT", help="why you are doing this; it is required except with --list"
    )
    parser.add_argument(
        "--expected-version",
        type=int,
        metavar="N",
        help="refuse if the host's version, which `fleethealth hosts` shows, is no longer N",
    )
    parser.add_argument(
        "--start",
        metavar="T",
        help="when the hosts must be empty: `now`, a time such as `in 2h`, or a date, which is in UTC unless it "
        "names a zone",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--end", metavar="T", help="when the maintenance ends, written as for --start")
    length.add_argument(
        "--for",
        dest="duration",
        metavar="SPAN",
        help="how long it lasts, such as 90m or 2h; without --start, the hosts are left alone from now, and 0 ends "
        "that",
    )
    parser.add_argument(
        "--lead",
        metavar="SPAN",
        help="begin to drain this long before the start (default: the `repair.maintenance_lead_seconds` setting)",
    )
    parser.add_argument(
        "--ignore-budget", action="store_true", help="empty all the hosts, even if that exceeds the budget"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--cancel", action="store_true", help="cancel the hosts' plans; maintenance that has begun ends now"
    )
    instead.add_argument("--list", action="store_true", help="show what is planned, and how many hosts are empty")


def _maintenance(options: Options) -> int:
    hosts = [name for text in options.subjects for name in ([text] if options.literal else expand(text))]
    body = {name: getattr(options, name) for name in ("rack", "pool", "cluster", "start", "end", "expected_version")}
    body |= {"seconds": _seconds("--for", options.duration), "lead_seconds": _seconds("--lead", options.lead)}
    if options.list:
        if hosts or options.ignore_budget or any(value is not None for value in body.values()):
            raise BadInput("--list shows every plan, and takes no hosts or times")
        _list(options)
        return 0
    if not hosts and options.rack is None and options.pool is None:
        raise BadInput("name hosts, a --rack or a --pool; or give --list")
    if not options.cancel and options.duration is None and options.end is None:
        raise BadInput("give --start with --end or --for to plan it, or only --for to leave the hosts alone")
    if options.reason is _NO_REASON:
        raise BadInput("--reason is required")
    body |= {**who_and_why(options), "ignore_budget": options.ignore_budget, "cancel": options.cancel}
    api, answers, warnings = Api(options), [], list[str]()
    for at in range(0, len(hosts) or 1, SUBJECTS_AT_ONCE):
        found = api.call("/v1/maintenance", body | {"hosts": hosts[at : at + SUBJECTS_AT_ONCE]})
        answers += found["answers"]
        warnings = found["warnings"] or warnings  # each counts the hosts that came before
        if window := found["window"]:  # `in 2h` must mean one time for all of them
            body |= {"start": window["start"], "end": window["end"], "seconds": None}
        for answer in found["answers"]:
            if options.json or answer["refused"] or not window:
                print_answer(options, "maintenance", answer | ({"window": window} if window else {}))
    taken = [answer["subject"] for answer in answers if not answer["refused"]]
    if window and taken and not options.json:
        _print_plan(taken, window)
    sys.stderr.writelines(printable(f"Warning: {warning}") + "\n" for warning in warnings)
    return int(len(taken) < len(answers))


def _seconds(flag: str, text: str | None) -> float | None:
    try:
        seconds = None if text is None else parse_duration(text)
    except BadInput as error:
        raise BadInput(f"{flag}: {error}") from None
    if seconds and ms(seconds) > MAX_MAINTENANCE_MS:
        raise BadInput(f"{flag}: {duration(seconds)} is over 366 days")
    return seconds


def _print_plan(hosts: list[str], window: dict[str, float]) -> None:
    drain, start, end = (utc(ms(window[name])) for name in ("drain", "start", "end"))
    print(printable(f"Planned for {counted(len(hosts), 'host')}: {_some(hosts, len(hosts))}"))
    print(f"  drain from  {drain}\n  start       {start}")
    print(f"  end         {end}, after {duration(window['end'] - window['start'])}")


def _list(options: Options) -> None:
    plans = Api(options).get("/v1/maintenance")["plans"]
    if options.json:
        for plan in plans:
            print_json(plan)
    elif plans:
        print_table(list(map(_plan_row, plans)), "start", "end", "stage", "empty", "hosts", "by", "reason")
        for plan in plans:
            if plan["actor"] and plan["stage"] in ("due", "begun") and plan["not_empty"]:
                names = _some(plan["not_empty"], plan["host_count"] - plan["empty_count"])
                print(printable(f"Not yet empty for {utc(ms(plan['start']))}: {names}"))
    else:
        print("No maintenance is planned", file=sys.stderr)


def _plan_row(plan: dict[str, Any]) -> dict[str, Any]:
    return plan | {
        "start": utc(ms(plan["start"])),
        "end": utc(ms(plan["end"])),
        "empty": f"{plan['empty_count']:,} of {plan['host_count']:,}",
        "hosts": _some(plan["hosts"], plan["host_count"]),
        "by": plan["actor"] or "the scheduler",
    }


def _some(names: list[str], count: int) -> str:
    return ", ".join(names[:4]) + (f" and {count - 4:,} more" if count > 4 else "")
