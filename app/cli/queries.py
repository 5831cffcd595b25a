"""The operator's verbs that only look."""

import json
import re
import sys
from typing import Any, get_args

from fleethealth.cli.api_client import Api, api_command
from fleethealth.cli.job_story import story_lines
from fleethealth.cli.options import Commands, Options, print_json, print_table
from fleethealth.schemas.conditions import CONDITIONS, shown_state
from fleethealth.schemas.errors import shown
from fleethealth.schemas.event_json import from_json
from fleethealth.schemas.host_names import folded
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.settings import Mode, ms
from fleethealth.schemas.standing import Standing, Unavailability
from fleethealth.schemas.wording import counted, printable
from fleethealth.timeline import Timeline, clock


def register(commands: Commands) -> None:
    parser = api_command(commands, "hosts", _hosts)
    parser.add_argument(
        "names", nargs="*", metavar="HOST", help="list only these hosts: names, or ranges such as gpu-[001-064]"
    )
    parser.add_argument(
        "--state",
        type=str.lower,
        choices=(*get_args(Standing), "repairing", "broken"),
        help="list only the hosts in this state",
    )
    parser.add_argument(
        "--condition",
        type=str.lower,
        choices=CONDITIONS,
        help="list only the hosts in this condition now; unlike `--state healthy`, `healthy` here leaves out "
        "silent and blamed hosts",
    )
    holds = ("any", "none", *get_args(Unavailability))
    parser.add_argument(
        "--hold",
        type=str.lower,
        choices=holds,
        help="list only the hosts that their scheduler keeps work off for this reason",
    )
    for name in ("cluster", "pool", "rack"):
        parser.add_argument(f"--{name}", help=f"list only the hosts of this {name}")
    parser.add_argument("--gpu-type", help="list only the hosts with this type of GPU")
    parser.add_argument("--free", action="store_true", default=None, help="list only the hosts that can take a job now")

    parser = api_command(commands, "history", _history)
    parser.add_argument(
        "subject", nargs="?", metavar="NAME", help="a host, job, link or group (default: the whole fleet)"
    )

    parser = api_command(commands, "explain", _explain)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("host", nargs="?", metavar="HOST", help="the host to explain")
    which.add_argument("--job", help="explain this job: a Slurm job's id, or NAMESPACE/NAME on Kubernetes")
    which.add_argument("--link", help="explain this link")

    api_command(commands, "tickets", _tickets)

    parser = api_command(commands, "mode", _mode)
    parser.add_argument("mode", type=str.lower, choices=get_args(Mode), help="the mode to preview")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--cluster", help="preview only this cluster (default: every cluster)")
    which.add_argument("--pool", help="preview only this pool")

    api_command(commands, "doctor", _doctor)


def _hosts(options: Options) -> None:
    wanted = {folded(name) for text in options.names for name in expand(text)}
    names = ("state", "condition", "hold", "cluster", "pool", "rack", "gpu_type", "free")
    filters = {name: getattr(options, name) for name in names}
    pages = Api(options).pages("/v1/hosts", "hosts", with_gone=bool(wanted), **filters)
    rows = [row for page in pages for row in page if not wanted or folded(row["host"]) in wanted]
    if options.json:
        for row in rows:
            print_json(row)
    else:
        _print_hosts(rows, "state", "version", "why")
        if wanted and not rows and not any(filters.values()):
            print("No host of that name is listed or has reported. `fleethealth hosts` lists them all", file=sys.stderr)


def _print_hosts(rows: list[dict[str, Any]], *columns: str) -> None:
    """A fleet with no pools has no column for them."""
    pool = ["pool"] if any(row["pool"] for row in rows) else []
    cells = [row | {"pool": row["pool"] or "-", "state": _state_of(row)} for row in rows]
    print_table(cells, "host", "cluster", *pool, *columns)


def _state_of(host: dict[str, Any]) -> str:
    return shown_state(host["standing"], host.get("condition", host["standing"]))  # an older API gives no condition


def _history(options: Options) -> None:
    pages = list(Api(options).pages("/v1/events", "events", subject=options.subject))
    timeline = Timeline()
    for event in (event for page in reversed(pages) for event in page):
        if options.json:
            print_json(event)
        elif line := timeline.line(from_json(event)):
            print(line)
    if not pages:
        print(f"Nothing has happened{f' to {shown(options.subject)}' if options.subject else ''}", file=sys.stderr)


def _explain(options: Options) -> None:
    about = next(name for name in ("host", "job", "link") if getattr(options, name) is not None)
    found = Api(options).get("/v1/explain", subject=getattr(options, about), about=about)
    if options.json:
        print_json(found)
        return
    host = found["host"]
    if story := found.get("story"):
        print(*map(printable, story_lines(story)), sep="\n")
    elif about == "job" and "story" in found:  # an older API gives none
        print(f"No job {shown(options.job)} is in a heartbeat, a recent fault or an event.")
        print("Name it as agents do: a Slurm job by its id, and a Kubernetes job as NAMESPACE/NAME.")
        return
    elif not host:
        print(printable(f"{about} {found['subject']}"))
    else:
        standing = "out for maintenance" if host["standing"] == "maintenance" else _state_of(host)
        standing = "in maintenance" if standing == "maintenance" else standing
        print(printable(f"{host['host']} is {standing}, at version {host['version']}"))
        place = f"cluster {host['cluster']}" + (f", pool {host['pool']}" if host["pool"] else "")
        print(printable(f"  in {place}; its mode is {host['mode']}, set by the {host['mode_set_by']}"))
    if host and host["why"]:
        print(printable(f"  {host['why']}"))
    for each in found.get("requests", ()):  # an older API gives none
        print(printable(f"  {each['verb']} by {each['actor']} at {clock(ms(each['ts']))}: {each['reason']}"))
    for verdict in found["verdicts"]:
        note = " (in shadow)" * bool(verdict.get("shadow")) + (
            f" (withdrawn: {why})" if (why := verdict["withdrawn"]) else ""
        )
        print("\n" + printable(f"{clock(ms(verdict['ts']))}  {verdict['rule']} rule: {verdict['reason']}{note}"))
        if "count" in verdict:
            print(f"  given {verdict['count']:,} times, the last at {clock(ms(verdict['last_ts']))}")
        if settings := verdict.get("settings"):
            print(
                printable(
                    "  under the rule's settings " + ", ".join(f"{name} = {value}" for name, value in settings.items())
                )
            )
        for item in verdict.get("evidence", ()):
            facts = (item.get(name) for name in ("host", "kind", "job", "gpu", "detail"))
            print(printable(f"  {clock(ms(item['ts']))}  {'  '.join(filter(None, facts))}"))
    print("\nFaults in the last 2 hours, by five-second window" + (":" if found["windows"] else ": none"))
    if found["windows"]:
        windows = [window | {"window": clock(ms(window["ts"]))} for window in found["windows"]]
        print_table(windows, "window", "kind", "signals", "hosts", "jobs", indent="  ")
    if found["blocking"]:
        print("\n" + printable(f"Waiting: {found['blocking']}"))
    for note in found["notes"]:
        print("\n" + printable(f"Note: {note}"))
    print("\n" + printable(f"Next: {found['next']}"))


def _tickets(options: Options) -> None:
    tickets = Api(options).get("/v1/tickets")["tickets"]
    for ticket in tickets:
        if options.json:
            print_json(ticket)
            continue
        print(
            printable(f"{ticket['host']} in {ticket['cluster']}, since {clock(ms(ticket['ts']))}: {ticket['reason']}")
        )
        evidence = (" ".join(filter(None, map(item.get, ("kind", "gpu", "detail")))) for item in ticket["evidence"])
        for label, lines in (("evidence", evidence), ("tried", ticket["tried"]), ("serial", ticket["serials"])):
            for line in lines:
                print(printable(f"  {label:<9} {line}"))
    if not tickets:
        print("No host is quarantined", file=sys.stderr)


def _mode(options: Options) -> None:
    found = Api(options).get("/v1/preview", mode=options.mode, cluster=options.cluster, pool=options.pool)
    rows = found["hosts"]
    notes = [
        printable(f"The pool {name} is left out: its own mode, {mode}, wins. Preview it with --pool.")
        for name, mode in found["pools_left_out"].items()
    ]
    if options.json:
        for row in rows:
            print_json(row)
        sys.stderr.writelines(f"{note}\n" for note in notes)
        return
    if rows:
        _print_hosts(rows, "state", "would", "why")
    else:
        print("Nothing would happen to any host now.")
    if options.cluster or options.pool:
        place = f" under {_section('pools' if options.pool else 'clusters', options.pool or options.cluster)}"
    else:
        sections = ", ".join(_section("clusters", name) for name in found["clusters_to_change"])
        place = sections and f" at the top and under {sections},"
    print("", *notes, f'To go ahead, set mode = "{options.mode}"{place} and restart the controllers.', sep="\n")


def _section(table: str, name: str) -> str:
    """As TOML needs it, where a dot in a bare name would begin another table."""
    return printable(
        f"[{table}.{name if re.fullmatch(r'[A-Za-z0-9_-]+', name) else json.dumps(name, ensure_ascii=False)}]"
    )


def _doctor(options: Options) -> int:
    found = Api(options).get("/v1/doctor")
    if options.json:
        print_json(found)
    else:
        roles = [
            role | {"lag": f"{role['lag_seconds']:.1f} s", "partitions": role["partitions"] or ""}
            for role in found["roles"]
        ]
        print_table(roles, "role", "name", "active", "lag", "partitions")
        for each in found["limits"]:
            names = ", ".join(each["hosts"][:4]) + ", ..." * (each["host_count"] > 4)
            print("\n" + printable(f"Limit: {each['obstacle']['text']}"))
            print(printable(f"  it blocks {counted(each['host_count'], 'host')}: {names}"))
        for each in found["problems"]:
            print("\n" + printable(f"{'PROBLEM' if each['serious'] else 'Note'}: {each['problem']}"))
            print(printable(f"  {each['mend']}"))
        if not found["problems"]:
            print("\nNo problem found")
    return int(any(each["serious"] for each in found["problems"]))
