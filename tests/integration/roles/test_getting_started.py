"""docs/getting-started.md, word for word."""

import os
import shutil
import uuid
from pathlib import Path

import pytest

from support.guide import Reader, is_as_shown, steps_by_heading
from support.kube import Kube
from support.live import wait_for
from support.programs import need_program
from support.slurm import SlurmCluster

ROOT = Path(__file__).parents[3]
STEPS = steps_by_heading((ROOT / "docs" / "getting-started.md").read_text())
MODES = ("Observe", "Cordon", "Repair")

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "clone" / "examples")
    return tmp_path / "clone"


@pytest.fixture
def reader(clone, bootstrap):
    reader = Reader(STEPS, clone, bootstrap, f"test-{uuid.uuid4().hex[:8]}.")
    yield reader
    reader.press_ctrl_c()


def test_every_section_with_commands_is_followed_below_except_the_installation():
    on_clusters = [f"{mode} on {scheduler}" for scheduler in ("Slurm", "Kubernetes") for mode in MODES]
    assert list(STEPS) == ["Install", "Replay last month's logs", *MODES, "Go back", *on_clusters]


@pytest.mark.parametrize(
    ("shown", "printed", "is_same"),
    [
        ("a\n...\nd\n", "a\nb\nc\nd\n", True),
        ("a ... d\n", "a b c d\n", True),
        ("a ... d\n", "a b\nc d\n", False),
        ("a\n", "a\nb\n", False),
        ("...\nb\n", "ab\n", False),
        ("", "a\n", False),
        ("2026-01-01 00:00:00Z a\n", "2026-01-01 00:00:01Z a\n", False),
    ],
)
def test_only_what_is_marked_may_differ(shown, printed, is_same):
    assert is_as_shown(shown, printed) == is_same


def test_with_no_cluster(reader, clone):
    def marks():
        return sorted(path.name for path in (clone / "trial" / "marks").iterdir())

    reader.follow("Replay last month's logs")
    reader.follow("Observe")
    assert marks() == []
    reader.follow("Cordon")
    assert marks() == ["gpu-003.cordoned"]
    reader.follow("Repair")
    reader.follow("Go back")
    wait_for(lambda: marks() == ["gpu-003.reset", "gpu-003.tested"], "the last cordon to be lifted")


def test_on_slurm(reader, tmp_path):
    with SlurmCluster(tmp_path / "slurm") as slurm:

        def updated_nodes():
            log = slurm.daemons["slurmctld"].log.read_text()
            return [node for node in slurm.nodes if f"update_node: node {node} " in log]

        reader.environ["SLURM_CONF"] = str(slurm.conf)
        bystander = slurm.submit("sleep infinity", ["n2"])

        reader.follow("Observe on Slurm")
        assert (slurm.node("n1"), updated_nodes()) == (("idle", ""), [])

        reader.follow("Cordon on Slurm")
        waiting = slurm.submit("sleep infinity", ["n1"], wait=False)
        assert (slurm.node("n1")[0], slurm.job(waiting, "State")) == ("drained", "PENDING")
        slurm.run("scancel", waiting)

        reader.follow("Repair on Slurm")
        reader.press_ctrl_c()
        slurm.submit("sleep infinity", ["n1"])  # returns once the job runs there
        assert updated_nodes() == ["n1"]
        assert (slurm.job(bystander, "State"), slurm.job(bystander, "RestartCnt")) == ("RUNNING", "0")


def test_on_kubernetes(reader, tmp_path):
    kubectl = Path(need_program("kubectl"))
    with Kube(tmp_path / "kube") as kube:

        def versions():
            return [kube.node(node).metadata.resourceVersion for node in nodes]

        reader.environ["KUBECONFIG"] = kube.settings["kubeconfig"]
        reader.environ["PATH"] += f"{os.pathsep}{kubectl.parent}"
        nodes = [kube.add_worker(f"gpu-00{number}") for number in (1, 2, 3)]
        bystander, at_first = kube.add_pod("train", "gpu-002"), versions()

        reader.follow("Observe on Kubernetes")
        assert versions() == at_first

        reader.follow("Cordon on Kubernetes")
        assert kube.node("gpu-001").spec.unschedulable

        reader.follow("Repair on Kubernetes")
        reader.press_ctrl_c()
        node = kube.node("gpu-001")
        assert not node.spec.unschedulable
        assert "fleethealth.io/hold" not in (node.metadata.annotations or {})
        assert versions()[1:] == at_first[1:]
        assert kube.pod("train").metadata.resourceVersion == bystander.metadata.resourceVersion
