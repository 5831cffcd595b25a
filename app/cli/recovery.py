"""Commands that get state back."""

import argparse
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fleethealth.cli.options import Commands, Options, command, require_server_extra, settings_from
from fleethealth.infra import progress
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.wording import counted, printable
from fleethealth.timeline import clock


def register(commands: Commands) -> None:
    for name, run, what in (("backup", _backup, "write"), ("restore", _restore, "read")):
        parser = command(commands, name, run)
        parser.add_argument("file", type=Path, metavar="FILE", help=f"the backup file to {what}")
        _add_data_dir(parser)

    parser = command(commands, "repair-topics", _repair_topics)
    parser.add_argument("--dry-run", action="store_true", help="show what would be done, and write nothing")
    parser.add_argument(
        "--discard-unknown", action="store_true", help="also replace records that a newer release may have written"
    )
    _add_data_dir(parser)


def _add_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="use the Kafka in this data folder of `fleethealth up`, which must not be running",
    )


@contextmanager
def _kafka(options: Options, *, may_be_new: bool = False) -> Iterator[Settings]:
    """The settings, with a data folder's own broker running if one is named."""
    settings, folder = settings_from(options), options.data_dir
    if folder is None:
        yield settings
        return
    if options.bootstrap:
        raise BadInput("give --bootstrap or --data-dir, and not both")
    if not may_be_new and not (folder / "kafka").is_dir():
        raise BadInput(f"{folder} is not a data folder in which `fleethealth up` has run its own Kafka")
    require_server_extra()
    from fleethealth.stack import Stack

    with Stack(settings, folder, lambda _: None, kafka_port=0, short_lived=True) as stack:
        with progress.waiting("Starting Kafka"):
            stack.start_kafka()
        yield stack.settings


@progress.showing()
def _backup(options: Options) -> None:
    from fleethealth.recovery.backup import back_up

    with _kafka(options) as settings:
        counts = back_up(settings, options.file)
    print(printable(f"Saved {_contents(counts)} to {options.file}"))


@progress.showing()
def _restore(options: Options) -> None:
    from fleethealth.recovery.archive import Archive
    from fleethealth.recovery.restore import check, restore

    with closing(Archive(options.file)) as archive:
        counts = check(archive)
        with _kafka(options, may_be_new=True) as settings:
            epoch = restore(settings, archive)
    print(f"Restored {_contents(counts)}, as of {clock(archive.header.taken_ms)}. New epochs are above {epoch}.")
    print("The first controller calls off repairs, pauses rollouts, and adopts its cordons in the schedulers.")
    print("Start the roles, and then look at `fleethealth hosts --state cordoned`.")


def _contents(counts: Counter[str]) -> str:
    inventory, states = counted(counts["inventory"], "inventory record"), counted(counts["hosts"], "host state")
    return f"{inventory}, {states} and {counted(counts['events'], 'event')}"


@progress.showing()
def _repair_topics(options: Options) -> int:
    from fleethealth.recovery.repair import Repair

    logging.getLogger("fleethealth").setLevel(logging.ERROR)  # each dead letter is printed below
    with _kafka(options) as settings:
        repair, count = Repair(settings, discard_unknown=options.discard_unknown), 0
        for remedy in repair.plan() if options.dry_run else repair.carry_out():
            count += 1
            print(f"{printable(str(remedy.damage))}\n  {remedy.effect}", flush=True)
    for damage in (unknown := repair.left_alone()):
        print(f"{printable(str(damage))}\n  it is left alone. If no newer release wrote it, add --discard-unknown")
    if count and options.dry_run:
        print(f"{counted(count, 'record')} would be repaired. Nothing was written.")
    elif count:
        print(f"{counted(count, 'record')} repaired, with copies on {settings.prefix}dead-letters.")
    elif not unknown:
        print("No state topic is damaged.")
    return int(bool(unknown or (count and options.dry_run)))
