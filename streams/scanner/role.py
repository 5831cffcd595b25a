"""The scanner role: reads every report of its host partitions and writes the few faults among them.

Offsets are committed last. Faults reach the broker first, then the liveness records that say they were sent.
"""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Collection, Sequence
from itertools import filterfalse, groupby, islice, takewhile

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition, murmur2

from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.admin import Admin, with_retries
from fleethealth.infra.kafka.inventory import InventoryFeed
from fleethealth.infra.kafka.state_topics import StateTopic
from fleethealth.infra.logs import warn_if_behind
from fleethealth.infra.vitals import Vitals
from fleethealth.schemas import codec
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.faults import Fault, Faults, Progress, RuleChange
from fleethealth.schemas.host_names import folded
from fleethealth.schemas.inventory import key_of
from fleethealth.schemas.reports import Liveness, Signal, Tick
from fleethealth.schemas.settings import Settings, ms
from fleethealth.schemas.state_records import decode_liveness
from fleethealth.streams.scanner.inventory import ScannerInventory
from fleethealth.streams.scanner.partition import PartitionScanner

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 1
_CLOSE_SECONDS = 3
_ANNOUNCE_SECONDS = 3600  # so that any span of `faults` has its settings shortly before it
_WARM_UP_MS = 60_000
_WARM_UP_FROM = "from="
_HEARTBEAT_BATCH = 500  # larger ones outgrow the CPU's cache
_BATCHES_PER_TURN = 4  # in a backlog, between looks for signals
_FAULTS_PER_RECORD = 200
_MAX_RECORD_BYTES = 512 * 1024


class Scanner:
    def __init__(self, settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
        self._vitals = vitals
        admin = Admin(settings)
        admin.check_topics()
        self._settings, self._stop, self._topics = settings, stop, admin.topics
        self._host_partitions = admin.partition_count(self._topics.signals)
        self._fault_partitions = admin.partition_count(self._topics.faults)
        self._partitions: dict[int, PartitionScanner] = {}
        self._inventory = ScannerInventory(lambda key: self._is_host_of(self._partitions, key))
        self._inventory_feed = InventoryFeed(settings, self._inventory)
        self._sender = clients.Sender(settings)
        # Two consumers, so that a signal never queues behind heartbeats. The first one's group shares out both topics.
        self._signals = clients.new_consumer(settings, self._topics.group("scanner"))
        group = self._topics.group("scanner-heartbeats")
        self._heartbeats = clients.new_consumer(settings, group, **clients.SHORT_QUEUE)
        self._strays: dict[bytes, set[int]] = {}  # inherited hosts on partitions that their names do not hash to
        self._signal_offsets: dict[int, int] = {}
        self._warm_up_ms = max(_WARM_UP_MS, ms(settings.rules.silence.dead_seconds))
        self._recent_offsets: dict[int, deque[tuple[int, int]]] = {}  # of heartbeats, each with the partition's clock
        self._unsent_liveness: list[tuple[int, Liveness]] = []
        self._name = uuid.uuid4().hex[:8]
        self._ticks = 0

    def run(self) -> None:
        self._signals.subscribe([self._topics.signals], self._on_assign, self._on_revoke, self._on_lost)
        tick_at = commit_at = 0.0
        announce_at = time.monotonic() + _ANNOUNCE_SECONDS
        is_behind = False
        while not self._stop.is_set():
            self._scan_signals(0 if is_behind else 0.05)
            is_behind = all(self._scan_a_batch() for _ in range(_BATCHES_PER_TURN))
            self._publish()
            now = time.monotonic()
            if now >= tick_at:
                tick_at = now + clients.TICK_SECONDS
                self._tick()
            if now >= commit_at:
                commit_at = now + _COMMIT_SECONDS
                self._commit()
            if now >= announce_at and 0 in self._partitions:
                announce_at = now + _ANNOUNCE_SECONDS
                self._announce_rules()
        # `close` waits for the last commits, with no timeout, and so for minutes if the broker is gone.
        closing = threading.Thread(target=self._close, daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)
        if closing.is_alive():
            log.warning("Kafka does not answer, so some reports may be read again")

    def _close(self) -> None:
        self._signals.close()
        self._heartbeats.close()

    def _follow_inventory(self) -> None:
        for record in self._inventory_feed.poll(most=100_000):
            if self._inventory.reported.get(record.host) == record:  # this scanner's own, come back
                continue
            self._inventory.apply(record)
            for scanner in self._partitions.values():
                scanner.reread(record.host)

    def _scan_signals(self, wait_seconds: float) -> None:
        message = None
        for message in clients.drain(self._signals, wait_seconds):
            _, partition, offset = clients.place_of(message)
            if partition not in self._partitions:
                continue
            try:
                self._partitions[partition].on_signal_record(message.key(), message.value(), clients.append_ms(message))
            except BadInput as error:
                self._dead_letter(message, error)
            self._signal_offsets[partition] = offset + 1
        if message is not None:
            self._publish()

    def _scan_a_batch(self) -> bool:
        """Whether more heartbeats may be waiting."""
        batch = self._heartbeats.consume(_HEARTBEAT_BATCH, 0)
        self._vitals.counts["heartbeats"] += len(batch)
        self._scan_heartbeats(batch)
        return len(batch) == _HEARTBEAT_BATCH

    def _scan_heartbeats(self, batch: Sequence[Message]) -> None:
        """`map` and `groupby` cost far less than another Python loop over the messages."""
        if any(map(Message.error, batch)):
            batch = list(filter(clients.is_record, batch))
        for partition, run in groupby(batch, Message.partition):
            scanner, messages = self._partitions[partition or 0], list(run)
            self._note_offset(partition or 0, messages[0].offset() or 0)
            for message, reason in scanner.on_heartbeat_messages(messages):
                if not scanner.warming_up:
                    self._dead_letter(message, reason)

    def _note_offset(self, partition: int, offset: int) -> None:
        """Keeps the offset that a successor would warm up from at the front."""
        recent, clock_ms = self._recent_offsets[partition], self._partitions[partition].tracker.clock_ms
        if not recent or clock_ms - recent[-1][0] >= 1000:
            recent.append((clock_ms, offset))
            while len(recent) > 1 and recent[1][0] <= clock_ms - self._warm_up_ms:
                recent.popleft()

    def _dead_letter(self, message: Message, reason: object) -> None:
        letter = clients.dead_letter(clients.place_of(message), message.key(), message.value(), reason)
        self._vitals.counts["dead letters"] += 1
        self._sender.send(self._topics.dead_letters, letter.topic, letter)

    def _publish(self) -> None:
        topics, sender = self._topics, self._sender
        for partition, scanner in self._partitions.items():
            output = scanner.take_output()
            for record in output.reported:
                sender.send(topics.inventory, key_of(record), record)
            for cluster, faults in output.faults.items():
                self._vitals.counts["faults"] += len(faults)
                for start in range(0, len(faults), _FAULTS_PER_RECORD):
                    self._send_faults(cluster, faults[start : start + _FAULTS_PER_RECORD])
            for note in output.notes:
                sender.send(topics.faults, note.cluster, note)
            for heartbeat in output.misplaced:
                sender.send(topics.heartbeats, heartbeat.host, heartbeat)
            for report in output.unnamed:
                topic = topics.signals if isinstance(report, Signal) else topics.heartbeats
                sender.send(topic, folded(report.host), report)
            self._unsent_liveness += ((partition, record) for record in output.liveness)

    def _send_faults(self, cluster: str, faults: list[Fault]) -> None:
        value = codec.encode(Faults(cluster, tuple(faults)))
        if len(value) > _MAX_RECORD_BYTES and len(faults) > 1:
            self._send_faults(cluster, faults[: len(faults) // 2])
            self._send_faults(cluster, faults[len(faults) // 2 :])
        else:
            self._sender.send(self._topics.faults, cluster, value)

    def _tick(self) -> None:
        self._sender.poll()
        self._follow_inventory()
        self._publish()
        self._ticks += 1
        tick = codec.encode(Tick(self._name, self._ticks))
        for partition in self._partitions:
            self._sender.send(self._topics.signals, None, tick, partition)
            self._sender.send(self._topics.heartbeats, None, tick, partition)
        scanned = tuple(scanner.progress() for scanner in self._partitions.values())
        up_to_ms = min((part.up_to_ms for part in scanned), default=None)
        self._vitals.partitions = tuple(sorted(self._partitions))
        self._vitals.current_as_of(up_to_ms)
        if scanned:
            warn_if_behind(log, "scanning", up_to_ms or 0)
            self._tell_triage(Progress(self._host_partitions, scanned))

    def _announce_rules(self) -> None:
        self._tell_triage(RuleChange(msgspec.json.encode(self._settings.rules).decode()))

    def _tell_triage(self, record: Progress | RuleChange) -> None:
        value = codec.encode(record)
        for partition in range(self._fault_partitions):
            self._sender.send(self._topics.faults, None, value, partition)

    def _commit(self) -> None:
        """Never waits for the answer to a commit, as nothing could interrupt that wait."""
        self._publish()
        if not self._sender.flush(self._stop):
            return
        unsent, self._unsent_liveness = self._unsent_liveness, []
        for partition, record in unsent:
            self._sender.send(self._topics.liveness, record.host, record, partition)
        if not self._sender.flush(self._stop):
            return
        signals = [TopicPartition(self._topics.signals, n, offset) for n, offset in self._signal_offsets.items()]
        heartbeats = [
            # With it goes the offset of a minute before. A search by time would stop at any record stamped ahead.
            TopicPartition(at.topic, at.partition, at.offset, f"{_WARM_UP_FROM}{recent[0][1]}")
            for at in self._heartbeats.position(self._heartbeats.assignment())
            if at.offset >= 0 and (recent := self._recent_offsets[at.partition])
        ]
        for consumer, offsets in ((self._signals, signals), (self._heartbeats, heartbeats)):
            try:
                if offsets:
                    consumer.commit(offsets=offsets, asynchronous=True)
            except KafkaException as error:
                log.warning("offsets were not committed, so some reports will be read again: %s", error.args[0].str())

    def _on_assign(self, _: Consumer, assigned: list[TopicPartition]) -> None:
        if not assigned:
            return
        self._announce_rules()
        self._follow_inventory()
        wanted = [TopicPartition(self._topics.heartbeats, each.partition) for each in assigned]
        gained = {each.partition: each for each in with_retries(lambda: self._heartbeats.committed(wanted, timeout=60))}
        for partition in gained:
            self._inherit(partition)
        for record in self._inventory_feed.reports_again(lambda key: self._is_host_of(gained, key)):
            self._inventory.remember(record)
        for committed in gained.values():
            self._resume(committed)
        log.info("scanning partitions %s", sorted(self._partitions))

    def _is_host_of(self, partitions: Collection[int], key: bytes) -> bool:
        if not partitions:
            return False
        if murmur2(key, self._host_partitions) in partitions:
            return True
        return key in self._strays and not self._strays[key].isdisjoint(partitions)

    def _inherit(self, partition: int) -> None:
        def owns(key: bytes) -> bool:
            return murmur2(key, self._host_partitions) == partition

        def may_name(key: bytes) -> bool:
            return murmur2(key, self._host_partitions) in self._partitions

        scanner = PartitionScanner(partition, self._settings, self._inventory, owns, may_name)
        self._partitions[partition] = scanner
        scanner.inherit(self._read_liveness(partition))
        for key in filterfalse(owns, scanner.tracker.hosts):
            self._strays.setdefault(key, set()).add(partition)

    def _resume(self, committed: TopicPartition) -> None:
        partition = committed.partition
        self._recent_offsets[partition] = deque()
        if committed.offset > 0 and (starts := self._warm_up_start(committed)):
            self._warm_up(self._partitions[partition], starts, committed)
        start = committed.offset if committed.offset >= 0 else OFFSET_BEGINNING
        self._heartbeats.incremental_assign([TopicPartition(committed.topic, partition, start)])

    def _read_liveness(self, partition: int) -> list[Liveness]:
        """Raises Unavailable if a known host's record is lost, as its silence could then neither begin nor end."""
        settings, topic = self._settings, self._topics.liveness
        try:
            values = clients.latest_values(settings, topic, [partition])
            # Each value is let go as it is decoded, so that the two are not in memory together.
            return [decode_liveness(key, values.pop(key)) for key in list(values)]
        except BadInput:
            found = StateTopic(settings, topic, decode_liveness, [partition]).read()
        found.refuse_losses(lambda key: key.decode(errors="replace") in self._inventory)
        return [decode_liveness(key, value) for (_, key), value in found.values.items()]

    def _warm_up_start(self, committed: TopicPartition) -> list[TopicPartition]:
        metadata = committed.metadata or ""
        if not (number := metadata.removeprefix(_WARM_UP_FROM)).isdecimal():
            return []
        if number != metadata:
            return [TopicPartition(committed.topic, committed.partition, int(number))]
        # A bare number is the time of the committed offset, as the first release wrote it.
        since = TopicPartition(committed.topic, committed.partition, max(int(number) - self._warm_up_ms, 0))
        # The client may not know that the leader of a partition it was not reading has changed, and is then refused.
        return with_retries(lambda: self._heartbeats.offsets_for_times([since], timeout=60))

    def _warm_up(self, scanner: PartitionScanner, starts: list[TopicPartition], committed: TopicPartition) -> None:
        scanner.warming_up = True
        with clients.Reader(self._settings, starts) as reader:
            dealt_with = takewhile(lambda message: (message.offset() or 0) < committed.offset, reader.to_end())
            while batch := list(islice(dealt_with, _HEARTBEAT_BATCH)):
                self._scan_heartbeats(batch)
        scanner.warming_up = False

    def _on_revoke(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        self._commit()
        self._on_lost(consumer, revoked)

    def _on_lost(self, _: Consumer, lost: list[TopicPartition]) -> None:
        self._publish()
        for each in lost:
            if self._partitions.pop(each.partition, None) is not None:
                self._signal_offsets.pop(each.partition, None)
                self._heartbeats.incremental_unassign([TopicPartition(self._topics.heartbeats, each.partition)])
        self._unsent_liveness = [unsent for unsent in self._unsent_liveness if unsent[0] in self._partitions]
        self._inventory.forget_others()
        log.info("scanning partitions %s", sorted(self._partitions))
