"""Commands that run or prepare the roles."""

import argparse
import gc
import shlex
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fleethealth.cli.failures import exiting_at_once_on_failure, stoppable
from fleethealth.cli.options import (
    Commands,
    Options,
    bare_command,
    command,
    require_server_extra,
    settings_from,
    within,
)
from fleethealth.cli.schedulers import surveys
from fleethealth.infra import progress
from fleethealth.infra.stopping import ROLE_STOP_SECONDS, STACK_STOP_SECONDS
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.settings import Settings

if TYPE_CHECKING:
    from fleethealth.schemas.inventory_plan import InventoryUpdate, Sources

_ROLES = ("gateway", "scanner", "triage", "controller", "api", "metrics")
_LOCAL_PORT = int(Settings().bootstrap.rpartition(":")[2])
_say = partial(print, flush=True)


def register(commands: Commands) -> None:
    parser = bare_command(commands, "demo")
    parser.set_defaults(run=stoppable(_demo, STACK_STOP_SECONDS))
    parser.add_argument(
        "--speed",
        type=within(float, 0.1, 20),
        default=3,
        metavar="N",
        help="play the incident this many times faster than real time (default: 3)",
    )

    parser = command(commands, "up", stoppable(_up, STACK_STOP_SECONDS))
    _add_inventory_options(parser)
    parser.add_argument(
        "--data-dir",
        type=Path,
        default=Path("fleethealth-data"),
        metavar="DIR",
        help="keep the state and the logs in this folder (default: fleethealth-data)",
    )
    parser.add_argument(
        "--kafka-port",
        type=within(int, 0, 65535),
        default=_LOCAL_PORT,
        metavar="N",
        help="the port of the Kafka that this command starts (default: %(default)s)",
    )

    _add_listening_options(parser)

    parser = command(commands, "setup", _setup)
    _add_inventory_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and write nothing")
    parser.add_argument(
        "--triage-workers",
        type=within(int, 1, 64),
        metavar="N",
        help="give new topics enough partitions for N triage workers to share the clusters evenly",
    )

    for role in _ROLES:
        parser = command(commands, role, stoppable(partial(_run_role, role), ROLE_STOP_SECONDS))
        parser.add_argument(
            "--metrics-port",
            dest="monitoring.port",
            metavar="N",
            help="serve this role's own /metrics and /readyz on this port",
        )
        if role in ("gateway", "api"):
            _add_listening_options(parser)


def _add_inventory_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inventory",
        type=Path,
        metavar="FILE",
        help="load the hosts from this file: CSV, JSON, TOML or a scheduler's saved output",
    )
    parser.add_argument(
        "--from-scheduler", action="store_true", help="load the hosts from the schedulers in the settings"
    )


def _sources_given(options: Options, settings: Settings) -> "Sources | None":
    from fleethealth.inputs.inventories import read_sources
    from fleethealth.schemas.inventory_plan import Sources

    given = read_sources(options.inventory, settings) if options.inventory else Sources()
    if options.from_scheduler:
        return given._replace(surveys=[*given.surveys, *surveys(settings)])
    return given if options.inventory else None


def _add_listening_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        dest="http.listen",
        metavar="ADDR",
        help="listen on this IP address; any other than loopback needs tokens (default: 127.0.0.1)",
    )
    parser.add_argument(
        "--port", dest="http.port", type=within(int, 1, 65535), metavar="N", help="listen on this port (default: 8470)"
    )
    parser.add_argument(
        "--key-file",
        dest="http.key_file",
        metavar="FILE",
        help="require tokens that are signed by the keys in this file",
    )


def _demo(options: Options, stop: threading.Event) -> int:
    require_server_extra()
    from fleethealth.demo import run_demo

    return int(not run_demo(options.speed, stop))


def _with_tokens(settings: Settings, folder: Path) -> Settings:
    """Beyond loopback tokens are needed, so `up` makes keys if it is given none."""
    from fleethealth.infra.http.server import is_loopback
    from fleethealth.infra.http.tokens import changing_keys

    if settings.http.key_file or is_loopback(settings.http):
        return settings
    with suppress(OSError):  # reported with the key file
        folder.mkdir(parents=True, exist_ok=True)
    with changing_keys(folder / "keys.json", create=True) as keys:
        if not keys.secrets:
            keys.rotate()
    return replace(settings, http=replace(settings.http, key_file=str(folder / "keys.json")))


def _say_own_modes(settings: Settings) -> None:
    """Or "Ready in observe mode" would read as if no host could be touched."""
    for kind, sections in (("cluster", settings.clusters), ("pool", settings.pools)):
        for name, section in sections.items():
            if section.mode:
                _say(f"  The {kind} {name} is in {section.mode} mode")


def _say_how_to_join(url: str, key_file: str) -> None:
    _say(f"Dashboard and API: {url}")
    if key_file:
        issue = f"fleethealth token issue --key-file {shlex.quote(key_file)}"
        _say(f"For a person, here:   {issue} --role operator NAME > NAME.token")
        _say(f"For each host, here:  {issue} HOST > HOST.token")
    _say(f"To join a host:       fleethealth agent --url {url}" + (" --token-file HOST.token" if key_file else ""))
    if url.startswith("https:"):
        _say("                      If hosts do not trust the certificate's issuer, set FLEETHEALTH_CA_FILE there")


def _up(options: Options, stop: threading.Event) -> None:
    require_server_extra()
    from fleethealth.consumers.controller.executor.context import Backends
    from fleethealth.infra.http.server import check_settings, tls_context, url_of
    from fleethealth.stack import ROLES, Stack
    from fleethealth.timeline import Timeline

    none_given = "none given"
    settings = _with_tokens(settings_from(options, bootstrap=none_given), options.data_dir)
    check_settings(settings.http)
    # So that a bad certificate or bad credentials are named before Kafka starts.
    tls_context(settings.http)
    Backends.connect(settings)
    sources = _sources_given(options, settings)
    kafka_port = options.kafka_port if settings.bootstrap == none_given else None
    roles = (*ROLES, "api", *(["metrics"] if settings.monitoring.remote_write_url else []))
    settings = replace(settings, monitoring=replace(settings.monitoring, port=0))  # the API's /metrics covers them all
    with Stack(settings, options.data_dir, _say, kafka_port=kafka_port, roles=roles) as stack:
        stack.start(sources, stop)
        if stack.inventory_update:
            _report_inventory(stack.inventory_update)
        if not stop.is_set():
            _say(f"Ready in {settings.mode} mode, with Kafka at {stack.settings.bootstrap}")
            _say_own_modes(settings)
            _say_how_to_join(url_of(settings.http), settings.http.key_file)
            _say(f"Logs are in {options.data_dir / 'logs'}. Ctrl-C stops everything.\n")
        timeline = Timeline()
        while not stop.is_set():
            for event in stack.events(0.2):
                if line := timeline.line(event):
                    _say(line)
        _say("Stopping")


@progress.showing()
def _setup(options: Options) -> None:
    from fleethealth.cli.triage_shares import with_even_partitions
    from fleethealth.infra.kafka.admin import Admin
    from fleethealth.infra.kafka.inventory import plan_update, write_update

    settings = settings_from(options)
    sources = _sources_given(options, settings)
    if options.triage_workers:
        settings = with_even_partitions(settings, sources, options.triage_workers, _say)
    admin = Admin(settings)
    existing = [topic for topic in admin.topics.all if admin.has_topic(topic.name)]
    if options.dry_run:
        _say(f"Topics: {len(admin.topics.all) - len(existing)} to create, {len(existing)} there already")
    else:
        created = admin.create_topics()
        _say(f"Topics: {len(created)} created, {len(admin.topics.all) - len(created)} checked")
    for topic in existing:
        if (count := admin.partition_count(topic.name)) != topic.partitions(settings):
            _say(f"  {topic.name} keeps its {count} partitions: the setting applies only to new topics")
    if sources:
        with progress.waiting("Comparing with the stored inventory"):
            update = plan_update(settings, sources, has_topic=admin.has_topic(admin.topics.inventory))
        if not options.dry_run:
            write_update(settings, update)
        _report_inventory(update, is_dry_run=options.dry_run)
    if options.dry_run:
        _say("This was a dry run, and nothing was written")


def _report_inventory(update: "InventoryUpdate", *, is_dry_run: bool = False) -> None:
    from fleethealth.cli.inventory_changes import lines_of

    _say("\n".join(lines_of(update, is_dry_run=is_dry_run)))


def _run_role(role: str, options: Options, stop: threading.Event) -> None:
    from fleethealth.infra.kafka.admin import Admin
    from fleethealth.infra.logs import configure_logging
    from fleethealth.infra.vitals import Vitals
    from fleethealth.roles import RUNNERS

    settings = settings_from(options)
    if role != "scanner":
        require_server_extra()
    if role in ("gateway", "api"):
        from fleethealth.infra.http.server import check_settings

        check_settings(settings.http)
    if role == "metrics" and not settings.monitoring.remote_write_url:
        raise BadInput("set monitoring.remote_write_url, such as http://127.0.0.1:9090/api/v1/write")
    # Before logging starts, so that an unreachable broker gives one message and not the client's every attempt.
    Admin(settings).check_topics()
    configure_logging(role, settings.monitoring.logs)
    gc.set_threshold(50_000, 20, 100)  # a role holds millions of objects and makes few cycles
    vitals = Vitals(role, settings)
    with exiting_at_once_on_failure(), vitals.published():
        RUNNERS[role](settings, stop, vitals)
