"""What the chart renders, with no cluster."""

import re
from importlib.metadata import version

import pytest
import yaml

from fleethealth.infra.http.server import check_settings
from fleethealth.infra.stopping import ROLE_STOP_SECONDS
from fleethealth.roles import RUNNERS
from support.chart import CHART, EVERYTHING, LEAST, ROOT, as_process, helm, pods, render


@pytest.mark.parametrize(
    ("values", "absent"),
    [({}, {"metrics"}), (EVERYTHING, set()), ({"agent": {"enabled": False}}, {"agent", "metrics"})],
    ids=["least", "everything", "no agents"],
)
def test_it_lints_and_each_container_has_a_good_command_and_good_settings(values, absent, tmp_path, settings_of):
    linted = helm(tmp_path, "lint", "--strict", CHART, values=(LEAST, values))
    assert linted.returncode == 0, linted.stdout
    objects = render(tmp_path, values)
    assert set(pods(objects)) == {*RUNNERS, "setup", "agent"} - absent
    for role, pod in pods(objects).items():
        assert pod["spec"]["terminationGracePeriodSeconds"] > ROLE_STOP_SECONDS
        settings = settings_of(*as_process(objects, role, tmp_path / role))
        if role == "agent":
            assert (settings.agent.host, settings.agent.host_root) == ("gpu-1", str(tmp_path / "agent/host"))
            assert settings.url.endswith("://fleethealth-gateway.health.svc:8470")
        else:
            check_settings(settings.http)
            assert settings.mode == ("repair" if values is EVERYTHING else "observe")
            assert settings.pages.labels == (values["settings"]["pages"]["labels"] if values is EVERYTHING else {})


def test_its_version_is_the_packages():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("fleethealth")
    for file in ("infra/docker/Dockerfile", "infra/docker/compose.yaml", "docs/deployment.md"):
        tags = re.findall(r"fleethealth[:-](\d+\.\d+\.\d+)", (ROOT / file).read_text())
        assert set(tags) == {version("fleethealth")}, file


def test_secrets_and_tokens_reach_only_the_roles_that_need_them(tmp_path):
    objects = render(tmp_path, EVERYTHING)
    specs = {role: pod["spec"] for role, pod in pods(objects).items()}
    secrets = {
        role: {volume["secret"]["secretName"] for volume in spec["volumes"] if "secret" in volume}
        for role, spec in specs.items()
    }
    assert secrets == {
        **{role: {"kafka"} for role in ("scanner", "triage", "metrics", "setup")},
        **{role: {"kafka", "keys", "tls"} for role in ("gateway", "api")},
        "controller": {"kafka", "bmc"},
        "agent": {"ca"},
    }
    assert "Secret" not in {each["kind"] for each in objects}
    assert {role for role, spec in specs.items() if spec["automountServiceAccountToken"]} == {"controller", "setup"}
    for role, spec in specs.items():
        (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
            "nodeSelectorTerms"
        ]
        operator = "Exists" if role == "agent" else "DoesNotExist"
        assert term["matchExpressions"][0] == {"key": "nvidia.com/gpu.present", "operator": operator}


def test_only_an_agent_with_a_runtime_class_asks_the_runtime_for_gpus(tmp_path):
    def seen(**agent):
        objects = render(tmp_path, {"agent": agent})
        spec, (_, environ) = pods(objects)["agent"]["spec"], as_process(objects, "agent", tmp_path / "agent")
        return spec.get("runtimeClassName"), environ["NVIDIA_VISIBLE_DEVICES"], spec["nodeSelector"]

    client = {"nvidia.com/gpu.deploy.client": "true"}
    assert seen() == (None, "void", {})
    assert seen(runtimeClassName="nvidia", nodeSelector=client) == ("nvidia", "all", client)


def test_a_change_of_settings_rolls_the_pods_that_read_them_and_no_others(tmp_path):
    before = pods(render(tmp_path))

    def rolled(values):
        return {role for role, pod in pods(render(tmp_path, values)).items() if pod != before[role]}

    assert rolled({"settings": {"budget": {"max_cordoned": "5%"}}}) == set(before) - {"agent"}
    assert rolled({"agent": {"settings": {"agent": {"gpu_count": 4}}}}) == {"agent"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": ""}, "image"),
        ({"keySecret": ""}, "keySecret"),
        ({"settings": {"bootstrap": ""}}, "bootstrap"),
        ({"settings": {"mode": "fix"}}, "mode"),
        ({"settings": {"http": {"port": 80}}}, "http"),
        ({"scanner": {"replica": 2}}, "replica"),
        ({"agent": {"namespace": "GPU agents"}}, "namespace"),
        ({"agent": {"namespace": "fleethealth-loads"}, "loads": {"enabled": True}}, "agent.namespace must not"),
        ({"agent": {"secretMounts": ["keys"]}}, "must not reach GPU nodes"),
        ({"agent": {"env": [{"name": "K", "valueFrom": {"secretKeyRef": {"name": "keys"}}}]}}, "must not reach"),
    ],
)
def test_bad_values_are_refused_by_name(values, named, tmp_path):
    done = helm(tmp_path, "template", CHART, values=(LEAST, values))
    assert done.returncode == 1
    assert named in done.stderr
