"""Copies the state and the history to a file, as of one of the controller's commits, while every role goes on."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from fleethealth.infra import progress
from fleethealth.infra.kafka import clients
from fleethealth.infra.kafka.admin import Admin
from fleethealth.infra.kafka.snapshot import between_transactions
from fleethealth.recovery import archive, catalogue
from fleethealth.recovery.archive import Header, Record, TopicName
from fleethealth.schemas.settings import Settings, ms

_STATE: tuple[TopicName, ...] = ("checkpoints", "hosts", "inventory", "liveness")


def back_up(settings: Settings, path: Path) -> Counter[str]:
    """Returns the records of each topic. Raises Unavailable for damaged state, which a backup would pass on."""
    admin = Admin(settings)
    admin.check_topics()
    header = Header(archive.VERSION, uuid.uuid4().hex, ms(time.time()))
    return archive.write(path, header, _records(settings, admin))


def _records(settings: Settings, admin: Admin) -> Iterator[Record]:
    topics, states = admin.topics, {name: catalogue.state_topic(settings, admin, name) for name in _STATE}
    # Nearly all is read before the point is chosen, since compaction may remove what later records replace.
    states["checkpoints"].read()
    states["hosts"].read()
    ends = between_transactions(settings, (topics.checkpoints, topics.hosts, topics.events))
    for state in states.values():
        state.read(ends.get(state.topic)).refuse_damage()
    for name in _STATE:
        values = progress.counted(states.pop(name).values.items(), f"Saving {name}", "records")
        yield from (Record(name, key, value) for (_, key), value in values)
    with clients.Reader.of(settings, topics.events) as reader:
        messages = takewhile(lambda each: (each.offset() or 0) < ends[topics.events], reader.to_end())
        for message in progress.counted(messages, "Saving history", "events"):
            yield Record("events", message.key(), message.value(), max(clients.append_ms(message), 0))
