"""The chart on a real API server. With no kubelet, its containers' commands run as local processes."""

import http.client
import itertools
import json
import re
import ssl
import sys
import uuid

import msgspec
import pytest
import trustme
import yaml
from lightkube import ApiError
from lightkube.models.authentication_v1 import TokenRequestSpec
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.apps_v1 import DaemonSet, Deployment
from lightkube.resources.authorization_v1 import SelfSubjectRulesReview
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import ConfigMap, Namespace, Node, Pod, ServiceAccount

from fleethealth.consumers.controller.backends.kubernetes_load_pods import pod_of
from fleethealth.infra.http.tokens import Holder, Keys
from fleethealth.infra.kafka.broker import free_port
from fleethealth.infra.processes import Child
from fleethealth.roles import RUNNERS
from fleethealth.schemas.load_jobs import LoadJob
from fleethealth.schemas.load_settings import LoadJobs
from support.chart import CHART, EVERYTHING, LEAST, ROOT, as_process, helm, pods, render
from support.kube import Kube, client_of
from support.live import wait_for

ENFORCE = "pod-security.kubernetes.io/enforce"


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    """As on GKE, a pod of a system class needs a quota."""
    folder = tmp_path_factory.mktemp("kube")
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    api = {"apiVersion": "apiserver.config.k8s.io/v1"}
    quota = api | {
        "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{"resource": "pods", "matchScopes": [scope]}],
    }
    admission = api | {"kind": "AdmissionConfiguration", "plugins": [{"name": "ResourceQuota", "configuration": quota}]}
    (folder / "admission.yaml").write_text(yaml.safe_dump(admission))
    flags = ["--admission-control-config-file=admission.yaml"]
    with Kube(folder, server_flags=flags, controllers=["daemonset"]) as cluster:
        yield cluster


def install(kube, folder, namespace, *values, release="fleethealth"):
    arguments = ("upgrade", "--install", release, CHART, f"--namespace={namespace}", "--create-namespace")
    done = helm(folder, *arguments, values=(LEAST, *values), kubeconfig=kube.settings["kubeconfig"])
    assert done.returncode == 0, done.stderr
    assert "unknown field" not in done.stderr


def kubeconfig_of(kube, namespace, account):
    request = ServiceAccount.Token(metadata=ObjectMeta(name=account), spec=TokenRequestSpec(audiences=[]))
    token = kube.client.create(request, account, namespace=namespace).status.token
    return kube.write_kubeconfig(f"{namespace}-{account}", {"token": token})


def spelled_out(rules):
    return {each for rule in rules for each in itertools.product(rule["apiGroups"], rule["resources"], rule["verbs"])}


def granted(kube, namespace, account):
    """What the server says that the account may do, beyond asking about itself."""
    client = client_of(kubeconfig_of(kube, namespace, account))
    status = client.create(SelfSubjectRulesReview.from_dict({"spec": {"namespace": namespace}})).status
    client.close()
    rules = spelled_out(rule.to_dict() for rule in status.resourceRules)
    return {rule for rule in rules if not rule[1].startswith("selfsubject")}


def test_permissions_follow_the_mode_through_upgrades(kube, tmp_path):
    page = (ROOT / "docs/kubernetes.md").read_text()
    documented = spelled_out(next(yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]))["rules"])
    elsewhere = {"mode": "repair", "scheduler": {"kind": "kubernetes", "kubeconfig": "/secrets/west/kubeconfig"}}
    following = {("", "nodes", verb) for verb in ("get", "list", "watch")}
    for values, expected in [
        ({"setup": {"inventoryConfigMap": "hosts"}}, following),
        (EVERYTHING, documented),
        ({"settings": {"clusters": {"west": elsewhere}}}, following),
        ({"settings": {"clusters": {"east": {"mode": "cordon"}}}}, documented),
        ({"settings": {"mode": "simulate"}, "setup": {"fromScheduler": True}}, following),
    ]:
        install(kube, tmp_path, "modes", values)
        wait_for(lambda rules=expected: granted(kube, "modes", "fleethealth-controller") == rules, f"{expected}", 20)
    assert granted(kube, "modes", "fleethealth-setup") == {("", "nodes", "list")}
    accounts = {account.metadata.name for account in kube.client.list(ServiceAccount, namespace="modes")}
    assert accounts == {"fleethealth-controller", "fleethealth-setup"}


def test_the_longest_release_name_installs(kube, tmp_path):
    install(kube, tmp_path, "long", EVERYTHING, release="a" * 53)


def add_namespace(kube, name, level):
    kube.client.create(Namespace(metadata=ObjectMeta(name=name, labels={ENFORCE: level})))


def installed_pods(kube, namespace):
    """Pod templates by role, as the API server has stored them."""
    kinds = (Deployment, DaemonSet, Job)
    templates = [each.spec.template.to_dict() for kind in kinds for each in kube.client.list(kind, namespace=namespace)]
    return {template["spec"]["containers"][0]["name"]: template for template in templates}


def create_pod(kube, namespace, template):
    """Admission refuses pods. It only warns of the workloads that would make them."""
    metadata = template["metadata"] | {"name": f"pod-{uuid.uuid4().hex[:8]}", "namespace": namespace}
    return kube.client.create(Pod.from_dict({"metadata": metadata, "spec": template["spec"]}))


def load_pod(settings):
    job = LoadJob("test", "east", ("gpu-1",), ("fleethealth", "load"), 60)
    return pod_of(job, 0, {"nvidia.com/gpu": "8"}, ("", 29500), "site", msgspec.convert(settings, LoadJobs))


def test_servers_and_setup_are_admitted_as_restricted_and_agents_only_as_privileged(kube, tmp_path):
    for name, level in (("servers", "restricted"), ("agents", "privileged")):
        add_namespace(kube, name, level)
    own = {"agent": {"namespace": "agents"}, "setup": {"inventoryConfigMap": "hosts"}, "loads": {"enabled": True}}
    install(kube, tmp_path, "servers", EVERYTHING, own, {"gpuNodeLabel": "example.org/none"})
    servers, agents = installed_pods(kube, "servers"), installed_pods(kube, "agents")
    assert (set(servers), set(agents)) == ({*RUNNERS, "setup"}, {"agent"})
    for namespace, templates in (("servers", servers), ("agents", agents)):
        for template in templates.values():
            create_pod(kube, namespace, template)
        assert len(list(kube.client.list(Pod, namespace=namespace))) == len(templates)
    settings = kube.client.get(ConfigMap, "fleethealth-agent", namespace="agents").data["settings.json"]
    assert json.loads(settings)["url"] == "https://fleethealth-gateway.servers.svc:8470"

    assert create_pod(kube, "fleethealth-loads", load_pod({"image": "load"})).metadata.uid
    for namespace, level in (("servers", "restricted"), ("fleethealth-loads", "baseline")):
        with pytest.raises(ApiError, match=f'violates PodSecurity "{level}'):
            create_pod(kube, namespace, agents["agent"])


def test_loads_are_admitted_as_restricted_with_the_documented_template(kube, tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (values,) = (yaml.safe_load(block) for block in blocks if "podSecurity: restricted" in block)
    loads = values["settings"]["scheduler"]["loads"]
    loads |= {"namespace": "strict-loads", "priority_class": "strict-load"}
    install(kube, tmp_path, "strict", values, {"agent": {"enabled": False}})
    assert create_pod(kube, "strict-loads", load_pod(loads)).metadata.uid
    with pytest.raises(ApiError, match='violates PodSecurity "restricted'):
        create_pod(kube, "strict-loads", load_pod(loads | {"pod_template": {}}))


def test_an_agent_needs_no_runtime_class_has_its_quota_and_leaves_while_the_operator_pauses_its_node(kube, tmp_path):
    template = pods(render(tmp_path))["agent"]
    with pytest.raises(ApiError, match="insufficient quota"):
        kube.client.create(Pod.from_dict({"metadata": {"name": "a"}, "spec": template["spec"]}), dry_run=True)
    install(kube, tmp_path, "paused", {"gpuNodeLabel": "example.org/gpu"})
    node = kube.add_node("operated", {"example.org/gpu": "yes"})

    def set_label(name, value):
        kube.client.patch(Node, node, {"metadata": {"labels": {f"nvidia.com/gpu.deploy.{name}": value}}})

    def new_agent():
        (pod,) = wait_for(lambda: list(kube.client.list(Pod, namespace="paused")), "an agent")
        return f"paused/{pod.metadata.name}"

    for label, pause in [("client", "paused-for-driver-upgrade"), ("device-plugin", "paused-for-mig-change")]:
        kube.bind(agent := new_agent(), node)
        set_label(label, pause)
        wait_for(lambda agent=agent: kube.pod(agent).metadata.deletionTimestamp, f"the agent to leave for {label}")
        kube.finish_pod(agent)
        set_label(label, "true")
    assert new_agent() != agent


def test_the_containers_commands_run_and_pass_their_probes(kube, bootstrap, tmp_path):
    settings = {
        "bootstrap": bootstrap,
        "prefix": f"test-{uuid.uuid4().hex[:8]}.",
        "mode": "cordon",
        "kafka": {"host_partitions": 1, "cluster_partitions": 1},
        "monitoring": {"remote_write_url": f"http://127.0.0.1:{free_port()}/"},
    }
    agent = {"secretMounts": ["ca"], "settings": {"ca_file": "/secrets/ca/ca.crt", "agent": {"gpu_source": "none"}}}
    values = {"settings": settings, "tlsSecret": "tls", "setup": {"fromScheduler": True}, "agent": agent}
    install(kube, tmp_path, "live", values)
    wait_for(lambda: granted(kube, "live", "fleethealth-setup"), "the role of setup")
    kube.add_node("gpu-1", {"nvidia.com/gpu.present": "true"})
    objects, keys, authority = render(tmp_path, values), Keys(), trustme.CA()
    templates, leaf = pods(objects), authority.issue_cert("127.0.0.1")
    files = {
        "/etc/fleethealth/agent": {"token": keys.issue(Holder("agent", "gpu-1"))},
        "keys": {"keys.json": msgspec.json.encode(keys).decode()},
        "tls": {"tls.crt": leaf.cert_chain_pems[0].bytes().decode(), "tls.key": leaf.private_key_pem.bytes().decode()},
        "ca": {"ca.crt": authority.cert_pem.bytes().decode()},
    }
    trust = ssl.create_default_context(cadata=files["ca"]["ca.crt"])
    ports = {role: {"http": free_port(), "metrics": free_port()} for role in templates}
    (kernel_log := tmp_path / "kmsg").touch()
    children = {}

    def start(role):
        arguments, environ = as_process(objects, role, tmp_path / role, files)
        environ |= {
            "FLEETHEALTH_HTTP_LISTEN": "127.0.0.1",
            "FLEETHEALTH_HTTP_PORT": str(ports[role]["http"]),
            "FLEETHEALTH_MONITORING_LISTEN": "127.0.0.1",
            "FLEETHEALTH_MONITORING_PORT": str(ports[role]["metrics"]),
            "FLEETHEALTH_URL": f"https://127.0.0.1:{ports['gateway']['http']}",
            "FLEETHEALTH_AGENT_KERNEL_LOG": str(kernel_log),
        }
        if account := templates[role]["spec"].get("serviceAccountName"):
            environ["FLEETHEALTH_SCHEDULER_KUBECONFIG"] = kubeconfig_of(kube, "live", account)
        argv = [sys.executable, "-m", "fleethealth", *arguments]
        children[role] = Child(role, argv, tmp_path / f"{role}.log", environ, tmp_path / role)
        children[role].start()

    def passes(role, probe):
        assert children[role].running, children[role].tail()
        get = templates[role]["spec"]["containers"][0][probe]["httpGet"]
        address = "127.0.0.1", ports[role][get["port"]]
        is_tls = get["scheme"] == "HTTPS"
        link = http.client.HTTPSConnection(*address, context=trust) if is_tls else http.client.HTTPConnection(*address)
        try:
            link.request("GET", get["path"])
            return link.getresponse().status == 200
        except ConnectionError:
            return False
        finally:
            link.close()

    try:
        start("setup")
        children["setup"].wait_or_kill(90)
        assert (children["setup"].exit_status, "1 host added" in children["setup"].tail()) == (0, True)
        servers = sorted(templates.keys() - {"setup", "agent"})
        for role in servers:
            start(role)
        for role, probe in itertools.product(servers, ("startupProbe", "readinessProbe", "livenessProbe")):
            wait_for(lambda role=role, probe=probe: passes(role, probe), f"the {probe} of {role}", 120)
        kernel_log.write_text("NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus.\n")
        start("agent")
        wait_for(lambda: kube.node("gpu-1").spec.unschedulable, "the node to be cordoned")
    finally:
        for child in children.values():
            child.kill()
            print(f"--- {child.name}\n{child.tail()[-2000:]}")
