"""A fleet that connects to a new gateway all at once, each host on a connection of its own.

    uv run python -m benchmarks.gateway.reconnecting [--hosts 19000] [--tls [--rsa-bits 4096]] [--within-seconds 10]

As an agent does, a host gives up on a heartbeat after 8 s, and sends the next 9 to 10 s later. The run ends when all
have been heard twice. It exits 1 if a host that has been heard once loses a later heartbeat.
"""

import argparse
import asyncio
import random
import ssl
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.agents import INTERVAL_SECONDS, Heartbeats, with_tls, with_tokens
from benchmarks.fleet import family_costs, only_kafka
from benchmarks.gateway.__main__ import serving
from fleethealth.infra.http.server import allow_many_files
from fleethealth.schemas.settings import Settings

REQUEST_SECONDS = 8


async def storm(settings: Settings, heartbeats: Heartbeats, pid: int | None, within_seconds: float) -> bool:
    tls = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
    start, heard_after, failures, twice = time.monotonic(), {}, Counter[str](), set()

    async def agent(n: int) -> None:
        streams = None
        await asyncio.sleep(within_seconds * n / len(heartbeats))
        while True:
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    streams = streams or await asyncio.open_connection("127.0.0.1", settings.http.port, ssl=tls)
                    streams[1].write(b"".join(heartbeats.request(n)))
                    if not (await streams[0].readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 202"):
                        raise ConnectionError
                if n in heard_after:
                    twice.add(n)
                heard_after.setdefault(n, time.monotonic() - start)
            except (OSError, EOFError):
                failures["later" if n in heard_after else "first"] += 1
                streams = streams and streams[1].transport.abort()
            await asyncio.sleep(INTERVAL_SECONDS * random.uniform(0.9, 1))

    cpu_before, mb_before = family_costs(pid)
    agents = [asyncio.create_task(agent(n)) for n in range(len(heartbeats))]
    while len(twice) < len(agents) and time.monotonic() < start + 300:
        await asyncio.sleep(0.2)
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
            return int(not uvloop.run(storm(own, Heartbeats(tokens), child.pid, options.within_seconds)))


if __name__ == "__main__":
    sys.exit(main())
