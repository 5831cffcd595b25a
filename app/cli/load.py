"""The command that runs a host's burn-in tests by hand, or as a job."""

import threading

import msgspec

from fleethealth.cli.failures import stoppable
from fleethealth.cli.options import Commands, Options, command, print_table, settings_from, within
from fleethealth.infra import progress
from fleethealth.schemas.measurements import RESULT_PREFIX

_STOP_SECONDS = 35  # only dcgmi may take so long


def register(commands: Commands) -> None:
    parser = command(commands, "load", stoppable(_load, _STOP_SECONDS), kafka=False)
    parser.add_argument(
        "--seconds",
        type=within(int, 1, 86_400),
        metavar="N",
        help="load the GPUs for this many seconds (default: the `burn_in.load_seconds` setting)",
    )
    parser.add_argument(
        "--cluster", default="", metavar="NAME", help="run the tests that the settings give for this cluster"
    )
    parser.add_argument("--pool", metavar="NAME", help="run the tests that the settings give for this pool")
    parser.add_argument(
        "--preemptible",
        action="store_true",
        help="run tests that can be stopped at once: prefer the built-in load, and never run dcgmi",
    )
    parser.add_argument("--json", action="store_true", help="end the output with the result as one line of JSON")


@progress.showing()
def _load(options: Options, stop: threading.Event) -> int:
    from fleethealth.producers.agent.burn_in.in_job import run_in_job

    settings = settings_from(options)
    burn_in = settings.of(options.cluster, options.pool).burn_in
    if options.seconds:
        limit_seconds = burn_in.limit_seconds + max(options.seconds - burn_in.load_seconds, 0)
        burn_in = msgspec.structs.replace(burn_in, load_seconds=options.seconds, limit_seconds=limit_seconds)
    with progress.waiting(f"Testing, with {burn_in.load_seconds} s for each load"):
        report = run_in_job(settings.agent, burn_in, options.preemptible, stop)
    if rows := [
        {"measurement": each.name, "part": each.part, "value": f"{each.value:g}"} for each in report.measurements
    ]:
        print_table(rows, "measurement", "part", "value")
    print(f"{report.outcome}: {report.detail}")
    if options.json:
        print(RESULT_PREFIX + msgspec.json.encode(report).decode())
    return int(report.outcome != "passed")
