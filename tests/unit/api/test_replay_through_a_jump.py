"""`replay --from` and `export` over a log in which one stretch is stamped an hour ahead."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from confluent_kafka import TopicPartition

from fleethealth.replay import topics
from fleethealth.schemas import codec
from fleethealth.schemas.faults import Faults, Progress, Scanned
from fleethealth.schemas.inventory import Inventory
from fleethealth.schemas.topics import Topics
from fleethealth.streams.scanner.output import fault_from
from support import build

T0 = 1_800_000_000_000
FAULTS = {50: "h0", 104: "h8", 200: "h16", 400: "h24"}  # by the true second; the clock is ahead from 100 to 108


def message(second):
    at_ms, record = T0 + 1000 * second + 3_600_000 * (100 <= second < 108), None
    if host := FAULTS.get(second):
        record = Faults(
            "default", (fault_from(build.signal(at_ms / 1000, host, "off_bus"), at_ms, at_ms, (), Inventory()),)
        )
    value = codec.encode(record or Progress(1, (Scanned(0, at_ms, 0),)))
    fields = {"topic": "faults", "partition": 0, "offset": second, "value": value, "timestamp": (2, at_ms)}
    return SimpleNamespace(**{name: lambda each=each: each for name, each in fields.items()})


@pytest.fixture
def recording(monkeypatch):
    settings, log = build.settings(), [message(second) for second in range(500)]
    names = Topics(settings)

    def offsets_at(topic, at_ms):
        """As Kafka does: the first record that is stamped late enough."""
        found = (each.offset() for each in log if topic == names.faults and each.timestamp()[1] >= at_ms)
        return [TopicPartition(topic, 0, next(found, len(log)))]

    admin = SimpleNamespace(topics=names, check_topics=lambda: None, offsets_at=offsets_at)
    monkeypatch.setattr(topics, "Admin", lambda _: admin)
    monkeypatch.setattr(topics, "read_inventory_topic", lambda _: Inventory(build.hosts()))
    monkeypatch.setattr(
        topics.clients, "Reader", lambda _, at: nullcontext(SimpleNamespace(to_end=lambda: log[at[0].offset :]))
    )
    return topics.Recording(settings)


@pytest.mark.parametrize(("start", "end", "hosts"), [(0, 300, ["h0", "h8", "h16"]), (150, 450, ["h16", "h24"])])
def test_a_span_has_what_truly_happened_in_it(recording, start, end, hosts):
    span = topics.Span(T0 + 1000 * start, T0 + 1000 * end)
    assert [fault.host for _, fault in recording.faults(span)] == hosts
    replayed = recording.replay(span, 0, topics.Filter(), what_if=False)
    assert [event.subject for event in replayed.events if event.type == "verdict"] == hosts
