"""Cordons on a real Kubernetes control plane, and whose they are."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from lightkube.resources.core_v1 import Node
from lightkube.types import PatchType

from fleethealth.consumers.controller.backends import kubernetes_client
from fleethealth.consumers.controller.backends.kubernetes import (
    CONDITION,
    CORDON_ANNOTATION,
)
from fleethealth.schemas.errors import Unavailable
from support.kube import connect, documented_role


def test_a_hold_is_placed_reworded_and_lifted_and_nothing_else_changes(kube, backend, node):
    theirs = {"metadata": {"annotations": {"a": "b"}}, "spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}
    before = kube.client.patch(Node, node, theirs)
    backend.cordon(backend.node(node), "cordoned", "Xid 79")
    assert backend.node(node)[1:4] == ("ours", "fleethealth: cordoned: Xid 79", True)
    backend.cordon(backend.node(node), "draining", 'a "quoted"\nreason')
    condition = kube.conditions(node)[CONDITION]
    assert (condition.status, condition.reason) == ("True", "Draining")
    assert (
        condition.message.rpartition("\n")[0] == backend.node(node).note == 'fleethealth: draining: a "quoted"\nreason'
    )
    assert kube.node(node).spec.unschedulable

    backend.uncordon(backend.node(node))
    after = kube.node(node)
    assert (after.spec, after.metadata.annotations) == (before.spec, {"a": "b"})
    assert {kind: each.status for kind, each in kube.conditions(node).items()} == {"Ready": "True", CONDITION: "False"}
    kube.set_ready(node, False)
    assert backend.node(node)[1:4] == ("none", "NotReady", False)


@pytest.mark.parametrize("how", ["first", "again", "applied", "annotation removed"])
def test_a_persons_cordon_is_theirs(kube, backend, node, how):
    if how != "first":
        backend.cordon(backend.node(node), "cordoned", "x")
    if how == "applied":
        manifest = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}, "spec": {"unschedulable": True}}
        kube.client.patch(Node, node, manifest, patch_type=PatchType.APPLY)
    elif how == "annotation removed":
        kube.client.patch(Node, node, {"metadata": {"annotations": {CORDON_ANNOTATION: None}}})
    else:
        kube.uncordon(node)
        kube.cordon(node)
    assert backend.node(node).cordon == "theirs"
    with pytest.raises(ValueError, match="someone else"):
        backend.uncordon(backend.node(node))


def test_the_condition_says_how_to_take_our_cordon_over_since_kubectls_cannot_be_seen(kube, backend, node):
    backend.cordon(backend.node(node), "cordoned", "x" * 5000)
    kube.cordon(node)
    assert backend.node(node).cordon == "ours"
    message = kube.conditions(node)[CONDITION].message
    assert "`kubectl cordon`" in message
    assert message.endswith(f"kubectl annotate node {node} {CORDON_ANNOTATION}-")


def test_a_write_from_a_stale_reading_changes_nothing(kube, backend, node):
    free = backend.node(node)
    backend.cordon(free, "cordoned", "x")
    ours = backend.node(node)
    kube.uncordon(node)
    kube.cordon(node)
    before = kube.node(node)
    with pytest.raises(Unavailable, match="409"):
        backend.cordon(free, "draining", "y")
    with pytest.raises(Unavailable, match="409"):
        backend.uncordon(ours)
    assert kube.node(node) == before


def test_leftover_marks_are_no_hold_and_are_cleaned_up(kube, backend, node):
    untouched = backend.node(node)
    backend.uncordon(untouched)
    assert backend.node(node) == untouched
    backend.cordon(untouched, "cordoned", "x")
    kube.uncordon(node)
    assert CORDON_ANNOTATION in kube.node(node).metadata.annotations
    assert backend.node(node).cordon == "none"
    backend.uncordon(backend.node(node))
    assert not kube.node(node).metadata.annotations
    assert kube.conditions(node)[CONDITION].status == "False"


def test_a_deleted_node_cannot_be_cordoned_and_needs_no_uncordon(kube, backend, node):
    read = backend.node(node)
    kube.client.delete(Node, node)
    assert backend.node(node) is None
    backend.uncordon(read)
    with pytest.raises(Unavailable, match="no node"):
        backend.cordon(read, "cordoned", "x")


def test_nodes_come_in_pages_and_calls_from_many_threads(kube, kubeconfig, backend, monkeypatch):
    monkeypatch.setattr(kubernetes_client, "PAGE_SIZE", 2)
    names = [kube.add_node(f"paged-{number}") for number in range(7)]
    with ThreadPoolExecutor(7) as pool:
        list(pool.map(lambda name: backend.cordon(backend.node(name), "suspect", "x"), names))
    survey = connect(kubeconfig).survey()
    assert [survey[name].node.cordon for name in names] == ["ours"] * 7


@pytest.mark.parametrize("credentials", ["role", "kubelet"])
def test_the_fast_paths_hold_is_the_controllers_own(kube, backend, node, credentials):
    if credentials == "role":
        host = connect(kube.kubeconfig_for("fast-path", documented_role("fleethealth-fast-path")))
    else:
        host = connect(kube.kubelet_kubeconfig(node))
        with pytest.raises(Unavailable, match="403"):
            host.cordon(backend.node(kube.add_node("neighbour")), "cordoned", "x")
    host.cordon(host.node(node), "cordoned", "off_bus")
    assert backend.node(node).cordon == "ours"
    backend.uncordon(backend.node(node))
    assert not kube.node(node).spec.unschedulable
