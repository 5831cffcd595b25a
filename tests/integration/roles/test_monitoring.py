"""Metrics, readiness and alert rules, against a real Prometheus."""

import itertools
import json
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import pytest
from confluent_kafka import Producer

from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.broker import free_port
from fleethealth.infra.processes import Child
from fleethealth.schemas import codec
from fleethealth.schemas.reports import Heartbeat
from fleethealth.schemas.settings import ms
from support import build
from support.live import wait_for
from support.programs import need_program
from support.remote_write import packed_gpus
from support.webhook import Server

MONITORING = Path(__file__).parents[3] / "infra" / "monitoring"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(port, path):
    try:
        with OPENER.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""
    except OSError:
        return 0, ""


def start_prometheus(live, port):
    need_program("prometheus")
    job = {
        "job_name": "fleethealth",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{live.settings.http.port}"]}],
    }
    (live.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    argv = [
        "prometheus",
        "--config.file=prometheus.yml",
        f"--web.listen-address=127.0.0.1:{port}",
        "--storage.tsdb.path=tsdb",
    ]
    child = Child(
        "prometheus", [*argv, "--web.enable-remote-write-receiver"], live.folder / "prometheus.log", folder=live.folder
    )
    live.children["prometheus"] = child
    child.start()

    def query(expression):
        status, text = fetch(port, f"/api/v1/query?{urlencode({'query': expression})}")
        return json.loads(text)["data"]["result"] if status == 200 else []

    return query


def test_the_alert_rules():
    need_program("promtool")
    done = subprocess.run(
        ["promtool", "test", "rules", "alerts-test.yml"], cwd=MONITORING, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_heartbeats_reach_prometheus_after_an_outage_that_delays_no_verdict(live):
    port, odd = free_port(), 'süd"{}' + "x" * 200
    monitoring = {"remote_write_url": f"http://127.0.0.1:{port}/api/v1/write"}
    live.configure(build.hosts(4), monitoring=monitoring, clusters={"default": {"budget": {"max_cordoned": 3}}})
    live.start("scanner", "triage", "controller", "metrics")
    live.start_api()
    live.reporter.heartbeat(host="h1", gpu=[{"temperature_c": 61.5, "pcie_replays": 2**40}, {"temperature_c": 62}])
    live.reporter.heartbeat(host="h2", gpu=[{"power_w": 500}, {}])
    live.reporter.heartbeat(host=odd, gpu=[{"power_w": 70}])
    wait_for(lambda: "does not answer" in live.log("metrics"), "the outage")
    live.reporter.signal("off_bus", host="h3")
    wait_for(lambda: live.outcome().drained_at, "a verdict meanwhile")

    query = start_prometheus(live, port)

    def points():
        found = query('{__name__=~"fleethealth_gpu_.*"}')
        return {
            (p["metric"]["__name__"].removeprefix("fleethealth_gpu_"), p["metric"]["host"], p["metric"]["gpu"]): float(
                p["value"][1]
            )
            for p in found
        }

    wait_for(lambda: len(points()) >= 5, "the points")
    assert points() == {
        ("temperature_c", "h1", "0"): 61.5,
        ("pcie_replays_total", "h1", "0"): 2**40,
        ("temperature_c", "h1", "1"): 62,
        ("power_w", "h2", "0"): 500,
        ("power_w", odd, "0"): 70,
    }
    for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            wait_for(lambda: query(target["expr"]), f"data for the panel {panel['title']!r}")  # noqa: B023
    roles = {point["metric"]["role"] for point in query("fleethealth_role_lag_seconds")}
    assert roles == {"scanner", "triage", "controller", "metrics", "api"}


class Relay(Server):
    """Passes requests on to Prometheus. Until it is opened it passes only two, and keeps back the second's answer."""

    def __init__(self, port):
        super().__init__()
        self.port, self.statuses, self.is_open, self._numbers = port, [], False, itertools.count(1)

    def answer(self, request):
        if (number := next(self._numbers)) > 2 and not self.is_open:
            return "hang", {}, b""
        try:
            status = OPENER.open(f"http://127.0.0.1:{self.port}/api/v1/write", request.body, timeout=10).status
        except urllib.error.HTTPError as error:
            status = error.code
        self.statuses.append(status)
        return "hang" if number == 2 else status, {}, b""


def report(live, sender, hosts, step, **values):
    """A heartbeat from each host, with the step as its power."""
    gauges, counters = packed_gpus([{"power_w": step, **values}])
    for host in hosts:
        sender.send(live.topics.heartbeats, host, Heartbeat(host=host, gauges=gauges, counters=counters))
    assert sender.flush(seconds=30)
    sent_at = time.time()
    wait_for(lambda: time.time() > sent_at + 0.002, "another millisecond", pause_seconds=0.001)


def stored(query, name):
    found = query(f"fleethealth_gpu_{name}[10m]")
    return {each["metric"]["host"]: {at: int(value) for at, value in each["values"]} for each in found}


def test_prometheus_misses_no_change_when_the_role_is_killed_amid_a_batch(live):
    port, hosts, replays = free_port(), [f"h{n}" for n in range(150)], [0, 0, 0, 0, 0, 0, 3, 3, 3, 4]

    with Relay(port) as relay:
        monitoring = {"remote_write_url": relay.url, "gather_seconds": 0.5, "unchanged_seconds": 200}
        live.configure(monitoring=monitoring, kafka={"host_partitions": 1})
        query, sender = start_prometheus(live, port), clients.Sender(live.settings)
        for step in range(5):
            report(live, sender, hosts, step, pcie_replays=replays[step])
        wait_for(lambda: fetch(port, "/-/ready")[0] == 200, "Prometheus")
        live.start("metrics")
        wait_for(lambda: len(relay.statuses) == 2, "a part of the batch to be written")
        live.children["metrics"].kill()
        assert 0 < len(stored(query, "power_w")) < len(hosts)
        for step in range(5, 10):
            report(live, sender, hosts, step, pcie_replays=replays[step])
        relay.is_open = True
        live.start("metrics")
        live.wait_until_read("metrics", live.topics.heartbeats)

    assert 400 in relay.statuses  # what it had already
    power, counts = stored(query, "power_w"), stored(query, "pcie_replays_total")
    assert {host: list(steps.values()) for host, steps in power.items()} == {host: [*range(10)] for host in hosts}
    for host in hosts:
        by_step = {power[host][at]: count for at, count in counts[host].items()}
        assert by_step.items() <= dict(enumerate(replays)).items()
        assert {0, 5, 6, 8, 9} <= by_step.keys()
        assert len(by_step) <= 6
    # The last two points of the counter are as far apart as its last two heartbeats.
    assert len(query("irate(fleethealth_gpu_pcie_replays_total[10m]) == irate(fleethealth_gpu_power_w[10m])")) == 150


def test_prometheus_takes_all_of_a_backlog_that_is_longer_than_its_hour_on_every_partition(live):
    port, hosts, steps = free_port(), [f"h{n}" for n in range(16)], 300
    monitoring = {"remote_write_url": f"http://127.0.0.1:{port}/api/v1/write", "gather_seconds": 1, "gather_mb": 1}
    live.configure(monitoring=monitoring, kafka={"host_partitions": 4})
    query, producer = start_prometheus(live, port), Producer(clients.client_config(live.settings))
    live.admin.set_timestamps(live.topics.heartbeats, "CreateTime")
    gauges, counters = packed_gpus([{"power_w": 500}] + [{}] * 15)  # so that the backlog is several times gather_mb
    for step, host in itertools.product(range(-steps, 0), hosts):
        value = codec.encode(Heartbeat(host=host, gauges=gauges, counters=counters))
        producer.produce(live.topics.heartbeats, value, host, timestamp=ms(time.time() + step * 20))
    assert producer.flush(30) == 0
    live.start("metrics")
    live.wait_until_read("metrics", live.topics.heartbeats)
    assert [int(each["value"][1]) for each in query("count_over_time(fleethealth_gpu_power_w[2h])")] == [steps] * 16


@pytest.mark.soak
@pytest.mark.parametrize("gather_seconds", [0, 2])
def test_prometheus_misses_no_point_while_workers_come_and_go(live, gather_seconds):
    port, hosts, steps = free_port(), [f"h{n}" for n in range(400)], itertools.count()
    url = f"http://127.0.0.1:{port}/api/v1/write"
    live.configure(monitoring={"remote_write_url": url, "gather_seconds": gather_seconds})
    query, sender = start_prometheus(live, port), clients.Sender(live.settings)

    def report_for(seconds):
        end = time.monotonic() + seconds
        wait_for(lambda: report(live, sender, hosts, next(steps)) or time.monotonic() > end, "the time to pass")

    live.start("metrics-0")
    for number, end in enumerate([signal.SIGTERM, signal.SIGKILL] * 2):
        live.start(f"metrics-{number + 1}")
        report_for(8)
        assert live.children[f"metrics-{number}"].running
        live.children[f"metrics-{number}"].send(end)
        report_for(5)
    live.wait_until_read("metrics", live.topics.heartbeats)
    expected = [*range(next(steps))]
    assert {host for host, power in stored(query, "power_w").items() if [*power.values()] == expected} == set(hosts)


@pytest.mark.soak
def test_gathered_points_outlast_a_time_when_kafka_takes_no_offsets(live_alone, own_broker):
    live, port, hosts = live_alone, free_port(), ["h0", "h1", "h2"]
    live.configure(monitoring={"remote_write_url": f"http://127.0.0.1:{port}/api/v1/write", "gather_seconds": 6})
    query, sender = start_prometheus(live, port), clients.Sender(live.settings)
    live.start("metrics")
    report(live, sender, hosts, 0)
    live.wait_until_read("metrics", live.topics.heartbeats)
    report(live, sender, hosts, 1)
    time.sleep(2)  # the role reads them, and is not yet due to write
    own_broker.process.send(signal.SIGSTOP)
    time.sleep(25)  # for longer than its session
    own_broker.process.send(signal.SIGCONT)
    wait_for(lambda: "did not take the offsets" in live.log("metrics"), "a commit to fail")
    report(live, sender, hosts, 2)
    live.wait_until_read("metrics", live.topics.heartbeats)
    assert [[*power.values()] for power in stored(query, "power_w").values()] == [[0, 1, 2]] * len(hosts)


def test_readiness_fails_while_a_role_is_stuck(live_alone, own_broker):
    live, ports = live_alone, {role: free_port() for role in ("scanner", "triage", "controller", "api")}
    live.configure(monitoring={"stuck_seconds": 4}, kafka={"session_seconds": 30})
    for role, port in ports.items():
        live.settings = build.settings(live.settings, monitoring={"port": port})
        live.start(role)

    def all_answer(status):
        return all(fetch(port, "/readyz")[0] == status for port in ports.values())

    wait_for(lambda: all_answer(200), "every role to be ready")
    assert 'fleethealth_role_lag_seconds{name="' in fetch(ports["triage"], "/metrics")[1]
    own_broker.process.send(signal.SIGSTOP)
    wait_for(lambda: all_answer(503), "every role to say that it is stuck")
    assert (fetch(ports["scanner"], "/healthz")[0], live.call("/readyz")[0]) == (200, 503)
    own_broker.process.send(signal.SIGCONT)
    wait_for(lambda: all_answer(200), "every role to recover")
