"""Holds a simulated fleet on the real pipeline, and prints throughput, cost by role, and report-to-cordon latency.

    uv run python benchmarks/sustained.py [--hosts 100000] [--seconds 120]

Exits 1 if the rate is not held, if lag grows, or if any fault does not end in its cordon.
"""

import argparse
import csv
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from fleethealth import Reporter
from fleethealth.infra.admin import Admin
from fleethealth.infra.kafka import TICK_SECONDS
from fleethealth.infra.processes import Child, stop_all
from fleethealth.producers.simulated_fleet import made_up_hosts
from fleethealth.schemas.inventory import ListedHost
from fleethealth.schemas.settings import Settings
from fleethealth.stack import Stack

INTERVAL_SECONDS = 10
WARM_UP_SECONDS = 25  # every host's first heartbeat is decoded whole and recorded, and the JVM compiles
FAULTS_PER_SECOND = 5


def write_inventory(hosts: list[ListedHost], path: Path) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("host", "gpu_count"), *((host.host, host.profile.gpu_count) for host in hosts)])


def send_faults(reporter: Reporter, due: dict[str, float]) -> None:
    for host, at in due.items():
        time.sleep(max(at - time.monotonic(), 0))
        reporter.signal("off_bus", host=host)


def sample_lag(admin: Admin, until: float, samples: dict[str, list[int]]) -> None:
    topics = admin.topics
    while time.monotonic() < until:
        for name, group, topic in (
            ("scanner", "scanner-heartbeats", topics.heartbeats),
            ("triage", "triage", topics.faults),
        ):
            committed = sum(admin.committed_offsets(topics.group(group), topic))
            samples[name].append(sum(admin.end_offsets(topic)) - committed)
        time.sleep(random.uniform(0.5, 1.5))  # uneven, so as not to keep step with the commits


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def measure(stack: Stack, load: Child, hosts: list[ListedHost], seconds: float) -> bool:
    admin, rate = Admin(stack.settings), len(hosts) / INTERVAL_SECONDS
    processes = {child.name: psutil.Process(child.pid) for child in (*stack.children, load)}
    reporter, lag = Reporter(settings=stack.settings), {"scanner": [], "triage": []}
    cpu_before = {name: cpu_seconds(process) for name, process in processes.items()}
    memory_before = {name: process.memory_info().rss for name, process in processes.items()}
    appended_before, start = sum(admin.end_offsets(admin.topics.heartbeats)), time.monotonic()

    # Latency runs from when a fault was due to be sent, so a stalled sender cannot hide it.
    chance = random.Random(0)
    victims = chance.sample(hosts, min(int(seconds * FAULTS_PER_SECOND), len(hosts) // 5))
    times = sorted(start + chance.uniform(0, seconds) for _ in victims)
    due = {victim.host: at for victim, at in zip(victims, times, strict=True)}
    threading.Thread(target=send_faults, args=(reporter, due), daemon=True).start()
    threading.Thread(target=sample_lag, args=(admin, start + seconds, lag), daemon=True).start()
    latencies_ms, strays = [], set()

    def watch() -> None:
        for event in stack.events(0.05):
            if event.to_state == "cordoned" and event.subject in due:
                latencies_ms.append((time.monotonic() - due[event.subject]) * 1000)
            elif event.type == "transition" and event.subject not in due:
                strays.add(event.subject)

    while time.monotonic() < start + seconds:
        watch()
    elapsed = time.monotonic() - start
    ticks = admin.partition_count(admin.topics.heartbeats) * elapsed / TICK_SECONDS
    reports = sum(admin.end_offsets(admin.topics.heartbeats)) - appended_before - ticks
    cpu = {name: cpu_seconds(process) - cpu_before[name] for name, process in processes.items()}
    while len(latencies_ms) < len(due) and time.monotonic() < start + seconds + 10:
        watch()
    reporter.close()

    print(f"\n{len(hosts):,} hosts for {elapsed:.0f} s on {psutil.cpu_count()} cores")
    print(f"Heartbeats  {reports / elapsed:,.0f}/s; {reports / cpu['scanner']:,.0f} per scanner CPU-second")
    print(f"Faults      {len(due)} sent, {len(latencies_ms)} cordoned, {len(strays)} other hosts touched")
    cuts, worst = statistics.quantiles(latencies_ms, n=100), max(latencies_ms)
    print(f"Latency     to a committed cordon: p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms, max {worst:.0f} ms")
    grows = False
    for name, samples in lag.items():
        third = len(samples) // 3
        first, last = statistics.mean(samples[:third]), statistics.mean(samples[-third:])
        grows |= last > 1.5 * first + 10
        print(f"Lag         {name}, in records: first third {first:,.0f}, last third {last:,.0f}, max {max(samples):,}")
    print(f"\n{'Role':<12}{'CPU, % of a core':>18}{'MB at start':>14}{'MB at end':>12}")
    for name, process in processes.items():
        memory = f"{memory_before[name] / 1e6:>14.0f}{process.memory_info().rss / 1e6:>12.0f}"
        print(f"{name:<12}{100 * cpu[name] / elapsed:>18.1f}{memory}")
    return reports / elapsed >= 0.99 * rate and not grows and len(latencies_ms) == len(due) and not strays


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    hosts = made_up_hosts(options.hosts)
    with (
        tempfile.TemporaryDirectory() as name,
        Stack(Settings(mode="simulate"), Path(name), print, kafka_port=0) as stack,
    ):
        stack.start(hosts, threading.Event())
        write_inventory(hosts, inventory := Path(name) / "hosts.csv")
        fleet = ["--inventory", str(inventory), "--faults-per-hour", "0", "--bootstrap", stack.settings.bootstrap]
        load = Child("load", [sys.executable, "-m", "fleethealth", "simulate", *fleet], Path(name) / "load.log")
        load.start()
        print(f"Warming up for {WARM_UP_SECONDS} s, then measuring for {options.seconds:g} s", flush=True)
        time.sleep(WARM_UP_SECONDS)
        held = measure(stack, load, hosts, options.seconds)
        stop_all([load])
    print("\nHeld." if held else "\nNOT held.")
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
