"""A gateway of several processes, in front of real Kafka."""

import http.client
import json
import signal
import socket
from collections import Counter

import psutil

from fleethealth.infra.http.tokens import Holder, changing_keys
from fleethealth.infra.kafka.broker import free_port
from fleethealth.producers.agent.uplink import Connection
from fleethealth.schemas.reports import Heartbeat, Tick
from support import build
from support.live import wait_for


def start(live):
    live.start("gateway")
    child = live.children["gateway"]
    wait_for(lambda: f"[{child.pid}] INFO listening" in child.tail(), "the gateway")
    family = [psutil.Process(child.pid), *psutil.Process(child.pid).children()]
    return [each for each in family if any(one.status == "LISTEN" for one in each.net_connections())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def answered(live, status):
    connection = http.client.HTTPConnection("127.0.0.1", live.settings.monitoring.port)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if f'"answered {status}"' in line)


def test_workers_share_a_port_a_host_s_allowance_their_counts_and_a_revocation(live, tmp_path):
    with changing_keys(tmp_path / "keys", create=True) as keys:
        tokens = {host: keys.issue(Holder("agent", host)) for host in ("h0", "h1")}
    (tmp_path / "token").write_text(tokens["h1"])
    live.configure(
        build.hosts(2),
        gateway={"workers": 2, "requests_per_second": 0.01, "burst": 20},
        http={"key_file": str(tmp_path / "keys")},
        monitoring={"port": free_port()},
        token_file=str(tmp_path / "token"),
    )
    workers, port = start(live), live.settings.http.port
    connections = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(40)]

    def statuses():
        for each in connections:
            each.request("POST", "/v1/hosts/h0/heartbeat", b"{}", {"Authorization": f"Bearer {tokens['h0']}"})
            (response := each.getresponse()).read()
            yield response.status

    assert list(statuses()) == [202] * 20 + [429] * 20
    held = [sum(one.laddr.port == port and one.status == "ESTABLISHED" for one in w.net_connections()) for w in workers]
    assert (len(held), sum(held), min(held) > 0) == (2, 40, True)
    wait_for(lambda: (answered(live, 202), answered(live, 429)) == (20, 20), "both workers' counts")

    agent = Connection(live.settings, "h1")
    answers = [agent.post_heartbeat({"gpu": [{"temperature_c": 50}], "ts": 1.7e9}) for _ in range(3)]
    # Only the answer to JSON has the offer.
    assert [(each.status, bool(each.accepted_types)) for each in answers] == [(202, True), (202, False), (202, False)]
    assert (
        Counter(getattr(each, "host", "") for each in live.records(live.topics.heartbeats, Heartbeat, Tick))["h1"] == 3
    )
    assert len({each.value() for each in live.messages(live.topics.heartbeats) if each.key() == b"h1"}) == 1

    # The very requests that were taken before.
    with changing_keys(tmp_path / "keys") as keys:
        keys.revoke("h0")
    wait_for(lambda: set(statuses()) == {401}, "the revocation")

    live.settings = build.settings(live.settings, monitoring={"port": 0})
    live.start("gateway-2")
    second = live.children.pop("gateway-2")
    wait_for(lambda: not second.running, "a second gateway on the port to give up")
    assert "cannot listen" in second.last_words()

    live.children["gateway"].send(signal.SIGTERM)
    wait_for(lambda: live.children["gateway"].exit_status == 0 and has_ended(workers[1]), "a clean stop")


def test_doctor_names_the_servers_that_cannot_read_their_key_file_until_they_can(live, tmp_path):
    with changing_keys(key_file := tmp_path / "keys", create=True) as keys:
        (tmp_path / "token").write_text(keys.issue(Holder("operator", "ana")))
    live.configure(gateway={"workers": 2}, http={"key_file": str(key_file)}, token_file=str(tmp_path / "token"))
    live.start_api()
    for_the_api, live.settings = live.settings, build.settings(live.settings, http={"port": free_port()})
    start(live)
    live.settings = for_the_api

    def with_old_keys():
        problems = json.loads(live.cli("doctor", "--json").stdout)["problems"]
        text = " ".join(each["problem"] for each in problems if each["serious"] and "key file" in each["problem"])
        return [role for role in ("api", "gateway") if f"{role} " in text]

    key_file.rename(tmp_path / "away")
    wait_for(lambda: with_old_keys() == ["api", "gateway"], "both to be named")
    (tmp_path / "away").rename(key_file)
    wait_for(lambda: not with_old_keys(), "both to have read the file")


def test_a_stop_signal_to_every_process_while_they_start_is_a_clean_stop(live):
    live.configure(gateway={"workers": 2}, pools={"p": {"repair": {"hold_seconds": 1}}})
    live.start("gateway")
    child = live.children["gateway"]
    first = psutil.Process(child.pid)

    def starting():
        return [each for each in first.children() if "--multiprocessing-fork" in each.cmdline()]

    (other,) = wait_for(starting, "the second worker", pause_seconds=0.005)
    for each in (other, first):
        each.terminate()
    wait_for(lambda: not child.running and has_ended(other), "both to end")
    assert child.exit_status == 0


def test_no_worker_outlives_another(live):
    live.configure(build.hosts(2), gateway={"workers": 2}, pools={"p": {"repair": {"hold_seconds": 1}}})
    first, other = start(live)
    first.kill()
    wait_for(lambda: has_ended(other), "the other worker to end")
    socket.create_server(("127.0.0.1", live.settings.http.port)).close()

    first, other = start(live)
    other.kill()
    wait_for(lambda: live.children["gateway"].exit_status, "the gateway to fail")
    assert f"worker {other.pid} has ended" in live.children["gateway"].last_words()
