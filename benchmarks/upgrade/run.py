"""One run, as docs/upgrading.md tells it: take a copy, upgrade a role at a time, and go back to the copy."""

import http.client
import json
import re
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.chaos.audit import Result
from benchmarks.chaos.cluster import free_ports
from benchmarks.chaos.faults import GaveUp, until
from benchmarks.chaos.records import Journal, read_topics
from benchmarks.chaos.site import Site
from benchmarks.chaos.supervisor import Supervisor
from benchmarks.upgrade.audit import REPAIRED, Observed, UpgradeAudit, try_to_fool
from benchmarks.upgrade.hosts import HOSTS_PER_RACK, AgentHost, JsonHosts, inventory_csv
from benchmarks.upgrade.planting import Planter
from benchmarks.upgrade.releases import NEW, OLD, Releases
from fleethealth.infra.kafka.broker import LocalBroker
from fleethealth.infra.processes import Child
from fleethealth.schemas.settings import Settings

ORDER = ("api", "gateway", "metrics", "triage", "controller", "scanner", "setup")
_ROLES = ORDER[:-1]
_AGENT_FAULTS = ("before the upgrade", "during gateway", "during controller", "after the upgrade")
_TICK_SECONDS = 3
_WAVES_IN_A_PHASE = 3
_SETTLE_SECONDS = 100


class Run(ExitStack):
    def __init__(self, folder: Path, host_count: int, order: Sequence[str], stop: threading.Event) -> None:
        super().__init__()
        self.results: dict[str, list[Result]] = {}
        self.releases = Releases(folder)
        self._folder, self._order, self._stop, self._began = folder, order, stop, time.monotonic()
        kafka_port, site_port, self._api_port, *self._gateway_ports = free_ports(5)
        self._broker = LocalBroker(folder / "kafka", kafka_port, short_lived=True, log=folder / "logs/kafka.log")
        self.callback(self._broker.process.kill)
        self._journal = Journal()
        self._site = self.enter_context(Site(site_port, {}, self._journal))
        self.callback(self._site.shutdown)
        self._settings = self._write_settings()
        self._supervisor = Supervisor(self._settings, folder, self._tell)
        self.callback(self._supervisor.close)
        self._ports: dict[Child, int | None] = {}

        rack_count = host_count // HOSTS_PER_RACK
        self._agents = {
            phase: AgentHost(f"agent-{n}", folder / f"agent-{n}", self._gateway_ports[n % 2])
            for n, phase in enumerate(_AGENT_FAULTS)
        }
        (folder / "hosts.csv").write_text(inventory_csv(rack_count, [agent.name for agent in self._agents.values()]))
        self._planting = self.enter_context(ThreadPoolExecutor(1))  # so that a slow gateway holds up no step
        self._hosts = JsonHosts(rack_count, self._gateway_ports, self._site)
        self.callback(self._hosts.close)
        self._planter = Planter(self._hosts, rack_count, self._journal)
        self._tick = self._planting.submit(self._planter.tick)
        self._phase, self._waves_left, self._tick_at, self._with_silence = "", 0, 0.0, False

    def play(self) -> None:
        self._tell(f"installing {OLD}")
        self.releases.install_old()
        self._began = time.monotonic()
        for _ in self._script():
            if self._stop.wait(0.1):
                raise GaveUp("the run was interrupted")
            self._supervisor.poll()
            for sender in self._hosts.senders:
                if sender.done():
                    sender.result()
            if self._tick.done() and time.monotonic() >= self._tick_at:
                self._tick.result()
                self._tick = self._planting.submit(self._plant, self._phase if self._waves_left else None)
                self._waves_left, self._tick_at = max(self._waves_left - 1, 0), time.monotonic() + _TICK_SECONDS

    def _script(self) -> Iterator[None]:
        self._tell(f"starting Kafka and {OLD}, for {len(self._hosts.names):,} hosts and {len(self._agents)} agents")
        self._broker.start()
        yield from self._setup(OLD)
        for agent in self._agents.values():
            self._supervisor.add(self.releases.process(OLD, "agent", "--config", agent.config))
        yield from self._start_old_roles()
        yield from until(lambda: len(self._hosts.heard) == len(self._hosts.names), "every host's heartbeat")
        yield from self._enter("before the copy")
        yield from until(self._is_planted, "the first faults to be sent")
        # In a restored copy, a repair that was in progress would have missed its deadline.
        yield from until(self._are_repairs_over, "the first repairs to end")

        self._tell("stopping everything, to copy Kafka's data")
        yield from self._stop_everything()
        shutil.copytree(self._folder / "kafka/data", self._folder / "copy")
        planted, calls, signals = map(list, (self._planter.planted, self._journal.calls, self._journal.acknowledged))
        self._broker.start()
        yield from self._start_old_roles()

        self._with_silence = True
        yield from self._enter("before the upgrade", _WAVES_IN_A_PHASE)
        for step in self._order:
            yield from self._upgrade(step)
            yield from self._enter("after the upgrade" if step == self._order[-1] else f"after {step}")
        yield from self._audit("The upgrade", {})

        self._tell(f"going back to the copy and {OLD}")
        self._with_silence = False
        yield from self._stop_everything()
        last_epoch = max(_epoch_led(log) for log in self._folder.glob("logs/controller-*.log"))
        (self._folder / "kafka/data").rename(self._folder / "kafka/upgraded-data")
        (self._folder / "copy").rename(self._folder / "kafka/data")
        self._planter.planted, self._journal.calls, self._journal.acknowledged = planted, calls, signals
        self._hosts.silent.clear()
        resets = {agent.name: agent.resets() for agent in self._agents.values()}
        self._broker.start()
        yield from self._raise_epoch(last_epoch)
        yield from self._start_old_roles()
        for agent in self._agents.values():
            self._planter.break_gpu("after going back", agent)
        yield from self._enter("after going back")
        yield from until(self._is_planted, "the last faults to be sent")
        for pause in self._get("/v1/overview")["pauses"]:  # the change from `observe` may have made one
            url = f"http://127.0.0.1:{self._api_port}"
            yield from self._command(OLD, "resume", pause["name"], "--reason", "rolled back", "--url", url)
        yield from self._audit("The way back", resets)

    def _write_settings(self) -> Settings:
        """One file for both releases. With no `reset_gpu` hook, a reset is an order to the agent."""
        hooks = ("cordon", "uncordon", "drain", "reboot", "burn_in")
        limits = ("max_out_of_service", "max_cordoned", "fleet_drains_per_hour", "cluster_drains_per_hour")
        settings = {
            "mode": "repair",
            "bootstrap": self._broker.bootstrap,
            "kafka": {"connect_seconds": 30},
            "monitoring": {"remote_write_url": f"{self._site.url}/metrics"},
            "budget": dict.fromkeys(limits, "50%"),
            "repair": {"hold_seconds": 1, "action_seconds": 40, "burn_in_deadline_seconds": 30},
            "scheduler": {"poll_seconds": 1},
            "hooks": {name: {"url": f"{self._site.url}/hook", "seconds": 10} for name in hooks},
        }
        (self._folder / "settings.json").write_text(json.dumps(settings))
        (self._folder / "observe.json").write_text(json.dumps(settings | {"mode": "observe"}))
        return msgspec.convert(settings, Settings)

    def _tell(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:6.0f} s  {text}", flush=True)

    def _enter(self, phase: str, waves: int = 1, *, wait: bool = True) -> Iterator[None]:
        """Faults begin at once. With `wait`, it returns when all its waves have begun."""
        self._tell(phase)
        self._phase, self._waves_left, self._tick_at = phase, waves, 0
        if phase in self._agents:
            self._planter.break_gpu(phase, self._agents[phase])
        yield from until(lambda: not wait or (not self._waves_left and self._tick.done()), f"the faults {phase}")

    def _plant(self, phase: str | None) -> None:
        if phase:
            self._planter.begin(phase, with_silence=self._with_silence)
        self._planter.tick()

    def _is_planted(self) -> bool:
        return self._tick.done() and not self._waves_left and self._planter.is_done

    def _are_repairs_over(self) -> bool:
        returned = {call.host for call in self._journal.calls if call.action == "uncordon"}
        return all(each.subject in returned for each in self._planter.planted if each.rule in REPAIRED)

    def _start(self, release: str, role: str, port: int | None = None) -> None:
        child = self.releases.process(release, role, "--config", "settings.json", *(("--port", port) if port else ()))
        self._ports[self._supervisor.add(child)] = port

    def _working(self, role: str) -> Iterator[None]:
        yield from until(partial(self._supervisor.is_working, role, time.time()), f"every {role} to work")

    def _start_old_roles(self) -> Iterator[None]:
        self._supervisor.listen()
        for port in self._gateway_ports:
            self._start(OLD, "gateway", port)
        self._start(OLD, "api", self._api_port)
        for role in ("metrics", *("scanner", "triage", "controller") * 2):
            self._start(OLD, role)
        since = time.time()
        yield from until(lambda: all(self._supervisor.is_working(role, since) for role in _ROLES), "the old roles")

    def _end(self, children: list[Child]) -> Iterator[None]:
        for child in children:
            self._supervisor.left_down.add(child)
            child.send(signal.SIGTERM)
        yield from until(lambda: not any(child.running for child in children), f"{children[0].name} to stop")
        for child in children:
            self._supervisor.children.remove(child)

    def _stop_everything(self) -> Iterator[None]:
        """The hosts and their agents go on."""
        yield from self._end([child for role in _ROLES for child in self._supervisor.of(role)])
        self._supervisor.stop_listening()
        self._broker.stop()

    def _raise_epoch(self, last_epoch: int) -> Iterator[None]:
        """Agents refuse orders from a lower epoch than they have seen, and the copy's is lower."""
        epoch = 0
        while epoch < last_epoch:
            child = self._supervisor.add(self.releases.process(OLD, "controller", "--config", "observe.json"))
            yield from until(partial(_epoch_led, child.log), "an old controller to lead")
            epoch = _epoch_led(child.log)
            yield from self._end([child])

    def _setup(self, release: str) -> Iterator[None]:
        return self._command(release, "setup", "--config", "settings.json", "--inventory", "hosts.csv")

    def _command(self, release: str, command: str, *arguments: str) -> Iterator[None]:
        child = self.releases.process(release, command, *arguments)
        child.start()
        yield from until(lambda: not child.running, command)
        if child.exit_status:
            raise GaveUp(f"{child.name} failed: {child.last_words()}")

    def _upgrade(self, step: str) -> Iterator[None]:
        began = partial(self._enter, f"during {step}", _WAVES_IN_A_PHASE, wait=False)
        if step == "setup":
            yield from began()
            yield from self._setup(NEW)
            return
        old = self._supervisor.of(step)
        if step == "controller":  # the standby first
            yield from self._working(step)
            old.sort(key=lambda child: self._supervisor.status(child).active)
        for batch in [old] if step in ("triage", "scanner") else [[child] for child in old]:
            yield from self._end(batch)
            if batch[-1] is old[-1]:  # so that the faults meet the leader's absence, and the second gateway's
                yield from began()
            for child in batch:
                self._start(NEW, step, self._ports[child])
            yield from self._working(step)

    def _audit(self, title: str, earlier_resets: dict[str, int]) -> Iterator[None]:
        """Waits for the findings that time may clear. What is left at the deadline is reported."""
        yield from until(self._is_planted, "the last faults to be sent")
        self._tell("settling")
        ran, deadline = self.releases.ran(), time.monotonic() + _SETTLE_SECONDS
        while True:
            resets = {each.name: each.resets() - earlier_resets.get(each.name, 0) for each in self._agents.values()}
            logged, shown = read_topics(self._settings), self._shown_states()
            observed = Observed(self._settings, self._journal, logged, self._planter.planted, ran, shown, resets)
            results = UpgradeAudit(observed).results()
            if not any(result.findings for result in results) or time.monotonic() > deadline:
                break
            yield from until(_after(4), "time to pass")
        exits = [f"{each.name} exited with {each.status}: {each.last_words}" for each in self._supervisor.exits]
        counts = {"heartbeats": 0, **self._hosts.counts, "metrics writes": self._site.metrics_writes}
        self.results[title] = [Result("run", counts, {}, exits), *results, try_to_fool(observed)]
        self._tell(f"{sum(len(result.findings) for result in self.results[title])} findings")

    def _shown_states(self) -> dict[str, str]:
        pages = [self._get("/v1/hosts?limit=1000")]
        while pages[-1]["next"]:
            pages.append(self._get(f"/v1/hosts?limit=1000&cursor={pages[-1]['next']}"))
        return {host["host"]: host["state"] for page in pages for host in page["hosts"]}

    def _get(self, path: str) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", self._api_port, timeout=30)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())


def _epoch_led(log: Path) -> int:
    return max(map(int, re.findall(r"leading in epoch (\d+)", log.read_text())), default=0)


def _after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() >= end
