"""The core and its executor follow a real Slurm, in which others are at work too."""

import getpass

import pytest

from fleethealth.infra.kafka.broker import free_port
from support.files import rewrite
from support.rig import Rig
from support.slurm import NODES, SlurmCluster

_POWER_SAVING = """
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=86400
SuspendTimeout=1
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SlurmCluster(tmp_path_factory.mktemp("slurm"), version="24.11") as started:
        yield started


@pytest.fixture
def slurm(cluster, monkeypatch):
    monkeypatch.setenv("PATH", cluster.path)
    cluster.reset()
    return cluster


def rig_for(slurm, scheduler=None, **changes):
    """Only the scheduler lists its hosts."""
    rig = Rig([], scheduler=slurm.settings | {"poll_seconds": 0.15} | (scheduler or {}), **changes)
    for node in NODES:
        rig.until_listed(node)
    return rig


def blame(rig, node, *fault):
    rig.blame(node, *fault)
    rig.until(lambda: rig.host(node).scheduler_cordon == "ours", "the cordon")


def test_others_drains_are_shown_and_counted_and_an_adopted_one_is_repaired(slurm):
    rig = rig_for(slurm, {"adopt": {"^NHC:": "degraded"}}, budget={"max_out_of_service": 1})
    assert (rig.inventory.cluster("n1"), rig.inventory.pool("n1")) == ("testbed", "main")
    slurm.update("n2", "state=down", "reason=a cable")
    rig.until(lambda: rig.host("n2").hold, "the hold")
    blame(rig, "n3")
    assert (rig.host("n2").hold.reason, rig.host("n3").obstacle.limit) == ("a cable", "max_out_of_service")
    rig.give("uncordon", "n3")
    slurm.update("n2", "state=resume")

    slurm.update("n1", "state=drain", "reason=NHC: check_fs_mount: /scratch not mounted")
    rig.agent_does("n1", "reset_gpu")
    rig.agent_does("n1", "burn_in")
    rig.until(lambda: slurm.field("n1", "State") == "IDLE", "its return")
    assert "/scratch not mounted" in rig.outcome.of("verdict", rule="adopted")[0]["reason"]


def test_a_node_under_a_maintenance_reservation_is_left_alone_and_then_tested(slurm):
    rig, options = rig_for(slurm), ("starttime=now", "duration=60", "flags=maint", f"user={getpass.getuser()}")
    slurm.run("scontrol", "create", "reservation", "reservationname=firmware", "nodes=n1", *options)
    slurm.stop_node("n1")
    rig.until(lambda: rig.host("n1").hold, "the reservation")
    silence = rig.blame("n1", "dead", "silence")
    rig.until(lambda: rig.host("n1").scheduler_cordon == "ours", "the cordon")
    assert (rig.host("n1").hold.kind, rig.host("n1").obstacle.kind) == ("maintenance", "maintenance")
    assert rig.outcome.of("order") == []

    slurm.start_node("n1")
    rig.withdraw(silence)
    slurm.run("scontrol", "delete", "reservationname=firmware")
    rig.agent_does("n1", "burn_in")
    rig.until(lambda: slurm.field("n1", "State") == "IDLE", "its return")
    assert rig.pages == []


def test_a_soft_drain_that_one_job_blocks_spares_the_others_until_that_has_ended(slurm):
    blocker, other = slurm.submit("sleep 600", ["n1"], "--no-requeue"), slurm.submit("sleep 600", ["n1"], "--requeue")
    rig = rig_for(slurm, repair={"drain_wait_seconds": 0.1, "checkpoint_seconds": 0})
    rig.blame("n1", "nvlink")
    rig.until(lambda: rig.pages, "the page")
    rig.for_polls(5)
    assert (f"job {blocker} " in rig.pages[0], slurm.job(other, "State")) == (True, "RUNNING")
    slurm.run("scancel", blocker)
    rig.until_handed("n1", "reset_gpu")
    assert slurm.job(other, "State") == "PENDING"


def test_a_rolling_reboot_does_not_vouch_for_a_cordoned_node(slurm):
    rig = rig_for(slurm, mode="cordon")
    blame(rig, "n1")
    slurm.run("scontrol", "reboot", "asap", "nextstate=resume", "n1")
    rig.until(lambda: "REBOOT_ISSUED" in slurm.field("n1", "State"), "the reboot")
    slurm.stop_node("n1")
    slurm.start_node("n1", rebooted=True)
    rig.until(lambda: any("is put back" in each.reason for each in rig.events), "the cordon to go back on")
    assert (rig.host("n1").state, slurm.node("n1")[1].startswith("fleethealth:")) == ("cordoned", True)
    slurm.update("n1", "state=resume")
    rig.until_state("n1", "healthy")


def test_a_job_that_starts_on_a_resumed_quarantined_node_pages(slurm):
    rig = rig_for(slurm)
    rig.give("quarantine", "n1")
    rig.until_state("n1", "quarantined")
    rig.until(lambda: "quarantined" in slurm.node("n1")[1], "the reason")
    rig.for_polls(2)
    job = slurm.submit("sleep 600", wait=False)
    slurm.update("n1", "state=resume")
    slurm.wait_for_state(job, "RUNNING")
    rig.until(lambda: rig.pages and slurm.node("n1")[0] == "draining", "the page and the cordon")
    assert rig.pages == [f"it is quarantined, and work has landed on it: {job}"]
    slurm.run("scancel", job)
    rig.until(lambda: rig.host("n1").stray_work is None, "the job to go")


def test_a_node_that_is_powered_down_rests(tmp_path):
    with SlurmCluster(tmp_path, _POWER_SAVING) as slurm:
        rig = rig_for(slurm, hooks={"reboot": {"command": ["touch", str(tmp_path / "rebooted")]}})
        slurm.update("n1", "state=power_down")
        rig.until(lambda: rig.inventory.absence("n1") == "asleep", "it to be powered down")
        slurm.stop_node("n1")
        rig.blame("n1", "dead", "silence")
        rig.skip(3600)
        rig.for_polls(5)
        assert "POWER" in slurm.field("n1", "State")
        assert (rig.outcome.moves, rig.pages, rig.inventory.budget_size()) == ([], [], 2)
        assert not (tmp_path / "rebooted").exists()


def test_a_node_that_comes_back_short_of_a_gpu_stays_ours_and_returns_with_it(tmp_path, monkeypatch):
    gpus = "NodeName=g1 Name=gpu File=/dev/null\n", "NodeName=g1 Name=gpu File=/dev/zero\n"
    more = f"GresTypes=gpu\nNodeName=g1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} Gres=gpu:2"
    with SlurmCluster(tmp_path, more, {"gres.conf": "".join(gpus)}, version="24.11") as slurm:
        monkeypatch.setenv("PATH", slurm.path)
        slurm.start_node("g1")
        rig = Rig([], scheduler=slurm.settings | {"poll_seconds": 0.15})

        def restart_with(count):
            slurm.stop_node("g1")
            (tmp_path / "gres.conf").write_text("".join(gpus[:count]))
            slurm.start_node("g1")
            rig.until(lambda: ("INVALID_REG" in slurm.field("g1", "State")) == (count == 1), "it to register")

        rig.until_listed("g1")
        rig.blame("g1")
        rig.agent_does("g1", "reset_gpu", "failed")
        rig.agent_does("g1", "reboot", "began")
        restart_with(1)
        rig.says("g1", boot_id="boot-2")
        rig.agent_does("g1", "burn_in", "failed")
        rig.until_state("g1", "quarantined")
        assert (len(rig.outcome.of("ticket")), rig.host("g1").scheduler_cordon) == (1, "ours")

        restart_with(2)
        rig.give("release", "g1")
        rig.agent_does("g1", "burn_in")
        rig.until(lambda: slurm.field("g1", "State") == "IDLE", "its return")


def test_a_node_that_is_added_drained_gets_no_job_until_it_has_passed(tmp_path):
    """Slurm takes `State` from slurm.conf again at each reconfiguration, so it is taken out after the first."""
    with SlurmCluster(tmp_path, version="24.11", nodes=1) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", slurm.path)
        rig = Rig([], scheduler=slurm.settings | {"poll_seconds": 0.15}, repair={"test_new_hosts": True})
        rig.until_listed("n1")
        node = f"PartitionName=new Nodes=n9\nNodeName=n9 NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()}"
        before = slurm.conf.read_text()
        rewrite(slurm.conf, f'{before}\n{node} State=DRAIN Reason="fleethealth: new"\n')
        slurm.run("scontrol", "reconfigure")
        slurm.start_node("n9")
        assert "DRAIN" in slurm.field("n9", "State")
        rewrite(slurm.conf, f"{before}\n{node}\n")
        job = slurm.submit("true", ["n9"], "--partition=new", wait=False)
        rig.until_listed("n9")
        rig.until_handed("n9", "burn_in")
        assert slurm.job(job, "State") == "PENDING"
        rig.agent_does("n9", "burn_in")
        rig.until(lambda: slurm.job(job, "State") == "COMPLETED", "the job")
        slurm.run("scontrol", "reconfigure")
        assert ("DRAIN" in slurm.field("n9", "State"), rig.pages, rig.outcome.not_healthy) == (False, [], {})
