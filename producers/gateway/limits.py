"""Each host's allowance of requests. A gateway's workers share it, so more connections give a host no more."""

import ctypes
import hashlib
from multiprocessing.sharedctypes import RawArray

from fleethealth.schemas.settings import Gateway

_SLOTS = 1 << 18  # far more than the hosts that have used any of their allowance at one moment
_NEAR = 8
_PACE_TIMES_THE_RATE = 10

Table = ctypes.Array[ctypes.c_int64]


def new_table() -> Table:
    """A key and a time for each slot. It can be handed to a new process."""
    return RawArray(ctypes.c_int64, 2 * (_SLOTS + _NEAR))


def key_of(route: str, host: str) -> int:
    """The same in every process, which Python's own hash is not."""
    return int.from_bytes(hashlib.blake2b(f"{route} {host}".encode(), digest_size=7).digest())


class Limits:
    """There is no lock: when two workers count one host at the same instant, a request may go uncounted."""

    def __init__(self, gateway: Gateway, table: Table | None = None) -> None:
        self._cost_seconds = 1 / gateway.requests_per_second
        self._depth_seconds = gateway.burst / gateway.requests_per_second
        self._gap_seconds = min(self._cost_seconds / _PACE_TIMES_THE_RATE, 0.05)
        memory = memoryview(table or bytearray(16 * (_SLOTS + _NEAR))).cast("B")
        self._keys, self._times = memory.cast("q")[::2], memory.cast("d")[1::2]

    def wait_seconds(self, key: int, now: float) -> float:
        """Zero if a request may go ahead, and it is then counted. A slot holds when the allowance is full again."""
        slot = key % _SLOTS
        if self._keys[slot] != key:
            slot = self._slot(key)
        if self._times[slot] <= now:  # as for nearly every request
            self._times[slot] = now + self._cost_seconds
            return 0
        full_at = self._times[slot] + self._cost_seconds
        if (excess := full_at - now - self._depth_seconds) > 1e-9:
            return excess
        self._times[slot] = full_at
        return 0

    def delay_seconds(self, key: int, now: float) -> float:
        """Spreads a burst of large requests out, so that other hosts' reports pass between them in every role."""
        slot = self._slot(~key)
        turn_at = max(self._times[slot], now)
        self._times[slot] = turn_at + self._gap_seconds
        return turn_at - now

    def _slot(self, key: int) -> int:
        """A new key takes the place of the one that owes least, so no host is ever charged for another."""
        first = key % _SLOTS
        if key in (keys := self._keys[first : first + _NEAR].tolist()):
            return first + keys.index(key)
        times = self._times[first : first + _NEAR].tolist()
        slot = first + times.index(min(times))
        self._keys[slot], self._times[slot] = key, 0
        return slot
