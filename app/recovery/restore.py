"""Fills an empty Kafka from a backup. A marker keeps the roles out until that is done, and lets it be run again."""

import time
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from fleethealth.infra import progress
from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.admin import Admin
from fleethealth.recovery import catalogue
from fleethealth.recovery.archive import Archive, Record
from fleethealth.recovery.rebasing import Write, first_checkpoint, rebased
from fleethealth.schemas.control import Checkpoint
from fleethealth.schemas.errors import BadInput, Unavailable
from fleethealth.schemas.settings import Settings, ms
from fleethealth.schemas.state_records import RESTORE_KEY
from fleethealth.schemas.wording import listed

_PATIENCE_SECONDS = 120
_RECORDS_PER_FLUSH = 10_000


def check(archive: Archive) -> Counter[str]:
    """Reads the whole file, and returns the records of each topic. Raises BadInput."""
    counts = Counter[str]()
    for number, record in _records(archive, "Checking the backup"):
        counts[record.topic] += 1
        try:
            if record.topic != "events":
                _decoded(record)
        except BadInput as error:
            raise BadInput(f"{archive.path}, line {number}: {error}") from None
    return counts


def restore(settings: Settings, archive: Archive) -> int:
    """Takes a file that has been checked. Returns the number that all new epochs are above."""
    admin, backup_id = Admin(settings), archive.header.id.encode()
    topics, sender = admin.topics, clients.Sender(settings)
    if _is_interrupted(settings, admin, backup_id):
        admin.set_timestamps(topics.events, "LogAppendTime")
    admin.create_topics()
    sender.send(topics.inventory, RESTORE_KEY, backup_id)
    sender.flush_within(_PATIENCE_SECONDS)
    _restore_events(archive, admin, sender)
    epoch = _restore_state(archive, admin, sender)
    sender.send(topics.inventory, RESTORE_KEY, None)
    sender.flush_within(_PATIENCE_SECONDS)
    return epoch


def _is_interrupted(settings: Settings, admin: Admin, backup_id: bytes) -> bool:
    """Raises Unavailable unless the topics are empty, or hold only the start of this very backup."""
    topics = admin.topics
    names = [topic.name for topic in topics.all if topic.name != topics.roles and admin.has_topic(topic.name)]
    if not (used := [name for name in names if any(admin.end_offsets(name))]):
        return False
    marker = clients.latest_values(settings, topics.inventory).get(RESTORE_KEY) if topics.inventory in used else None
    if marker == backup_id:
        return True
    why = "holds an unfinished restore of another backup" if marker else f"has records on {listed(used)}"
    raise Unavailable(
        f"the Kafka at {settings.bootstrap} is not empty: it {why}. Restore into a new Kafka, or under another `prefix`"
    )


def _restore_events(archive: Archive, admin: Admin, sender: clients.Sender) -> None:
    """With the times that they had, by which history is searched and expires.

    They arrive in order and once each, so the topic's end says how many an interrupted restore wrote.
    """
    topic, now_ms = admin.topics.events, ms(time.time())
    events = (record for _, record in _records(archive, "Restoring history") if record.topic == "events")
    admin.set_timestamps(topic, "CreateTime")
    for count, event in enumerate(islice(events, admin.end_offsets(topic)[0], None), 1):
        sender.send(topic, event.key, event.value, at_ms=min(event.append_ms, now_ms))
        if count % _RECORDS_PER_FLUSH == 0:
            sender.flush_within(_PATIENCE_SECONDS)
    sender.flush_within(_PATIENCE_SECONDS)
    admin.set_timestamps(topic, "LogAppendTime")


def _restore_state(archive: Archive, admin: Admin, sender: clients.Sender) -> int:
    newest = Checkpoint()
    states = (_decoded(record) for _, record in _records(archive, "Restoring state") if record.topic != "events")
    for count, stored in enumerate(states, 1):
        if isinstance(stored.record, Checkpoint):
            newest = max(newest, stored.record, key=lambda checkpoint: checkpoint.epoch)
        for topic, key, record in rebased(stored):
            sender.send(getattr(admin.topics, topic), key, record)
        if count % _RECORDS_PER_FLUSH == 0:
            sender.flush_within(_PATIENCE_SECONDS)
    checkpoint = first_checkpoint(newest, max(ms(time.time()), archive.header.taken_ms))
    sender.send(admin.topics.checkpoints, f"epoch/{checkpoint.epoch}", checkpoint)
    sender.flush_within(_PATIENCE_SECONDS)
    return checkpoint.epoch


def _records(archive: Archive, doing: str) -> Iterable[tuple[int, Record]]:
    return progress.counted(archive.records(), doing, "records", archive.record_count)


def _decoded(record: Record) -> Write:
    key = record.key or b""
    return Write(record.topic, key, catalogue.DECODERS[record.topic](key, record.value or b""))
