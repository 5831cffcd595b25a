"""The `fleethealth` command. Exit status is 0 on success, 2 for bad input or usage, and 1 otherwise."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from fleethealth.cli import (
    certify,
    completion,
    diagnose,
    failures,
    host,
    load,
    maintenance,
    offline,
    operator,
    outliers,
    queries,
    recovery,
    reports,
    rollouts,
    schedulers,
    scores,
    servers,
    tokens,
)
from fleethealth.cli.help_pages import Parser


def build_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = Parser(prog="fleethealth")
    parser.add_argument("--version", action="version", version=f"fleethealth {version('fleethealth')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (
        *(servers, host, load, offline, diagnose, reports, queries, scores, outliers),
        *(operator, maintenance, rollouts, certify, schedulers, tokens, recovery),
    ):
        module.register(commands)
    completion.register(commands, parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        status: int | None = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 1
    except Exception as error:
        return failures.report(error)
    return status or 0
