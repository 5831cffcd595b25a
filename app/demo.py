"""Plays the eight-host incident through the real pipeline, and says what happens and why."""

import sys
import tempfile
import threading
import time
from importlib.resources import files
from pathlib import Path

import orjson
from msgspec.structs import replace

from fleethealth.infra.checkpoint_store.errors import Fenced
from fleethealth.infra.checkpoint_store.store import CheckpointStore
from fleethealth.infra.checkpoint_store.writer import Writer
from fleethealth.infra.config import load_settings
from fleethealth.infra.http.client import HttpClient
from fleethealth.infra.http.server import url_of
from fleethealth.infra.kafka.broker import free_port
from fleethealth.inputs.files import read_inventory, read_signals
from fleethealth.producers.reporter import Reporter
from fleethealth.replay.pipeline import replay
from fleethealth.schemas.control import Event
from fleethealth.schemas.errors import Unavailable
from fleethealth.schemas.reports import Signal
from fleethealth.schemas.settings import Settings, ms
from fleethealth.schemas.wording import counted
from fleethealth.stack import ROLES, Stack
from fleethealth.timeline import Timeline

SCENARIO = Path(str(files("fleethealth") / "eight-hosts"))
_PATIENCE_SECONDS = 90

# What is done to the fleet, by the scenario's second. What fleethealth makes of it is read from the `events` topic.
_CHAPTERS = {
    5: "A job with a bug crashes on one host after another. Draining them would fix nothing.",
    20: "A GPU has an uncorrectable memory error. No program can cause that.",
    40: "A GPU falls off the bus, and no repair is going to bring it back.",
    60: "A switch restarts, and the hosts behind it lose their link.",
    80: "Two hosts fail together. The budget is two, and the quarantined host still holds a slot.",
}


def run_demo(speed: float, stop: threading.Event) -> bool:
    """False if it was stopped before its end."""
    hosts, signals = read_inventory(SCENARIO / "inventory.csv"), read_signals(SCENARIO / "signals.jsonl")
    settings = load_settings(SCENARIO / "fleethealth.toml", {}, {"mode": "simulate", "http": {"port": free_port()}})
    expected = list(replay(signals, hosts, settings))
    with (
        tempfile.TemporaryDirectory(prefix="fleethealth-demo-") as folder,
        Stack(
            replace(_sped_up(settings, speed), checkpoint_store=f"{folder}/checkpoints"),
            Path(folder),
            _say,
            kafka_port=0,
            short_lived=True,
            roles=(*ROLES, "api"),
        ) as stack,
    ):
        stack.start(hosts, stop)
        if stop.is_set():
            return False
        _say(f"Watch it at {url_of(settings.http)}")
        _say(
            f"\n{counted(len(hosts), 'host')}, of which {settings.budget.max_out_of_service} may be out of service. "
            f"Kafka and the decisions are real; faults and repairs are simulated, at {speed:g} times their speed."
        )
        timeline = Timeline(max(len(event.subject) for event in expected))
        with Reporter(settings=stack.settings) as reporter:
            _Performance(stack, reporter, timeline, speed, stop).play(signals, expected)
        if not stop.is_set():
            _show_fencing(stack.settings)
        _say("\n" + timeline.summary())
        has_ended = not stop.is_set()
        if has_ended and sys.stdin.isatty() and sys.stdout.isatty():
            _say(f"\nThe dashboard stays open at {url_of(settings.http)} until Ctrl-C.")
            while not stop.is_set():
                events = (event for event in stack.events(0.2) if event.type != "assignment")
                for line in filter(None, map(Timeline().line, events)):
                    _say(line)
        return has_ended


def _say(text: str) -> None:
    print(text, flush=True)


def _show_fencing(settings: Settings) -> None:
    api = HttpClient(replace(settings, url=url_of(settings.http)), _PATIENCE_SECONDS)
    store, job = CheckpointStore.open(settings.checkpoint_store), "pretrain-1b"

    def start_on(host: str) -> Writer:
        answer = api.request(f"/v1/jobs/{job}/assignments", {"hosts": [host]})
        if answer.status != 200:
            raise Unavailable(f"the demo's job got no epoch: {answer.text}")
        epoch = orjson.loads(answer.text)["epoch"]
        writer, latest = store.acquire(job, epoch=epoch, writer=host), store.latest(job)
        _say(f"  {host}  gets epoch {epoch}" + (f", and resumes from step {latest.step}" if latest else ""))
        return writer

    def save(host: str, writer: Writer, step: int) -> None:
        try:
            writer.save(step=step, data=f"the weights at step {step}".encode())
            _say(f"  {host}  saves step {step}")
        except Fenced as error:
            _say(f"  {host}  is refused step {step}: {error}")

    _say(f"\nThe host of {job} freezes and is given up for dead. The job starts elsewhere, and the old copy wakes.")
    replaced = start_on("thor-1")
    save("thor-1", replaced, 1000)
    save("thor-2", start_on("thor-2"), 2000)
    save("thor-1", replaced, 1500)
    _say("Later the job is restarted.")
    start_on("thor-3")


def _sped_up(settings: Settings, speed: float) -> Settings:
    world = settings.simulation
    durations = {name: getattr(world, name) / speed for name in ("drain_seconds", "repair_seconds", "burn_in_seconds")}
    return replace(settings, simulation=replace(world, **durations))


def _is_milestone(event: Event) -> bool:
    return event.type in ("verdict", "transition")


class _Performance:
    def __init__(
        self, stack: Stack, reporter: Reporter, timeline: Timeline, speed: float, stop: threading.Event
    ) -> None:
        self._stack, self._reporter, self._timeline = stack, reporter, timeline
        self._speed, self._stop = speed, stop
        self._start = time.monotonic()
        self._milestones = 0

    def play(self, signals: list[Signal], expected: list[Event]) -> None:
        """On a busy machine a chapter may run late. The next one waits until as much has happened as a replay has."""
        for signal in signals:
            second = signal.ts or 0
            if second in _CHAPTERS:
                earlier = sum(_is_milestone(event) for event in expected if event.at_ms < ms(second) - 5000)
                self._watch(second, earlier)
            self._watch(second, 0)
            if self._stop.is_set():
                return
            if second in _CHAPTERS and signal is next(first for first in signals if first.ts == second):
                _say(f"\n{_CHAPTERS[int(second)]}")
            text = signal.kind + (f" in job {signal.job}" if signal.job else "")
            _say(self._timeline.say(self._scenario_ms(), signal.host, "reports", text))
            self._reporter.send(replace(signal, ts=None))
        self._watch(0, sum(map(_is_milestone, expected)))

    def _watch(self, until_second: float, milestones: int) -> None:
        deadline = time.monotonic() + until_second / self._speed + _PATIENCE_SECONDS
        while not self._stop.is_set() and (self._scenario_ms() < ms(until_second) or self._milestones < milestones):
            if time.monotonic() > deadline:
                raise Unavailable("the demo stalled: the pipeline has not done what a replay of the same signals does")
            for event in self._stack.events(0.02):
                self._milestones += _is_milestone(event)
                if event.type != "leader" and (line := self._timeline.line(event, self._scenario_ms())):
                    _say(line)

    def _scenario_ms(self) -> int:
        return ms((time.monotonic() - self._start) * self._speed)
