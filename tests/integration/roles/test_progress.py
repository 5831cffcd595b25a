"""The commands that use Kafka show their progress on a terminal."""

from msgspec.structs import replace

from fleethealth.schemas.faults import Faults
from fleethealth.schemas.topics import Topics
from support.live import Live
from support.terminal import left_on_screen, run_on_terminal


def test_each_long_step_has_a_bar_which_goes_away(live, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLEETHEALTH_BOOTSTRAP", live.settings.bootstrap)
    monkeypatch.setenv("FLEETHEALTH_KAFKA_HOST_PARTITIONS", "1")
    monkeypatch.setenv("FLEETHEALTH_KAFKA_CLUSTER_PARTITIONS", "1")
    topics = Topics(live.settings)
    (tmp_path / "hosts.csv").write_text("host\nh1\nh2\n")
    (tmp_path / "signals.csv").write_text("host,kind\nh1,off_bus\n")

    def shows(system, command, *bars):
        monkeypatch.setenv("FLEETHEALTH_PREFIX", system.settings.prefix)
        done = run_on_terminal(*command.split())
        assert (done.status, left_on_screen(done.err)) == (0, [])
        assert [bar for bar in bars if bar not in done.err] == []

    shows(live, "setup --inventory hosts.csv", "Reading the inventory", "Comparing", "Writing the inventory: 100%")
    shows(live, "emit signals.csv", "Reading signals", "Sending: 100%")
    live.send(topics.faults, Faults("default", ()))
    shows(live, "export saved.jsonl --from 1h", f"Reading {topics.faults}")
    shows(live, "repair-topics", f"Reading {topics.inventory}: 2")
    shows(live, "backup saved", "Saving inventory: 100%", "Saving history")
    with Live(replace(live.settings, prefix=f"new-{live.settings.prefix}"), tmp_path / "new") as new:
        shows(new, "restore saved", "Checking the backup", "Restoring state: 100%")
