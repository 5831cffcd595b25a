"""A fleet that connects to a new gateway all at once, each host on a connection of its own.

    uv run python -m benchmarks.gateway.reconnecting [--hosts 19000] [--tls [--rsa-bits 4096]] [--within-seconds 10]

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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from benchmarks.agents import INTERVAL_SECONDS, Heartbeats, with_tls, with_tokens
from benchmarks.fleet import family_costs, only_kafka
from benchmarks.gateway.__main__ import serving
from fleethealth.infra.http.server import allow_many_files
from fleethealth.schemas.settings import Settings

REQUEST_SECONDS = 8

T = TypeVar("T")


class Line:
    """A host's connection. asyncio's own streams cost more than the gateway does, and would be overloaded first."""

    def __init__(self, port: int, tls: ssl.SSLContext | None) -> None:
        self.socket, self._address, self._loop = socket.socket(), ("127.0.0.1", port), asyncio.get_running_loop()
        self.socket.setblocking(False)
        self._incoming, self._outgoing, self._context, self._tls = ssl.MemoryBIO(), ssl.MemoryBIO(), tls, None

    async def open(self) -> None:
        await self._loop.sock_connect(self.socket, self._address)
        if self._context:
            self._tls = self._context.wrap_bio(self._incoming, self._outgoing)
            await self._through_tls(self._tls.do_handshake)

    async def ask(self, request: bytes) -> bytes:
        if not self._tls:
            return await self._exchange(request)
        self._tls.write(request)
        return await self._through_tls(self._tls.read)

    async def _through_tls(self, step: Callable[[], T]) -> T:
        while True:
            with suppress(ssl.SSLWantReadError):
                return step()
            self._incoming.write(await self._exchange(self._outgoing.read()))

    async def _exchange(self, data: bytes) -> bytes:
        await self._loop.sock_sendall(self.socket, data)
        if answer := await self._loop.sock_recv(self.socket, 8192):
            return answer
        raise ConnectionError


async def storm(settings: Settings, heartbeats: Heartbeats, pid: int | None, within_seconds: float) -> bool:
    # Checking the certificate is each host's own work, and one process cannot do it for all of them.
    tls = ssl._create_unverified_context() if settings.ca_file else None
    start, heard_after, failures, twice = time.monotonic(), {}, Counter[str](), set()

    async def agent(n: int) -> None:
        line = None
        await asyncio.sleep(within_seconds * n / len(heartbeats))
        while True:
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    if not line:
                        await (line := Line(settings.http.port, tls)).open()
                    if not (await line.ask(b"".join(heartbeats.request(n)))).startswith(b"HTTP/1.1 202"):
                        raise ConnectionError
                if n in heard_after:
                    twice.add(n)
                heard_after.setdefault(n, time.monotonic() - start)
            except OSError:
                failures["later" if n in heard_after else "first"] += 1
                line = line and line.socket.close()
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
    parser.add_argument("--rsa-bits", type=int, default=0, help="a dear key, so that the gateway is overloaded")
    parser.add_argument("--within-seconds", type=float, default=0, help="over which the hosts first connect")
    options = parser.parse_args()
    allow_many_files()
    with tempfile.TemporaryDirectory() as name:
        settings, tokens = with_tokens(Settings(), Path(name), options.hosts)
        settings = with_tls(settings, Path(name), options.rsa_bits) if options.tls else settings
        with only_kafka(options.hosts, settings) as own, serving("gateway", "gateway", own, Path(name)) as (child, own):
            return int(not asyncio.run(storm(own, Heartbeats(tokens), child.pid, options.within_seconds)))


if __name__ == "__main__":
    sys.exit(main())
