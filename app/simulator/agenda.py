"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable

START_MS = 1_800_000_000_000


class Agenda:
    def __init__(self) -> None:
        self.now_ms = START_MS
        self._entries: list[tuple[int, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._entries, (self.now_ms + round(seconds * 1000), next(self._order), action))

    def next_ms(self) -> int | None:
        return self._entries[0][0] if self._entries else None

    def run_until(self, end_ms: int) -> None:
        while self._entries and self._entries[0][0] <= end_ms:
            self.now_ms, _, action = heapq.heappop(self._entries)
            action()
        self.now_ms = end_ms
