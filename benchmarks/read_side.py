"""The API's latency and memory, and the metrics role's cost, with 100,000 hosts reporting 10,000 times a second.

    uv run python benchmarks/read_side.py

The metrics role writes to a local sink that discards its requests: this measures the role, and not a database.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import orjson
import psutil
from msgspec.structs import replace
from sustained import WARM_UP_SECONDS, cpu_seconds, write_inventory

from fleethealth.infra.broker import free_port
from fleethealth.infra.http_client import HttpClient
from fleethealth.infra.processes import Child, stop_all
from fleethealth.producers.simulated_fleet import made_up_hosts
from fleethealth.schemas.settings import Http, Monitoring, Settings
from fleethealth.stack import ROLES, Stack, role_process

QUERIES = {
    "a page of free hosts": "/v1/hosts?state=healthy&gpu_type=H100&free=true",
    "the same, matching no host": "/v1/hosts?state=healthy&gpu_type=B200&free=true",
    "the dashboard's board": "/v1/overview",
    "the dashboard's map": "/v1/map?cluster=cluster-3",
}


class Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Quiet."""


def measure_api(client: HttpClient, api: psutil.Process) -> None:
    for name, path in QUERIES.items():
        times_ms, cursor = [], None
        for _ in range(300 if "hosts" in path else 100):
            start = time.monotonic()
            answer = client.request(path + (f"&cursor={cursor}" if cursor else ""))
            times_ms.append((time.monotonic() - start) * 1000)
            assert answer.status == 200, answer
            cursor = orjson.loads(answer.text).get("next")
            time.sleep(0.02)
        cuts = statistics.quantiles(times_ms, n=100)
        print(f"api      {name}: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms")
    assert len(orjson.loads(client.request(QUERIES["a page of free hosts"]).text)["hosts"]) == 100
    print(f"api      {api.memory_info().rss / 1e6:.0f} MB")


def measure_metrics(stack: Stack, folder: Path, seconds: float = 15) -> None:
    sink, port = ThreadingHTTPServer(("127.0.0.1", 0), Sink), free_port()
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    monitoring = Monitoring(port=port, remote_write_url=f"http://127.0.0.1:{sink.server_port}/")
    role = role_process("metrics", replace(stack.settings, monitoring=monitoring), folder)
    role.start()
    client, process = HttpClient(Settings(url=f"http://127.0.0.1:{port}"), 10), psutil.Process(role.pid)

    def points() -> float:
        lines = client.request("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'what="points"' in line)

    while not points():
        time.sleep(0.5)
    points_before, cpu_before = points(), cpu_seconds(process)
    time.sleep(seconds)
    moved = points() - points_before
    print(
        f"metrics  {moved / (cpu_seconds(process) - cpu_before):,.0f} points per CPU-second, {moved / seconds:,.0f}/s"
    )
    stop_all([role])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=100_000)
    hosts, port = made_up_hosts(parser.parse_args().hosts), free_port()
    settings = Settings(mode="simulate", http=Http(port=port), url=f"http://127.0.0.1:{port}")
    with (
        tempfile.TemporaryDirectory() as name,
        Stack(settings, Path(name), print, kafka_port=0, roles=(*ROLES, "api")) as stack,
    ):
        stack.start(hosts, threading.Event())
        write_inventory(hosts, inventory := Path(name) / "hosts.csv")
        fleet = ["--inventory", str(inventory), "--faults-per-hour", "3600", "--bootstrap", stack.settings.bootstrap]
        load = Child("load", [sys.executable, "-m", "fleethealth", "simulate", *fleet], Path(name) / "load.log")
        load.start()
        time.sleep(WARM_UP_SECONDS)
        measure_api(HttpClient(settings, 10), psutil.Process(stack.children[-1].pid))
        measure_metrics(stack, Path(name))
        stop_all([load])


if __name__ == "__main__":
    main()
