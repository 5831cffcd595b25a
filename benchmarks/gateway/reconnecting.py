"""A fleet that connects to a new gateway all at once, each host on a connection of its own.

    uv run python -m benchmarks.gateway.reconnecting [--hosts 19000] [--within-seconds 10] [--pin]
        [--tls [--group X25519] [--rsa-bits 4096]]

As an agent does, a host gives up on a heartbeat after 8 s, and sends the next 9 to 10 s later. The run ends when all
have been heard twice. It exits 1 if a host that has been heard once loses a later heartbeat.
"""

import argparse
import asyncio
import gc
import random
import socket
import ssl
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from benchmarks.agents import INTERVAL_SECONDS, Heartbeats, with_tls, with_tokens
from benchmarks.fleet import family_costs, only_kafka
from benchmarks.gateway.__main__ import keep_apart, serving
from fleethealth.infra.http.server import allow_many_files
from fleethealth.schemas.settings import Settings

REQUEST_SECONDS = 8
_HOSTS_PER_ADDRESS = 4096  # Linux is slow to find a free port once half of an address's are taken

T = TypeVar("T")


class Turns:
    """Lets a few hosts work in each turn of the loop, so that the others' answers are noticed on time."""

    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def wait(self) -> None:
        async with self._places:
            await asyncio.sleep(0)


class Sender(NamedTuple):
    port: int
    tls: ssl.SSLContext | None
    connects: Turns
    handshakes: Turns


class Line:
    """A host's connection. A real host has its own CPU, so only waiting for the gateway counts against its time."""

    def __init__(self, sender: Sender, number: int) -> None:
        self._sender, self._source = sender, f"127.0.0.{2 + number // _HOSTS_PER_ADDRESS}"
        self._socket: socket.socket | None = None
        self._tls, self._hello, self._left_seconds = None, b"", 0.0
        self._prepare_hello()

    async def ask(self, request: bytes) -> bytes:
        self._left_seconds = REQUEST_SECONDS
        if not self._socket:
            await self._open()
        if not self._tls:
            return await self._exchange(request)
        self._tls.write(request)
        return await self._through_tls(self._tls.read)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _prepare_hello(self) -> None:
        """One that got no answer is used again."""
        if self._sender.tls and not self._hello:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = self._sender.tls.wrap_bio(self._incoming, self._outgoing)
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
            self._hello = self._outgoing.read()

    async def _open(self) -> None:
        await self._sender.connects.wait()
        self._prepare_hello()
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._socket.bind((self._source, 0))
        await self._in_time(asyncio.get_running_loop().sock_connect(self._socket, ("127.0.0.1", self._sender.port)))
        if self._tls:
            self._incoming.write(await self._exchange(self._hello))
            self._hello = b""
            await self._sender.handshakes.wait()
            await self._through_tls(self._tls.do_handshake)

    async def _through_tls(self, step: Callable[[], T]) -> T:
        while True:
            with suppress(ssl.SSLWantReadError):
                return step()
            self._incoming.write(await self._exchange(self._outgoing.read()))

    async def _exchange(self, data: bytes) -> bytes:
        self._socket.sendall(data)  # it fits the socket's buffer
        if answer := await self._in_time(asyncio.get_running_loop().sock_recv(self._socket, 8192)):
            return answer
        raise ConnectionError

    async def _in_time(self, waiting: Awaitable[T]) -> T:
        began = time.monotonic()
        async with asyncio.timeout(self._left_seconds):
            result = await waiting
        self._left_seconds -= time.monotonic() - began
        return result


def hosts_context(group: str | None) -> ssl.SSLContext:
    # Checking the certificate is each host's own work, and one process cannot do it for all of them.
    context = ssl._create_unverified_context()
    if group:
        context.set_ecdh_curve(group)
    return context


async def storm(
    port: int, tls: ssl.SSLContext | None, heartbeats: Heartbeats, pid: int | None, within_seconds: float
) -> bool:
    sender = Sender(port, tls, connects=Turns(64), handshakes=Turns(8))
    lines = [Line(sender, n) for n in range(len(heartbeats))]
    start, heard_after, failures, twice = time.monotonic(), {}, Counter[str](), set()

    async def agent(n: int) -> None:
        await asyncio.sleep(within_seconds * n / len(heartbeats))
        while True:
            try:
                if not (await lines[n].ask(b"".join(heartbeats.request(n)))).startswith(b"HTTP/1.1 202"):
                    raise ConnectionError
                if n in heard_after:
                    twice.add(n)
                heard_after.setdefault(n, time.monotonic() - start)
            except OSError:
                failures["later" if n in heard_after else "first"] += 1
                lines[n].close()
            await asyncio.sleep(INTERVAL_SECONDS * random.uniform(0.9, 1))

    gc.disable()  # a collection would hold up every host
    cpu_before, mb_before = family_costs(pid)
    agents = [asyncio.create_task(agent(n)) for n in range(len(heartbeats))]
    while len(twice) < len(agents) and time.monotonic() < start + 300:
        await asyncio.sleep(5)
        print(f"{time.monotonic() - start:4.0f} s: {len(heard_after):,} heard, {failures.total():,} given up")
    cpu, mb = family_costs(pid)
    hosts, half, last = len(agents), statistics.median(heard_after.values()), max(heard_after.values())
    print(f"{len(heard_after):,} of {hosts:,} heard: half after {half:.1f} s, all after {last:.1f} s")
    print(f"{failures['first']:,} first and {failures['later']:,} later heartbeats were given up")
    cpu_ms, kilobytes = (cpu - cpu_before) / hosts * 1000, (mb - mb_before) / hosts * 1000
    print(f"For each host, the gateway took {cpu_ms:.2f} ms and {kilobytes:.1f} KB")
    return len(twice) == hosts and not failures["later"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=19_000, help="each is an open file of this process")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--group", help="of the key exchange, such as X25519 or secp384r1; by default the system's")
    parser.add_argument("--pin", action="store_true", help="keep the hosts and the gateway on different cores")
    parser.add_argument("--rsa-bits", type=int, default=0, help="a costly key, so that the gateway is overloaded")
    parser.add_argument("--within-seconds", type=float, default=0, help="over which the hosts first connect")
    options = parser.parse_args()
    allow_many_files()
    with tempfile.TemporaryDirectory() as name:
        settings, tokens = with_tokens(Settings(), Path(name), options.hosts)
        settings = with_tls(settings, Path(name), options.rsa_bits) if options.tls else settings
        with only_kafka(options.hosts, settings) as own, serving("gateway", "gateway", own, Path(name)) as (child, own):
            if options.pin:
                keep_apart([child.pid])
            tls = hosts_context(options.group) if options.tls else None
            return int(
                not asyncio.run(storm(own.http.port, tls, Heartbeats(tokens), child.pid, options.within_seconds))
            )


if __name__ == "__main__":
    sys.exit(main())
