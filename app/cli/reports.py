"""Commands that send reports."""

import math
import time
from functools import partial
from pathlib import Path

from fleethealth.cli.options import Commands, Options, command, settings_from, within
from fleethealth.infra import progress
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.wording import counted, duration

_SIGNAL_OPTIONS = {
    "host": "the host on which the fault happened",
    "kind": "the kind of signal, such as off_bus or app_fault",
    "job": "the job that the fault hit",
    "owner": "the user who owns that job",
    "gpu": "the GPU that had the fault",
    "link": "the network link that the fault was on",
    "code": "the fault's code, which may choose its repair",
    "detail": "a description of the fault, for people to read",
}


def register(commands: Commands) -> None:
    parser = command(commands, "emit", _emit)
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        metavar="FILE",
        help="signals as JSON Lines or CSV, each of which keeps its own `ts`; - is standard input",
    )
    for name, meaning in _SIGNAL_OPTIONS.items():
        parser.add_argument(f"--{name}", help=meaning)

    parser = command(commands, "simulate", _simulate)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--hosts",
        type=within(int, 1, 10_000_000),
        default=64,
        metavar="N",
        help="simulate this many hosts (default: 64)",
    )
    which.add_argument("--inventory", type=Path, metavar="FILE", help="simulate the hosts of this inventory file")
    parser.add_argument(
        "--seconds",
        type=within(float, 0, 10**9),
        default=math.inf,
        metavar="N",
        help="stop after this many seconds (default: run until Ctrl-C)",
    )
    parser.add_argument(
        "--interval",
        type=within(float, 0.1, 3600),
        default=10,
        metavar="N",
        help="the seconds between one host's heartbeats (default: 10)",
    )
    parser.add_argument(
        "--faults-per-hour",
        type=within(float, 0, 10**7),
        default=120,
        metavar="N",
        help="the number of faults an hour in the whole fleet (default: 120)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the random faults (default: 0)")


@progress.showing()
def _emit(options: Options) -> None:
    from fleethealth.inputs.files import read_signals
    from fleethealth.producers.reporter import Reporter
    from fleethealth.schemas.signals import signal_from

    settings = settings_from(options)
    fields = {name: getattr(options, name) for name in _SIGNAL_OPTIONS}
    if any(fields.values()) == (options.file is not None):
        raise BadInput("give either a file of signals, or --host and --kind")
    signals = read_signals(options.file, need_ts=False) if options.file else [signal_from(fields)]
    with Reporter(settings=settings) as reporter:
        signals.sort(key=lambda signal: math.inf if signal.ts is None else signal.ts)
        for signal in progress.counted(signals, "Sending", "signals"):
            reporter.send(signal)
    print(f"Sent {counted(len(signals), 'signal')}")
    stale_seconds = settings.repair.stale_seconds
    if old := sum(signal.ts is not None and signal.ts < time.time() - stale_seconds for signal in signals):
        print(f"{old:,} of them happened over {duration(stale_seconds)} ago, and may cordon a host but not drain it")


def _simulate(options: Options) -> None:
    from fleethealth.infra.processes import stop_on_signal
    from fleethealth.inputs.files import read_inventory
    from fleethealth.producers.reporter import Reporter
    from fleethealth.producers.simulated_fleet import SimulatedFleet, made_up_hosts

    settings = settings_from(options)
    hosts = read_inventory(options.inventory) if options.inventory else made_up_hosts(options.hosts)
    fleet = SimulatedFleet(hosts, options.seed, describe_themselves=options.inventory is None)
    with Reporter(settings=settings) as reporter:
        stop = stop_on_signal()
        print(f"Simulating {counted(len(hosts), 'host')}, {len(hosts) / options.interval:,g} heartbeats/s", flush=True)
        sent = fleet.play(
            reporter,
            seconds=options.seconds,
            interval_seconds=options.interval,
            faults_per_hour=options.faults_per_hour,
            stop=stop,
            tell=partial(print, flush=True),
        )
    print(f"Sent {counted(sent, 'heartbeat')}; {reporter.dropped_heartbeats:,} were not delivered")
