"""The inventory that comes from real Kubernetes nodes' labels."""

from urllib.parse import quote

import pytest

from fleethealth.schemas.errors import BadInput
from support.kube import connect


def rows(backend):
    return [sighting.row for sighting in backend.survey().values() if sighting.is_wanted]


def test_inventory_comes_from_labels(kube, kubeconfig):
    labels = {
        "nvidia.com/gpu.product": "NVIDIA-GB200",
        "nvidia.com/gpu.count": "4",
        "nvidia.com/cuda.driver-version.full": "570.86.15",
        "nvidia.com/gpu.clique": "abc.1",
        "node.kubernetes.io/instance-type": "big",
    }
    old_driver = {f"nvidia.com/cuda.driver.{part}": n for part, n in [("major", "535"), ("minor", "54"), ("rev", "03")]}
    kube.add_node("full", labels | {"pool": "a", "row": "r1", "leaf": "l1", "bmc": "127.0.0.1"})
    kube.add_node("mig", {"nvidia.com/gpu.product": "A100-MIG-1g.5gb", "nvidia.com/gpu.count": "56"} | old_driver)
    kube.add_node("odd", {"nvidia.com/gpu.count": "many"})
    kube.add_node("plain", capacity={"nvidia.com/gpu": "8"})
    kube.add_node("cpu", {"pool": "b"}, capacity={"nvidia.com/gpu": "0"})
    full = {"host": "full", "gpu_type": "NVIDIA-GB200", "gpu_count": "4", "driver": "570.86.15", "model": "big"}
    assert rows(connect(kubeconfig)) == [
        full | {"link": "abc.1"},
        {"host": "mig", "gpu_type": "A100-MIG-1g.5gb", "driver": "535.54.03"},
        {"host": "odd"},
        {"host": "plain"},
    ]
    chosen = connect(kubeconfig, node_selector="pool in (a, b),!spare", labels={"rack": "row", "link": "leaf"})
    assert rows(chosen) == [{"host": "cpu"}, full | {"rack": "r1", "link": "l1"}]


def test_a_selector_picks_the_nodes_that_the_server_would(kube, kubeconfig):
    for number, labels in enumerate([{}, {"a": ""}, {"a": "1"}, {"a": "20", "x.io/b": "in"}, {"a": "y", "in": "y"}]):
        kube.add_node(f"selected-{number}", labels)
    good = ["a", "!a", "a=1", "a == 1", "a!=1", "a=", "a!=", "a in (1,y)", "a in(1, )", "a in ()", "a notin (1)"]
    good += ["a>1", "a < 20", " a , ! x.io/b ", "x.io/b=in", "in in (y)", "a=1,a=y", "a\tin\n(y)"]
    for selector in good:
        picked = kube.request("GET", f"/api/v1/nodes?labelSelector={quote(selector)}")["items"]
        found = rows(connect(kubeconfig, node_selector=selector))
        assert [row["host"] for row in found] == [node["metadata"]["name"] for node in picked], selector
    for selector in ("a in y&limit=1", "a,", ",a", "a b", "a=b=c", "!a=1", "a>y", "a in (1", "a=é", "a/b/c", "a=-"):
        with pytest.raises(AssertionError, match="BadRequest"):
            kube.request("GET", f"/api/v1/nodes?labelSelector={quote(selector)}")
        with pytest.raises(BadInput, match="node_selector"):
            connect(kubeconfig, node_selector=selector)


def test_a_pool_comes_from_the_usual_labels_or_the_chosen_one(kube, kubeconfig):
    nodes = {
        "aks": {"kubernetes.azure.com/agentpool": "a"},
        "eks": {"eks.amazonaws.com/nodegroup": "e", "team": "t"},
        "gke": {"cloud.google.com/gke-nodepool": "g"},
        "karpenter": {"karpenter.sh/nodepool": "k", "kubernetes.azure.com/agentpool": "a"},
        "own": {},
    }
    for name, labels in nodes.items():
        kube.add_node(name, labels | {"pooled": "yes"})

    def pools(**labels):
        return [row.get("pool") for row in rows(connect(kubeconfig, node_selector="pooled", labels=labels))]

    assert pools() == ["a", "e", "g", "k", None]
    assert pools(pool="team") == [None, "t", None, None, None]
    assert pools(pool="") == [None] * 5
