"""Commands that say how well the automation is doing."""

from fleethealth.cli import fleet_report
from fleethealth.cli.api_client import Api, api_command
from fleethealth.cli.options import Commands, Options, print_json, print_table
from fleethealth.schemas.settings import ms
from fleethealth.timeline import clock


def register(commands: Commands) -> None:
    api_command(commands, "rules", _rules)
    api_command(commands, "warnings", _warnings)
    fleet_report.register(commands)


def _rules(options: Options) -> None:
    rules = Api(options).get("/v1/rules")["rules"]
    if options.json:
        for rule in rules:
            print_json(rule)
        return
    for rule in rules:
        rule["mode"] = "demoted" if rule["demoted"] else rule["mode"]
        rule["precision"] = "-" if rule["precision"] is None else f"{rule['precision']:.0%}"
    print_table(
        rules,
        "rule",
        "mode",
        "fired",
        "cases",
        "confirmed",
        "false_alarms",
        "unknown",
        "precision",
        "followed_by_fault",
    )


def _warnings(options: Options) -> None:
    warnings = Api(options).get("/v1/warnings", limit=1000)["warnings"]
    if options.json:
        for warning in warnings:
            print_json(warning)
        return
    rows = [warning | {"since": clock(ms(warning["since"]))} for warning in warnings]
    print_table(rows, "host", "rule", "since", "state", "planned", "outcome", "followed_by_fault")
