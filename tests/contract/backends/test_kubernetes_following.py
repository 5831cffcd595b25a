"""The survey of a real API server's nodes, through quiet, breaks and a role that may not watch."""

import logging
import signal
import threading
import uuid
from contextlib import closing, suppress

import pytest
from lightkube.resources.core_v1 import Node
from lightkube.resources.rbac_authorization_v1 import ClusterRole

from fleethealth.consumers.controller.backends import kubernetes_following as following
from fleethealth.consumers.controller.backends.kubernetes_client import Call
from fleethealth.schemas.errors import Unavailable
from support.kube import connect, documented_role, earlier_role, wait_until_allowed
from support.live import wait_for

FOLLOW = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}


@pytest.fixture(scope="module")
def kubeconfig(kube):
    return kube.kubeconfig_for("follower", [FOLLOW])


@pytest.fixture
def backend(kubeconfig):
    with closing(connect(kubeconfig)) as backend:
        yield backend


@pytest.fixture
def node(kube):
    return add_node(kube)


@pytest.fixture
def calls(monkeypatch):
    """Each listing and each watch, as it starts."""
    made = []
    for owner, name, word in [(Call, "node_page", "list"), (following.Follower, "_watch", "watch")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real, word=word: made.append(word) or real(*given))
    monkeypatch.setattr(following, "PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(following, "GATHER_SECONDS", 0.05)
    return made


def add_node(kube):
    return kube.add_worker(f"node-{uuid.uuid4().hex[:8]}")


def caught_up(kube, backend):
    """The survey, once it has all that was done so far."""
    with suppress(Unavailable):
        backend.survey()  # so that the marker comes after the first listing
    marker = add_node(kube)

    def survey():
        with suppress(Unavailable):
            return marker in (found := backend.survey()) and found

    return wait_for(survey, "a new node")


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "kubernetes-nodes"]


def test_nodes_come_change_and_go_across_watches_with_one_listing(kube, backend, node, calls, monkeypatch):
    monkeypatch.setattr(following, "WATCH_SECONDS", 1)
    caught_up(kube, backend)
    wait_for(lambda: calls.count("watch") >= 2, "a watch to end and the next to start")
    listings = calls.count("list")
    kube.cordon(node)
    assert caught_up(kube, backend)[node].node.cordon == "theirs"
    kube.client.delete(Node, node)
    assert node not in caught_up(kube, backend)
    watches = calls.count("watch")
    wait_for(lambda: calls.count("watch") > watches, "another watch")
    assert calls.count("list") == listings


def test_a_kubelets_reports_change_nothing(kube, backend, node):
    def report(minute):
        words = f"PLEG is not healthy: pleg was last seen active {minute}m5.2s ago; threshold is 3m0s\u2028"
        ready = {"type": "Ready", "status": "False", "reason": "KubeletNotReady", "message": words}
        ready["lastHeartbeatTime"] = f"2030-01-01T00:0{minute}:00Z"
        kube.set_status(node, conditions=[ready], images=[{"names": [f"image-{minute}"], "sizeBytes": minute}])

    report(3)
    before, version = caught_up(kube, backend)[node], kube.node(node).metadata.resourceVersion
    assert before.node.note.startswith("NotReady: KubeletNotReady: PLEG is not healthy")
    report(4)
    assert kube.node(node).metadata.resourceVersion != version
    survey = caught_up(kube, backend)
    assert survey[node] is before
    assert backend.survey() is survey


def test_a_node_that_a_finalizer_keeps_is_asleep(kube, backend, node):
    kube.client.patch(Node, node, {"metadata": {"finalizers": ["karpenter.sh/termination"]}})
    assert not caught_up(kube, backend)[node].node.is_asleep
    kube.client.delete(Node, node)
    assert caught_up(kube, backend)[node].node.is_asleep


def test_one_survey_starts_no_thread_and_closing_ends_the_watch(kube, backend, node):
    others = watchers()
    assert node in backend.survey()
    assert watchers() == others
    caught_up(kube, backend)
    (thread,) = set(watchers()) - set(others)
    backend.close()
    wait_for(lambda: not thread.is_alive(), "the watch to end")
    with pytest.raises(Unavailable, match="closed"):
        backend.survey()


def test_a_version_that_the_server_has_lost_is_mended_by_a_listing(
    kube, kubeconfig, backend, node, calls, monkeypatch, caplog
):
    monkeypatch.setattr(following, "WATCH_SECONDS", 300)
    monkeypatch.setattr(following, "STALE_SECONDS", 300)
    kept = add_node(kube)
    before = backend.survey()
    kube.client.delete(Node, node)
    # A server that is starting refuses even a role that may watch.
    is_serving, watch = threading.Event(), following.Follower._watch
    monkeypatch.setattr(following.Follower, "_watch", lambda self: is_serving.wait() and watch(self))
    kube.restart_server()
    wait_until_allowed(kubeconfig, FOLLOW)
    is_serving.set()
    after = caught_up(kube, backend)
    assert "too old resource version" in caplog.text
    assert (node in before, node in after, calls.count("list")) == (True, False, 2)
    assert after[kept] is before[kept]


def test_a_silent_server_makes_the_survey_unavailable_until_it_is_back(kube, backend, calls, monkeypatch, caplog):
    monkeypatch.setattr(following, "WATCH_SECONDS", 1)
    monkeypatch.setattr(following, "STALE_SECONDS", 2)
    caught_up(kube, backend)

    def complaint():
        try:
            backend.survey()
        except Unavailable as error:
            return "did not answer" in str(error)

    server = kube.children["kube-apiserver"]
    server.send(signal.SIGSTOP)
    try:
        wait_for(complaint, "the survey to be refused")
    finally:
        server.send(signal.SIGCONT)
    assert caught_up(kube, backend)
    assert "the watch on Kubernetes' nodes broke" in caplog.text


def test_an_earlier_role_lists_with_one_warning_until_it_may_watch(kube, calls, caplog):
    with closing(connect(kube.kubeconfig_for("earlier", earlier_role()), poll_seconds=0.1)) as backend:
        for _ in range(3):
            caught_up(kube, backend)
        assert calls.count("list") >= 3
        (warning,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
        assert "Add the verb `watch`" in warning
        kube.client.patch(ClusterRole, "earlier", {"rules": documented_role()})
        wait_for(lambda: backend._follower._socket, "a watch to be allowed")
        listings = calls.count("list")
        caught_up(kube, backend)
        assert calls.count("list") == listings
