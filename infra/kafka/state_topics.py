"""Reads a compacted topic with an eye for damage. A role does this only once it has met a record that it cannot use."""

import logging
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Message, TopicPartition
from msgspec import Struct

from fleethealth.infra import progress
from fleethealth.infra.kafka import clients
from fleethealth.schemas.errors import BadInput, Unavailable, UnknownFormat
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.state_records import RESTORE_KEY
from fleethealth.schemas.topics import Topics

log = logging.getLogger(__name__)

REPAIR_COMMAND = "fleethealth repair-topics"
UNFINISHED_RESTORE = "a restore into this Kafka has not finished; run the same `fleethealth restore` again"

Decode = Callable[[bytes, bytes], Struct]  # from a key and a value; raises BadInput


class Damage(NamedTuple):
    """The newest record under its key, which cannot be used."""

    topic: str
    partition: int
    offset: int
    key: bytes
    value: bytes
    error: BadInput
    last_good: bytes | None = None  # what the key held before, if the log still has that

    @property
    def may_be_newer(self) -> bool:
        return isinstance(self.error, UnknownFormat)

    def __str__(self) -> str:
        key = self.key[:400].decode(errors="backslashreplace")
        return f"{self.topic} partition {self.partition} offset {self.offset}, key {key!r}: {self.error}"


def advice(settings: Settings, damages: Sequence[Damage]) -> str:
    """One line, since that is what a supervisor shows of a role that has exited."""
    first, command = damages[0], f"{REPAIR_COMMAND} --bootstrap {shlex.quote(settings.bootstrap)}"
    if settings.prefix != Settings().prefix:
        command = f"FLEETHEALTH_PREFIX={shlex.quote(settings.prefix)} {command}"
    more = f" (and {len(damages) - 1:,} more)" if len(damages) > 1 else ""
    remedy = f"Run `{command}`"
    if first.may_be_newer:
        remedy = f"Run the release that wrote it, or if none did, `{command} --discard-unknown`"
    return f"damaged state at {first}{more}. {remedy}"


class StateTopic:
    """The last good value under each key, and the damage that no later record has replaced."""

    def __init__(self, settings: Settings, topic: str, decode: Decode, partitions: Iterable[int] = (0,)) -> None:
        self.topic, self._settings, self._decode = topic, settings, decode
        self.values: dict[tuple[int, bytes], bytes] = {}  # by partition and key, in the order of their last writes
        self._damages: dict[tuple[int, bytes], Damage] = {}
        self._offsets = dict.fromkeys(partitions, OFFSET_BEGINNING)

    @property
    def damages(self) -> list[Damage]:
        return list(self._damages.values())

    def read(self, before_offset: int | None = None) -> "StateTopic":
        """Goes on from where it last stopped. Raises Unavailable over a restore that has not finished."""
        starts = [TopicPartition(self.topic, partition, offset) for partition, offset in self._offsets.items()]
        with clients.Reader(self._settings, starts) as reader:
            for message in progress.counted(reader.to_end(), f"Reading {self.topic}", "records"):
                if before_offset is not None and (message.offset() or 0) >= before_offset:
                    break
                self._take(message)
        if self.topic == Topics(self._settings).inventory and (0, RESTORE_KEY) in self._damages:
            raise Unavailable(UNFINISHED_RESTORE)
        return self

    def refuse_damage(self) -> None:
        if self._damages:
            raise Unavailable(advice(self._settings, self.damages))

    def refuse_losses(self, matters: Callable[[bytes], bool] = lambda _: True) -> None:
        """For a reader that can go on from a key's last good value, for as long as compaction has left that."""
        if losses := [each for each in self.damages if each.last_good is None and matters(each.key)]:
            raise Unavailable(advice(self._settings, losses))
        if self._damages:
            log.warning("going on, as nothing is lost yet, in spite of %s", advice(self._settings, self.damages))

    def _take(self, message: Message) -> None:
        _, partition, offset = clients.place_of(message)
        key, value = message.key() or b"", message.value()
        self._offsets[partition] = offset + 1
        self._damages.pop((partition, key), None)
        try:
            if value is not None:
                self._decode(key, value)
        except BadInput as error:
            last_good = self.values.get((partition, key))
            damage = Damage(self.topic, partition, offset, key, value or b"", error.with_traceback(None), last_good)
            self._damages[partition, key] = damage
            return
        self.values.pop((partition, key), None)
        if value is not None:
            self.values[partition, key] = value
