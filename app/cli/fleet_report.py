"""`fleethealth report`: a span summed up, in a terminal and as files."""

import time
from pathlib import Path
from typing import Any

from fleethealth.cli.api_client import Api, api_command
from fleethealth.cli.options import Commands, Options, check_output, moment_from, print_json, print_table
from fleethealth.consumers.api.report import words
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.wording import printable

Json = dict[str, Any]

_ROWS = 10
_ROWS_IN_JSON = 1000
_TIMEOUT_SECONDS = 1800  # a year of a large fleet's events may have to be read


def register(commands: Commands) -> None:
    parser = api_command(commands, "report", _report)
    parser.add_argument("--since", default="7d", metavar="T", help="begin at this date, or this long ago (default: 7d)")
    parser.add_argument("--until", default="now", metavar="T", help="end at this date, or this long ago (default: now)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report to this file, as a web page")
    parser.add_argument(
        "--csv", type=Path, metavar="FILE", help="also write the report to this file, as a table with every host"
    )


def _report(options: Options) -> None:
    span, files = _span(options), _files(options)
    api = Api(options, _TIMEOUT_SECONDS)
    found = api.get("/v1/report", limit=_ROWS_IN_JSON if options.json else _ROWS, **span)
    if "until" not in found:
        raise Unavailable("the API is of an earlier release, which cannot make this report; upgrade it first")
    for kind, path in files.items():
        content = api.text(f"/v1/report.{kind}?since={found['since']}&until={found['until']}")
        try:
            path.write_bytes(content.encode())
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}") from None
    (print_json if options.json else _print)(found)


def _span(options: Options) -> dict[str, float | None]:
    now = time.time()
    since, until = (moment_from(f"--{name}", getattr(options, name), now) for name in ("since", "until"))
    if since > now:
        raise BadInput(f"--since: {words.when(since)} is in the future")
    if since >= until and until != now:
        hint = "; give --since too, since it is 7d ago by default" if options.since == "7d" else ""
        raise BadInput(f"--since ({words.when(since)}) must be before --until ({words.when(until)}){hint}")
    return {"since": since, "until": until if until < now else None}


def _files(options: Options) -> dict[str, Path]:
    files = {kind: path for kind in ("html", "csv") if (path := getattr(options, kind))}
    for kind, path in files.items():
        check_output(f"--{kind}", path, (options.config, options.token_file))
    if len({path.resolve() for path in files.values()}) < len(files):
        raise BadInput("--html and --csv need a file each")
    return files


def _print(found: Json) -> None:
    print(f"From {words.when(found['since'])} to {words.when(found['until'])}")
    print(*(f"  {name:<15} {printable(text)}" for name, text in words.figures(found).items()), sep="\n")
    if found["notes"]:
        print("", *found["notes"], sep="\n")
    for by in words.SPLITS if found["by_cluster"] else ():
        print(f"\nGPU-hours by {by}")
        rows = [
            {by: row["label"]} | {title: f"{row[name]:,.2f}" for name, title in words.COLUMNS.items()}
            for row in found[f"by_{by}"]
        ]
        print_table(rows, by, *words.COLUMNS.values(), indent="  ")
    if gpus := found["repeat_gpus"]:
        print(f"\nGPUs that failed more than once ({len(gpus):,} of {found['repeat_gpu_count']:,})")
        rows = [
            {name: gpu[name] or "not known" for name in ("serial", "times", "host", "slot", "gpu_type")}
            | {"last": words.when(gpu["last"]), "codes": gpu["codes"] or "none"}
            for gpu in gpus
        ]
        print_table(rows, *rows[0], indent="  ")
    if gpus or any("others" in found[f"by_{by}"][-1] for by in words.SPLITS if found[f"by_{by}"]):
        print("\n--csv FILE has every row. It and --html FILE have what a supplier needs for a return.")
