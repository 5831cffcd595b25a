"""A Faust table that writes its changelog in batches, and knows which of them the broker has yet to answer.

Faust's own way, a future and a queue entry for each write, costs more than all the rules do.
"""

import asyncio
import logging
from collections import defaultdict
from typing import Any

import faust

_LINGER_SECONDS = 0.05  # no verdict waits for a changelog

Write = tuple[bytes, bytes | None]


class BatchedTable(faust.Table):  # type: ignore[type-arg]
    """Its values are bytes, and it has no expiry."""

    logger = logging.getLogger("faust.table")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unanswered: set[asyncio.Task[None]] = set()
        self.unsent_count = 0
        self._unsent: defaultdict[int | None, list[Write]] = defaultdict(list)

    def on_key_set(self, key: Any, value: bytes | None) -> None:
        if not self._unsent:
            task = asyncio.create_task(self._send_after(set(self.unanswered)))
            self.unanswered.add(task)
            task.add_done_callback(self.unanswered.discard)
        key_codec: Any = self.key_serializer
        self._unsent[self.partition_for_key(key)].append((key_codec.dumps(key), value))
        self.unsent_count += 1

    def on_key_del(self, key: Any) -> None:
        self.on_key_set(key, None)

    async def _send_after(self, earlier: set[asyncio.Task[None]]) -> None:
        await asyncio.gather(asyncio.sleep(_LINGER_SECONDS), *earlier)
        unsent, self._unsent, self.unsent_count = self._unsent, defaultdict(list), 0
        app: Any = self.app
        try:
            for partition, writes in unsent.items():
                await self._send(app.producer._ensure_producer(), partition, writes)
        except Exception as error:
            app.sensors.on_send_error(app.producer, error, defaultdict(float))

    async def _send(self, producer: Any, partition: int | None, writes: list[Write]) -> None:
        """Each batch waits for the answer to the one before, so that none can overtake another."""
        topic, batch = self.changelog_topic_name, producer.create_batch()
        for key, value in writes:
            while batch.append(timestamp=None, key=key, value=value) is None:
                await (await producer.send_batch(batch, topic, partition=partition))
                batch = producer.create_batch()
        await (await producer.send_batch(batch, topic, partition=partition))
