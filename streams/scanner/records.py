"""Reads a report from a record's key and value, in Avro or JSON. What cannot be read raises BadInput."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

import orjson
from msgspec import Struct

from fleethealth.schemas import codec
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.heartbeats import heartbeat_from
from fleethealth.schemas.nesting import check_json_nesting
from fleethealth.schemas.plain_records import decode
from fleethealth.schemas.reports import MAX_REPORT_BYTES, Heartbeat, Signal, Tick
from fleethealth.schemas.signals import signal_from


class Message(Protocol):
    """What the hot path needs of Kafka's message. It is passed as it is, since a copy would add to every report."""

    def key(self) -> bytes | None: ...
    def value(self) -> bytes | None: ...
    def timestamp(self) -> tuple[int, int]: ...


M = TypeVar("M", bound=Message)


class HeldMessage(Struct, gc=False):
    """A record that comes from a list or a file."""

    index: int
    held_key: bytes | None
    held_value: bytes | None
    append_ms: int

    def key(self) -> bytes | None:
        return self.held_key

    def value(self) -> bytes | None:
        return self.held_value

    def timestamp(self) -> tuple[int, int]:
        return 0, self.append_ms


def by_append_time(messages: Sequence[M]) -> Iterator[tuple[int, Sequence[M]]]:
    """The records of a producer's batch share a time, and asking a message for it is slow, so most are not asked.

    A step of the clock goes unseen only if it is undone to the millisecond within one stride.
    """
    start, count = 0, len(messages)
    while start < count:
        stamp, last = messages[start].timestamp(), start
        for stride in (16, 4, 1):
            while last + stride < count and messages[last + stride].timestamp() == stamp:
                last += stride
        yield stamp[1], messages[start : last + 1]
        start = last + 1


def read_heartbeat(key: bytes | None, value: bytes | None) -> Heartbeat | None:
    """None for a tick."""
    if value and value.startswith(codec.MARKER):
        record = decode(_within_limit(value), Heartbeat, Tick)
        return record if isinstance(record, Heartbeat) else None
    return heartbeat_from(_json_fields(key, value))


def read_signal(key: bytes | None, value: bytes | None) -> Signal | None:
    """None for a tick."""
    if value and value.startswith(codec.MARKER):
        record = codec.decode(_within_limit(value), Signal, Tick)
        return record if isinstance(record, Signal) else None
    return signal_from(_json_fields(key, value))


def _within_limit(value: bytes) -> bytes:
    if len(value) > MAX_REPORT_BYTES:
        raise BadInput(f"{len(value)} bytes is over the limit of {MAX_REPORT_BYTES}")
    return value


def _json_fields(key: bytes | None, value: bytes | None) -> dict[str, object]:
    try:
        fields = orjson.loads(_within_limit(value or b""))
    except orjson.JSONDecodeError as error:
        raise BadInput(f"neither Avro nor JSON: {error}") from None
    check_json_nesting(value or b"", fields)
    if not isinstance(fields, dict):
        raise BadInput("expected a JSON object")
    if key and "host" not in fields:
        fields["host"] = key.decode(errors="replace")
    return fields
