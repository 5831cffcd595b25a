"""Scans one host partition: its signals and its heartbeats."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from fleethealth.schemas import codec
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.faults import Scanned
from fleethealth.schemas.heartbeat_layout import HOTTEST_AT, PREFIX, summary_of
from fleethealth.schemas.host_names import folded
from fleethealth.schemas.inventory import Inventory, ReportedHost
from fleethealth.schemas.kinds import Kind
from fleethealth.schemas.reports import Heartbeat, Liveness, Signal
from fleethealth.schemas.settings import Settings, ms
from fleethealth.schemas.signals import Deduplicator, id_of, time_of
from fleethealth.streams.scanner.claims import Claims
from fleethealth.streams.scanner.floods import FaultQuota, FloodFilter
from fleethealth.streams.scanner.output import Outbox, Output
from fleethealth.streams.scanner.presence import LivenessTracker, StartReader, TrackedHost
from fleethealth.streams.scanner.readings import bad_readings
from fleethealth.streams.scanner.records import HeldMessage, M, by_append_time, read_heartbeat, read_signal
from fleethealth.streams.scanner.sampling import Sampler, Samples, SampleSchedule
from fleethealth.streams.scanner.silences import Silences
from fleethealth.streams.scanner.told import QUIET_SIGNALS, SILENCE_KINDS

Record = tuple[bytes | None, bytes | None, int]  # key, value, append time


class PartitionScanner:
    def __init__(
        self,
        partition: int,
        settings: Settings,
        inventory: Inventory,
        owns: Callable[[bytes], bool] = bool,
        may_name: Callable[[bytes], bool] = bool,
    ) -> None:
        """`owns` says whether a key is this partition's, and `may_name` whether it is one of this process's."""
        self.partition = partition
        self.tracker = LivenessTracker(settings.rules.silence)
        self.warming_up = False  # reading heartbeats that a predecessor has dealt with
        self._readings = settings.readings
        self._overheat_celsius = float(settings.readings.overheat_celsius)  # two floats compare soonest
        self._inventory = inventory
        self._owns, self._may_name = owns, may_name
        self._claims, self._quota = Claims(), FaultQuota()
        self._unbelieved: set[str] = set()  # hosts whose last heartbeat changed too much
        self._deduplicator = Deduplicator(settings.rules)
        self._floods = FloodFilter()
        self._sampler = Sampler(settings.rules)
        self._schedule = SampleSchedule(self._sampler.period_ms)
        self._outbox = Outbox(inventory, self.tracker)
        self._silences = Silences(inventory, self.tracker, self._outbox, owns)

    def inherit(self, records: Iterable[Liveness]) -> None:
        """Takes over from a predecessor, before any report is read."""
        records = list(records)
        self.tracker.inherit(record for record in records if record.presence != "never")
        self._silences.inherit(records)

    def take_output(self) -> Output:
        if not self.warming_up:
            self._silences.follow_inventory()
        return self._outbox.take()

    def progress(self) -> Scanned:
        return Scanned(
            self.partition, min(self.tracker.signals_ms, self.tracker.append_ms), self.tracker.steady_since_ms
        )

    def reread(self, host: str) -> None:
        """The host's inventory entry has changed, so its next heartbeat may mean something else."""
        self._silences.reread(host)

    def on_tick(self, append_ms: int) -> None:
        """Time has passed on `signals`. For a caller that has no records to bring it."""
        self.tracker.signals_ms = append_ms

    def on_signal_record(self, key: bytes | None, value: bytes | None, append_ms: int) -> None:
        """Raises BadInput for a record that cannot be used."""
        self.tracker.signals_ms = append_ms
        if self._floods.hides(key, value, append_ms):
            return
        try:
            if (signal := read_signal(key, value)) and not self.on_signal(signal, append_ms):
                self._floods.note_folded(key, value, signal)
        except Exception as error:
            raise BadInput(_reason(error)) from error

    def on_signal(self, signal: Signal, append_ms: int) -> bool:
        """False if it comes to nothing: a notice, or more of a burst."""
        at_ms, self.tracker.signals_ms = time_of(signal, append_ms), append_ms
        if (host := self._inventory.admit(signal.host)) != signal.host:
            signal = replace(signal, host=host)
        if self._awaits_a_name(host):
            self._outbox.output.unnamed.append(replace(signal, id=id_of(signal, at_ms), ts=at_ms / 1000, age_ms=None))
            return True
        if host not in self._inventory:
            self._report(ReportedHost(host))
        if signal.kind == "notice" or not self._deduplicator.admits(signal, at_ms):
            return False
        if not self._quota.admits(signal, at_ms, append_ms):
            return True  # not folded, or a new fault of this kind would go unread behind a backlog
        self._emit(signal, at_ms, append_ms)
        if signal.kind in SILENCE_KINDS:
            self._silences.record(host)
        return True

    def on_heartbeat_record(self, key: bytes | None, value: bytes | None, append_ms: int) -> None:
        """Raises BadInput for a record that cannot be used."""
        for _, reason in self.on_heartbeat_records(((key, value, append_ms),)):
            raise BadInput(reason)

    def on_heartbeat_records(self, records: Iterable[Record]) -> list[tuple[int, str]]:
        """For a caller without Kafka. Returns the index of each record that cannot be used, and why."""
        held = [HeldMessage(index, *record) for index, record in enumerate(records)]
        return [(message.index, reason) for message, reason in self.on_heartbeat_messages(held)]

    def on_heartbeat_messages(self, messages: Sequence[M]) -> list[tuple[M, str]]:
        """The hot path. Returns each message that cannot be used, and why."""
        tracker, prefix, overheat_celsius = self.tracker, PREFIX, self._overheat_celsius
        hosts, unusable = tracker.hosts, []
        for now_ms, together in by_append_time(messages):
            if step_back_ms := tracker.advance(now_ms):
                self._on_step_back(step_back_ms)
            if tracker.clock_ms >= tracker.sweep_at_ms:
                self._sweep()
            clock_ms = tracker.clock_ms
            for message in together:
                tracked = hosts.get(message.key())  # type: ignore[arg-type]
                if tracked is not None and tracked.presence == "alive":
                    # Even a heartbeat that cannot be read shows that its host is up.
                    tracked.heard_clock_ms = clock_ms
                    tracked.heard_ms = now_ms
                    if (read_usual := tracked.read_usual) is not None:
                        try:
                            written_as, hottest_celsius, summary = read_usual(message.value())  # type: ignore[arg-type]
                        except (struct.error, TypeError):  # too short, or no value at all
                            pass
                        else:
                            if (
                                hash(summary) == tracked.summary_hash
                                and written_as == prefix
                                and not hottest_celsius >= overheat_celsius
                            ):
                                continue
                try:
                    self._read_whole(message.key(), message.value())
                except Exception as error:
                    unusable.append((message, _reason(error)))
        return unusable

    def _read_whole(self, key: bytes | None, value: bytes | None) -> None:
        if (heartbeat := read_heartbeat(key, value)) is None:
            return
        host = self._inventory.admit(heartbeat.host)
        host_key = host.encode()
        if self._awaits_a_name(host):
            if not self.warming_up:
                self._outbox.output.unnamed.append(heartbeat)
            return
        if host_key not in self.tracker.hosts and not self._owns(host_key):
            # Tracked from two partitions, a host would look silent on one of them.
            if not self.warming_up:
                if host not in self._inventory:
                    self._report(ReportedHost(host))
                self._outbox.output.misplaced.append(replace(heartbeat, host=host))
            return
        tracked = self._on_heartbeat(host, heartbeat)
        is_settled = tracked.presence == "alive" and not tracked.bad_ms and tracked.known_ms < self.tracker.append_ms
        is_settled &= host not in self._unbelieved
        tracked.read_usual = None
        if is_settled and value and value.startswith(PREFIX):
            summary = summary_of(heartbeat, value)
            tracked.read_usual, tracked.summary_hash = _start_reader(len(summary)), hash(summary)

    def _awaits_a_name(self, host: str) -> bool:
        """A stranger keeps the spelling that comes first. One scanner alone decides which that is."""
        return host not in self._inventory and not self._may_name(folded(host).encode())

    def _on_heartbeat(self, host: str, heartbeat: Heartbeat) -> TrackedHost:
        tracker, now_ms = self.tracker, self.tracker.append_ms
        tracked = tracker.hosts.get(host.encode())
        is_new = tracked is None
        if tracked is None:
            tracked = tracker.add(host)
        # A predecessor dealt with all of a warm-up, so a host that it left quiet is still quiet.
        if now_ms <= tracked.known_ms or (self.warming_up and tracked.presence in QUIET_SIGNALS):
            return tracked
        before, ecc_before = tracked.presence, tracked.ecc_errors
        tracked.presence = "goodbye" if heartbeat.goodbye else "alive"
        tracked.heard_clock_ms, tracked.heard_ms = tracker.clock_ms, now_ms
        jobs_changed = tracked.note_jobs(heartbeat.running_jobs, now_ms)
        if not math.isnan(heartbeat.ecc_errors):
            tracked.ecc_errors = heartbeat.ecc_errors or 0.0  # nearly every host then shares one float
        self._note_profile(host, heartbeat)
        if before in QUIET_SIGNALS:
            self._signal(tracked, "heard", now_ms)
        # Only a rise counts: the first value is the host's past, and a fall is a driver reload.
        if tracked.ecc_errors > ecc_before:
            detail = f"uncorrectable ECC errors rose from {ecc_before:.0f} to {tracked.ecc_errors:.0f}"
            self._signal(tracked, "memory_ecc", now_ms, detail=detail)
        self._signal_bad_readings(tracked, heartbeat)
        if tracked.is_due_a_sample:
            tracked.is_due_a_sample, tracked.samples = False, tracked.samples or Samples()
            for signal in self._sampler.sample(host, tracked.samples, heartbeat, tracker.clock_ms, now_ms):
                self._emit(signal, now_ms, now_ms)
        ecc_changed = tracked.ecc_errors != ecc_before and not math.isnan(tracked.ecc_errors)
        if is_new or (not self.warming_up and (before != tracked.presence or ecc_changed or jobs_changed)):
            self._silences.record(host)
        return tracked

    def _signal_bad_readings(self, tracked: TrackedHost, heartbeat: Heartbeat) -> None:
        expected_gpus = self._inventory.profile(tracked.host).gpu_count
        bad = {} if heartbeat.goodbye else bad_readings(heartbeat, expected_gpus, self._readings)
        now_ms, repeat_ms = self.tracker.append_ms, ms(self._readings.repeat_seconds)
        # A reading that comes and goes is not signalled more often than one that stays.
        signalled = {kind: at for kind, at in (tracked.bad_ms or {}).items() if kind in bad or now_ms - at < repeat_ms}
        for kind, detail in bad.items():
            at_ms = now_ms
            if kind in signalled:
                # Ports repeat at shared instants: hosts behind one dead switch then coincide, whenever each reports.
                at_ms = now_ms - (now_ms if kind == "network" else now_ms - signalled[kind]) % repeat_ms
                if at_ms <= signalled[kind]:
                    continue
            signalled[kind] = at_ms
            if not self.warming_up:
                self._signal(tracked, kind, at_ms, detail=detail)
        tracked.bad_ms = signalled or None

    def _note_profile(self, host: str, heartbeat: Heartbeat) -> None:
        says_more = heartbeat.profile or heartbeat.hardware_id or heartbeat.boot_id or heartbeat.orders
        if self.warming_up or (not says_more and host in self._inventory):
            return
        tracker, known = self.tracker, self._inventory.reported.get(host)
        said, is_whole = self._claims.take(known or ReportedHost(host), heartbeat, tracker.append_ms, tracker.clock_ms)
        (self._unbelieved.discard if is_whole else self._unbelieved.add)(host)
        if said != known:
            self._report(said)

    def _report(self, record: ReportedHost) -> None:
        self._inventory.apply(record)
        self._outbox.output.reported.append(record)
        self._silences.note_report(record.host)

    def _on_step_back(self, step_ms: int) -> None:
        self.tracker.pull_back(step_ms, warming_up=self.warming_up)
        if self.warming_up:
            return
        self._record_misdated()
        for tracked in self.tracker.hosts.values():
            reported = self._inventory.reported.get(tracked.host)
            if reported and reported.changed_ms > self.tracker.append_ms:
                self._report(replace(reported, changed_ms=min(reported.changed_ms - step_ms, self.tracker.append_ms)))

    def _record_misdated(self) -> None:
        """A successor passes over a host's heartbeats until the log reaches the time in its record."""
        for tracked in self.tracker.take_misdated():
            self._silences.record(tracked.host)

    def _sweep(self) -> None:
        if self.warming_up:
            self.tracker.catch_up(warming_up=True)
            return
        if self.tracker.has_waited_too_long():
            self._record_misdated()
        for tracked in self._schedule.due(self.tracker.hosts.values(), self.tracker.clock_ms):
            tracked.is_due_a_sample, tracked.read_usual = True, None  # so the hot path has nothing more to check
        now_ms = self.tracker.append_ms
        for tracked in self.tracker.sweep(self._silences.is_excused):
            if tracked.presence in QUIET_SIGNALS:
                kind, code = QUIET_SIGNALS[tracked.presence]
                self._emit(
                    Signal(tracked.host, kind, f"{tracked.presence}-{tracked.heard_ms}", code=code), now_ms, now_ms
                )
            self._silences.record(tracked.host)
        if period_ms := self._sampler.period_ms:
            self.tracker.sweep_at_ms = min(self.tracker.sweep_at_ms, self.tracker.clock_ms + max(period_ms // 50, 250))

    def _signal(self, tracked: TrackedHost, kind: Kind, at_ms: int, detail: str | None = None) -> None:
        self._emit(Signal(tracked.host, kind, f"{kind}-{at_ms}", detail=detail), at_ms, self.tracker.append_ms)

    def _emit(self, signal: Signal, at_ms: int, seen_ms: int) -> None:
        if signal.kind in SILENCE_KINDS:
            self._silences.tell(signal, at_ms, seen_ms)
        else:
            self._outbox.add_fault(signal, at_ms, seen_ms)


@lru_cache(maxsize=1024)
def _start_reader(summary_bytes: int) -> StartReader:
    """Takes a heartbeat's schema prefix, its hottest GPU and a summary of this length, in one call."""
    return struct.Struct(f"<{codec.PREFIX_BYTES}s{HOTTEST_AT - codec.PREFIX_BYTES}xf{summary_bytes}s").unpack_from


def _reason(error: Exception) -> str:
    """Any failure costs only its record, which would otherwise stop the scanner again at every start."""
    return str(error) if isinstance(error, BadInput) else f"could not be scanned: {error!a:.200}"
