"""What a worker has read and not yet written, and which of it may be written next. No I/O."""

import math
from collections.abc import Sequence

from fleethealth.consumers.metrics.batches import Batch

# Prometheus refuses points from an hour before its newest, so no partition may run far ahead of another.
_MOST_LEAD_MS = 1_200_000


class _Partition:
    def __init__(self, begun: range) -> None:
        self.batches: list[Batch] = []  # oldest first
        self.begun = begun  # the offsets that an earlier worker had begun to write
        self.is_at_end = False
        self.newest_ms = 0
        self.newest_hosts: dict[bytes, int] = {}  # those heard at `newest_ms`, each with its batch's first offset

    @property
    def unwritten_from_ms(self) -> float:
        if self.batches:
            return self.batches[0].first_ms
        return math.inf if self.is_at_end else self.newest_ms


class Backlog:
    def __init__(self) -> None:
        self._partitions: dict[int, _Partition] = {}

    def assign(self, partition: int, begun: range = range(0)) -> None:
        self._partitions[partition] = _Partition(begun)

    def revoke(self, partition: int) -> None:
        self._partitions.pop(partition, None)

    def on_end(self, partition: int) -> None:
        """It has no more records for now, and so holds no other partition back."""
        if own := self._partitions.get(partition):
            own.is_at_end = True

    def on_record(self, partition: int, offset: int, at_ms: int, heartbeat: tuple[bytes, bytes] | None) -> None:
        """`heartbeat` is a host and its values. A tick has none."""
        if (own := self._partitions.get(partition)) is None:
            return
        if not own.batches or not own.batches[-1].takes(at_ms):
            own.batches.append(Batch(partition, offset, at_ms, own.begun[-1] if offset in own.begun else None))
            own.begun = range(0)
        if at_ms != own.newest_ms:
            own.newest_ms, own.newest_hosts = at_ms, {}
        batch, own.is_at_end = own.batches[-1], False
        batch.last_offset = offset
        # A second value for a millisecond that is written already would get its whole request refused.
        if heartbeat and own.newest_hosts.setdefault(heartbeat[0], batch.first_offset) == batch.first_offset:
            batch.add(heartbeat[0], at_ms, heartbeat[1])

    def size_bytes(self) -> int:
        return sum(batch.size_bytes for own in self._partitions.values() for batch in own.batches)

    def ready(self) -> list[Batch]:
        """At most one batch of each partition."""
        ahead = self.ahead()
        firsts = (own.batches[0] for own in self._partitions.values() if own.batches)
        return [batch for batch in firsts if not batch.is_incomplete and batch.partition not in ahead]

    def ahead(self) -> set[int]:
        """The partitions that have to wait for an older part of another."""
        until_ms = min((own.unwritten_from_ms for own in self._partitions.values()), default=0) + _MOST_LEAD_MS
        return {n for n, own in self._partitions.items() if own.batches and own.batches[0].first_ms > until_ms}

    def on_written(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            del self._partitions[batch.partition].batches[0]
