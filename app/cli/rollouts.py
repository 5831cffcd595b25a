"""Commands for rollouts of a driver or firmware version."""

from functools import partial
from typing import Any
from urllib.parse import quote

from fleethealth.cli.api_client import REASON_HELP, Api, api_command, who_and_why
from fleethealth.cli.options import Commands, Options, print_json, verbs_of, within
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.wording import printable

_VERBS = ("pause", "resume", "abort", "roll_back")


def register(commands: Commands) -> None:
    verbs = verbs_of(commands, "rollout")

    parser = api_command(verbs, "start", _start)
    parser.add_argument("name", metavar="NAME", help="a name for the rollout that has not been used before")
    part = parser.add_mutually_exclusive_group(required=True)
    part.add_argument("--driver", metavar="VERSION", help="install this version of the driver")
    part.add_argument("--firmware", metavar="VERSION", help="install this version of the firmware")
    parser.add_argument("--hosts", default="", metavar="RANGE", help="update only these hosts, such as gpu-[001-064]")
    parser.add_argument("--cluster", help="update only the hosts of this cluster")
    parser.add_argument("--gpu-type", help="update only the hosts with this type of GPU")
    parser.add_argument(
        "--canaries",
        type=within(int, 1, 10_000),
        metavar="N",
        help="update this many hosts first (default: the `rollouts.canaries` setting)",
    )
    parser.add_argument(
        "--reason",
        required=True,
        metavar="TEXT",
        help=REASON_HELP,
    )

    parser = api_command(verbs, "status", _status)
    parser.add_argument("name", nargs="?", metavar="NAME", help="the rollout to show (default: all of them)")
    for verb in _VERBS:
        parser = api_command(verbs, verb.replace("_", "-"), partial(_steer, verb))
        parser.add_argument("name", metavar="NAME", help="the name of the rollout")
        parser.add_argument(
            "--reason",
            required=True,
            metavar="TEXT",
            help=REASON_HELP,
        )


def _start(options: Options) -> None:
    part = "firmware" if options.driver is None else "driver"
    body = {name: getattr(options, name) for name in ("name", "cluster", "gpu_type", "canaries")}
    body |= {"part": part, "version": getattr(options, part), "hosts": expand(options.hosts)}
    _show(options, Api(options).call("/v1/rollouts", body | who_and_why(options)))


def _steer(verb: str, options: Options) -> None:
    path = f"/v1/rollouts/{quote(options.name, safe='', errors='replace')}/{verb}"
    _show(options, Api(options).call(path, who_and_why(options)))


def _status(options: Options) -> None:
    rollouts = [each for each in Api(options).get("/v1/rollouts")["rollouts"] if options.name in (None, each["name"])]
    if options.name and not rollouts:
        raise BadInput(f"no rollout is named {options.name!r}")
    for rollout in rollouts:
        _show(options, rollout)


def _show(options: Options, rollout: dict[str, Any]) -> None:
    if options.json:
        print_json(rollout)
        return
    goal = f"{'back from' if rollout['rolling_back'] else 'to'} {rollout['part']} {rollout['version']}"
    print(printable(f"{rollout['name']} {goal}: {rollout['state']}, wave {rollout['wave']}; {rollout['why']}"))
    for status, count in rollout["counts"].items():
        print(printable(f"  {status:<9} {count:>7,}  {' '.join(rollout['hosts'].get(status, ()))}".rstrip()))
