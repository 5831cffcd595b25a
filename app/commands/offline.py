"""Commands that need no broker."""

import sys
import time
from pathlib import Path

from msgspec.structs import replace

from fleethealth.commands.options import Commands, Options, command, print_json, settings_from
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.settings import Cluster, Mode, Settings
from fleethealth.schemas.wording import counted, listed, printable


def register(commands: Commands) -> None:
    parser = command(
        commands, "replay", _replay, "run signals or kernel logs through the rules and lifecycle", kafka=False
    )
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="signals as JSON Lines or CSV, or kernel logs"
    )
    parser.add_argument("--inventory", type=Path, metavar="FILE", help="hosts, as CSV, JSON or TOML")
    parser.add_argument("--json", action="store_true", help="one event a line")


def _simulated(settings: Settings) -> Settings:
    """A replay stands in for the world, unless the settings ask only to observe."""

    def stand_in(mode: Mode) -> Mode:
        return "observe" if mode == "observe" else "simulate"

    clusters = {name: Cluster(stand_in(settings.mode_of(name))) for name in settings.clusters}
    return replace(settings, mode=stand_in(settings.mode), clusters=clusters)


def _read(path: Path, settings: Settings) -> list[Signal]:
    from fleethealth.log_replay import signals_from_log
    from fleethealth.producers.kernel.lines import Calendar
    from fleethealth.producers.kernel.saved import is_kernel_log
    from fleethealth.schemas.input_files import read_signals

    calendar = Calendar(time.time())
    is_log = path.suffix.lower() != ".csv" and is_kernel_log(path, calendar)
    return signals_from_log(path, settings.agent, calendar) if is_log else read_signals(path)


def _replay(options: Options) -> None:
    from fleethealth.replay import replay
    from fleethealth.schemas.input_files import read_inventory
    from fleethealth.schemas.inventory import Inventory
    from fleethealth.timeline import Timeline, as_json

    settings = _simulated(settings_from(options, mode="simulate"))
    hosts = read_inventory(options.inventory) if options.inventory else []
    signals = [signal for path in options.files for signal in _read(path, settings)]
    inventory = Inventory(hosts)
    names = dict.fromkeys(map(inventory.admit, dict.fromkeys(signal.host for signal in signals)))
    if hosts and (unlisted := [name for name in names if name not in inventory]):
        print(f"fleethealth: not in the inventory, and so in no group: {printable(listed(unlisted))}", file=sys.stderr)
    events = replay(signals, hosts, settings)
    if options.json:
        for event in events:
            print_json(as_json(event))
        return
    host_count = len(names.keys() | inventory.listed.keys())
    print(f"{counted(len(signals), 'signal')}, {counted(host_count, 'host')}, {settings.mode} mode\n")
    timeline = Timeline(max((len(name) for s in signals for name in (s.host, s.job or "")), default=0) + 2)
    for event in events:
        if line := timeline.line(event):
            print(line)
    print("\n" + timeline.summary())
