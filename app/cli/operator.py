"""The operator's verbs that change something."""

import sys
from functools import partial
from typing import Any, get_args

from fleethealth.cli.api_client import REASON_HELP, Api, api_command, who_and_why
from fleethealth.cli.options import Commands, Options, print_json
from fleethealth.schemas.control import LADDER, Verb
from fleethealth.schemas.faults import GroupKind
from fleethealth.schemas.host_ranges import expand
from fleethealth.schemas.wording import printable

_HOST_VERBS: tuple[Verb, ...] = (
    "cordon", "uncordon", "drain", "burn_in", "quarantine", "release", "retire", "false_alarm", "confirm",
)  # fmt: skip
_GROUP_VERBS: tuple[Verb, ...] = ("pause", "resume", "close", "promote")
SUBJECTS_AT_ONCE = 1000


def register(commands: Commands) -> None:
    for verb in _HOST_VERBS + _GROUP_VERBS:
        parser = api_command(commands, verb.replace("_", "-"), partial(_give, verb))
        parser.set_defaults(expected_version=None, kind=None, cluster=None, rung=None, rule=None, no_repair=False)
        is_a_judgement = verb in ("false_alarm", "confirm")
        parser.add_argument(
            "--reason",
            required=not is_a_judgement,
            default="no reason was given",
            metavar="TEXT",
            help=REASON_HELP,
        )
        if is_a_judgement:
            parser.add_argument(
                "--rule", help="judge only this rule (default: every rule that blamed the host in its latest trouble)"
            )
        if verb in _HOST_VERBS:
            parser.add_argument(
                "subjects", nargs="+", metavar="HOST", help="a host's name, or a range such as gpu-[001-064]"
            )
            parser.add_argument(
                "--literal", action="store_true", help="take each HOST as one name, even if it has brackets or commas"
            )
            parser.add_argument(
                "--expected-version",
                type=int,
                metavar="N",
                help="refuse if the host's version, which `fleethealth hosts` shows, is no longer N",
            )
        elif verb == "promote":
            parser.add_argument("subjects", nargs="+", metavar="RULE", help="the name of a demoted rule")
        else:
            if verb == "close":
                parser.add_argument("subjects", nargs="+", metavar="GROUP", help="the name of a cluster, rack or link")
            else:
                parser.add_argument(
                    "subjects",
                    nargs="*",
                    metavar="GROUP",
                    help="a cluster, pool, rack, link, driver or firmware version (default: the whole fleet)",
                )
            kinds = (*get_args(GroupKind), "pool")
            parser.add_argument(
                "--kind", choices=kinds, help="the kind of group, if groups of several kinds have that name"
            )
            parser.add_argument("--cluster", help="the group's cluster, if several clusters have such a group")
        if verb == "drain":
            how = parser.add_mutually_exclusive_group()
            how.add_argument("--rung", choices=LADDER, help="begin the repair with this action")
            how.add_argument(
                "--no-repair", action="store_true", help="leave the hosts empty and cordoned, and do not repair them"
            )


def _give(verb: Verb, options: Options) -> int:
    takes_ranges = verb in _HOST_VERBS and not options.literal
    subjects = [name for text in options.subjects for name in (expand(text) if takes_ranges else [text])]
    body = {
        "verb": verb,
        **who_and_why(options),
        "expected_version": options.expected_version,
        "rung": options.rung,
        "rule": options.rule,
        "repair": not options.no_repair,
        "group_kind": options.kind,
        "cluster": options.cluster,
    }
    api, any_refused = Api(options), False
    for start in range(0, len(subjects) or 1, SUBJECTS_AT_ONCE):
        found = api.call("/v1/commands", body | {"subjects": subjects[start : start + SUBJECTS_AT_ONCE]})
        for answer in found["answers"]:
            any_refused |= bool(answer["refused"])
            print_answer(options, verb, answer)
    return int(any_refused)


def print_answer(options: Options, verb: Verb, answer: dict[str, Any]) -> None:
    if options.json:
        print_json(answer)
    elif answer["refused"]:
        print(printable(f"{answer['subject']}: {verb} refused: {answer['refused']}"), file=sys.stderr)
    else:
        state = f"; it is {answer['state']}, at version {answer['version']}" if answer["state"] else ""
        print(printable(f"{answer['subject']}: {verb} done{state}"))
