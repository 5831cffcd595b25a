"""The client that agents and the command line use, against a server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fleethealth.infra.http.client import Answer, HttpClient
from fleethealth.infra.kafka.broker import free_port
from fleethealth.producers.agent.vendors.dcgm import scrape
from fleethealth.producers.agent.vendors.gpus import NoDriver
from fleethealth.schemas.settings import Settings
from support.build import fleethealth
from support.webhook import Webhook


def test_one_connection_is_kept_until_it_is_closed():
    ports = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            ports.append(self.client_address[1])
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        client = HttpClient(Settings(url=f"http://127.0.0.1:{server.server_port}"), 30)
        for _ in range(2):
            assert client.request("/") == client.request("/") == Answer(204)
            client.close()
        server.shutdown()
    assert ports[0] == ports[1] != ports[2] == ports[3]


def test_a_request_goes_as_written_with_the_newest_token_and_through_no_proxy(tmp_path, monkeypatch):
    (token := tmp_path / "token").write_text("old")
    with Webhook(status=307) as server, Webhook() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        server.headers = {"Location": other.url, "Retry-After": "999"}
        client = HttpClient(Settings(url=f"{server.url}/base/", token_file=str(token)), 30)
        token.write_text("new\n")
        assert client.request("/jobs/../a%2Fb?c=d", {"e": 1}) == Answer(307, "ok", 60)
    (request,) = server.requests
    assert (request.path, request.body) == ("/base/jobs/../a%2Fb?c=d", {"e": 1})
    assert (request.headers["Authorization"], other.requests) == ("Bearer new", [])


def test_no_answer_is_status_0_with_the_reason():
    answer = HttpClient(Settings(url=f"http://127.0.0.1:{free_port()}"), 30).request("/")
    assert (answer.status, "refused" in answer.text) == (0, True)
    with Webhook(status="hang") as server:
        assert HttpClient(Settings(url=server.url), 0.2).request("/") == Answer(0, "timed out")


@pytest.mark.parametrize(("status", "message"), [(500, "HTTP Error 500"), ("drop", "disconnected")])
def test_a_failing_dcgm_exporter_is_no_reading(status, message):
    with Webhook(status=status) as server, pytest.raises(NoDriver, match=message):
        scrape(server.url)


def test_assign_asks_three_times_with_one_key():
    with Webhook(status=503) as server:
        server.reply = b'{"error": "no controller answered"}'
        done = fleethealth("assign", "job", "h1", "--url", server.url)
    assert (done.returncode, done.stderr) == (1, "fleethealth: no controller answered\n")
    assert server.bodies == [server.bodies[0]] * 3


def test_a_password_in_an_address_is_not_shown():
    url = f"http://me:hunter2@127.0.0.1:{free_port()}"
    with pytest.raises(NoDriver, match=r"at http://127\.0\.0\.1:"):
        scrape(url)
    said = fleethealth("hosts", "--url", url).stderr
    assert ("does not answer at http://127.0.0.1:" in said, "hunter2" in said) == (True, False)


@pytest.mark.parametrize(("options", "is_said"), [((), True), (("--state", "cordoned"), False), (("--json",), False)])
def test_hosts_says_when_it_knows_none_of_the_names(options, is_said):
    with Webhook() as server:
        server.reply = b'{"hosts": [], "next": null}'
        done = fleethealth("hosts", "gpu-001", "--url", server.url, *options)
    assert (done.returncode, "No host of that name" in done.stderr) == (0, is_said)
