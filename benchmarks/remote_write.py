"""What a point costs the metrics role and a real database, under each way of writing it.

    uv run python -m benchmarks.remote_write [--hosts 5000] [--database PATH] [--only WORD] [-- DATABASE FLAGS]

It needs `victoria-metrics`. Records go through the role's own code, without Kafka, as fast as the database takes them.
The series are made first. A trial ends when the database has stored what it was sent and has gone quiet, and its CPU
time is divided by the points in the heartbeats, whether or not they were written.
"""

import argparse
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import cramjam
import httpx2
import numpy as np

from benchmarks.agents import INTERVAL_SECONDS
from benchmarks.fleet import cpu_seconds, megabytes
from fleethealth.consumers.metrics import database, remote_write
from fleethealth.consumers.metrics.batches import Batch
from fleethealth.consumers.metrics.points import Points
from fleethealth.consumers.metrics.records import ValueReader
from fleethealth.consumers.metrics.unchanged import Unchanged
from fleethealth.consumers.metrics.writer import REQUEST_HEARTBEATS, write_batches
from fleethealth.infra.kafka.broker import free_port
from fleethealth.infra.processes import Child
from fleethealth.producers.simulated_fleet import made_up_hosts
from fleethealth.schemas.heartbeat_layout import encode_heartbeat
from fleethealth.schemas.heartbeat_values import COUNTERS, GAUGES
from fleethealth.schemas.reports import Heartbeat

GPUS = 8
SERIES_A_HOST = GPUS * (len(GAUGES) + len(COUNTERS))
# Each gauge's usual value, how far it strays, and how often it does: a busy GPU, with power in fractions of a watt.
MOVES = {
    "temperature_c": (62, 2, 0.7),
    "memory_temperature_c": (70, 2, 0.5),
    "power_w": (560, 60, 1),
    "utilization_pct": (90, 4, 0.7),
    "memory_used_mib": (70_000, 2000, 0.02),
    "sm_clock_mhz": (1900, 30, 0.05),
    "memory_clock_mhz": (2619, 0, 0),
    "pcie_width": (16, 0, 0),
}
COUNTER_MOVES = 0.001


class Trial(NamedTuple):
    gather_seconds: int = 0
    unchanged_seconds: int = 0
    request_heartbeats: int = REQUEST_HEARTBEATS
    by_host: bool = False
    zstd: bool = False  # only VictoriaMetrics takes it, from 1.88


TRIALS = {
    "defaults": Trial(),
    "50 heartbeats a request": Trial(request_heartbeats=50),
    "1,000 heartbeats a request": Trial(request_heartbeats=1000),
    "series in order of host": Trial(by_host=True),
    "zstd": Trial(zstd=True),
    "gather 30 s": Trial(30),
    "gather 60 s": Trial(60),
    "gather 60 s, 1,000 a request": Trial(60, request_heartbeats=1000),
    "gather 60 s, in order of host": Trial(60, by_host=True),
    "gather 120 s": Trial(120),
    "unchanged 120 s": Trial(0, 120),
    "gather 60 s, unchanged 120 s": Trial(60, 120),
}


def rounds(host_count: int) -> Iterator[list[tuple[bytes, bytes, int]]]:
    """Every host's next record, with its key and time. They begin at midnight, since a new day has its own index."""
    chance, hosts = np.random.default_rng(1), made_up_hosts(host_count)
    usual, spread, often = np.array([MOVES[name] for name in GAUGES]).T
    scale = np.array([1000 if name == "power_w" else 1 for name in GAUGES])
    gauges = np.tile(usual, (host_count, GPUS, 1)).astype("<f4")
    counters = np.zeros((host_count, GPUS, len(COUNTERS)), "<i8")
    start_ms = (int(time.time()) // 86_400 - 1) * 86_400_000
    while True:
        moved = np.round(chance.normal(usual, spread, gauges.shape) * scale) / scale
        np.copyto(gauges, moved, where=chance.random(gauges.shape) < often)
        counters += chance.random(counters.shape) < COUNTER_MOVES
        times_ms = start_ms + np.arange(host_count) * 9900 // host_count + chance.integers(100, size=host_count)
        heartbeats = (
            Heartbeat(host=host.host, profile=host.profile, gauges=levels.tobytes(), counters=counts.tobytes())
            for host, levels, counts in zip(hosts, gauges, counters, strict=True)
        )
        yield [(h.host.encode(), encode_heartbeat(h), at) for h, at in zip(heartbeats, times_ms.tolist(), strict=True)]
        start_ms += INTERVAL_SECONDS * 1000


class Bench:
    def __init__(self, server: Child, url: str, host_count: int) -> None:
        self.server, self.url, self.rounds = server, url, rounds(host_count)
        self.http, self.reader, self.counts = httpx2.Client(trust_env=False, timeout=600), ValueReader(), Counter[str]()
        self.database = database.Database(f"{url}/api/v1/write", threading.Event(), self.counts)

    def write(self, trial: Trial, unchanged: Unchanged, round_count: int) -> float:
        """Returns the role's CPU-seconds."""
        spent = 0.0
        for number in range(round_count):
            records, began = next(self.rounds), time.process_time()
            if number % (gathered := max(trial.gather_seconds // INTERVAL_SECONDS, 1)) == 0:
                batch = Batch(0, 0, records[0][2])
            for key, value, at_ms in records:
                host, values = self.reader.read(key, value) or sys.exit("a record was not read")
                batch.add(host, at_ms, values)
            if (number + 1) % gathered == 0 or number + 1 == round_count:
                write_batches([batch], unchanged, self.database, trial.request_heartbeats)
            spent += time.process_time() - began
        return spent

    def settled_cpu_seconds(self) -> float:
        self.http.get(f"{self.url}/internal/force_flush")
        spent, before = cpu_seconds(self.server.pid), 0.0
        while spent - before > 0.02:
            time.sleep(0.5)
            spent, before = cpu_seconds(self.server.pid), spent
        if (stored := self.metric("vm_rows_added_to_storage_total")) != self.counts["points"]:
            sys.exit(f"the database stored {stored:,.0f} of {self.counts['points']:,} points")
        return spent

    def metric(self, name: str) -> float:
        lines = re.findall(rf"^{re.escape(name)} (\S+)$", self.http.get(f"{self.url}/metrics").text, re.MULTILINE)
        return sum(map(float, lines))

    def run(self, name: str, trial: Trial, round_count: int, points: int) -> None:
        unchanged = Unchanged(trial.unchanged_seconds * 1000)
        with ExitStack() as changes:
            encode = partial(remote_write.encode_series, by_host=trial.by_host)
            changes.enter_context(patch.object(remote_write, "encode_series", encode))
            if trial.zstd:
                changes.enter_context(patch.object(database, "encode_request", with_zstd))
                changes.enter_context(patch.dict(self.database._headers, {"Content-Encoding": "zstd"}))
            if trial.unchanged_seconds:
                self.write(trial, unchanged, 1)  # a host's first heartbeat is written whole
            before, written = self.settled_cpu_seconds(), self.counts["points"]
            role = self.write(trial, unchanged, round_count)
        server, share = self.settled_cpu_seconds() - before, (self.counts["points"] - written) / points
        print(f"{name:32}{role / points * 1e9:8.0f}{server / points * 1e9:10.0f}{share:10.0%}", flush=True)


def with_zstd(points: Points) -> remote_write.Request:
    series, count = remote_write.encode_series(points)
    return remote_write.Request(bytes(cramjam.zstd.compress(series, level=1)), count)


def measure(server: Child, url: str, options: argparse.Namespace) -> None:
    bench, series = Bench(server, url, options.hosts), options.hosts * SERIES_A_HOST
    while server.running:
        with suppress(httpx2.TransportError):
            version = re.search(r'vm_app_version\{version=".*?v(\d+)\.(\d+)', bench.http.get(f"{url}/metrics").text)
            break
        time.sleep(0.1)
    else:
        sys.exit(server.last_words())
    print(f"{' '.join([options.database, *options.flags])}: {series:,} series")
    print(f"{'CPU-ns a point':32}{'role':>8}{'database':>10}{'written':>10}")
    bench.run("making the series", Trial(), 1, series)
    bench.write(Trial(), Unchanged(0), 2)
    takes_zstd = version and (int(version[1]), int(version[2])) >= (1, 88)
    for name, trial in TRIALS.items():
        if re.search(options.only, name) and (takes_zstd or not trial.zstd):
            bench.run(name, trial, options.rounds, options.rounds * series)
    cache_mb = bench.metric('vm_cache_size_bytes{type="storage/tsid"}') / 1e6
    missed = bench.metric("vm_slow_row_inserts_total") - series
    print(f"database: {megabytes(server.pid):,.0f} MB, {cache_mb:,.0f} MB of it the series cache, {missed:,.0f} misses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=12, help="heartbeats of each host in a trial")
    parser.add_argument("--database", default="victoria-metrics")
    parser.add_argument("--only", default="", help="a regular expression for the trials' names")
    parser.add_argument("flags", nargs="*", help="for the database, after --")
    options = parser.parse_args()
    if not shutil.which(options.database):
        sys.exit(f"{options.database} is not installed")
    with tempfile.TemporaryDirectory() as name:
        address = f"127.0.0.1:{free_port()}"
        argv = [options.database, f"-httpListenAddr={address}", f"-storageDataPath={name}/series", *options.flags]
        server = Child("database", argv, Path(name) / "database.log")
        server.start()
        try:
            measure(server, f"http://{address}", options)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
