"""Commands that need no broker."""

import sys
from pathlib import Path

from msgspec.structs import replace

from fleethealth.commands.options import Commands, Options, command, print_json, settings_from
from fleethealth.schemas.settings import Cluster, Mode, Settings
from fleethealth.schemas.wording import counted, listed


def register(commands: Commands) -> None:
    parser = command(commands, "replay", _replay, "run a file of signals through the rules and lifecycle", kafka=False)
    parser.add_argument("file", type=Path, help="signals, as JSON Lines or CSV; - is standard input")
    parser.add_argument("--inventory", type=Path, metavar="FILE", help="hosts, as CSV, JSON or TOML")
    parser.add_argument("--json", action="store_true", help="one event a line")


def _simulated(settings: Settings) -> Settings:
    """A replay stands in for the world, unless the settings ask only to observe."""

    def stand_in(mode: Mode) -> Mode:
        return "observe" if mode == "observe" else "simulate"

    clusters = {name: Cluster(stand_in(settings.mode_of(name))) for name in settings.clusters}
    return replace(settings, mode=stand_in(settings.mode), clusters=clusters)


def _replay(options: Options) -> None:
    from fleethealth.replay import replay
    from fleethealth.schemas.input_files import read_inventory, read_signals
    from fleethealth.timeline import Timeline, as_json, printable

    settings = _simulated(settings_from(options, mode="simulate"))
    hosts = read_inventory(options.inventory) if options.inventory else []
    signals = read_signals(options.file)
    names = {host.host.lower() for host in hosts}
    if hosts and (unlisted := [signal.host for signal in signals if signal.host.lower() not in names]):
        print(f"fleethealth: not in the inventory, and so in no group: {printable(listed(unlisted))}", file=sys.stderr)
    events = replay(signals, hosts, settings)
    if options.json:
        for event in events:
            print_json(as_json(event))
        return
    host_count = len(names | {signal.host.lower() for signal in signals})
    print(f"{counted(len(signals), 'signal')}, {counted(host_count, 'host')}, {settings.mode} mode\n")
    timeline = Timeline(max((len(name) for s in signals for name in (s.host, s.job or "")), default=0) + 2)
    for event in events:
        if line := timeline.line(event):
            print(line)
    print("\n" + timeline.summary())
