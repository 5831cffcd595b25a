"""Listing, evicting and notifying pods on a real Kubernetes control plane."""

from datetime import datetime
from functools import partial

import pytest
from lightkube.resources.core_v1 import Namespace, Pod
from lightkube.resources.policy_v1 import PodDisruptionBudget

from fleethealth.consumers.controller.backends import kubernetes
from fleethealth.consumers.controller.backends.kubernetes import (
    CHECKPOINT_BY,
    NOTICE,
)
from fleethealth.consumers.controller.backends.scheduler import Refused, Workload
from fleethealth.schemas.errors import Unavailable


def is_terminating(kube, pod):
    return kube.pod(pod).metadata.deletionTimestamp is not None


@pytest.mark.parametrize("shape", ["{}/status", "{}?x=1", "{}#", "x/../{}", "../nodes/{}", "..", "", "{},a=b", "{}\n"])
def test_an_odd_name_is_no_node_and_no_pod(kube, backend, node, space, shape):
    kube.add_pod(f"{space}/pod", node)
    assert backend.node(shape.format(node)) is None
    assert backend.workloads(shape.format(node)) == []
    for name in (f"{space}/{shape.format('pod')}", f"{shape.format(space)}/pod"):
        backend.evict(Workload(name, name), may_cancel=True, force=True)
        backend.tell_job(name, "Blamed", "x")
    assert not is_terminating(kube, f"{space}/pod")
    assert kube.events(f"{space}/pod") == []


def test_workloads_are_what_a_drain_must_remove(kube, backend, node, space):
    add_rank = partial(kube.add_pod, labels={"job-name": "train"})
    add_rank(f"{space}/train-worker-0", node)
    add_rank(f"{space}/train-worker-1", node, phase="Pending")
    add_rank(f"{space}/train-worker-2", "elsewhere")
    add_rank(f"{space}/train-worker-3", None, phase="Pending")
    add_rank(f"{space}/train-worker-4", "earlier", phase="Failed")
    kube.add_pod(f"{space}/other-0", "third")
    kube.add_pod(f"{space}/daemon", node, owner="DaemonSet")
    mirror = {"kubernetes.io/config.mirror": "x"}
    kube.add_pod(f"{space}/mirror", node, owner=None, annotations=mirror, spec={"nodeName": node})
    kube.add_pod(f"{space}/done", node, phase="Succeeded")
    first, second = backend.workloads(node)
    assert first == Workload(f"{space}/train-worker-0", f"{space}/train", False, kube.pod(first.name).metadata.uid)
    assert backend.job_size(first) == 2

    backend.evict(first, may_cancel=False, force=False)
    assert backend.workloads(node) == [first._replace(is_leaving=True), second]
    kube.finish_pod(first.name)
    backend.evict(first, may_cancel=False, force=False)
    assert backend.workloads(node) == [second]


def test_a_budget_refuses_by_name_until_forced(kube, backend, node, space):
    kube.add_pod(f"{space}/serve", node, labels={"app": "serve"})
    kube.add_budget(f"{space}/keep-one", {"app": "serve"}, 1)
    (pod,) = backend.workloads(node)
    with pytest.raises(Refused, match=f"PodDisruptionBudget.*{space}/serve.*keep-one needs 1 healthy"):
        backend.evict(pod, may_cancel=True, force=False)
    assert not is_terminating(kube, pod.name)
    backend.evict(pod, may_cancel=False, force=True)
    assert kube.pod(pod.name).metadata.deletionGracePeriodSeconds == 30


def test_overlapping_budgets_are_named(kube, backend, node, space):
    kube.add_pod(f"{space}/serve", node, labels={"app": "serve"})
    kube.add_budget(f"{space}/by-label", {"app": "serve"}, 0)
    kube.add_budget(f"{space}/unrelated", {"app": "other"}, 0)
    for operator, values in [("In", ["serve"]), ("NotIn", ["serve"]), ("Exists", None), ("DoesNotExist", None)]:
        selector = {"matchExpressions": [{"key": "app", "operator": operator, "values": values}]}
        budget = {"metadata": {"name": operator.lower(), "namespace": space}, "spec": {"selector": selector}}
        kube.client.create(PodDisruptionBudget.from_dict(budget))
    with pytest.raises(Refused, match=f"{space}/serve .*: by-label, exists, in$"):
        backend.evict(backend.workloads(node)[0], may_cancel=True, force=False)


@pytest.mark.parametrize("force", [False, True])
def test_a_pod_with_no_controller_goes_only_if_it_may_be_cancelled(kube, backend, node, space, force):
    kube.add_pod(f"{space}/bare", node, owner=None)
    (pod,) = backend.workloads(node)
    with pytest.raises(Refused, match=r"bare .* has no controller"):
        backend.evict(pod, may_cancel=False, force=force)
    assert not is_terminating(kube, pod.name)
    backend.evict(pod, may_cancel=True, force=force)
    assert is_terminating(kube, pod.name)


@pytest.mark.parametrize("act", ["evict", "force", "tell"])
def test_a_new_pod_under_the_old_name_is_spared(kube, backend, node, space, monkeypatch, act):
    old = kube.add_pod(f"{space}/rank-0", node)
    (pod,) = backend.workloads(node)
    kube.client.delete(Pod, "rank-0", namespace=space, grace_period=0)
    kube.add_pod(pod.name, "elsewhere")
    before = kube.pod(pod.name)

    def attempt():
        if act == "tell":
            backend.tell(pod, "Evicted", "x")
        else:
            backend.evict(pod, may_cancel=True, force=act == "force")

    attempt()
    monkeypatch.setattr(kubernetes._PodCall, "pod", lambda *_: old)  # as if replaced just after the look
    with pytest.raises(Unavailable, match=r"(?i)uid"):
        attempt()
    assert kube.pod(pod.name) == before


def test_word_for_a_pod_is_an_annotation_and_one_event(kube, backend, node, space):
    kube.add_pod(f"{space}/{'long-' * 50}est", node)
    (pod,) = backend.workloads(node)
    for _ in range(2):
        backend.ask_to_checkpoint(pod, datetime.fromisoformat("2030-01-02T05:04:05+02:00"))
        backend.tell(pod, "HostFailed", "Xid 79 " + "x" * 300_000)
    annotations = kube.pod(pod.name).metadata.annotations
    assert annotations[CHECKPOINT_BY] == "2030-01-02T03:04:05Z"
    assert annotations[NOTICE].startswith("HostFailed: Xid 79")
    assert sorted((event.reason, event.type, event.involvedObject.uid) for event in kube.events(pod.name)) == [
        ("CheckpointRequested", "Warning", pod.uid),
        ("HostFailed", "Warning", pod.uid),
    ]


def test_a_namespace_on_its_way_out_still_gets_the_annotation(kube, backend, node, space):
    kube.add_pod(f"{space}/train", node)
    kube.client.delete(Namespace, space)
    backend.tell(backend.workloads(node)[0], "HostFailed", "x")
    assert kube.pod(f"{space}/train").metadata.annotations == {NOTICE: "HostFailed: x"}


def test_word_for_a_job_reaches_twenty_of_its_pods_the_running_first(kube, backend, node, space):
    for rank in range(22):
        kube.add_pod(
            f"{space}/train-{rank}", node, labels={"job-name": "train"}, phase="Failed" if rank < 4 else "Running"
        )
    kube.add_pod(f"{space}/other-0", node)
    for job in (f"{space}/train", f"{space}/train", "nowhere/train", "4711", "*/train"):
        backend.tell_job(job, "JobBlamed", "faults on 3 hosts")
    told = [pod.metadata.name for pod in kube.client.list(Pod, namespace=space) if pod.metadata.annotations]
    assert set(told) == {f"train-{rank}" for rank in (0, 1, *range(4, 22))}
    assert [event.message for event in kube.events(f"{space}/train-21")] == ["faults on 3 hosts"]
