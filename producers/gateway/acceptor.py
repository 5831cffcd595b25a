"""Takes new connections. uvloop's own server takes one for each turn of the loop, so a busy worker would take few."""

import asyncio
import logging
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

from fleethealth.infra.http.server import BACKLOG

log = logging.getLogger(__name__)

_AT_ONCE = 128
_HANDSHAKES_AT_ONCE = 8  # a request takes several turns of the loop, so handshakes must not make a turn long
_PAUSE_SECONDS = 0.25
_MOST_WAIT_MS = 5000  # an agent gives up after 8 s
_TCP_INFO = struct.Struct("=B51xI")  # Linux's tcpi_state and tcpi_last_data_recv
_ESTABLISHED = 1


class Acceptor:
    def __init__(self, listener: socket.socket, new: Callable[[], asyncio.Protocol], *, has_tls: bool = False) -> None:
        self._listener, self._new = listener, new
        self._at_once = _HANDSHAKES_AT_ONCE if has_tls else _AT_ONCE
        self._drops_stale = has_tls and sys.platform == "linux"
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        room = self._at_once
        for _ in range(BACKLOG):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # such as too many open files; they wait in the kernel's queue meanwhile
                log.warning("new connections have to wait: %s", error.strerror)
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_PAUSE_SECONDS, self._listen)
                return
            if self._drops_stale and _is_stale(accepted):
                accepted.close()
                continue
            self._starting.add(task := self._loop.create_task(self._start(accepted)))
            task.add_done_callback(self._starting.discard)
            if not (room := room - 1):
                return

    async def _start(self, accepted: socket.socket) -> None:
        with suppress(OSError):  # the client has gone already
            await self._loop.connect_accepted_socket(self._new, accepted)


def _is_stale(accepted: socket.socket) -> bool:
    """Whether its client has given up, or is about to. Handshakes with such clients would keep the queue too long."""
    state, waited_ms = _TCP_INFO.unpack(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
    return bool(state != _ESTABLISHED or waited_ms > _MOST_WAIT_MS)
