"""The costs of the agent, of `parse` and of the gateway.

uv run python benchmarks/host_side.py [agent] [parse] [gateway]
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson
import psutil
import uvloop

from fleethealth.infra.admin import Admin
from fleethealth.infra.broker import free_port
from fleethealth.infra.processes import Child, stop_all
from fleethealth.infra.tokens import Holder, changing_keys
from fleethealth.producers.simulated_fleet import gpu_values, made_up_hosts
from fleethealth.schemas.settings import Http, Settings
from fleethealth.stack import ROLES, Stack

FLEETHEALTH = [sys.executable, "-m", "fleethealth"]
ORDINARY_LINES = (
    'kernel: audit: type=1400 audit(1700000000.{n}:77): apparmor="STATUS" operation="profile_load" pid={n}',
    "kernel: br-0a1b2c3d4e5f: port 2(veth{n:x}) entered forwarding state",
    "kernel: EXT4-fs (sda2): mounted filesystem with ordered data mode. Quota mode: none.",
    "kernel: [UFW BLOCK] IN=eth0 OUT= SRC=192.0.2.7 DST=192.0.2.9 LEN=60 TTL=64 ID={n} PROTO=TCP SPT={n} DPT=22",
    "systemd[1]: Started Session {n} of User ops.",
    "slurmd[2210]: launch task StepId={n}.0 request from UID:1000 GID:1000 HOST:192.0.2.4 PORT:41422",
)
RARE_LINES = (
    "kernel: NVRM: Xid (PCI:0000:1b:00): 31, pid={n}, name=python, Ch 00000008, intr 00000000. MMU Fault",
    "kernel: nvme nvme0: 32/0/0 default/read/poll queues",
)


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:4]))  # with the children that it has waited for


@contextmanager
def running(folder: Path, hosts: int) -> Iterator[tuple[Stack, dict[str, str]]]:
    """Every role, with tokens required, and a token for each host."""
    fleet = made_up_hosts(hosts)
    with changing_keys(folder / "keys.json", create=True) as keys:
        tokens = {host.host: keys.issue(Holder("agent", host.host)) for host in fleet}
    settings = Settings(http=Http(port=free_port(), key_file=str(folder / "keys.json")))
    with Stack(settings, folder, lambda _: None, kafka_port=0, roles=(*ROLES, "gateway")) as stack:
        stack.start(fleet, threading.Event())
        yield stack, tokens


def agent(folder: Path, seconds: float = 60) -> None:
    """On this machine's real /dev/kmsg, /proc and /sys, and its GPUs if it has any."""
    with running(folder, hosts=1) as (stack, tokens):
        ((host, token),) = tokens.items()
        (folder / "token").write_text(token)
        options = ["--url", f"http://127.0.0.1:{stack.settings.http.port}", "--host", host]
        options += ["--token-file", str(folder / "token"), "--state-dir", str(folder / "agent")]
        child = Child("agent", [*FLEETHEALTH, "agent", *options], folder / "agent.log")
        child.start()
        time.sleep(5)
        process = psutil.Process(child.pid)
        before = cpu_seconds(process)
        time.sleep(seconds)
        share, megabytes = (cpu_seconds(process) - before) / seconds, process.memory_info().rss / 1e6
        stop_all([child])
        assert "did not take" not in child.tail(), child.tail()
    print(f"agent    idle for {seconds:g} s: {share:.2%} of a core, {megabytes:.0f} MB")


def parse(folder: Path) -> None:
    """A syslog of 400 hosts in which one line in a thousand has a keyword."""
    chance = random.Random(0)
    shapes = (chance.choice(RARE_LINES if n % 1000 == 0 else ORDINARY_LINES) for n in range(100_000))
    block = "".join(f"Mar 10 13:00:37 gpu-{n % 400:03} {shape.format(n=n)}\n" for n, shape in enumerate(shapes))
    for lines in (1_000_000, 5_000_000):
        with (folder / "syslog").open("w") as file:
            file.writelines([block] * (lines // 100_000))
        start = time.monotonic()
        process = subprocess.Popen([*FLEETHEALTH, "parse", str(folder / "syslog"), "--json"], stdout=subprocess.DEVNULL)
        peak_bytes = 0
        while os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            time.sleep(0.02)
            peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
        rate = lines / (time.monotonic() - start)
        assert process.wait() == 0
        print(f"parse    {lines:,} lines, start-up included: {rate:,.0f} lines/s, {peak_bytes / 1e6:.0f} MB")


async def send_all(port: int, requests: list[bytes], connections: int = 500) -> None:
    async def one_connection(share: list[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in share:
            writer.write(request)
            answer = await reader.readuntil(b"\r\n\r\n")
            assert answer.startswith(b"HTTP/1.1 202"), answer
        writer.close()

    await asyncio.gather(*(one_connection(requests[n::connections]) for n in range(connections)))


def gateway(folder: Path, hosts: int = 20_000, rounds: int = 8) -> None:
    """Full heartbeats as the agent writes them, each with its host's token, over kept-alive plain HTTP."""
    noise = random.Random(0)
    with running(folder, hosts) as (stack, tokens):
        fields = {
            "ts": time.time(),
            "boot_id": "0a1b2c3d-0000-4000-8000-00000000000f",
            "hardware_id": "0123456789abcdef",
        }
        fields |= {"ecc_errors": 0, "gpu_type": "NVIDIA H100", "driver": "580.65", "firmware": "96.00.74"}
        fields |= dict.fromkeys(("nvlink_ok", "cooling_ok", "network_ok", "disk_ok"), True)
        requests = []
        for host, token in tokens.items():
            body = orjson.dumps(fields | {"running_jobs": ["4711"], "gpu": [gpu_values(noise, True) for _ in range(8)]})
            head = f"POST /v1/hosts/{host}/heartbeat HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {token}\r\n"
            requests.append(
                f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            )
        process = psutil.Process(next(child.pid for child in stack.children if child.name == "gateway"))
        for what, batch in (("first of each token", requests), ("later", requests * rounds)):
            before, start = cpu_seconds(process), time.monotonic()
            uvloop.run(send_all(stack.settings.http.port, batch))
            per_cpu_second, per_second = (
                len(batch) / (cpu_seconds(process) - before),
                len(batch) / (time.monotonic() - start),
            )
            print(f"gateway  {len(body):,} bytes, {what}: {per_cpu_second:,.0f} per CPU-second, {per_second:,.0f}/s")
        admin = Admin(stack.settings)
        assert sum(admin.end_offsets(admin.topics.heartbeats)) >= hosts * (rounds + 1)


def main() -> None:
    parts = {part.__name__: part for part in (agent, parse, gateway)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
