"""The `fleethealth` command. Exit status is 0 on success, 2 for bad input or usage, and 1 otherwise."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from fleethealth.commands import (
    host,
    offline,
    operator,
    queries,
    reports,
    rollouts,
    schedulers,
    scores,
    servers,
    tokens,
)
from fleethealth.schemas.errors import BadInput, Unavailable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fleethealth", description="Keeps a fleet of GPU hosts healthy.")
    parser.add_argument("--version", action="version", version=f"fleethealth {version('fleethealth')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (servers, host, offline, reports, queries, scores, operator, rollouts, schedulers, tokens):
        module.register(commands)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        status: int | None = options.run(options)
        sys.stdout.flush()
    except (BadInput, Unavailable) as error:
        print(f"fleethealth: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 1
    except _kafka_errors() as error:
        print(f"fleethealth: Kafka: {error.args[0].str()}", file=sys.stderr)
        return 1
    return status or 0


def _kafka_errors() -> tuple[type[Exception], ...]:
    """Without importing the client, which the agent must not load."""
    client = sys.modules.get("confluent_kafka")
    return (client.KafkaException,) if client else ()
