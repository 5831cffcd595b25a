"""A seeded fleet of any size that sends realistic heartbeats, and now and then goes wrong."""

import heapq
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fleethealth.producers.reporter import Reporter
from fleethealth.schemas.heartbeats import pack_gpus
from fleethealth.schemas.inventory import ListedHost
from fleethealth.schemas.kinds import Kind
from fleethealth.schemas.reports import Heartbeat, Profile, Signal

HOSTS_PER_RACK = 8
HOSTS_PER_LINK = 32
HOSTS_PER_CLUSTER = 5120
_GPUS = 8
_READING_VARIANTS = 251


def made_up_hosts(count: int) -> list[ListedHost]:
    digits = max(len(str(count - 1)), 3)

    def profile(n: int) -> Profile:
        place = (f"cluster-{n // HOSTS_PER_CLUSTER}", f"rack-{n // HOSTS_PER_RACK}", (f"leaf-{n // HOSTS_PER_LINK}",))
        return Profile(*place, "HGX H100", "H100", _GPUS, "580.65", "96.00.74")

    return [ListedHost(f"sim-{n:0{digits}}", n, profile(n)) for n in range(count)]


class Trouble(NamedTuple):
    story: str
    signals: Sequence[tuple[float, Signal]] = ()  # each with its delay in seconds
    hot_host: str | None = None
    mute_host: str | None = None


class SimulatedFleet:
    def __init__(self, hosts: Sequence[ListedHost], seed: int, *, describe_themselves: bool) -> None:
        self._hosts = hosts
        self._describe_themselves = describe_themselves
        self._random = random.Random(seed)
        self._readings: dict[tuple[int, int, bool], tuple[bytes, bytes, float]] = {}
        self._seed = seed
        self._hot_until: dict[str, float] = {}
        self._mute_until: dict[str, float] = {}
        self._jobs_made = 0

    def heartbeat(self, count: int, elapsed: float = 0, *, goodbye: bool = False) -> Heartbeat:
        """The fleet's `count`th heartbeat. Hosts take turns, and their readings change from turn to turn."""
        turn, index = divmod(count, len(self._hosts))
        host = self._hosts[index]
        is_busy = (index // HOSTS_PER_RACK + self._seed) % 7 != 0
        gpu_count = _GPUS if host.profile.gpu_count is None else min(host.profile.gpu_count, 128)
        gauges, counters, hottest = self._gpu_readings((index + 17 * turn) % _READING_VARIANTS, gpu_count, is_busy)
        return Heartbeat(
            host=host.host,
            ts=time.time(),
            hottest_celsius=96 if self._hot_until.get(host.host, -1) > elapsed else hottest,
            ecc_errors=0,
            gpus_seen=gpu_count,
            nvlink="ok",
            network="ok",
            disk="ok",
            goodbye=goodbye,
            running_jobs=(f"train-{index // HOSTS_PER_RACK}",) if is_busy else (),
            profile=host.profile if self._describe_themselves else None,
            gauges=gauges,
            counters=counters,
        )

    def trouble(self) -> Trouble:
        choose = self._random
        index = choose.randrange(len(self._hosts))
        host, near = self._hosts[index].host, self._hosts[max(index - 2, 0) : index + 3]
        match choose.choice(("hardware", "job", "machine", "link", "flapping", "hot", "mute")):
            case "hardware":
                kinds: tuple[Kind, ...] = ("memory_ecc", "off_bus", "gpu_hardware")
                signal = Signal(host, choose.choice(kinds), gpu=str(choose.randrange(_GPUS)))
                return Trouble(f"{signal.kind} on {host}", [(0, signal)])
            case "job":
                job = self._new_job()
                crashes = [(n, Signal(other.host, "app_fault", job=job)) for n, other in enumerate(near)]
                return Trouble(f"the buggy job {job} crashes on {len(near)} hosts", crashes)
            case "machine":
                crashes = [(3 * n, Signal(host, "app_fault", job=self._new_job())) for n in range(3)]
                return Trouble(f"{host} fails three jobs", crashes)
            case "link" if links := self._hosts[index].profile.links:
                around = self._hosts[max(index - HOSTS_PER_LINK, 0) : index + HOSTS_PER_LINK]
                on_link = [other.host for other in around if links[0] in other.profile.links]
                flaps = [(choose.random(), Signal(name, "link_flap", link=links[0])) for name in on_link]
                return Trouble(f"the switch of {links[0]} restarts", flaps)
            case "hot":
                return Trouble(f"{host} runs hot for two minutes", hot_host=host)
            case "mute":
                return Trouble(f"{host} stops reporting for two minutes", mute_host=host)
        return Trouble(f"the cable of {host} is loose", [(7 * n, Signal(host, "link_flap")) for n in range(3)])

    def play(
        self,
        reporter: Reporter,
        *,
        seconds: float,
        interval_seconds: float,
        faults_per_hour: float,
        stop: threading.Event,
        tell: Callable[[str], None],
    ) -> int:
        """Runs in real time, and returns how many heartbeats it sent. Every host says goodbye at the end."""
        start, sent = time.monotonic(), 0
        trouble_times = self._trouble_times(faults_per_hour)
        trouble_at = next(trouble_times)
        due: list[tuple[float, int, Signal]] = []
        while not stop.wait(0.02) and (elapsed := time.monotonic() - start) < seconds:
            target = min(int(elapsed / interval_seconds * len(self._hosts)) + 1, sent + 20_000)
            for count in range(sent, target):
                heartbeat = self.heartbeat(count, elapsed)
                if self._mute_until.get(heartbeat.host, -1) <= elapsed:
                    reporter.send(heartbeat)
            sent = max(sent, target)
            while trouble_at <= elapsed:
                trouble = self.trouble()
                tell(trouble.story)
                for delay, signal in trouble.signals:
                    heapq.heappush(due, (trouble_at + delay, self._random.getrandbits(62), signal))
                self._hot_until[trouble.hot_host or ""] = self._mute_until[trouble.mute_host or ""] = elapsed + 120
                trouble_at = next(trouble_times)
            while due and due[0][0] <= elapsed:
                reporter.send(heapq.heappop(due)[2])
        for count in range(min(sent, len(self._hosts))):
            reporter.send(self.heartbeat(count, seconds, goodbye=True))
        return sent

    def _trouble_times(self, per_hour: float) -> Iterator[float]:
        times, at = random.Random(self._seed), 0.0
        while True:
            at += times.expovariate(per_hour / 3600) if per_hour else float("inf")
            yield at

    def _new_job(self) -> str:
        self._jobs_made += 1
        return f"experiment-{self._seed}-{self._jobs_made}"

    def _gpu_readings(self, variant: int, gpu_count: int, is_busy: bool) -> tuple[bytes, bytes, float]:
        key = (variant, gpu_count, is_busy)
        if key not in self._readings:
            noise = random.Random(f"{self._seed} {key}")
            self._readings[key] = pack_gpus([gpu_values(noise, is_busy) for _ in range(gpu_count)])
        return self._readings[key]


def gpu_values(noise: random.Random, is_busy: bool) -> dict[str, float]:
    load = noise.uniform(0.8, 1) if is_busy else 0
    return {
        "temperature_c": round(32 + 42 * load + noise.uniform(-4, 4)),
        "memory_temperature_c": round(38 + 42 * load + noise.uniform(-4, 4)),
        "power_w": 70 + 620 * load + noise.uniform(-5, 5),
        "utilization_pct": round(100 * load),
        "memory_used_mib": round(78_000 * load),
        "sm_clock_mhz": 1980 - 15 * noise.randrange(12) if is_busy else 345,
        "memory_clock_mhz": 2619,
        "pcie_width": 16,
        **dict.fromkeys(("ecc_corrected", "ecc_uncorrected", "remapped_rows", "nvlink_errors", "pcie_replays"), 0),
    }
