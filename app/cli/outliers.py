"""`fleethealth outliers`: the hosts that are far under their peers, in a file or in the fleet."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fleethealth.cli.api_client import Api, api_command
from fleethealth.cli.options import Commands, Options, print_json, print_note, print_table, settings_from
from fleethealth.inputs.measurement_sheets import read_sheet
from fleethealth.schemas.comparisons import comparison, peer_quantiles, rounded
from fleethealth.schemas.errors import BadInput, shown
from fleethealth.schemas.host_names import folded
from fleethealth.schemas.sheets import groups_in
from fleethealth.schemas.wording import counted, listed

Fields = dict[str, Any]
NoFloor = tuple[str, str, str]  # the kind, the measurement and why

_MOST_NOTES = 20


def register(commands: Commands) -> None:
    parser = api_command(commands, "outliers", _outliers)
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a CSV file with a `host` column and a column for each measurement, in which higher is better "
        "(default: the fleet's own tests)",
    )
    parser.add_argument(
        "--host", metavar="HOST", help="show all of this host's measurements beside those of similar hosts"
    )


def _outliers(options: Options) -> None:
    if options.file:
        found, no_floors, host_count = _in_file(options)
    elif options.host is not None:
        found = Api(options).get(f"/v1/measurements/{quote(options.host, safe='', errors='replace')}")["measurements"]
        no_floors, host_count = [], 1
    else:
        found, no_floors, host_count = _in_fleet(Api(options))
    if options.json:
        for each in found:
            print_json(each)
    elif found:
        _print(found)
    if options.host is None:
        if not options.json:
            print(f"Hosts with an outlier: {len({each['host'] for each in found}):,} of {host_count:,} measured.")
        _note_no_floors(no_floors)
    elif not found:
        print_note(f"{options.host} has no measurements")


def _in_file(options: Options) -> tuple[list[Fields], list[NoFloor], int]:
    settings, sheet = settings_from(options).outliers, read_sheet(options.file, print_note)
    hosts, found, no_floors = {folded(row.host): row.host for row in sheet.rows}, [], []
    if (asked := options.host and hosts.get(folded(options.host))) is None and options.host is not None:
        raise BadInput(f"--host: {options.file} has no host {shown(options.host)}")
    measured: set[str] = set()
    for group in groups_in(sheet):
        measured.update(group.figures)
        if asked is None and (why := group.why_no_floor(settings)):
            no_floors.append((group.kind, group.measurement, why))
        own = [(asked, group.floor(settings, asked))] if asked in group.figures else []
        for host, floor in group.outliers(settings) if asked is None else own:
            value = group.figures[host]
            fields = comparison(host, group.measurement, group.part, value, floor._replace(median=group.median))
            if asked:
                fields |= {"quantiles": peer_quantiles(group.column, value), "is_outlier": floor.is_missed_by(value)}
            found.append(rounded(fields, 12) | {"value": value, "kind": group.kind})
    return sorted(found, key=lambda each: each["host"]), no_floors, len(measured)


def _in_fleet(api: Api) -> tuple[list[Fields], list[NoFloor], int]:
    found, floors = [each for page in api.pages("/v1/outliers", "outliers") for each in page], api.get("/v1/floors")
    if count := floors["hosts_of_unknown_kind"]:
        print_note(f"no floor for {counted(count, 'host')} whose type of GPU is unknown")
    if count := floors["hosts_too_old"]:
        print_note(f"left out: {counted(count, 'host')} last tested more than `outliers.max_age_seconds` ago")
    no_floors = []
    for each in floors["floors"]:
        if why := each["no_floor"]:
            no_floors.append((each["kind"], each["measurement"], why))
        elif (peers := each["peers"]) == floors.get("min_peers"):
            why = f"the {peers} hosts that set it have too few peers themselves, so it judges only others"
            no_floors.append((each["kind"], each["measurement"], why))
    return found, no_floors, floors["hosts_measured"]


def _print(found: Sequence[Fields]) -> None:
    rows = []
    for each in found:
        numbers = {name: "-" if each[name] is None else f"{each[name]:.6g}" for name in ("value", "median", "floor")}
        share = f"{each['value'] / each['median']:.0%}" if each["median"] else "-"
        doubt = each.get("doubt") and f"in doubt: {each['doubt']}"
        no_floor = each["no_floor"] and f"no floor: {each['no_floor']}"
        note = doubt or no_floor or ("outlier" if each.get("is_outlier") else "")
        rows.append(each | numbers | {"of_median": share, "note": note})
    columns = ("host", "measurement", "part", "value", "median", "of_median", "floor", "peers", "kind", "note")
    print_table(rows, *(name for name in columns if any(row[name] != "" for row in rows)))


def _note_no_floors(no_floors: Iterable[NoFloor]) -> None:
    names: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for kind, name, why in no_floors:
        names[kind, why].append(name)
    for (kind, why), some in list(names.items())[:_MOST_NOTES]:
        print_note(f"no floor for {listed(some)}{f' on {kind}' if kind else ''}: {why}")
    if len(names) > _MOST_NOTES:
        print_note(f"{len(names) - _MOST_NOTES:,} more groups of measurements have no floor")
