"""A kubeconfig's credential plugin fails before any connection is made."""

import json

import pytest

from fleethealth.consumers.controller.backends.kubernetes_client import (
    BasicRequest,
    client_for,
    failures_as_unavailable,
)
from fleethealth.schemas.errors import Unavailable
from fleethealth.schemas.settings import Scheduler
from support.webhook import Webhook


@pytest.mark.parametrize(("version", "command"), [("v1", "true"), ("v1beta1", "no-such-plugin"), ("v1beta1", "false")])
def test_a_plugin_that_gives_no_token_is_named_as_the_thing_to_check(tmp_path, version, command):
    plugin = {"apiVersion": f"client.authentication.k8s.io/{version}", "command": command}
    with Webhook() as server:
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": server.url.replace("http", "https")}}],
            "users": [{"name": "c", "user": {"exec": plugin}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        with (
            client_for(Scheduler(kubeconfig=str(path)))._client as client,
            pytest.raises(Unavailable, match="an `exec` plugin in the kubeconfig must be on the PATH"),
            failures_as_unavailable(BasicRequest("GET", "/"), 5),
        ):
            client.get("/")
