"""The metrics role: heartbeats to a time-series database. It has its own consumer group, so it can delay no verdict.

Before a batch is written, its last offset is committed as a note beside its first. Whoever takes over after a kill
then makes the same requests, and so never mixes points that the database has with points that it lacks.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from fleethealth.consumers.metrics.backlog import Backlog
from fleethealth.consumers.metrics.batches import Batch
from fleethealth.consumers.metrics.database import Database
from fleethealth.consumers.metrics.records import ValueReader
from fleethealth.consumers.metrics.unchanged import Unchanged
from fleethealth.consumers.metrics.writer import write_batches
from fleethealth.infra.kafka import clients
from fleethealth.infra.vitals import Vitals
from fleethealth.schemas.settings import Settings, ms
from fleethealth.schemas.topics import Topics

log = logging.getLogger(__name__)

_READ_RECORDS = 1000
_SKEW_MS = 5000

T = TypeVar("T")


def run_metrics(settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
    monitoring, worker = settings.monitoring, _Worker(settings, stop, vitals)
    log.info("writing heartbeats' values")
    due = time.monotonic() + monitoring.gather_seconds
    while not stop.is_set():
        read_to_ms = worker.read()
        if time.monotonic() >= due or worker.is_full():
            began = time.monotonic()
            if not worker.write():
                continue
            due = began + monitoring.gather_seconds
        vitals.current_as_of(read_to_ms)
    worker.close()


def not_ahead(records: Sequence[tuple[T, int]], now_ms: int) -> list[tuple[T, int]]:
    """Moves times from the future back to now. After one such point, a database refuses all that are earlier."""
    ahead_ms = max((at_ms for _, at_ms in records), default=0) - now_ms
    return [(record, at_ms - ahead_ms if at_ms > now_ms + _SKEW_MS else at_ms) for record, at_ms in records]


class _Worker:
    def __init__(self, settings: Settings, stop: threading.Event, vitals: Vitals) -> None:
        topics = Topics(settings)
        self._topic, self._reader = topics.heartbeats, ValueReader()
        self._database = Database(settings.monitoring.remote_write_url, stop, vitals.counts)
        self._unchanged = Unchanged(ms(settings.monitoring.unchanged_seconds))
        self._backlog, self._most_bytes = Backlog(), settings.monitoring.gather_mb * 1e6
        self._paused: set[int] = set()
        # It may wait for its database for as long as heartbeats are kept.
        config = {"max_poll_interval_ms": 86_400_000, "enable_partition_eof": True}
        self._consumer = clients.new_consumer(settings, topics.group("metrics"), **config)
        self._consumer.subscribe([self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def read(self) -> int | None:
        """Returns the time that it has read up to, or None if there is no more."""
        messages = self._consumer.consume(_READ_RECORDS, 0.5)
        timed = [(each, clients.append_ms(each)) for each in messages]
        for message, at_ms in not_ahead(timed, ms(time.time())):
            if clients.is_record(message):
                heartbeat = self._reader.read(message.key() or b"", message.value() or b"")
                self._backlog.on_record(message.partition() or 0, message.offset() or 0, at_ms, heartbeat)
            elif (error := message.error()) and error.code() == KafkaError._PARTITION_EOF:
                self._backlog.on_end(message.partition() or 0)
        if len(messages) < _READ_RECORDS:
            return None
        return next((at_ms for message, at_ms in reversed(timed) if not message.error()), None)

    def is_full(self) -> bool:
        return self._backlog.size_bytes() >= self._most_bytes

    def write(self) -> bool:
        """False if it has to be tried again."""
        while ready := self._backlog.ready():
            if not self._note(ready) or not write_batches(ready, self._unchanged, self._database):
                return False
            self._backlog.on_written(ready)
            with suppress(KafkaException):  # in a rebalance, which the note has provided for
                ends = [TopicPartition(self._topic, batch.partition, batch.last_offset + 1) for batch in ready]
                self._consumer.commit(offsets=ends, asynchronous=True)
        self._pause_only(self._backlog.ahead() if self.is_full() else set())
        return True

    def close(self) -> None:
        self._consumer.close()

    def _note(self, batches: Sequence[Batch]) -> bool:
        notes = [
            TopicPartition(self._topic, batch.partition, batch.first_offset, str(batch.last_offset))
            for batch in batches
            if batch.size_bytes
        ]
        try:
            if not notes or not any(each.error for each in self._consumer.commit(offsets=notes, asynchronous=False)):
                return True
        except KafkaException as error:
            log.warning("Kafka did not take the offsets: %s", error.args[0].str())
        # Only reading lets a rebalance go on, and it must bring no more records meanwhile.
        self._pause_only({each.partition for each in self._consumer.assignment()})
        return False

    def _pause_only(self, partitions: set[int]) -> None:
        for change, which in ((self._consumer.resume, self._paused - partitions), (self._consumer.pause, partitions)):
            if which:
                change([TopicPartition(self._topic, partition) for partition in which])
        self._paused = partitions

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        for each in partitions:
            self._backlog.assign(each.partition)
        try:
            for each in consumer.committed(partitions, 10) if partitions else ():
                if (note := each.metadata or "").isdecimal():
                    self._backlog.assign(each.partition, range(each.offset, int(note) + 1))
        except KafkaException as error:
            log.warning("Kafka did not give the offsets: %s", error.args[0].str())

    def _on_revoke(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        """What is held has not been committed, so the next worker reads it again."""
        for each in partitions:
            self._backlog.revoke(each.partition)
            self._unchanged.forget_partition(each.partition)
