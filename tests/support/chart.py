"""Real Helm on the chart, and a folder that stands in for a container's mounts."""

import json
import re
import subprocess
from functools import partial
from pathlib import Path

import yaml

from support.programs import need_program

ROOT = Path(__file__).parents[2]
CHART = ROOT / "infra/helm/fleethealth"
LEAST = {"image": "fleethealth:0.2.0", "keySecret": "keys", "settings": {"bootstrap": "kafka:9092"}}
EVERYTHING = {
    "tlsSecret": "tls",
    "imagePullSecrets": ["pull"],
    "secretMounts": ["kafka"],
    "env": [{"name": "FLEETHEALTH_PREFIX", "value": "east."}],
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "podAnnotations": {"example.org/scrape": "true"},
    "settings": {
        "mode": "repair",
        "budget": {"max_cordoned": 12},
        "repair": {"history_seconds": 2_592_000},
        "redfish": {"credentials_file": "/secrets/bmc/credentials.toml"},
        "monitoring": {"remote_write_url": "http://prometheus:9090/api/v1/write"},
        "pages": {"labels": {"team": 'a: "b"\n{{ c }}'}},
    },
    "setup": {"fromScheduler": True},
    "gateway": {"serviceType": "LoadBalancer"},
    "controller": {"secretMounts": ["bmc"]},
    "agent": {"secretMounts": ["ca"], "runtimeClassName": "", "settings": {"agent": {"gpu_count": 8}}},
}


def helm(folder, *arguments, values=(), kubeconfig=None):
    """It sees no cluster but that of `kubeconfig`."""
    argv = [need_program("helm"), *map(str, arguments)]
    for number, each in enumerate(values):
        (file := folder / f"values-{number}.json").write_text(json.dumps(each))
        argv.append(f"--values={file}")
    environ = {"HOME": str(folder), "KUBECONFIG": kubeconfig or "/dev/null"}
    return subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=120, check=False)


def render(folder, *values, release="fleethealth"):
    done = helm(folder, "template", release, CHART, "--namespace=health", values=(LEAST, *values))
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def pods(objects):
    """Pod templates by role."""
    templates = [each["spec"]["template"] for each in objects if each["kind"] in ("Deployment", "DaemonSet", "Job")]
    return {template["spec"]["containers"][0]["name"]: template for template in templates}


def as_process(objects, role, root, files=None):
    """A container's arguments and variables, with its mounts moved under `root`.

    `files` fills volumes from outside the chart, by the name of the Secret or ConfigMap, or by the host path.
    """
    pod = pods(objects)[role]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    files = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"} | (files or {})

    tops = "|".join({path.split("/")[1] for path in mounts.values()})
    moved = partial(re.compile(rf'(?:^|(?<=["=]))(?=/(?:{tops})\b)').sub, str(root))
    for volume in pod["volumes"]:
        (source,) = (value for key, value in volume.items() if key != "name")
        (folder := root / mounts[volume["name"]].lstrip("/")).mkdir(parents=True, exist_ok=True)
        for name, text in files.get(source.get("name") or source.get("secretName") or source.get("path"), {}).items():
            (folder / name).write_text(moved(text))
    environ = {}
    for variable in container["env"]:
        is_node_name = variable.get("valueFrom") == {"fieldRef": {"fieldPath": "spec.nodeName"}}
        environ[variable["name"]] = "gpu-1" if is_node_name else moved(variable["value"])
    return [moved(argument) for argument in container["args"]], environ
