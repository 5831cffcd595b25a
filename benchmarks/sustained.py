"""Holds a fleet's heartbeats on the real pipeline, over HTTP, and prints the cost by role and the time to a cordon.

    uv run python -m benchmarks.sustained [--hosts 100000] [--seconds 600] [--tls] [--database PROGRAM]

Exits 1 if the rate is not held, if lag grows, if a host is called silent, or if any fault does not end in its cordon.
"""

import argparse
import gc
import http.client
import random
import ssl
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import orjson
import psutil
from msgspec.structs import replace

from benchmarks.agents import INTERVAL_SECONDS, JOINING_ROUNDS, with_tls, with_tokens
from benchmarks.fleet import SIMULATED, Fleet, family_costs, is_listening, running
from fleethealth.infra.http.client import HttpClient
from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.kafka.broker import free_port
from fleethealth.infra.processes import Child
from fleethealth.schemas import codec
from fleethealth.schemas.faults import FAULTS_RECORDS, Faults
from fleethealth.schemas.settings import Settings
from fleethealth.stack import ROLES, role_process

FAULTS_PER_SECOND = 5
NOT_ROLES = ("kafka", "load", "database")


def start_agents(fleet: Fleet, gateway: Settings, tokens: dict[str, str], connections: int) -> None:
    """Returns once every host is reporting, and every role has caught up."""
    fleet.children["gateway"] = child = role_process("gateway", gateway, fleet.folder)
    child.start()
    fleet.watch_until(lambda: is_listening(child, gateway.http.port))
    (file := fleet.folder / "tokens.json").write_bytes(orjson.dumps(tokens))
    options = ["--port", str(gateway.http.port), "--connections", str(connections), "--ca-file", gateway.ca_file]
    argv = [sys.executable, "-m", "benchmarks.agents", str(file), *options]
    fleet.children["load"] = Child("load", argv, fleet.folder / "load.log")
    fleet.children["load"].start()
    fleet.watch_until(lambda: (now := totals(fleet)) and now["round"] > JOINING_ROUNDS and now["late_seconds"] < 0.5)


def totals(fleet: Fleet) -> dict[str, float]:
    load = fleet.children["load"]
    assert load.running, load.tail()
    return orjson.loads(load.last_words() or "{}")


def send_faults(gateway: Settings, tokens: dict[str, str], due: dict[str, float]) -> None:
    """Each on a new connection, as an agent's signals are."""
    tls = ssl.create_default_context(cafile=gateway.ca_file) if gateway.ca_file else None

    def send(host: str) -> None:
        address = ("127.0.0.1", gateway.http.port)
        connection = http.client.HTTPSConnection(*address, context=tls) if tls else http.client.HTTPConnection(*address)
        headers = {"Authorization": f"Bearer {tokens[host]}"}
        connection.request("POST", f"/v1/hosts/{host}/signals", b'{"kind": "off_bus"}', headers)
        assert connection.getresponse().status == 202
        connection.close()

    for host, at in due.items():
        time.sleep(max(at - time.monotonic(), 0))
        threading.Thread(target=send, args=(host,), daemon=True).start()


def sample_lag(admin: Admin, until: float, samples: dict[str, list[int]]) -> None:
    topics = admin.topics
    while time.monotonic() < until:
        for group, lags in samples.items():
            topic = topics.faults if group == "triage" else topics.heartbeats
            committed = sum(admin.committed_offsets(topics.group(group), topic))
            lags.append(sum(admin.end_offsets(topic)) - committed)
        time.sleep(random.uniform(0.5, 1.5))  # uneven, so as not to keep step with the commits


def called_silent(fleet: Fleet) -> set[str]:
    """At any time since the start."""
    topic = fleet.admin.topics.faults
    with clients.Reader.of(fleet.settings, topic, range(fleet.admin.partition_count(topic))) as reader:
        records = [codec.decode(message.value(), *FAULTS_RECORDS) for message in reader.to_end()]
    return {each.host for one in records if isinstance(one, Faults) for each in one.faults if each.kind == "silent"}


def measure(fleet: Fleet, gateway: Settings, tokens: dict[str, str], seconds: float) -> bool:
    stack, admin, hosts, rate = fleet.stack, fleet.admin, fleet.hosts, len(fleet.hosts) / INTERVAL_SECONDS
    pids = {name: child.pid for name, child in fleet.children.items()}
    lag = {group: [] for group in ("scanner-heartbeats", "triage", *(["metrics"] if "metrics" in pids else []))}
    gc.freeze()  # or a collection here would count as latency
    cpu_before = {name: family_costs(pid)[0] for name, pid in pids.items()}
    appended_before, start = sum(admin.end_offsets(admin.topics.heartbeats)), time.monotonic()

    # Latency runs from when a fault was due to be sent, so a stalled sender cannot hide it.
    chance = random.Random(0)
    victims = chance.sample(hosts, min(int(seconds * FAULTS_PER_SECOND), len(hosts) // 5))
    times = sorted(start + chance.uniform(0, seconds) for _ in victims)
    due = {victim.host: at for victim, at in zip(victims, times, strict=True)}
    threading.Thread(target=send_faults, args=(gateway, tokens, due), daemon=True).start()
    threading.Thread(target=sample_lag, args=(admin, start + seconds, lag), daemon=True).start()
    latencies_ms, strays = [], set()

    def watch() -> None:
        for event in stack.events(0.05):
            if event.to_state == "cordoned" and event.subject in due:
                latencies_ms.append((time.monotonic() - due[event.subject]) * 1000)
            elif event.type == "transition" and event.subject not in due:
                strays.add(event.subject)

    memory = []  # at the end of each third
    for third in (1, 2, 3):
        while time.monotonic() < start + seconds * third / 3:
            watch()
        memory.append({name: family_costs(pid)[1] for name, pid in pids.items()})
    elapsed = time.monotonic() - start
    ticks = admin.partition_count(admin.topics.heartbeats) * elapsed / clients.TICK_SECONDS
    reports = sum(admin.end_offsets(admin.topics.heartbeats)) - appended_before - ticks
    cpu = {name: family_costs(pid)[0] - cpu_before[name] for name, pid in pids.items()}
    while len(latencies_ms) < len(due) and time.monotonic() < start + seconds + 10:
        watch()
    sent, silent = totals(fleet), called_silent(fleet)

    print(f"\n{len(hosts):,} hosts for {elapsed:.0f} s on {psutil.cpu_count()} cores")
    print(f"Heartbeats  {reports / elapsed:,.0f}/s; {sent['refused']} refused; {sent['connections']:,} connections")
    print(f"Silence     {len(silent)} hosts were called silent")
    print(f"Faults      {len(due)} sent, {len(latencies_ms)} cordoned, {len(strays)} other hosts touched")
    cuts, worst = statistics.quantiles(latencies_ms, n=100), max(latencies_ms)
    print(f"Latency     to a committed cordon: p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms, max {worst:.0f} ms")
    grows = False
    for name, samples in lag.items():
        third = len(samples) // 3
        first, last = statistics.mean(samples[:third]), statistics.mean(samples[-third:])
        grows |= last > 1.5 * first + 10
        print(f"Lag         {name}, in records: first third {first:,.0f}, last third {last:,.0f}, max {max(samples):,}")
    print(f"\n{'Role':<12}{'CPU, % of a core':>18}   MB after each third")
    for name in pids:
        print(f"{name:<12}{100 * cpu[name] / elapsed:>18.1f}   {', '.join(f'{each[name]:.0f}' for each in memory)}")
    most_mb = max(sum(size for name, size in each.items() if name not in NOT_ROLES) for each in memory)
    cores = sum(used for name, used in cpu.items() if name != "load") / elapsed
    print(f"The roles take {most_mb:.0f} MB at most. All but the load take {cores:.2f} cores.")
    is_right = len(latencies_ms) == len(due) and not (strays or silent or sent["refused"])
    return reports / elapsed >= 0.99 * rate and not grows and is_right


def stored_gpus(url: str) -> int:
    """Of one host in a hundred, since a query of them all would pass the database's limits."""
    query = "count(last_over_time(fleethealth_gpu_power_w%7Bhost=~%22.*00%22%7D%5B2m%5D))"
    answer = HttpClient(Settings(url=url), 120).request(f"/api/v1/query?query={query}")
    return sum(int(each["value"][1]) for each in orjson.loads(answer.text)["data"]["result"])


def run(options: argparse.Namespace, folder: Path) -> bool:
    settings, tokens = with_tokens(SIMULATED, folder, options.hosts)
    roles, others, address = (*ROLES, "api"), {}, f"127.0.0.1:{free_port()}"
    if options.database:
        argv = [*options.database.split(), f"-httpListenAddr={address}", f"-storageDataPath={folder / 'series'}"]
        others["database"] = Child("database", argv, folder / "database.log")
        others["database"].start()
        monitoring = {"remote_write_url": f"http://{address}/api/v1/write"} | orjson.loads(options.monitoring)
        settings, roles = replace(settings, monitoring=replace(settings.monitoring, **monitoring)), (*roles, "metrics")
    with running(options.hosts, roles, settings) as fleet:
        fleet.children |= others
        gateway = replace(fleet.settings, http=replace(fleet.settings.http, port=free_port()))
        gateway = with_tls(gateway, folder) if options.tls else gateway
        start_agents(fleet, gateway, tokens, options.connections)
        fleet.watch_for(options.settle_seconds)
        held = measure(fleet, gateway, tokens, options.seconds)
        if options.database:
            stored, expected = stored_gpus(f"http://{address}"), 8 * sum(host.endswith("00") for host in tokens)
            print(f"The database has recent values of {stored:,} of the {expected:,} GPUs that were looked for")
            held &= stored == expected
    return held


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--connections", type=int, default=19_000, help="each is an open file of one process")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--database", metavar="PROGRAM", help="VictoriaMetrics, with any flags, for the metrics role")
    parser.add_argument("--monitoring", default="{}", metavar="JSON", help="more settings for the metrics role")
    # Hosts share connections here, so each gateway worker goes on meeting new ones for some rounds after they join.
    parser.add_argument("--settle-seconds", type=float, default=60, help="between the joining and the measured time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        held = run(options, Path(folder))
    print("\nHeld." if held else "\nNOT held.")
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
