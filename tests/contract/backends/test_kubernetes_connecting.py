"""Settings, credentials and failures in reaching a real Kubernetes API server."""

import json
from pathlib import Path

import pytest

from fleethealth.consumers.controller.backends import kubernetes_client
from fleethealth.infra.kafka.broker import free_port
from fleethealth.schemas.errors import BadInput, Unavailable
from support.kube import connect


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": {"rak": "x"}}, "did you mean 'rack'"),
        ({"labels": {"bmc": "x"}}, "label itself"),
        ({"context": "prod"}, "'prod' not found"),
    ],
)
def test_bad_settings_are_named(kubeconfig, settings, message):
    with pytest.raises(BadInput, match=message):
        connect(kubeconfig, **settings)


def test_an_unusable_kubeconfig_is_named_and_not_quoted(kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubeconfig)
    with pytest.raises(BadInput, match="give the path"):
        connect("")
    path, good = tmp_path / "config", Path(kubeconfig).read_text()
    with pytest.raises(BadInput, match="not found"):
        connect(path)
    for text in ("", "[]", "a: b", 'token: "s3cret', good.replace('"server"', '"s"'), good.replace("ca.crt", "no")):
        path.write_text(text)
        with pytest.raises(BadInput, match=str(path)) as caught:
            connect(path)
        assert "s3cret" not in str(caught.value)


def test_in_cluster_credentials_are_used_and_a_proxy_is_not(kube, kubeconfig, node, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes_client, "SERVICE_ACCOUNT", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", kube.url.rpartition(":")[2])
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(BadInput, match="in-cluster"):
        connect("in-cluster")
    (tmp_path / "token").write_text(json.loads(Path(kubeconfig).read_text())["users"][0]["user"]["token"])
    (tmp_path / "namespace").write_text("default")
    (tmp_path / "ca.crt").write_text((kube.folder / "ca.crt").read_text())
    assert connect("in-cluster").node(node).is_up


def test_a_failure_never_reads_as_a_missing_node(kube, node):
    admin = json.loads(Path(kube.settings["kubeconfig"]).read_text())["users"][0]["user"]
    cases = {
        "401": kube.write_kubeconfig("wrong", {"token": "s3cret"}),
        "403": kube.kubeconfig_for("powerless", []),
        "404": kube.write_kubeconfig("astray", admin, f"{kube.url}/wrong"),
        "credentials": kube.write_kubeconfig("torn", {"token": "s3cret\nmore"}),
        "refused": kube.write_kubeconfig("closed", {"token": "s3cret"}, f"https://127.0.0.1:{free_port()}"),
    }
    for message, path in cases.items():
        backend = connect(path)
        with pytest.raises(Unavailable, match=message) as caught:
            backend.node(node)
        assert "s3cret" not in str(caught.value)
