"""A span of the live topics, read again. Nothing is written and no consumer group is joined."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import msgspec
from confluent_kafka import Message, TopicPartition
from msgspec.structs import replace

from fleethealth.consumers.controller.core.fleet import AUTOMATION
from fleethealth.consumers.controller.core.repeats import LONGEST_STREAK_MS
from fleethealth.infra import progress
from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.kafka.inventory import read_inventory_topic
from fleethealth.infra.kafka.state_topics import StateTopic
from fleethealth.replay.ending import Ending
from fleethealth.replay.narrowing import Filter
from fleethealth.replay.offsets import offset_from
from fleethealth.replay.pipeline import VirtualPipeline, sampled
from fleethealth.replay.streaks import in_streaks
from fleethealth.schemas import codec
from fleethealth.schemas.control import Event
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.faults import (
    FAULTS_RECORDS,
    MAX_TIME_MS,
    Fault,
    Faults,
    FaultsRecord,
    HostNote,
    Progress,
    RuleChange,
)
from fleethealth.schemas.reports import Heartbeat
from fleethealth.schemas.settings import Settings, ms
from fleethealth.schemas.state_records import decode_host, decode_liveness
from fleethealth.schemas.verdicts import Finding
from fleethealth.streams.scanner.output import fault_from
from fleethealth.streams.scanner.records import read_heartbeat
from fleethealth.streams.triage.clock import SKEW_MS
from fleethealth.streams.triage.engine import Triage

_FINDINGS = ("verdict", "withdrawal")
_COMMIT_SLACK_MS = 300_000  # a verdict's event is committed after the fault that gave it

R = TypeVar("R", bound=msgspec.Struct)


class Span(NamedTuple):
    from_ms: int
    to_ms: int


class Replayed(NamedTuple):
    events: list[Event]
    only_live: list[Event]  # verdicts and drains that happened, and would not have
    only_replayed: list[Event]
    ending: Ending  # however the events were narrowed


class Recording:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._admin = settings, Admin(settings)
        self._admin.check_topics()
        self.inventory = read_inventory_topic(settings)

    def faults(self, span: Span) -> Iterator[tuple[str, Fault]]:
        prefix = codec.versions(Progress)[-1].prefix
        for message in self._read(self._admin.topics.faults, span):
            if not (message.value() or b"").startswith(prefix) and isinstance(record := _usable(message), Faults):
                yield from ((record.cluster, fault) for fault in record.faults)

    def replay(self, span: Span, warm_up_ms: int, wanted: Filter, *, what_if: bool) -> Replayed:
        """Verdicts are always worked out anew. With `what_if` they follow this recording's own settings and repairs are
        simulated; otherwise they follow the settings of the time, and the other events are those that happened."""
        warmed_up = Span(max(span.from_ms - warm_up_ms, 0), span.to_ms)
        ending = Ending()
        findings = self._findings(warmed_up, what_if, ending)
        if what_if and self._settings.rules.thresholds:
            findings = sorted([*findings, *self._threshold_findings(span)], key=lambda finding: finding.origin.at_ms)
        played = [event for event in self._lifecycle(findings, span.to_ms) if event.at_ms <= span.to_ms]
        replayed = [event for event in played if span.from_ms <= event.at_ms]
        live = list(self._events(Span(span.from_ms, span.to_ms + _COMMIT_SLACK_MS)))
        told = _verdict_ids(live)
        untold = (event for event in replayed if event.type == "verdict" and _verdict_id(event) not in told)
        earlier = Span(max(span.from_ms - LONGEST_STREAK_MS, 0), span.to_ms + _COMMIT_SLACK_MS)
        counted = in_streaks(untold, self._events(earlier))
        if what_if and counted:  # only those that the settings of the time gave too
            counted &= {finding.blame.id for finding in self._findings(warmed_up, False, Ending())}
        if not what_if:
            # Which verdicts are only counted depends on the repairs and commands that happened.
            lacking = {finding.blame.id for finding in findings} - _verdict_ids(replayed)
            happened = [
                event
                for event in live
                if (event.type not in _FINDINGS or _verdict_id(event) in lacking) and event.at_ms <= span.to_ms
            ]
            verdicts = [event for event in replayed if event.type in _FINDINGS and _verdict_id(event) not in counted]
            replayed = list(heapq.merge(verdicts, happened, key=lambda event: event.at_ms))
        earlier_played = (e for e in played if e.at_ms < span.from_ms and (what_if or e.type == "incident"))
        for event in (*earlier_played, *replayed):
            ending.take(event)
        replayed, live = ([e for e in events if wanted.keeps(e, self.inventory)] for events in (replayed, live))
        # A verdict is compared by its id, and those at the span's edges by whether the other side has them at all.
        identity = partial(_identity, what_if)
        all_replayed: set[object] = {(finding.blame.id, what_if and finding.blame.shadow) for finding in findings}
        all_replayed.update(map(identity, replayed))
        all_live = set(map(identity, live))
        return Replayed(
            replayed,
            [e for e in live if e.at_ms <= span.to_ms and identity(e) and identity(e) not in all_replayed],
            [e for e in replayed if identity(e) and identity(e) not in all_live and _verdict_id(e) not in counted],
            ending,
        )

    def is_empty(self, span: Span) -> bool:
        """Running scanners write to `faults` even when all is well."""

        def offsets(at_ms: int) -> list[int]:
            topics = (self._admin.topics.faults, self._admin.topics.events)
            return [found.offset for topic in topics for found in self._admin.offsets_at(topic, at_ms)]

        return offsets(span.from_ms) == offsets(span.to_ms + 1)

    def add_what_lasted(self, ending: Ending, end_ms: int, *, what_if: bool) -> None:
        """A host that has been dead or quarantined since long before a span has no record within it."""
        for liveness in self._today(self._admin.topics.liveness, decode_liveness):
            is_quiet = liveness.told_stage not in (None, "alive") and liveness.told_cluster
            if is_quiet and liveness.told_ms <= end_ms:
                ending.take_fault(liveness.host, "dead")
        if not what_if:
            today = self._today(self._admin.topics.hosts, decode_host)
            later = self._events(Span(end_ms + 1, MAX_TIME_MS))
            ending.rewind(today, [e for e in later if e.at_ms > end_ms and e.type in ("transition", "scheduler")])

    def _today(self, topic: str, decode: Callable[[bytes, bytes], R]) -> list[R]:
        found = StateTopic(self._settings, topic, decode, range(self._admin.partition_count(topic))).read()
        return [decode(key, value) for (_, key), value in found.values.items()]

    def _findings(self, span: Span, what_if: bool, ending: Ending) -> list[Finding]:
        engines: dict[int, Triage] = {}
        findings: list[Finding] = []
        tick = codec.versions(Progress)[-1].prefix
        own_rules = RuleChange(msgspec.json.encode(self._settings.rules).decode())
        for message in self._read(self._admin.topics.faults, span):
            _, partition, offset = clients.place_of(message)
            if partition not in engines:
                engines[partition] = Triage(partition, survives_failures=True)  # as the live worker did
                engines[partition].apply(own_rules, offset - 1, 0)  # until the log says otherwise
                last_ms = 0
            engine, append_ms = engines[partition], clients.append_ms(message)
            has_stepped_back, last_ms = append_ms < last_ms - SKEW_MS, append_ms
            if has_stepped_back:
                findings = [
                    _no_later(each, append_ms) if each.origin.partition == partition else each for each in findings
                ]
            elif (message.value() or b"").startswith(tick) and engine.next_due_ms() is None:
                continue
            record = _usable(message)
            for fault in record.faults if isinstance(record, Faults) else ():
                ending.take_fault(fault.host, fault.kind)
            if isinstance(record, HostNote) and record.what not in ("cleared", "held"):  # it is no longer expected
                ending.take_fault(record.host, "heard")
            if what_if and isinstance(record, Faults):  # thresholds are worked out again from the heartbeats
                record = replace(record, faults=tuple(fault for fault in record.faults if fault.kind != "threshold"))
            try:
                if record is not None and not (what_if and isinstance(record, RuleChange)):
                    findings += engine.apply(record, offset, append_ms).findings
            except BadInput:
                continue  # the live worker made a dead letter of it
        return sorted(findings, key=lambda finding: finding.origin.at_ms)

    def _threshold_findings(self, span: Span) -> Iterator[Finding]:
        """As far back as heartbeats are kept."""
        rules, engine = self._settings.rules, Triage(partition=-1)
        engine.apply(RuleChange(msgspec.json.encode(rules).decode()), 0, 0)
        signals = (signal for signal in sampled(self._heartbeats(span), rules) if signal.kind == "threshold")
        for offset, signal in enumerate(sorted(signals, key=lambda signal: signal.ts or 0), 1):
            at_ms = ms(signal.ts or 0)
            fault = fault_from(signal, at_ms, at_ms, (), self.inventory)
            yield from engine.apply(Faults(self.inventory.cluster(signal.host), (fault,)), offset, at_ms).findings

    def _heartbeats(self, span: Span) -> Iterator[tuple[int, Heartbeat]]:
        for message in self._read(self._admin.topics.heartbeats, span):
            with suppress(BadInput):  # the live scanner made a dead letter of it
                if heartbeat := read_heartbeat(message.key(), message.value()):
                    yield clients.append_ms(message), replace(heartbeat, host=self.inventory.admit(heartbeat.host))

    def _lifecycle(self, findings: list[Finding], end_ms: int) -> Iterator[Event]:
        pipeline = VirtualPipeline(self._settings, [*self.inventory.listed.values(), *self.inventory.reported.values()])
        for at_ms, together in groupby(findings, key=lambda finding: finding.origin.at_ms):
            yield from pipeline.run_until(at_ms)
            yield from pipeline.step(at_ms, together)
        yield from pipeline.run_until(end_ms)

    def _events(self, span: Span) -> Iterator[Event]:
        for message in self._read(self._admin.topics.events, span):
            try:
                yield codec.decode(message.value(), Event)
            except BadInput:
                continue

    def _read(self, topic: str, span: Span) -> Iterator[Message]:
        """One partition after another. A record that is stamped ahead belongs to the span if its neighbours do."""
        starts = self._admin.offsets_at(topic, span.from_ms)
        ends = [self._offset_from(span.to_ms + 1, found) for found in self._admin.offsets_at(topic, span.to_ms + 1)]
        for start, end in zip(starts, ends, strict=True):
            first = self._offset_from(span.from_ms, start)
            doing = f"Reading {topic}" + f", partition {start.partition + 1} of {len(starts)}" * (len(starts) > 1)
            with clients.Reader(self._settings, [start]) as reader:
                for message in progress.counted(reader.to_end(), doing, "records", max(end - start.offset, 0)):
                    if (offset := message.offset() or 0) >= end:
                        break
                    if offset >= first or span.from_ms <= clients.append_ms(message) <= span.to_ms:
                        yield message

    def _offset_from(self, at_ms: int, found: TopicPartition) -> int:
        with clients.Reader(self._settings, [found]) as reader:
            records = ((message.offset() or 0, clients.append_ms(message)) for message in reader.to_end())
            return offset_from(at_ms, found.offset, records)


def _no_later(finding: Finding, at_ms: int) -> Finding:
    return replace(finding, origin=replace(finding.origin, at_ms=min(finding.origin.at_ms, at_ms)))


def _usable(message: Message) -> FaultsRecord | None:
    try:
        return codec.decode(message.value(), *FAULTS_RECORDS)
    except BadInput:
        return None


def _verdict_id(event: Event) -> str | None:
    return event.blame.id if event.type == "verdict" and event.blame else None


def _verdict_ids(events: list[Event]) -> set[str | None]:
    return set(map(_verdict_id, events)) - {None}


def _identity(what_if: bool, event: Event) -> object:
    """Only the controller knows of a demotion, so under the settings of the time being in shadow is no difference."""
    if event.type == "verdict" and event.blame:
        return event.blame.id, what_if and event.blame.shadow
    return event.type == "transition" and event.to_state == "draining" and event.actor == AUTOMATION and event.subject
