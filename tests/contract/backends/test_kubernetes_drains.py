"""What a drain makes of pods and their owners, with a real scheduler and controllers."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from lightkube.resources.core_v1 import Pod

from fleethealth.consumers.controller.backends.kubernetes import NOTICE
from fleethealth.consumers.controller.backends.kubernetes_owners import SAFE_TO_EVICT
from fleethealth.consumers.controller.backends.kubernetes_workloads import INDEX
from fleethealth.consumers.controller.backends.scheduler import Refused
from fleethealth.schemas.pods import JOB_LABEL, JOBSET_LABEL, job_of_pod
from support.in_process import run
from support.kube import Kube, connect, documented_role, earlier_role
from support.live import wait_for

CUSTOM = {"JobSet": "jobset.x-k8s.io/v1alpha2", "PyTorchJob": "kubeflow.org/v1", "Job": "batch.volcano.sh/v1alpha1"}
WITH_GPUS = {"containers": [{"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
TOLERANT = {"tolerations": [{"operator": "Exists"}]}
IGNORE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
INDEXED = {"completionMode": "Indexed", "completions": 1}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube"), runs_workloads=True) as cluster:
        for kind, api in CUSTOM.items():
            group, version = api.split("/")
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
            spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
            body = {"metadata": {"name": f"{kind.lower()}s.{group}"}, "spec": spec}
            cluster.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
        yield cluster


@pytest.fixture(scope="module")
def backend(kube):
    with closing(connect(kube.kubeconfig_for("controller", documented_role()))) as backend:
        yield backend


@pytest.fixture
def node(kube, space):
    return kube.add_worker(f"{space}-1", team=space)


def start(kube, space, kind="Job", name="train", pod=None, count=1, **spec):
    kube.add_owner(kind, f"{space}/{name}", {"nodeSelector": {"team": space}, **(pod or {})}, **spec)
    return kube.scheduled_pods(space, count)


def add_custom(kube, space, kind, spec, status=None):
    """The reference to it. No operator runs, so the test makes its pods."""
    body = {"apiVersion": CUSTOM[kind], "kind": kind, "metadata": {"name": "llm"}, "spec": spec, "status": status or {}}
    made = kube.request("POST", f"/apis/{CUSTOM[kind]}/namespaces/{space}/{kind.lower()}s", body)
    return {"apiVersion": CUSTOM[kind], "kind": kind, "name": "llm", "uid": made["metadata"]["uid"], "controller": True}


def refusal(backend, workload):
    try:
        backend.evict(workload, may_cancel=False, force=False)
    except Refused as refused:
        return str(refused)
    return ""


def assert_evicted_unless(why, kube, backend, node):
    workload = backend.workloads(node)[0]
    said = refusal(backend, workload)
    assert (why in said, bool(said)) == (True, bool(why)), said
    assert (kube.pod(workload.name).metadata.deletionTimestamp is None) == bool(why)
    return workload


def on_exit(action, operator, *codes):
    return {"action": action, "onExitCodes": {"operator": operator, "values": codes}}


def policy(*rules, **spec):
    return {"podFailurePolicy": {"rules": rules}, **spec}


JOBS = {
    "no retries": ({"backoffLimit": 0}, "used 0 of its backoffLimit of 0"),
    "one retry": ({"backoffLimit": 1}, ""),
    "disruptions ignored": (policy(IGNORE, backoffLimit=0), ""),
    "a bug's own code fails it": (policy(on_exit("FailJob", "In", 42), IGNORE, backoffLimit=0), ""),
    "any code fails it first": (policy(on_exit("FailJob", "NotIn", 42), IGNORE), "podFailurePolicy"),
    "any code fails it later": (policy(IGNORE, on_exit("FailJob", "NotIn", 42)), ""),
    "counted first": (policy(on_exit("Count", "In", 143), IGNORE, backoffLimit=0), "backoffLimit"),
    "a disruption fails it": (policy(IGNORE | {"action": "FailJob"}), "podFailurePolicy"),
    "no retries of an index": (INDEXED | {"backoffLimitPerIndex": 0}, "backoffLimitPerIndex"),
    "one retry of an index": (INDEXED | {"backoffLimitPerIndex": 1}, ""),
    "an index fails": (policy(IGNORE | {"action": "FailIndex"}, backoffLimitPerIndex=3, **INDEXED), "an index"),
}


def test_an_eviction_is_refused_exactly_where_the_job_controller_would_fail_the_job(kube, backend):
    """All at once, since the controller takes a second to look and ten to replace a pod."""
    spaces = {case: kube.add_namespace(f"case-{number}") for number, case in enumerate(JOBS)}
    for case, space in spaces.items():
        kube.add_worker(space, team=space)
        kube.add_owner("Job", f"{space}/train", {"nodeSelector": {"team": space}}, **JOBS[case][0])
    for case, space in spaces.items():
        kube.scheduled_pods(space, 1)
        workload = assert_evicted_unless(JOBS[case][1], kube, backend, space)
        backend.evict(workload, may_cancel=True, force=False)
        kube.fail_pod(workload.name)
    for case, space in spaces.items():
        if JOBS[case][1]:
            wait_for(lambda space=space: kube.why_job_failed(f"{space}/train"), f"the job to fail: {case}")
        else:
            kube.scheduled_pods(space, 1)
            assert not kube.why_job_failed(f"{space}/train"), case


def test_earlier_failures_count(kube, backend, space, node):
    first, _ = start(kube, space, count=2, parallelism=2, completions=2, backoffLimit=1)
    kube.fail_pod(f"{space}/{first.metadata.name}", 1)
    assert_evicted_unless("of its backoffLimit of 1", kube, backend, node)
    wait_for(lambda: kube.job_failures(f"{space}/train"), "the failure to be counted")
    assert_evicted_unless("used 1 of its backoffLimit of 1", kube, backend, node)


@pytest.mark.parametrize(("limit", "evicted"), [(1, 0), (2, 2)])
def test_a_jobs_pods_on_one_node_go_together_or_stay(kube, backend, space, node, limit, evicted):
    start(kube, space, count=2, parallelism=2, backoffLimit=limit, podReplacementPolicy="Failed")
    assert [refusal(backend, each) for each in backend.workloads(node)].count("") == evicted


def test_drains_of_several_hosts_at_once_share_the_retries(kube, backend, space):
    nodes = [kube.add_worker(f"{space}-{number}", team=space) for number in range(5)]
    whole = {"containers": [{"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "8"}}}]}
    start(kube, space, pod=whole, count=5, parallelism=5, backoffLimit=2, podReplacementPolicy="Failed")
    workloads = [backend.workloads(node)[0] for node in nodes]
    with ThreadPoolExecutor(5) as pool:
        refusals = list(pool.map(lambda each: refusal(backend, each), workloads))
    assert refusals.count("") == 2
    assert sum(each.is_leaving for node in nodes for each in backend.workloads(node)) == 2


@pytest.mark.parametrize(("limit", "why"), [(0, "fail together"), (1, "")])
def test_the_other_ranks_of_a_distributed_job_need_retries_too(kube, backend, space, node, limit, why):
    kube.add_worker(f"{space}-2", team=space)
    pod = {"containers": [{"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "8"}}}]}
    spec = policy(IGNORE, completionMode="Indexed", completions=2, parallelism=2, backoffLimit=limit)
    start(kube, space, pod=pod | {"subdomain": "ranks"}, count=2, **spec)
    assert_evicted_unless(why, kube, backend, node)


def test_an_owners_word_overrules_the_limits_and_the_pods_comes_first(kube, backend, space, node):
    (pod,) = start(kube, space, backoffLimit=0, metadata={"annotations": {SAFE_TO_EVICT: "True"}})
    for word, why in [("false", f"-n {space} pod {pod.metadata.name} {SAFE_TO_EVICT}=true"), (None, "")]:
        patch = {"metadata": {"annotations": {SAFE_TO_EVICT: word}}}
        kube.client.patch(Pod, pod.metadata.name, patch, namespace=space)
        assert_evicted_unless(why, kube, backend, node)


def test_an_earlier_role_says_what_it_lacks_and_still_evicts_for_a_hard_fault(kube, space, node):
    start(kube, space)
    with closing(connect(kube.kubeconfig_for("earlier", earlier_role()))) as earlier:
        workload = assert_evicted_unless("role may not read its owner", kube, earlier, node)
        earlier.evict(workload, may_cancel=True, force=False)
        assert earlier.workloads(node)[0].is_leaving


FREE_RESTART = {"action": "RestartJobSetAndIgnoreMaxRestarts"}


@pytest.mark.parametrize(
    ("failure_policy", "restarts", "limit", "why"),
    [
        (None, 0, 0, "no failurePolicy"),
        (None, 0, 1, ""),
        ({"maxRestarts": 2}, 1, 0, ""),
        ({"maxRestarts": 2}, 2, 0, "used 2 of its maxRestarts"),
        ({"rules": [FREE_RESTART | {"onJobFailureReasons": ["BackoffLimitExceeded"]}]}, 0, 0, ""),
        ({"rules": [FREE_RESTART | {"targetReplicatedJobs": ["a"]}]}, 0, 0, "Job b has used"),
        ({"maxRestarts": 9, "rules": [{"action": "FailJobSet", "targetReplicatedJobs": ["b"]}]}, 0, 0, "FailJobSet"),
    ],
)
def test_a_jobset_must_restart_every_job_that_may_fail(
    kube, backend, space, node, failure_policy, restarts, limit, why
):
    owner = add_custom(kube, space, "JobSet", {"failurePolicy": failure_policy}, {"restartsCountTowardsMax": restarts})
    for name, where in [("a", node), ("b", "elsewhere")]:
        labels = {JOBSET_LABEL: "llm", "jobset.sigs.k8s.io/replicatedjob-name": name}
        metadata = {"labels": labels, "ownerReferences": [owner]}
        kube.add_owner(
            "Job", f"{space}/{name}", {"nodeName": where}, metadata=metadata, labels=labels, backoffLimit=limit
        )
    kube.scheduled_pods(space, 2)
    assert backend.job_size(backend.workloads(node)[0]) == 2
    assert assert_evicted_unless(why, kube, backend, node).job == f"{space}/llm"


def replicas(restart_policy, **run_policy):
    return {"pytorchReplicaSpecs": {"Master": {}, "Worker": {"restartPolicy": restart_policy}}, "runPolicy": run_policy}


def volcano(*events, task=()):
    return {"maxRetry": 3, "tasks": [{"policies": task}], "policies": [{"events": events, "action": "RestartJob"}]}


@pytest.mark.parametrize(
    ("kind", "spec", "status", "why"),
    [
        ("PyTorchJob", replicas("OnFailure"), {}, ""),
        ("PyTorchJob", replicas("Never"), {}, "Worker has the restartPolicy Never"),
        ("PyTorchJob", replicas("OnFailure", backoffLimit=0), {}, "backoffLimit of 0"),
        ("PyTorchJob", {"pytorchReplicaSpecs": 3}, {}, "cannot be understood"),
        ("Job", volcano("PodEvicted", "PodFailed"), {"retryCount": 1}, ""),
        ("Job", volcano("*"), {"retryCount": 2}, "maxRetry"),
        ("Job", volcano("PodEvicted"), {}, "PodFailed"),
        ("Job", volcano("*", task=[{"event": "PodEvicted", "action": "AbortJob"}]), {}, "PodEvicted"),
    ],
)
def test_kubeflows_and_volcanos_rules_are_read(kube, backend, space, node, kind, spec, status, why):
    kube.add_pod(f"{space}/llm-worker-0", node, owner=add_custom(kube, space, kind, spec, status))
    assert_evicted_unless(why, kube, backend, node)


@pytest.mark.parametrize("kind", ["ray.io/RayCluster", "kubeflow.org/MPIJob", "argoproj.io/Workflow"])
def test_an_owner_that_cannot_be_judged_needs_the_annotation(kube, backend, space, node, kind):
    group, kind = kind.split("/")
    owner = {"apiVersion": f"{group}/v1", "kind": kind, "name": "llm", "uid": str(uuid.uuid4())}
    kube.add_pod(f"{space}/a", node, owner=owner)
    kube.add_pod(f"{space}/b", node, owner=owner, annotations={SAFE_TO_EVICT: "true"})
    unknown, allowed = backend.workloads(node)
    assert f"nothing shows that {kind} llm" in refusal(backend, unknown)
    assert refusal(backend, allowed) == ""


def test_services_are_told_from_jobs_and_from_what_belongs_to_the_node(kube, backend, space, node):
    here, other = {"nodeSelector": {"team": space}}, [{"key": "other", "operator": "Exists"}]
    for kind, name, pod, labels in [
        ("Deployment", "dns", here | {"tolerations": other}, {}),
        ("Deployment", "operator", here | TOLERANT, {}),
        ("Deployment", "pinned", {"nodeName": node}, {}),
        ("Deployment", "pinned-gpu", {"nodeName": node} | WITH_GPUS, {}),
        ("Deployment", "tolerant-gpu", here | TOLERANT | WITH_GPUS, {}),
        ("StatefulSet", "store", here, {}),
        ("StatefulSet", "ranks", here, {JOB_LABEL: "llm"}),
        ("Job", "tolerant-job", here | TOLERANT, {}),
    ]:
        kube.add_owner(kind, f"{space}/{name}", pod, labels=labels)
    kube.scheduled_pods(space, 8)
    policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "name": "policy", "uid": str(uuid.uuid4())}
    kube.add_pod(f"{space}/nvidia-cuda-validator-x2k4p", node, owner=policy, spec={"nodeName": node} | WITH_GPUS)
    kube.add_pod(f"{space}/bare", node, owner=None, spec={"nodeName": node})
    assert {each.job.partition("/")[2]: (each.kind, each.ignores_cordon) for each in backend.workloads(node)} == {
        "dns": ("service", False),
        "pinned-gpu": ("service", True),
        "tolerant-gpu": ("service", True),
        "store": ("service", False),
        "llm": ("job", False),
        "tolerant-job": ("job", True),
        "bare": ("job", False),
    }


def test_only_what_ignores_the_cordon_comes_back(kube, backend, space, node):
    exact = {"tolerations": [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]}
    start(kube, space, "Deployment", "meek", WITH_GPUS)
    start(kube, space, "Deployment", "stubborn", WITH_GPUS | exact, count=2)
    backend.cordon(backend.node(node), "draining", "hot")
    meek, stubborn = backend.workloads(node)
    assert (meek.ignores_cordon, stubborn.ignores_cordon) == (False, True)
    assert (refusal(backend, meek), refusal(backend, stubborn)) == ("", "")
    kube.scheduled_pods(space, 1)
    assert [each.job for each in backend.workloads(node) if not each.is_leaving] == [stubborn.job]


def test_jobs_are_named_by_their_owners_and_a_guess_never_joins_two(kube, backend, space, node):
    jobs = ["sweep", "sweep-1", "sweep-2", "nightly-29456789", "nightly-29456799", "l" * 58 + "a", "l" * 58 + "b"]
    here = {"nodeSelector": {"team": space}}
    for name in jobs:
        mode = "Indexed" if name == "sweep" else "NonIndexed"
        kube.add_owner("Job", f"{space}/{name}", here, parallelism=2, completions=2, completionMode=mode)
    for kind, name in [("Deployment", "serve"), ("Deployment", "d" * 60), ("StatefulSet", "db-1")]:
        more = {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {}
        kube.add_owner(kind, f"{space}/{name}", here, replicas=2, **more)
    pods = kube.scheduled_pods(space, 20)
    named = {each.uid: each.job for each in backend.workloads(node)}
    owners = {}
    for meta in (pod.metadata for pod in pods):
        guess = job_of_pod(space, meta.name, index=(meta.annotations or {}).get(INDEX, ""))
        for name in (named[meta.uid], guess):
            assert owners.setdefault(name, meta.ownerReferences[0].uid) == meta.ownerReferences[0].uid
    assert len(set(named.values())) == 10
    assert {f"{space}/{name}" for name in (*jobs, "serve", "db-1")} < set(named.values())

    for job in ("sweep-1", "db-1-0"):  # the second is a guess
        backend.tell_job(f"{space}/{job}", "JobBlame", job)
    told = [(pod.metadata.annotations or {}).get(NOTICE) for pod in kube.client.list(Pod, namespace=space)]
    assert list(filter(None, told)) == ["JobBlame: db-1-0", "JobBlame: sweep-1", "JobBlame: sweep-1"]


def test_diagnose_asks_where_a_jobs_pods_ran(kube, space, tmp_path):
    for index, node in ((1, f"{space}-a"), (0, f"{space}-b")):
        kube.add_node(node)
        marks = {"labels": {JOB_LABEL: "train"}, "annotations": {INDEX: str(index)}}
        kube.add_pod(f"{space}/train-{index}", node, owner=None, spec=WITH_GPUS, **marks)
    options = ("--job", f"{space}/train", "--kubeconfig", kube.kubeconfig_for("reader", documented_role()), "--json")
    for prefix, node in (("[rank1]:", "a"), ("[pod/train-0/main]", "b")):
        (log := tmp_path / "job.log").write_text(f"{prefix} KeyError: 'labels'\n")
        assert run("diagnose", log, *options).records[0]["hosts"] == [f"{space}-{node}"]
