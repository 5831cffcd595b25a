"""A real broker whose clock jumps an hour ahead and comes back."""

import subprocess
import threading
import time

import pytest

from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.broker import LocalBroker
from fleethealth.infra.processes import stop_all
from fleethealth.schemas.settings import Settings
from support import build
from support.files import rewrite
from support.live import Live, wait_for
from support.programs import need_program

HOUR_MS = 3_600_000
HOSTS = build.hosts(12, rack=lambda n: f"rack-{n}")
SETTINGS = {
    "budget": build.NO_LIMITS,
    "repair": {"hold_seconds": 0},
    # Half of the jump, so a burn-in that believed the clock would end.
    "simulation": {"drain_seconds": 0, "repair_seconds": 0, "burn_in_seconds": 1800},
    "rules": {"silence": {"silent_seconds": 9, "dead_seconds": 12, "second_dead_seconds": 600}},
}


@pytest.fixture
def shifted(tmp_path, monkeypatch):
    """A system whose broker adds the offset in `clock_file` to its wall clock, and leaves its monotonic one alone."""
    argv = [need_program("faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
    library = subprocess.run(argv, capture_output=True, text=True, check=True).stdout.strip()
    (clock_file := tmp_path / "clock").write_text("+0")
    broker = LocalBroker(tmp_path / "kafka", short_lived=True)
    with monkeypatch.context() as environment:
        environment.setenv("LD_PRELOAD", library)
        environment.setenv("FAKETIME_TIMESTAMP_FILE", str(clock_file))
        environment.setenv("FAKETIME_CACHE_DURATION", "1")
        environment.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        environment.setenv("FAKETIME_FORCE_MONOTONIC_FIX", "0")  # with it, the JVM's timed waits spin
        broker.start()
    with Live(Settings(bootstrap=broker.bootstrap), tmp_path) as live:
        live.clock_file = clock_file
        yield live
    broker.process.kill()


@pytest.fixture
def dead(shifted):
    """The hosts that send no heartbeats. The others send one a second."""
    shifted.configure(HOSTS, **SETTINGS)
    dead, done, reporter = set(), threading.Event(), shifted.reporter

    def beat():
        while not done.wait(1):
            for host in {listed.host for listed in HOSTS} - dead:
                reporter.heartbeat(host=host, ecc_errors=0)

    (thread := threading.Thread(target=beat)).start()
    yield dead
    done.set()
    thread.join()


def set_clock(live, offset):
    rewrite(live.clock_file, offset)


def ahead_ms(live, topic):
    """How far ahead of this machine's clock each record of the topic's first partition is stamped."""
    messages = live.messages(topic)
    now_ms = time.time() * 1000
    return [clients.append_ms(message) - now_ms for message in messages if message.partition() == 0]


def start(live):
    live.start()
    live.start_api()
    wait_for(live.leader, "a leader")
    wait_for(lambda: live.cli("doctor").returncode == 0, "the doctor to find no problem")


def give(live, *arguments):
    done = live.cli(*arguments, "--reason", "testing the clock")
    assert done.returncode == 0, done.stdout + done.stderr


def wait_for_state(live, host, state):
    wait_for(lambda: live.outcome().of("transition", host=host, to=state), f"{host} to be {state}")


def check_all_works(live, dead, *, cordoned, hard, soft, dying, epoch):
    dead.add(dying)
    give(live, "uncordon", cordoned)
    give(live, "pause")
    give(live, "resume")
    status, assignment = live.call("/v1/jobs/train/assignments", {"hosts": ["h11"]})
    assert (status, assignment.get("epoch")) == (200, epoch), assignment
    for host, kind in ((hard, "off_bus"), (soft, "thermal")):
        assert live.call(f"/v1/hosts/{host}/signals", {"kind": kind})[0] == 202
    for host, state in ((cordoned, "healthy"), (hard, "draining"), (soft, "suspect"), (dying, "suspect")):
        wait_for_state(live, host, state)

    outcome = live.outcome()
    assert [state for _, state in outcome.path("h0")] == ["cordoned", "draining", "remediating", "validating"]
    assert ("hardware h1" in outcome.verdicts, "h1" in outcome.drained_at) == (True, False)
    assert {verdict for verdict in outcome.verdicts if "silence" in verdict} == {f"silence {host}" for host in dead}
    wait_for(lambda: live.cli("doctor").returncode == 0, "the doctor to find no problem")


@pytest.mark.timeout(600)
def test_a_clock_that_jumps_ahead_and_comes_back_leaves_nothing_stuck(shifted, dead):
    live = shifted
    start(live)
    give(live, "cordon", "h[2-3]")
    assert live.call("/v1/hosts/h1/maintenance", {"reason": "cabling", "seconds": 1800})[0] == 200
    for host in ("h0", "h1"):
        assert live.call(f"/v1/hosts/{host}/signals", {"kind": "off_bus"})[0] == 202
    wait_for_state(live, "h0", "validating")
    ticking = (live.topics.heartbeats, live.topics.signals, live.topics.faults, live.topics.verdicts, live.topics.roles)

    def seconds_ahead(topic):
        ahead = [at_ms for at_ms in ahead_ms(live, topic) if at_ms > HOUR_MS / 2]
        return (ahead[-1] - ahead[0]) / 1000 if ahead else 0

    set_clock(live, "+1h")
    wait_for(lambda: min(map(seconds_ahead, ticking)) >= 6, "some seconds of records stamped an hour ahead")
    set_clock(live, "+0")
    wait_for(lambda: all(ahead_ms(live, topic)[-1] <= 0 for topic in ticking), "the clock to be back")
    live.wait_until_through()
    check_all_works(live, dead, cordoned="h2", hard="h4", soft="h5", dying="h6", epoch=1)

    stop_all(list(live.children.values()))
    start(live)
    check_all_works(live, dead, cordoned="h3", hard="h7", soft="h8", dying="h9", epoch=2)
