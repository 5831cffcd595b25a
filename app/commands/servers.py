"""Commands that run or prepare the roles."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fleethealth.commands.options import Commands, Options, command, require_server_extra, settings_from, within
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.wording import counted, listed

if TYPE_CHECKING:
    from fleethealth.infra.inventory_topic import InventoryUpdate

_ROLES = {
    "gateway": "run a gateway, which takes agents' reports over HTTP",
    "scanner": "run a scanner, which turns reports into faults",
    "triage": "run a triage worker, which turns faults into verdicts",
    "controller": "run a controller, which walks hosts through repair",
}
_LOCAL_PORT = int(Settings().bootstrap.rpartition(":")[2])
_say = partial(print, flush=True)


def register(commands: Commands) -> None:
    parser = commands.add_parser("demo", help="play an incident on eight hosts through a real local Kafka")
    parser.set_defaults(run=_demo)
    parser.add_argument(
        "--speed", type=within(float, 0.1, 20), default=3, help="against the scenario's clock (default 3)"
    )

    parser = command(commands, "up", _up, "run every role on this machine, and a Kafka unless one is given")
    parser.add_argument("--inventory", type=Path, metavar="FILE", help="hosts, as CSV, JSON or TOML")
    parser.add_argument("--data-dir", type=Path, default=Path("fleethealth-data"), metavar="DIR", help="state and logs")
    parser.add_argument(
        "--kafka-port", type=within(int, 0, 65535), default=_LOCAL_PORT, metavar="N", help="of the local Kafka"
    )

    _add_listening_options(parser)

    parser = command(commands, "setup", _setup, "create or check the topics, and load or update the inventory")
    parser.add_argument("--inventory", type=Path, metavar="FILE", help="hosts, as CSV, JSON or TOML")

    for role, summary in _ROLES.items():
        parser = command(commands, role, partial(_run_role, role), summary)
        if role == "gateway":
            _add_listening_options(parser)


def _add_listening_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", dest="gateway.listen", metavar="ADDR", help="default 127.0.0.1; others need tokens")
    parser.add_argument("--port", dest="gateway.port", type=within(int, 1, 65535), metavar="N", help="default 8470")
    parser.add_argument(
        "--key-file", dest="gateway.key_file", metavar="FILE", help="require tokens signed by these keys"
    )


def _demo(options: Options) -> int:
    require_server_extra()
    from fleethealth.demo import run_demo
    from fleethealth.infra.processes import stop_on_signal

    stop = stop_on_signal()
    run_demo(options.speed, stop)
    return int(stop.is_set())


def _up(options: Options) -> None:
    require_server_extra()
    from fleethealth.infra.processes import stop_on_signal
    from fleethealth.producers.gateway.server import check_settings, url_of
    from fleethealth.schemas.input_files import read_inventory
    from fleethealth.stack import ROLES, Stack
    from fleethealth.timeline import Timeline

    none_given = "none given"
    settings = settings_from(options, bootstrap=none_given)
    _refuse_real_modes(settings)
    check_settings(settings.gateway)
    hosts = read_inventory(options.inventory) if options.inventory else []
    stop = stop_on_signal()
    kafka_port = options.kafka_port if settings.bootstrap == none_given else None
    with Stack(settings, options.data_dir, _say, kafka_port=kafka_port, roles=(*ROLES, "gateway")) as stack:
        stack.start(hosts, stop)
        if stack.inventory_update:
            _report_inventory(stack.inventory_update)
        if not stop.is_set():
            _say(f"Ready in {settings.mode} mode, with Kafka at {stack.settings.bootstrap}")
            _say(f"Agents report to {url_of(settings.gateway)}")
            _say(f"Logs are in {options.data_dir / 'logs'}. Ctrl-C stops everything.\n")
        timeline = Timeline()
        while not stop.is_set():
            for event in stack.events(0.2):
                if line := timeline.line(event):
                    _say(line)
        _say("Stopping")


def _setup(options: Options) -> None:
    from fleethealth.infra.admin import Admin
    from fleethealth.infra.inventory_topic import update_inventory
    from fleethealth.schemas.input_files import read_inventory

    settings = settings_from(options)
    hosts = read_inventory(options.inventory) if options.inventory else []
    admin = Admin(settings)
    created = admin.create_topics()
    _say(f"Topics: {len(created)} created, {len(admin.topics.all) - len(created)} checked")
    for topic in admin.topics.all:
        if (count := admin.partition_count(topic.name)) != topic.partitions(settings):
            _say(f"  {topic.name} keeps its {count} partitions: the setting applies only to new topics")
    if hosts:
        _report_inventory(update_inventory(settings, hosts))


def _report_inventory(update: "InventoryUpdate") -> None:
    _say(f"Inventory: {counted(update.added, 'host')} added, {update.changed:,} changed")
    if update.not_in_file:
        _say(f"  Not in the file, and kept until `fleethealth retire`: {listed(update.not_in_file)}")
    if update.retired:
        _say(f"  In the file, but retired until `fleethealth release`: {listed(update.retired)}")


def _refuse_real_modes(settings: Settings) -> None:
    for mode in {settings.mode, *map(settings.mode_of, settings.clusters)} - {"observe", "simulate"}:
        raise BadInput(
            f'mode "{mode}" acts on real hosts, and no actuator for them exists yet; use "observe" or "simulate"'
        )


def _run_role(role: str, options: Options) -> None:
    from fleethealth.infra.logs import configure_logging
    from fleethealth.infra.processes import stop_on_signal

    settings = settings_from(options)
    stop = stop_on_signal()
    if role == "controller":
        _refuse_real_modes(settings)
    if role in ("triage", "gateway"):
        require_server_extra()
    if role == "gateway":
        from fleethealth.producers.gateway.server import check_settings, run_gateway

        check_settings(settings.gateway)
    _check_kafka(settings)
    configure_logging(f"{role}[{os.getpid()}]")
    if role == "gateway":
        run_gateway(settings, stop)
    elif role == "scanner":
        from fleethealth.streams.scanner import Scanner

        Scanner(settings, stop).run()
    elif role == "triage":
        from fleethealth.streams.triage_app import run_triage

        run_triage(settings, stop)
    else:
        from fleethealth.consumers.actuators import SimulatedActuator
        from fleethealth.consumers.controller import run_controller

        run_controller(settings, SimulatedActuator(settings.simulation), stop)


def _check_kafka(settings: Settings) -> None:
    """Before logging starts, so that an unreachable broker gives one message and not the client's every attempt."""
    from fleethealth.infra.admin import Admin

    Admin(settings).check_topics()
