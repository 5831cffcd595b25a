"""Real agents and gateways, as processes, in front of real Kafka."""

import http.client
import json
import os
import signal
import ssl
import sys
from collections import Counter

import msgspec
import psutil
import pytest
import trustme

from fleethealth.infra.http.client import HttpClient
from fleethealth.infra.kafka.broker import free_port
from fleethealth.infra.processes import Child
from fleethealth.schemas.faults import FAULTS_RECORDS, Faults
from fleethealth.schemas.reports import Heartbeat, Signal, Tick
from fleethealth.stack import listens_on
from support import build
from support.files import rewrite
from support.host import XID_79, FakeHost, nvml_environment
from support.live import wait_for

HOSTS = [msgspec.structs.replace(host, aliases=(f"{host.host}.example.org",)) for host in build.hosts(16)]


def start_gateway(live, hosts=HOSTS, http=None, **gateway):
    if hosts:
        live.configure(hosts, mode="observe", http=http or {}, gateway={"requests_per_second": 1000} | gateway)
    live.start("gateway")
    child = live.children["gateway"]
    wait_for(lambda: f"[{child.pid}] INFO listening" in child.tail(), "the gateway")


def post(live, path, body, method="POST", context=None, **headers):
    port = live.settings.http.port
    connection = (
        http.client.HTTPSConnection("127.0.0.1", port, context=context)
        if context
        else http.client.HTTPConnection("127.0.0.1", port)
    )
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    connection.request(method, f"/v1/hosts/{path}", data, headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read() or "{}").get("error", ""), response.headers


def start_agent(live, host, environ=None, client=None, **agent):
    file = live.folder / "agent.json"
    settings = {"url": live.settings.url, "agent": host.settings | agent} | (client or {})
    file.write_text(json.dumps(settings))
    argv = [sys.executable, "-m", "fleethealth", "agent", "--config", str(file)]
    live.children["agent"] = child = Child("agent", argv, live.folder / "agent.log", os.environ | (environ or {}))
    child.start()
    return child


def reports(live, topic, record_type):
    return [record for record in live.records(topic, record_type, Tick) if isinstance(record, record_type)]


def test_an_xid_cordons_its_host_and_no_signal_is_lost_or_doubled_by_outages_and_kills(live, tmp_path):
    host = FakeHost(tmp_path)
    start_gateway(live)
    live.start()
    agent = start_agent(live, host)
    wait_for(lambda: reports(live, live.topics.heartbeats, Heartbeat), "a heartbeat")
    assert [c for c in psutil.Process(agent.pid).net_connections() if c.status == psutil.CONN_LISTEN] == []
    host.say(XID_79)
    wait_for(lambda: live.outcome().states == {"h1": "cordoned"}, "the cordon")

    def say_and_wait(pids):
        for pid in pids:
            host.process(pid, "python", SLURM_JOB_ID=pid)
            host.say(f"NVRM: Xid (PCI:0000:2c:00): 31, pid={pid}, name=python, Ch 8")
        wait_for(lambda: f"pid={pids[-1]}," in agent.tail(), "the agent to read them")

    live.children["gateway"].kill()
    say_and_wait([101, 102, 103])
    wait_for(lambda: "did not take" in agent.tail(), "a failed delivery")
    agent.kill()
    host.process(104, "python", SLURM_JOB_ID=104)
    host.say("NVRM: Xid (PCI:0000:2c:00): 31, pid=104, name=python, Ch 8")
    agent = start_agent(live, host)
    say_and_wait([105])
    start_gateway(live, hosts=None)
    wait_for(lambda: len(reports(live, live.topics.signals, Signal)) >= 6, "every signal")

    agent.send(signal.SIGTERM)
    wait_for(lambda: agent.exit_status == 0, "a clean stop")
    live.wait_until_through()
    batches = [record for record in live.records(live.topics.faults, *FAULTS_RECORDS) if isinstance(record, Faults)]
    counted = Counter((fault.id, *fault.jobs) for batch in batches for fault in batch.faults)
    assert counted == Counter([("boot-1-0",), *((f"boot-1-{n}", str(100 + n)) for n in range(1, 6))])
    assert live.outcome().verdicts.count("hardware h1") == 1
    assert reports(live, live.topics.heartbeats, Heartbeat)[-1].goodbye


def test_a_hung_driver_stops_no_heartbeat_and_is_itself_a_signal(live, tmp_path):
    start_gateway(live)
    start_agent(live, FakeHost(tmp_path), nvml_environment(tmp_path), gpu_source="nvml", hung_seconds=1)

    def heartbeats():
        return reports(live, live.topics.heartbeats, Heartbeat)

    wait_for(lambda: heartbeats() and heartbeats()[-1].gpus_seen == 2, "both GPUs")
    whole = heartbeats()[-1]
    assert (whole.hottest_celsius, whole.cooling, whole.nvlink, whole.profile.driver) == (62, "ok", "ok", "580.65")

    rewrite(tmp_path / "gpu-mode", "hung")
    (found,) = wait_for(lambda: reports(live, live.topics.signals, Signal), "the signal")
    assert (found.kind, "does not return" in found.detail) == ("degraded", True)
    count = len(heartbeats())
    wait_for(lambda: len(heartbeats()) > count + 5, "more heartbeats")
    assert (heartbeats()[-1].cooling, heartbeats()[-1].gauges) == ("unobserved", b"")

    rewrite(tmp_path / "gpu-mode", "ecc")
    wait_for(lambda: heartbeats()[-1].ecc_errors == 2, "the driver to answer again")


def test_an_order_names_the_cluster_and_pool_of_the_inventory_whatever_the_host_says(live):
    hosts = [msgspec.structs.replace(host, pool="inference") for host in build.hosts(4, cluster="east")]
    live.configure(hosts, mode="repair", budget=build.NO_LIMITS, gateway={"requests_per_second": 1000})
    live.start("gateway", "scanner", "triage", "controller")
    wait_for(lambda: listens_on(live.children["gateway"], live.settings.http.port), "the gateway")
    client = HttpClient(live.settings, 30)

    def reply():
        return client.request("/v1/hosts/h1/heartbeat", {"cluster": "west", "boot_id": "b", "orders": ["reboot"]}).text

    assert reply() == ""
    live.reporter.signal("off_bus", host="h1")
    order = json.loads(wait_for(reply, "an order"))["order"]
    assert (order["cluster"], order["pool"]) == ("east", "inference")


def test_bad_requests_are_refused_by_name_and_append_nothing(live):
    start_gateway(live)
    good = {"kind": "thermal"}
    for path, body, status, why in [
        ("h1/heartbeat", {"gpu": [{"temperature_c": "hot"}]}, 422, "gpu[0].temperature_c"),
        ("h1/heartbeat", {"nvlink_ok": "yes"}, 422, "nvlink_ok"),
        ("h1/heartbeat", {"gpu": [{"power_w": 1e300}]}, 422, "gpu[0].power_w"),
        ("h1/heartbeat", {"host": "h2"}, 422, "not the host in the path"),
        ("h1/heartbeat", [], 422, "JSON object"),
        ("h1/signals", [good, {"kind": "fire"}], 422, "[1].kind"),
        ("h1/signals", {"kind": "dead"}, 422, "only a scanner"),
        ("h1/signals", good | {"ts": 1.8e12}, 422, "milliseconds"),
        ("h1/signals", b"{", 400, "not JSON"),
        ("h1/signals", b"[" * 100_000, 400, "not JSON"),
        ("h1/signals", [good] * 101, 413, "limit of 100"),
        ("h1/heartbeat", b" " * 70_000, 413, "65536 bytes"),
        ("h1/heartbeat", iter([b" " * 70_000]), 413, "65536 bytes"),
        ("h%0A1x/signals", good, 422, "control characters"),
        ("h01/signals", good, 409, "'h1' is"),
        ("h1.other.org/signals", good, 409, "'h1' is"),
        ("h1/other", good, 404, "the routes are"),
    ]:
        answer = post(live, path, body)
        assert (answer[0], why in answer[1]) == (status, True), (path, answer)
    assert post(live, "h1/signals", None, "GET")[0] == 405
    assert post(live, "h1/signals", good, Origin="http://example.org")[0] == 403
    assert live.admin.end_offsets(live.topics.signals) == live.admin.end_offsets(live.topics.heartbeats) == [0] * 4

    assert [post(live, f"{name}/signals", good)[0] for name in ("H1.example.org", "stranger")] == [202, 202]
    assert sum(live.admin.end_offsets(live.topics.signals)) == 2, "202 means that Kafka has it"
    assert {each.host for each in reports(live, live.topics.signals, Signal)} == {"h1", "stranger"}


def test_a_host_that_sends_too_often_is_told_to_wait_and_hinders_no_other(live):
    start_gateway(live, requests_per_second=0.01, burst=3)
    answers = [post(live, "h1/signals", {"kind": "notice"}) for _ in range(4)]
    assert [status for status, *_ in answers] == [202, 202, 202, 429]
    assert int(answers[-1][2]["Retry-After"]) > 50
    assert post(live, "h1/heartbeat", {})[0] == post(live, "h2/signals", {"kind": "notice"})[0] == 202


@pytest.mark.parametrize("how", ["stopped", "frozen"])
def test_without_kafka_the_answer_is_503(live_alone, own_broker, how):
    start_gateway(live_alone, kafka_seconds=1)
    wait_for(lambda: post(live_alone, "h1/heartbeat", {})[0] == 202, "a first heartbeat")
    own_broker.stop() if how == "stopped" else own_broker.process.send(signal.SIGSTOP)
    status, _, headers = post(live_alone, "h1/heartbeat", {})
    assert (status, headers["Retry-After"]) == (503, "2")

    own_broker.start() if how == "stopped" else own_broker.process.send(signal.SIGCONT)
    wait_for(lambda: post(live_alone, "h1/heartbeat", {})[0] == 202, "the gateway to recover")


def test_tokens_over_tls_are_bound_to_a_host_and_can_be_revoked_and_rotated(live, tmp_path):
    authority, keys, context = trustme.CA(), tmp_path / "keys.json", ssl.create_default_context()
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")

    def token(*arguments):
        done = build.fleethealth("token", *arguments, "--key-file", keys)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def status(bearer, host="h1"):
        return post(live, f"{host}/heartbeat", {}, context=context, Authorization=f"Bearer {bearer}")[0]

    first, other = token("issue", "h1"), token("issue", "h2")
    assert keys.stat().st_mode & 0o077 == 0
    start_gateway(live, http={"key_file": str(keys), "tls_certificate": str(pem), "tls_key": str(pem)})
    spliced = ".".join([*other.split(".")[:3], first.split(".")[3]])
    assert [status(first), status(first, "h1.example.org"), status(first, "h2"), status(spliced, "h2"), status("")] == [
        202,
        202,
        403,
        401,
        401,
    ]

    token("revoke", "h1")
    wait_for(lambda: status(first) == 401, "the revocation")
    (old_key,) = json.loads(keys.read_text())["secrets"]
    token("rotate")
    second = token("issue", "h1")
    wait_for(lambda: status(second) == 202, "the new key")
    assert status(other, "h2") == 202
    token("drop-key", old_key)
    wait_for(lambda: status(other, "h2") == 401, "the old key to go")

    host, url = FakeHost(tmp_path), f"https://127.0.0.1:{live.settings.http.port}"
    (tmp_path / "token").write_text(first)
    host.say(XID_79)
    agent = start_agent(
        live, host, client={"url": url, "token_file": str(tmp_path / "token"), "ca_file": str(tmp_path / "ca.pem")}
    )
    wait_for(lambda: "401" in agent.tail(), "the agent to be refused")
    assert "set token_file to a token that was issued with the gateway's key file" in agent.tail()
    rewrite(tmp_path / "token", token("issue", "h2"))
    hint = "this token is for the agent 'h2', not the agent of 'h1'; issue a token for that name, or set agent.host"
    wait_for(lambda: hint in agent.tail(), "the agent to say whose token it has")
    rewrite(tmp_path / "token", token("issue", "--role", "operator", "h1"))
    wait_for(lambda: "issue a token for that host, with no --role" in agent.tail(), "the advice for a person's token")
    rewrite(tmp_path / "token", second + "\r\n")
    wait_for(lambda: reports(live, live.topics.signals, Signal), "the signal that it kept")


def test_the_gateway_refuses_to_listen_beyond_loopback_without_tokens():
    done = build.fleethealth("gateway", "--listen", "0.0.0.0", "--bootstrap", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "only with tokens" in done.stderr) == (2, True)


def test_a_command_that_is_sent_to_a_gateway_is_told_to_ask_the_api(live):
    start_gateway(live)
    done = build.fleethealth("doctor", "--url", f"http://127.0.0.1:{live.settings.http.port}")
    assert "is a gateway, which only takes reports; give the API's address with --url" in done.stderr
