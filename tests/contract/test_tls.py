"""Every client takes a certificate without key identifiers, which Python 3.13 refuses by default."""

import json
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fleethealth.consumers.controller.backends.kubernetes_client import client_for
from fleethealth.infra.http import web
from fleethealth.infra.http.client import HttpClient
from fleethealth.infra.kafka.security import faust_credentials
from fleethealth.producers.agent.uplink import Connection
from fleethealth.schemas.settings import Kafka, Scheduler, Settings
from support.build import fleethealth
from support.webhook import Webhook

PEM = serialization.Encoding.PEM


@pytest.fixture(autouse=True)
def defaults_of_python_3_13(monkeypatch):
    def strict(*arguments, usual=ssl.create_default_context, **options):
        context = usual(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


def certificate(name, key, signer, extension, days=1):
    now, named = datetime.now(UTC), lambda text: x509.Name.from_rfc4514_string(f"CN={text}")
    times = (now - timedelta(days=2), now + timedelta(days=days))
    builder = x509.CertificateBuilder(named("authority"), named(name), key.public_key(), 1 + len(name), *times)
    return builder.add_extension(extension, critical=True).sign(signer, hashes.SHA256()).public_bytes(PEM)


def old_server(folder, address="127.0.0.1", days=1, is_signed=True):
    """A server, and the file of its authority."""
    authority, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    (folder / "ca.pem").write_bytes(certificate("authority", authority, authority, x509.BasicConstraints(True, None)))
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "own.pem").write_bytes(secret + certificate("server", key, authority if is_signed else key, names, days))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "own.pem")
    return Webhook(tls=tls), str(folder / "ca.pem")


def said_to(context, url):
    try:
        with web.new_client(context, 30) as client:
            return client.get(url).text
    except httpx2.ConnectError as error:
        return str(error)


def said_to_kubernetes(url, ca_file):
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": ca_file}}],
        "users": [{"name": "c", "user": {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    (path := Path(ca_file).with_name("kubeconfig")).write_text(json.dumps(config))
    try:
        with client_for(Scheduler(kubeconfig=str(path)))._client as client:
            return client.get("/").text
    except httpx2.ConnectError as error:
        return str(error)


CLIENTS = {
    "Kubernetes": said_to_kubernetes,
    "agent and command line": lambda url, ca: HttpClient(Settings(url=url, ca_file=ca), 30).request("/").text,
    "hooks and Alertmanager": lambda url, ca: said_to(web.access(httpx2.URL(url), "", ca)[1], url),
    "Redfish, remote write and DCGM": lambda url, ca: said_to(web.tls_context(ca), url),
    "Kafka": lambda url, ca: said_to(faust_credentials(Kafka(security_protocol="ssl", ca_file=ca)).context, url),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_certificate_without_key_identifiers_is_accepted(tmp_path, client):
    server, ca_file = old_server(tmp_path)
    with server:
        assert "Missing Authority Key Identifier" in said_to(ssl.create_default_context(cafile=ca_file), server.url)
        assert CLIENTS[client](server.url, ca_file) == "ok"


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("flaw", "message"),
    [({"address": "127.0.0.2"}, "mismatch"), ({"days": -1}, "expired"), ({"is_signed": False}, "signature failure")],
)
def test_a_wrong_name_date_or_signature_is_still_refused(tmp_path, client, flaw, message):
    server, ca_file = old_server(tmp_path, **flaw)
    with server:
        assert message in CLIENTS[client](server.url, ca_file)
    assert server.requests == []


def test_a_certificate_of_an_unknown_authority_names_the_setting_for_it(tmp_path):
    server, _ = old_server(tmp_path)
    with server:
        assert "set ca_file" in HttpClient(Settings(url=server.url), 5).request("/").text


def test_a_certificate_for_another_name_is_not_put_down_to_its_authority(tmp_path):
    server, ca_file = old_server(tmp_path, address="127.0.0.2")
    with server:
        text = HttpClient(Settings(url=server.url, ca_file=ca_file), 5).request("/").text
    assert text.endswith("put a name that the certificate lists in url")


def test_a_command_that_refuses_a_certificate_does_not_say_that_the_api_is_down(tmp_path):
    server, _ = old_server(tmp_path)
    with server:
        said = fleethealth("hosts", "--url", server.url).stderr
    assert ("is not accepted" in said, "set ca_file" in said, "fleethealth up" in said) == (True, True, False)


def test_an_agent_and_a_command_that_speak_http_to_an_https_server_are_told_to_use_https(tmp_path, caplog):
    server, _ = old_server(tmp_path)
    url = server.url.replace("https", "http")
    with server:
        Connection(Settings(url=url), "h1").post("heartbeat", {})
        said = fleethealth("hosts", "--url", url).stderr
    assert "if the server uses TLS, begin url with https://" in caplog.text
    assert said.count("https") == 1
