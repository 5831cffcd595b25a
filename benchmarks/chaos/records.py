"""All that the audit reads: what was noted outside Kafka, and the topics."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from fleethealth.infra.kafka import clients
from fleethealth.schemas import codec
from fleethealth.schemas.control import Assignment, Command, Event, HostState, OrderResult
from fleethealth.schemas.reports import DeadLetter, Signal, Tick
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.topics import Topics
from fleethealth.schemas.verdicts import FINDINGS, Verdict


class Call(NamedTuple):
    """A hook's request, as the site got it."""

    at_ms: int
    id: str
    action: str
    host: str


class Answer(NamedTuple):
    job: str
    key: str
    epoch: int
    fence: int  # the store's, just after the answer


class Journal(Struct):
    """Kept outside Kafka. Lists are in the order in which things happened."""

    cluster_of: dict[str, str] = {}
    acknowledged: list[Signal] = []
    calls: list[Call] = []
    answers: list[Answer] = []
    fences: dict[str, int] = {}  # at the end


class Logged(Struct):
    """The committed records. A number beside one is its append time."""

    signals: list[tuple[int, Signal]] = []
    verdicts: list[Verdict] = []
    assignments: list[Assignment] = []
    events: list[tuple[int, Event]] = []
    hosts: dict[str, HostState] = {}
    dead_letters: list[DeadLetter] = []


def read_topics(settings: Settings) -> Logged:
    topics = Topics(settings)

    def read(topic: str, wanted: type, *others: type, partitions: int = 1) -> Iterator[tuple[int, Struct]]:
        with clients.Reader.of(settings, topic, range(partitions)) as reader:
            for message in reader.to_end():
                if isinstance(record := codec.decode(message.value(), wanted, *others), wanted):
                    yield clients.append_ms(message), record

    return Logged(
        list(read(topics.signals, Signal, Tick, partitions=settings.kafka.host_partitions)),
        [record for _, record in read(topics.verdicts, Verdict, Tick, *FINDINGS)],
        [record for _, record in read(topics.commands, Assignment, Command, OrderResult, Tick)],
        list(read(topics.events, Event)),
        {host.host: host for _, host in read(topics.hosts, HostState)},
        [record for _, record in read(topics.dead_letters, DeadLetter)],
    )
