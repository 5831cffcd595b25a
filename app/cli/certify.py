"""`fleethealth certify`: starts a certification, follows it, and prints its report."""

import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fleethealth.cli import certificate
from fleethealth.cli.api_client import REASON_HELP, Api, api_command, who_and_why
from fleethealth.cli.options import Commands, Options, print_json, print_note, print_table
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.settings import ms
from fleethealth.schemas.wording import counted, printable, utc

_PATH = "/v1/certifications"
_POLL_SECONDS = 1
_PATIENCE_SECONDS = 120  # with an API that does not answer, as while it restarts


def register(commands: Commands) -> None:
    parser = api_command(commands, "certify", _certify)
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "target",
        nargs="?",
        metavar="HOSTS",
        help="the hosts to certify: a range such as gpu-[001-064], or the name of a rack or a pool",
    )
    what.add_argument("--rack", help="certify the hosts of this rack")
    what.add_argument("--pool", help="certify the hosts of this pool")
    what.add_argument("--job", help="certify the hosts that this job runs on, or ran on")
    what.add_argument(
        "--status",
        nargs="?",
        const="",
        metavar="ID",
        help="follow the certification with this ID, or list them all if you give no ID",
    )
    what.add_argument(
        "--abort", metavar="ID", help="stop the certification with this ID, so that it gives no more verdicts"
    )
    parser.add_argument(
        "--cluster", help="take only this cluster's hosts; given by itself, it certifies the whole cluster"
    )
    parser.add_argument(
        "--reason",
        default="no reason was given",
        metavar="TEXT",
        help=REASON_HELP,
    )
    parser.add_argument(
        "--no-wait", action="store_true", help="show how far the certification has come, and do not wait for its end"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report to this file, as a web page")


def _certify(options: Options) -> int:
    api = Api(options)
    wanted = {name: getattr(options, name) for name in ("target", "rack", "pool", "job", "cluster")}
    _check(options, wanted)
    if options.status == "":
        _list(options, api.get(_PATH)["certifications"])
        return 0
    if options.abort is not None:
        report = api.call(f"{_path_of(options.abort)}/abort", who_and_why(options))
    elif options.status:
        report = api.get(_path_of(options.status))
    else:
        given = {name: text.encode(errors="replace").decode() for name, text in wanted.items() if text is not None}
        report = api.call(_PATH, given | who_and_why(options))
    if report["state"] == "running" and not options.no_wait:
        try:
            report = _follow(api, report)
        except (KeyboardInterrupt, Unavailable):
            print_note(_way_back(report))
            raise
    if options.json:
        print_json(report)
    else:
        print(certificate.as_text(report))
    if options.html:
        try:
            options.html.write_text(certificate.as_html(report), "utf-8")
        except OSError as error:
            raise BadInput(f"{options.html}: {error.strerror}; use `--status {report['id']} --html FILE`") from None
    if report["state"] == "running":
        print_note(_way_back(report))
    is_as_asked = options.abort is not None or (report["state"] == "running" and options.status is None)
    return 0 if report["passed"] or is_as_asked else 1


def _check(options: Options, wanted: dict[str, str | None]) -> None:
    if options.status is None and options.abort is None and not any(wanted.values()):
        raise BadInput("name the hosts, a rack or a pool, or give --job, --cluster, --status or --abort")
    if options.abort == "":
        raise BadInput("--abort needs the id of a certification")
    if options.html and options.status == "":
        raise BadInput("--html needs one certification: give --status its ID")
    if options.html and (options.html.is_dir() or not options.html.parent.is_dir()):
        raise BadInput(f"{options.html}: --html needs a file in a folder that exists")


def _path_of(id: str) -> str:
    return f"{_PATH}/{quote(id.strip().lower(), safe='', errors='replace')}"


def _way_back(report: dict[str, Any]) -> str:
    return f"it goes on; `fleethealth certify --status {report['id']}` follows it, and `--abort {report['id']}` ends it"


def _follow(api: Api, report: dict[str, Any]) -> dict[str, Any]:
    """Progress goes to standard error, so that the report can be redirected."""
    told: set[str] = set()
    answered_at = time.monotonic()
    while True:
        for line in _progress(report):
            if line not in told:
                told.add(line)
                print(printable(line), file=sys.stderr, flush=True)
        if report["state"] != "running":
            return report
        time.sleep(_POLL_SECONDS)
        try:
            report, answered_at = api.get(_path_of(report["id"])), time.monotonic()
        except Unavailable:
            if time.monotonic() - answered_at > _PATIENCE_SECONDS:
                raise


def _progress(report: dict[str, Any]) -> list[str]:
    under_way = report["round"] if report["tests_running"] else None
    lines = [f"certification {report['id']}: {report['asked_for']}, {counted(report['host_count'], 'host')}"]
    for each in report["rounds"]:
        if each["round"] != under_way:
            lines.append(f"round {each['round']}: {certificate.results_of(each)}")
        elif (ended := sum(each["results"].values())) and report["tests_running"]:
            under_way = None
            lines.append(f"round {each['round']}: {ended:,} ended, {report['tests_running']:,} running")
    if under_way:
        lines.append(f"round {under_way}: {counted(report['tests_running'], 'test')} running")
    return lines + ([report["why"]] if report["why"] and report["state"] == "running" else [])


def _list(options: Options, certifications: list[dict[str, Any]]) -> None:
    if options.json:
        print_json({"certifications": certifications})
    elif not certifications:
        print("There are no certifications.")
    else:
        rows = [
            each | {"started": utc(ms(each["started"])), "hosts": each["asked_for"][:40], "result": _result(each)}
            for each in certifications
        ]
        print_table(rows, "id", "started", "hosts", "state", "result")


def _result(summary: dict[str, Any]) -> str:
    return str(summary["why"] or f"round {summary['round']}")
