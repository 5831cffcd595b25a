"""Slurm's nodes, beyond what test_scheduler_contract.py asks of every scheduler."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

from fleethealth.consumers.controller.backends import slurm_commands
from fleethealth.consumers.controller.backends.scheduler import Node, Workload
from fleethealth.consumers.controller.backends.slurm import Slurm
from fleethealth.consumers.controller.backends.slurm_nodes import looks_like_slurm, sightings_of
from fleethealth.infra.kafka.broker import free_port
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.settings import Scheduler
from support.live import wait_for
from support.slurm import VERSIONS, SlurmCluster

STAY = "sleep 600"
TOPOLOGY = """\
SwitchName=leaf Nodes=n[1-3],g1
SwitchName=unknown Nodes=spare,a-node-with-a-long-name
SwitchName=spine Switches=leaf,unknown
"""
GRES = "NodeName=g1 Name=gpu Type=h100 File=/dev/null\nNodeName=g1 Name=gpu Type=h100 File=/dev/zero\n"
SLEEPER = "a-node-with-a-long-name"


@pytest.fixture(scope="module", params=VERSIONS)
def running_cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "epilog").write_text(f"#!/bin/sh\n! /bin/rm {folder}/fail-$SLURMD_NODENAME\n")
    (folder / "epilog").chmod(0o755)
    # g1 is in no partition.
    more = f"""\
GresTypes=gpu
NodeName=g1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} Gres=gpu:h100:2
NodeName=spare NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} State=FUTURE
NodeName={SLEEPER} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()}
PartitionName=secret Nodes=n3 Hidden=YES
PartitionName=sleepy Nodes={SLEEPER} SuspendTimeout=1 ResumeTimeout=4
TopologyPlugin=topology/tree
SlurmdTimeout=6
MessageTimeout=5
Epilog={folder}/epilog
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=100000
SlurmctldParameters=power_save_interval=1
"""
    files = {"topology.conf": TOPOLOGY, "gres.conf": GRES}
    with SlurmCluster(folder, more, files, request.param, checks_hardware=True) as cluster:
        cluster.start_node("g1", SLEEPER)
        wait_for(lambda: {cluster.field(name, "State") for name in ("g1", SLEEPER)} == {"IDLE"}, "the other nodes")
        yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    monkeypatch.setenv("PATH", running_cluster.path)
    running_cluster.reset()
    return running_cluster


@pytest.fixture
def slurm(cluster):
    return Slurm(Scheduler(**cluster.settings))


def until(slurm, name, **fields):
    def is_so():
        node = slurm.node(name)
        return node == node._replace(**fields) and node

    return wait_for(is_so, f"{name} to have {fields}")


def crash_until_down(cluster, names):
    """Slurm misses a reboot if it counts an answer to its ping before the node registers, so this may take two."""

    def still_up():
        return [name for name in names if cluster.node(name)[0] != "down"]

    def crash():
        for name in (crashing := still_up()):
            cluster.stop_node(name)
        stopped = time.time()
        wait_for(lambda: time.time() > stopped + 1, "a later second")
        cluster.start_node(*crashing, rebooted=True)
        return not still_up()

    wait_for(crash, "Slurm to notice the reboots")


@pytest.mark.parametrize("state", ["drain", "down", "fail"])
def test_a_persons_reason_is_replaced_only_as_it_was_read(cluster, slurm, state):
    reason = "fan, not fleethealth: x\nNodeName=n2\n   State=IDLE"
    cluster.update("n1", f"state={state}", f"reason={reason}")
    for cordon, note in [("none", ""), ("theirs", "NHC: x"), ("schedulers", "Epilog error")]:
        with pytest.raises(Unavailable, match="someone else"):
            slurm.cordon(Node("n1", cordon, note, True), "suspect", "hot")
    slurm.uncordon(Node("n1", "ours", "fleethealth: x", True))
    assert slurm.survey()["n1"].node[:3] == ("n1", "theirs", reason)
    slurm.cordon(slurm.node("n1"), "cordoned", "adopted\nNodeName=n2")
    assert slurm.node("n1")[:3] == ("n1", "ours", "fleethealth: cordoned: adopted NodeName=n2")
    slurm.uncordon(slurm.node("n1"))
    assert slurm.node("n1").cordon == "none"


def test_a_cordon_keeps_its_owner_through_silence_and_a_reboot(cluster, slurm):
    slurm.cordon(slurm.node("n1"), "remediating", "reboot")
    cluster.update("n3", "state=drain", "reason=ana: cables")
    names = ("n1", "n2", "n3")
    boots = [slurm.node(name).boot for name in names]
    for name in names:
        cluster.stop_node(name)
    wait_for(lambda: cluster.node("n2") == ("down*", "Not responding"), "n2 to be set down")
    assert slurm.node("n2") == Node("n2", "none", "Not responding", False, boot=boots[1])
    assert until(slurm, "n1", cordon="ours", is_up=False, boot=boots[0]).note.startswith("fleethealth: remediating")
    until(slurm, "n3", cordon="theirs", is_up=False)

    cluster.start_node(*names, rebooted=True)
    assert [slurm.node(name).cordon for name in names] == ["ours", "schedulers", "theirs"]
    assert slurm.node("n2")[2:4] == ("Node unexpectedly rebooted", True)
    assert not {slurm.node(name).boot for name in names} & {"", *boots}
    slurm.cordon(slurm.node("n2"), "validating", "back")
    for name in ("n1", "n2"):
        slurm.uncordon(slurm.node(name))
    cluster.submit(STAY, ["n1", "n2"])


def test_a_reason_that_was_ours_does_not_hide_a_later_crash(cluster, slurm):
    names = ("n1", "n2")
    for name in names:
        slurm.cordon(slurm.node(name), "validating", "thermal")
    slurm.uncordon(slurm.node("n1"))
    cluster.update("n2", "state=undrain")
    assert "fleethealth" not in cluster.node("n1")[1]
    assert ("fleethealth" in cluster.node("n2")[1]) == (cluster.version == "24.11")
    wait_for(lambda: {cluster.field(name, "State") for name in names} == {"IDLE"}, "the nodes to register")
    crash_until_down(cluster, names)
    assert cluster.node("n1") == ("down", "Node unexpectedly rebooted")
    assert {slurm.node(name)[1:3] for name in names} == {("schedulers", "Node unexpectedly rebooted")}


def test_a_lost_gpu_is_slurms_own_reason_unless_a_person_had_the_node(cluster, slurm):
    def restart_with(gres):
        cluster.stop_node("g1")
        (cluster.folder / "gres.conf").write_text(gres)
        cluster.start_node("g1")
        wait_for(lambda: ("INVALID_REG" in cluster.field("g1", "State")) == (gres != GRES), "g1 to register")

    row = slurm.survey()["g1"].row
    for is_ours_first in (False, True):
        restart_with(GRES.partition("\n")[0])
        if not is_ours_first or cluster.version == "24.11":  # 22.05 keeps the reason that was there
            assert slurm.node("g1").cordon == "schedulers"
            assert slurm.node("g1").note == "gres/gpu count reported lower than configured (1 < 2)"
            assert Slurm(Scheduler(**cluster.settings)).survey()["g1"].row == row
            slurm.cordon(slurm.node("g1"), "remediating", "reboot")
        assert (cluster.field("g1", "Gres"), slurm.survey()["g1"].row) == ("gpu:h100:1", row)
        with pytest.raises(Unavailable, match=r"will not resume g1.*INVALID_REG"):
            slurm.uncordon(until(slurm, "g1", cordon="ours", is_up=True))
        restart_with(GRES)

    cluster.update("g1", "state=drain", "reason=ana: reseating")
    assert slurm.node("g1").cordon == "theirs"
    restart_with(GRES.partition("\n")[0])
    restart_with(GRES)
    assert slurm.node("g1").cordon == "theirs"
    if cluster.version == "24.11":
        assert Slurm(Scheduler(**cluster.settings)).node("g1").cordon == "schedulers"  # the flag has gone
    cluster.update("g1", "state=resume")
    until(slurm, "g1", cordon="none", is_up=True)


def test_a_failed_epilog_is_slurms_own_reason(cluster, slurm):
    (cluster.folder / "fail-n1").touch()
    cluster.submit("true", wait=False)
    slurm.cordon(until(slurm, "n1", cordon="schedulers", note="Epilog error"), "cordoned", "hot")
    assert slurm.node("n1").cordon == "ours"


def test_a_rolling_reboot_lifts_our_cordon_only_with_another_boot(cluster, slurm):
    job = cluster.submit(STAY, ["n1", "n2", "n3"])
    for name in ("n1", "n3"):
        slurm.cordon(slurm.node(name), "cordoned", "hot")
    boots = {slurm.node("n1").boot}
    cluster.run("scontrol", "reboot", "asap", "nextstate=resume", "n[1-2]")
    cluster.run("scontrol", "reboot", "n3")
    assert [slurm.node(name)[1:3] for name in ("n1", "n2")] == [
        ("ours", "fleethealth: cordoned: hot"),
        ("theirs", "Reboot ASAP"),
    ]
    slurm.uncordon(slurm.node("n3"))
    assert (slurm.node("n3").cordon, "REBOOT_REQUESTED" in cluster.field("n3", "State")) == ("none", True)
    cluster.run("scontrol", "cancel_reboot", "n3")

    def cordon_of_n1():
        """As the controller sees it, at as many moments as can be had."""
        node = slurm.node("n1")
        assert node.boot
        assert node.cordon == "ours" or (node.cordon == "none" and node.boot not in boots)
        boots.update([node.boot] if node.cordon == "ours" else [])
        return node.cordon

    cluster.run("scancel", job)
    wait_for(lambda: cordon_of_n1() and "REBOOT_ISSUED" in cluster.field("n1", "State"), "the reboot")
    assert until(slurm, "n2", cordon="theirs", is_up=False).note == "Reboot ASAP : reboot issued"
    assert slurm.node("n1")[1:4] == ("ours", "fleethealth: cordoned: hot : reboot issued", False)
    with pytest.raises(Unavailable, match="rebooting n1"):
        slurm.uncordon(slurm.node("n1"))
    issued = time.time()
    for name in ("n1", "n2"):
        cluster.stop_node(name)
    wait_for(lambda: cordon_of_n1() and time.time() > issued + 1, "a later second")
    with ThreadPoolExecutor(1) as pool:
        lifted = pool.submit(wait_for, lambda: cordon_of_n1() == "none", "Slurm to lift the cordon")
        cluster.start_node("n1", "n2", rebooted=True)
        lifted.result()
    assert slurm.node("n2").cordon == "none"


def test_a_node_that_was_up_is_not_down_for_having_been_resumed(cluster, slurm):
    slurm.cordon(slurm.node("n1"), "validating", "back")
    held = slurm.node("n1")
    cluster.daemons["n1"].send(signal.SIGSTOP)
    try:
        slurm.uncordon(held)
        assert (cluster.field("n1", "State"), cluster.field("n1", "BootTime")) == ("IDLE+NOT_RESPONDING", "None")
        assert slurm.survey()["n1"].node == Node("n1", "none", "", True, boot=held.boot)
    finally:
        cluster.daemons["n1"].send(signal.SIGCONT)


def test_a_boot_outlasts_a_restart_of_slurmd_and_of_the_controller(cluster, slurm):
    def restart_slurmd():
        started = cluster.field("n3", "SlurmdStartTime")
        cluster.stop_node("n3")
        seconds = time.time()
        wait_for(lambda: time.time() > seconds + 1, "another second")
        cluster.start_node("n3")
        wait_for(lambda: cluster.field("n3", "SlurmdStartTime") != started, "n3 to register")

    restart_slurmd()  # an earlier test may have left a pretended boot
    boot = slurm.node("n3").boot
    assert Slurm(Scheduler(**cluster.settings)).node("n3").boot == boot != ""
    restart_slurmd()
    assert slurm.survey()["n3"].node.boot == boot


def test_a_node_is_asleep_from_when_it_powers_down_until_it_fails_to_resume(cluster, slurm):
    spare = slurm.survey()["spare"].node
    assert spare._replace(boot="") == Node("spare", "none", "defined for future use", False, is_asleep=True)
    job = cluster.submit(STAY, [SLEEPER], "--partition=sleepy")
    slurm.cordon(slurm.node(SLEEPER), "cordoned", "hot")
    cluster.update(SLEEPER, "state=power_down_asap")
    assert "POWER_DOWN" in cluster.field(SLEEPER, "State")
    boot = until(slurm, SLEEPER, cordon="ours", is_up=True, is_asleep=False).boot
    cluster.run("scancel", job)
    assert until(slurm, SLEEPER, cordon="none", is_up=False, is_asleep=True).boot != boot  # so not a person's lift
    cluster.stop_node(SLEEPER)
    until(slurm, SLEEPER, cordon="none", note="powered down", is_up=False, is_asleep=True)
    job = cluster.submit(STAY, [SLEEPER], "--partition=sleepy", "--no-requeue", wait=False)
    waking = until(slurm, SLEEPER, note="powering up", is_asleep=True)
    with pytest.raises(Unavailable, match="powering up for a job"):
        slurm.cordon(waking, "cordoned", "hot")
    assert cluster.job(job, "State") == "CONFIGURING"
    failed = until(slurm, SLEEPER, cordon="schedulers", is_up=False, is_asleep=False)
    assert failed.note == "ResumeTimeout reached"
    slurm.cordon(failed, "cordoned", "dead")
    assert not slurm.node(SLEEPER).is_asleep


@contextmanager
def reservations(cluster, **options):
    try:
        for name, words in options.items():
            cluster.run("scontrol", "create", "reservation", f"reservationname={name}", "users=root", *words.split())
        yield
    finally:
        for name in options:
            cluster.run("scontrol", "delete", f"reservationname={name}", check=False)


def test_reservations_are_those_that_hold_a_node_now_or_will(cluster, slurm):
    with reservations(
        cluster,
        now="nodes=n1 starttime=now duration=10 flags=maint",
        everyone="nodes=ALL starttime=now+48hours duration=60 flags=maint,ignore_jobs",
        course="partition=main nodes=ALL starttime=now+2hours duration=30 flags=part_nodes,weekly",
        ahead="nodes=n2 starttime=now+20minutes duration=10 flags=maint,time_float",
        floating="nodes=n3 starttime=now duration=10 flags=time_float",
    ):
        until(slurm, "n1", is_in_maintenance=True, cordon="none")
        first = slurm.survey()
        assert {name: [each.name for each in first[name].reservations] for name in ("n1", "n2", "n3", "g1")} == {
            "n1": ["now", "course", "everyone"],
            "n2": ["course", "everyone"],
            "n3": ["floating", "course", "everyone"],
            "g1": ["everyone"],
        }
        assert [name for name, seen in first.items() if seen.node.is_in_maintenance] == ["n1"]
        assert not slurm.node("n2").is_in_maintenance
        now, course, everyone = first["n1"].reservations
        assert [(each.end_ms - each.start_ms, each.is_for_maintenance) for each in (now, course, everyone)] == [
            (600_000, True), (1_800_000, False), (3_600_000, True),
        ]  # fmt: skip
        assert now.start_ms <= time.time() * 1000 < now.end_ms
        wait_for(lambda: time.time() * 1000 > now.start_ms + 2000, "the floating ones to move")
        assert [slurm.survey()[name] for name in ("n2", "n3")] == [first["n2"], first["n3"]]
    until(slurm, "n1", is_in_maintenance=False)
    assert slurm.survey()["n1"].reservations == ()


def test_a_survey_has_each_nodes_row_and_reads_the_topology_once(slurm):
    with mock.patch.object(slurm_commands, "run", wraps=slurm_commands.run) as run:
        slurm.survey()
        survey = slurm.survey()
    assert [call.args[0][-1] for call in run.call_args_list[-3:]] == ["reservation", "node", "reservation"]
    assert [seen.row for seen in survey.values() if seen.is_wanted] == [
        {"host": "g1", "cluster": "testbed", "link": "leaf", "gpu_type": "h100", "gpu_count": "2"},
    ]
    both = {"host": "n3", "cluster": "testbed", "link": "leaf", "pool": "secret", "partitions": "secret main"}
    assert (survey["n3"].row, survey["n3"].is_wanted) == (both, False)


def test_what_slurm_prints_is_read_back(cluster, slurm):
    slurm.cordon(slurm.node("n1"), "cordoned", "hot")
    cluster.update("n2", "state=down", "reason=ana: State=IDLE", "comment=Partitions=x Reason=y")
    survey = slurm.survey()
    whole = ["scontrol --all show node", "scontrol --all --oneliner show node"]
    whole.append("scontrol --all --json show node" if cluster.version == "24.11" else "sinfo --all --json")
    brief = ["sinfo", "sinfo -l", "sinfo -N", "sinfo -Nl", "sinfo -O partition:12,nodes:6,statelong:12,nodelist:40"]
    columns = ["sinfo -N -o %N|%P|%T|%G|%E", "sinfo -o %P,%N,%t,%D,%G"]
    columns.append("sinfo -N -p main -O nodelist,statecomplete,reason:40")
    for command in whole + brief + columns:
        text = cluster.run(*command.split())
        read = sightings_of(text)
        assert looks_like_slurm(text), command
        assert [read[name].node.cordon != "none" for name in ("n1", "n2", "n3")] == [True, True, False], command
        assert read.keys() <= survey.keys(), command
        if command in whole or "%E" in command or "reason" in command:
            assert [read[name].node[:4] for name in ("n1", "n2")] == [survey[name].node[:4] for name in ("n1", "n2")]
        if command in whole:
            assert read["n3"].row | {"cluster": "testbed", "link": "leaf"} == survey["n3"].row, command
        elif command in brief:
            assert (read["n1"].row["pool"], read[SLEEPER].row["pool"]) == ("main", "sleepy"), command
    for command in ("sinfo -N -O nodelist,statelong", "sinfo -N -O statelong,nodelist", "sinfo -N -o %12N_%T"):
        text = cluster.run(*(word.replace("_", " ") for word in command.split()))
        with pytest.raises(BadInput, match=r"line \d+: NODELIST: 'a-node-with.* cut short"):
            sightings_of(text)


def test_no_name_widens_a_command(cluster, slurm):
    job = cluster.submit(STAY)
    for name in ("ALL", "all", "n[1-3]", "n1,n2", "-x", "", "n1 n2", "n1\n", "n\0", "localhost", "n9"):
        assert (slurm.node(name), slurm.workloads(name)) == (None, [])
        with pytest.raises(Unavailable, match="no node"):
            slurm.cordon(Node(name, "none", "", True), "suspect", "x")
    for name in ("ALL", f"{job},{job}", f"[{job}]", "-x", "", "0", "root/python", "999999", str(2**32 + int(job))):
        slurm.tell_job(name, "Blamed", "x")
        slurm.evict(Workload(name, name), may_cancel=True, force=False)
    assert [slurm.node(name).cordon for name in ("n1", "n2", "n3")] == ["none"] * 3
    assert (cluster.job(job, "State"), cluster.job(job, "admin_comment")) == ("RUNNING", "(null)")


@pytest.mark.parametrize(("script", "message"), [("echo what", "cannot understand"), ("exit 1", "status 1")])
def test_a_bad_answer_is_never_an_empty_one(tmp_path, monkeypatch, script, message):
    for name in ("scontrol", "squeue", "scancel"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    slurm, workload = Slurm(Scheduler(kind="slurm")), Workload("1", "1")
    for call in (
        lambda: slurm.node("n1"), slurm.survey, lambda: slurm.workloads("n1"), lambda: slurm.rescue(workload),
        lambda: slurm.evict(workload, may_cancel=False, force=False), lambda: slurm.tell_job("1", "Blamed", "x"),
    ):  # fmt: skip
        with pytest.raises(Unavailable, match=message):
            call()
