"""One HTTP/1.1 connection to the gateway: its requests are answered in turn, and it is closed when idle."""

import asyncio
import math
from functools import lru_cache
from http import HTTPStatus
from typing import cast

from fleethealth.infra.http.server import IDLE_SECONDS
from fleethealth.producers.gateway.messages import ACCEPTED, CLOSE, Answer
from fleethealth.producers.gateway.request_reader import Request, RequestReader
from fleethealth.producers.gateway.routes import Pass, Routes

_LINGER_SECONDS = 2
_MAX_REMEMBERED_BYTES = 64 << 20
_LAST_HEADER = b"\r\nContent-Length: "
_END_OF_HEAD = b"\r\n\r\n"


class Shared:
    """What one worker's connections have in common."""

    def __init__(self, routes: Routes, most_kept: int) -> None:
        self.routes, self.most_kept = routes, most_kept
        self.connections: set[Connection] = set()
        self.now = 0.0  # as of the last chore, which is soon enough for time limits
        # An agent sends the same head each time, up to the body's length, and those bytes need not be parsed again.
        self.passes: dict[bytes, Pass] = {}
        self._remembered_bytes = 0

    def remember(self, head: bytes, admitted: Pass) -> None:
        self._remembered_bytes += 0 if head in self.passes else len(head) + 200
        if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
            self.passes.clear()
            self._remembered_bytes = 0
        self.passes[head] = admitted


class Connection(asyncio.Protocol):
    __slots__ = ("_is_backed_up", "_queue", "_reader", "_shared", "_transport", "close_at", "is_ending", "is_waiting")

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._reader: RequestReader | None = None  # only while a request is partly read
        self._queue: list[Request] | None = None  # read, and to be answered in this order
        self._is_backed_up = self.is_waiting = self.is_ending = False
        self.close_at = shared.now + IDLE_SECONDS

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._shared.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._shared.connections.discard(self)
        self._reader = self._queue = None

    def eof_received(self) -> bool:
        """A client may close its side and still wait for its answers."""
        self.is_ending = True
        return self.is_waiting or bool(self._queue)

    def expire(self) -> None:
        """The second time, it does not wait for a client that reads nothing."""
        (self._transport.abort if self._transport.is_closing() else self._transport.close)()

    def pause_writing(self) -> None:
        self._is_backed_up = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self._go_on()

    def data_received(self, data: bytes) -> None:
        shared = self._shared
        if self._reader is not None or self.is_waiting or self._queue or self.is_ending:
            self._parse(data)
            return
        head, _, body = data.partition(_END_OF_HEAD)
        head, _, length = head.rpartition(_LAST_HEADER)
        admitted, routes = shared.passes.get(head), shared.routes
        if not body or length != b"%d" % len(body):
            self._parse(data)
            return
        if admitted is None or admitted.edition != routes.edition or len(body) > admitted.route.most_bytes:
            self._parse(data, head)
            return
        self.is_waiting, self.close_at = True, math.inf
        routes.take(admitted, body, self._reply, is_counted=False)

    def _parse(self, data: bytes, first_head: bytes | None = None) -> None:
        if self.is_ending:
            return
        reader = self._reader or RequestReader(self._shared.routes, self._transport)
        requests = reader.feed(data, may_invite=not self.is_waiting and not self._queue)
        if reader is not self._reader and reader.is_within_a_request and not self.is_waiting:
            self.close_at = self._shared.now + IDLE_SECONDS  # for the whole request, however it trickles in
        self._reader = reader if reader.is_within_a_request else None
        if first_head and reader.first and (admitted := reader.first.reusable):
            self._shared.remember(first_head, admitted)
        if requests:
            self.is_ending = not requests[-1].keeps_alive
            self._queue = [*reversed(requests), *(self._queue or ())]
            if self.is_waiting or len(self._queue) > 1:
                self._transport.pause_reading()
            self._go_on()

    def _go_on(self) -> None:
        """Starts on the next request, once the last has been answered."""
        if self.is_waiting or self._is_backed_up or self._transport.is_closing():
            return
        if not self._queue:
            self._queue = None
            self._transport.resume_reading()
            return
        request, self.is_waiting, self.close_at = self._queue.pop(), True, math.inf
        if isinstance(request.outcome, Answer):
            self._reply(request.outcome, has_body=request.method != "HEAD")
        else:
            self._shared.routes.take(request.outcome, bytes(request.body), self._reply)

    def _reply(self, answer: Answer, *, has_body: bool = True) -> None:
        shared, transport = self._shared, self._transport
        shared.routes.counts["answered 202" if answer is ACCEPTED else f"answered {answer.status}"] += 1
        self.is_waiting, self.close_at = False, shared.now + IDLE_SECONDS
        if transport.is_closing():
            return
        # Near the limit on open files, a host is still served, but has to connect again each time.
        is_crowded = len(shared.connections) > shared.most_kept and self._reader is None
        if (self.is_ending or is_crowded) and not self._queue:
            self._end_with(answer, has_body)
            return
        transport.write(_ACCEPTED if answer is ACCEPTED else _written(answer, has_body))
        if self._queue is not None:
            asyncio.get_running_loop().call_soon(self._go_on)

    def _end_with(self, answer: Answer, has_body: bool) -> None:
        """A socket that is closed with data unread is reset, which can cost the client the answer. So it lingers."""
        extra_headers = tuple(dict.fromkeys((*answer.extra_headers, CLOSE)))
        self._transport.write(_written(Answer(answer.status, answer.body, extra_headers), has_body))
        self.is_ending, self.close_at = True, self._shared.now + _LINGER_SECONDS
        self._transport.resume_reading()
        self._transport.write_eof()


def _written(answer: Answer, has_body: bool) -> bytes:
    return _head(answer.status, tuple(answer.headers())) + (answer.body if has_body else b"")


@lru_cache(maxsize=256)
def _head(status: int, headers: tuple[tuple[bytes, bytes], ...]) -> bytes:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), *map(b": ".join, headers)]
    return b"\r\n".join(lines) + _END_OF_HEAD


_ACCEPTED = _written(ACCEPTED, has_body=True)
