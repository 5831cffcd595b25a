"""Whether a Faust worker's memory levels off under faults that never stop.

    uv run python -m benchmarks.triage_memory [--hours 39] [--per-second 10]

The records are given times of their own, so that hours of the log pass in a minute. The rules are as by default.
Exits 1 if memory grows by over 5% in the last third.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from benchmarks.fleet import megabytes
from benchmarks.triage import KINDS
from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.kafka.broker import LocalBroker
from fleethealth.producers.simulated_fleet import made_up_hosts
from fleethealth.schemas import codec
from fleethealth.schemas.faults import Faults, Progress, Scanned
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.settings import Kafka, Settings, ms
from fleethealth.stack import role_process
from fleethealth.streams.scanner.output import fault_from

HOSTS = made_up_hosts(5000)
STEP_SECONDS = 600


def records(start_ms: int, per_second: int, inventory: Inventory) -> Iterator[tuple[int, Faults | Progress]]:
    """One step's worth. Each job has 16 hosts, and ends after an hour."""
    chance = random.Random(start_ms)
    for at_ms in range(start_ms, start_ms + ms(STEP_SECONDS), 5000):
        faults = []
        for n in range(5 * per_second):
            host, kind = chance.choice(HOSTS), chance.choice(KINDS)
            jobs = (f"job-{host.position // 16}-{at_ms // 3_600_000}",) if kind == "app_fault" else ()
            faults.append(fault_from(Signal(host.host, kind, f"{at_ms}-{n}"), at_ms, at_ms, jobs, inventory))
        yield at_ms, Faults(inventory.cluster(HOSTS[0].host), tuple(faults))
        yield at_ms, Progress(1, (Scanned(0, at_ms, 0),))


def keep_producers_times(admin: Admin) -> None:
    wanted = {"message.timestamp.type": "CreateTime", "retention.ms": "-1"}
    entries = [ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET) for name, value in wanted.items()]
    resource = ConfigResource(ResourceType.TOPIC, admin.topics.faults, incremental_configs=entries)
    admin.client.incremental_alter_configs([resource])[resource].result()
    topic = ConfigResource(ResourceType.TOPIC, admin.topics.faults)
    while admin.client.describe_configs([topic])[topic].result()["message.timestamp.type"].value != "CreateTime":
        time.sleep(0.1)


def measure(settings: Settings, folder: Path, hours: int, per_second: int) -> list[float]:
    admin, producer, inventory = Admin(settings), clients.new_producer(settings, linger_ms=5), Inventory(HOSTS)
    admin.create_topics()
    topics, worker, sizes = admin.topics, role_process("triage", settings, folder, "triage"), []
    worker.start()
    try:
        while "triaging partitions" not in worker.tail():  # it checks the topic's settings as it starts
            time.sleep(0.2)
        keep_producers_times(admin)
        start_ms = ms(time.time() - hours * 3600)
        for seconds in range(0, hours * 3600, STEP_SECONDS):
            for at_ms, record in records(start_ms + ms(seconds), per_second, inventory):
                producer.produce(topics.faults, codec.encode(record), partition=0, timestamp=at_ms)
            producer.flush()
            while admin.committed_offsets(topics.group("triage"), topics.faults) != admin.end_offsets(topics.faults):
                assert worker.running, worker.tail()
                time.sleep(0.1)
            if (seconds + STEP_SECONDS) % 3600 == 0:
                sizes.append(megabytes(worker.pid))
                print(
                    f"hour {len(sizes)}: {sizes[-1]:.0f} MB after {len(sizes) * 3600 * per_second:,} faults", flush=True
                )
    finally:
        worker.kill()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hours", type=int, default=39, help="`common_host` remembers blamed jobs for 24")
    parser.add_argument("--per-second", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        broker = LocalBroker(Path(name) / "kafka")
        broker.start()
        try:
            settings = Settings(bootstrap=broker.bootstrap, kafka=Kafka(cluster_partitions=1, session_seconds=30))
            sizes = measure(settings, Path(name), options.hours, options.per_second)
        finally:
            broker.process.kill()
    growth = sizes[-1] / sizes[len(sizes) * 2 // 3 - 1] - 1
    print(f"Growth in the last third: {growth:.1%}")
    sys.exit(growth > 0.05)


if __name__ == "__main__":
    main()
