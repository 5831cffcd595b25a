"""A fleet's heartbeats as its agents send them, at a small part of the gateway's own cost.

As a program, it sends them at the fleet's pace until it is stopped, and prints its totals each second.
"""

import argparse
import math
import random
import select
import socket
import ssl
import subprocess
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import orjson
from msgspec.structs import replace

from fleethealth.infra.http.server import allow_many_files
from fleethealth.infra.http.tokens import Holder, changing_keys
from fleethealth.producers.simulated_fleet import gpu_values, made_up_hosts
from fleethealth.schemas.heartbeat_layout import MEDIA_TYPE, SUMMARY_AT, encode_heartbeat, summary_of
from fleethealth.schemas.heartbeats import heartbeat_from
from fleethealth.schemas.settings import Http, Settings

INTERVAL_SECONDS = 10
JOINING_ROUNDS = 5  # a host's first heartbeat is dear in every role, so a fifth of them begin in each round
_VARIANTS = 251
_COMMON = {"ecc_errors": 0, "gpu_type": "NVIDIA H100", "driver": "580.65", "firmware": "96.00.74"}
_COMMON |= dict.fromkeys(("nvlink_ok", "cooling_ok", "network_ok", "disk_ok"), True)
_COMMON |= {"orders": ["reset_gpu", "reboot", "burn_in"]}

Request = tuple[bytes, bytes]  # head and body


def with_tokens(settings: Settings, folder: Path, hosts: int) -> tuple[Settings, dict[str, str]]:
    """Settings that require tokens, and a token for each host."""
    with changing_keys(folder / "keys.json", create=True) as keys:
        tokens = {host.host: keys.issue(Holder("agent", host.host)) for host in made_up_hosts(hosts)}
    return replace(settings, http=Http(key_file=str(folder / "keys.json"))), tokens


def with_tls(settings: Settings, folder: Path, rsa_bits: int = 0) -> Settings:
    """A certificate for loopback, by default with an ECDSA P-256 key."""
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    kind = [f"rsa:{rsa_bits}"] if rsa_bits else ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    names = ["-subj", "/CN=gateway", "-addext", "subjectAltName=IP:127.0.0.1"]
    argv = ["openssl", "req", "-x509", "-nodes", "-newkey", *kind, *names, "-out", certificate, "-keyout", key]
    subprocess.run(argv, check=True, capture_output=True)
    return replace(settings, http=replace(settings.http, tls_certificate=certificate, tls_key=key), ca_file=certificate)


class Heartbeats:
    """Eight GPUs whose readings change each time, and serials in 4 of every 60 rounds, as from a real agent."""

    def __init__(self, tokens: dict[str, str], *, as_json: bool = False) -> None:
        noise, self._as_json, self._tokens = random.Random(0), as_json, list(tokens.items())
        self._values = [self._ends([gpu_values(noise, True) for _ in range(8)]) for _ in range(_VARIANTS)]
        self._hosts = [[self._own(n, has_serials) for has_serials in (False, True)] for n in range(len(tokens))]

    def __len__(self) -> int:
        return len(self._hosts)

    def request(self, number: int) -> Request:
        round_number, n = divmod(number, len(self._hosts))
        head, own = self._hosts[n][(round_number + n) % 60 < 4]
        start, end = self._values[(n + 17 * round_number) % _VARIANTS]
        return head, start + own + end

    def _ends(self, gpus: list[dict[str, float]]) -> tuple[bytes, bytes]:
        if self._as_json:  # padded, so that one head fits them all
            rounded = [gpu | {"power_w": round(gpu["power_w"], 3)} for gpu in gpus]
            return b'{"ts":%d,' % time.time(), (b',"gpu":%s}' % orjson.dumps(rounded)).ljust(2160)
        heartbeat = heartbeat_from({"host": "any", "ts": time.time(), "gpu": gpus})
        encoded = encode_heartbeat(heartbeat)
        return encoded[:SUMMARY_AT], encoded[SUMMARY_AT + len(summary_of(heartbeat, encoded)) :]

    def _own(self, n: int, has_serials: bool) -> Request:
        host, token = self._tokens[n]
        fields = _COMMON | {"boot_id": str(uuid.uuid5(uuid.NAMESPACE_DNS, host)), "hardware_id": f"{n:016x}"}
        fields["running_jobs"] = [f"train-{n // 8}"]
        if has_serials:
            fields["serials"] = [f"0000:{0x18 + 16 * gpu:02x}:00 16{8 * n + gpu:011}" for gpu in range(8)]
        if self._as_json:
            own = orjson.dumps(fields)[1:-1]
        else:
            heartbeat = replace(heartbeat_from(fields | {"host": host}), gpus_seen=8)
            own = summary_of(heartbeat, encode_heartbeat(heartbeat))
        head = (
            f"POST /v1/hosts/{host}/heartbeat HTTP/1.1\r\nHost: gateway\r\nAccept: */*\r\nAccept-Encoding: identity\r\n"
            "Connection: keep-alive\r\nUser-Agent: fleethealth\r\n"
            f"Content-Type: {'application/json' if self._as_json else MEDIA_TYPE}\r\nAuthorization: Bearer {token}\r\n"
            f"Content-Length: {len(own) + sum(map(len, self._values[0]))}\r\n\r\n"
        )
        return head.encode(), own


class _Line:
    """A kept-alive connection. Under TLS the head and the body are two records in one packet, as the agent's are."""

    def __init__(self, port: int, tls: ssl.SSLContext | None) -> None:
        self.socket, self._tls = socket.create_connection(("127.0.0.1", port), 60), None
        self.socket.settimeout(None)
        if tls:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = tls.wrap_bio(self._incoming, self._outgoing, server_hostname="127.0.0.1")
            while not self._tls.version():
                with suppress(ssl.SSLWantReadError):
                    self._tls.do_handshake()
                self.socket.sendall(self._outgoing.read())
                if not self._tls.version():
                    self._incoming.write(self._received())

    def send(self, request: Request) -> None:
        if self._tls:
            self._tls.write(request[0])
            self._tls.write(request[1])
        self.socket.sendall(self._outgoing.read() if self._tls else request[0] + request[1])

    def status(self) -> bytes:
        """Empty if what came is not the start of an answer."""
        data = self._received()
        if self._tls:
            self._incoming.write(data)
            data = b""
            with suppress(ssl.SSLWantReadError):
                data = self._tls.read(4096)
        return data[9:12] if data.startswith(b"HTTP/1.1 ") else b""

    def _received(self) -> bytes:
        if data := self.socket.recv(4096):
            return data
        raise ConnectionError("the gateway has closed a connection")


class Lines:
    """Connections that are used in turn, each for one request at a time."""

    def __init__(self, port: int, ca_file: str = "") -> None:
        self.statuses = Counter[bytes]()
        self.free = deque[_Line]()
        self._port, self._tls = port, ssl.create_default_context(cafile=ca_file) if ca_file else None
        self._lines: dict[int, _Line] = {}
        self._poller = select.epoll()

    def __len__(self) -> int:
        return len(self._lines)

    def open(self, connections: int) -> None:
        for _ in range(connections):
            line = _Line(self._port, self._tls)
            self._lines[line.socket.fileno()] = line
            self._poller.register(line.socket, select.EPOLLIN)
            self.free.append(line)

    def close(self) -> None:
        for line in self._lines.values():
            line.socket.close()

    def gather(self, wait_seconds: float) -> None:
        for number, _ in self._poller.poll(wait_seconds):
            if status := (line := self._lines[number]).status():
                self.statuses[status] += 1
                self.free.append(line)

    def send_all(self, requests: Iterator[Request], per_second: float = math.inf) -> None:
        """Evenly spaced, or with no rate as fast as they are answered."""
        start = time.monotonic()
        for number, request in enumerate(requests):
            while not self.free or time.monotonic() < start + number / per_second:
                self.gather(0 if self.free else 60)  # no sleep is short enough
            self.free.popleft().send(request)
        while len(self.free) < len(self):
            self.gather(60)


def keep_pace(heartbeats: Heartbeats, lines: Lines, connections: int) -> None:
    """A heartbeat that finds no free connection is sent late, so a slow gateway shows as a shortfall."""
    start, hosts, told_at = time.monotonic(), len(heartbeats), 0.0
    for number in count():
        while (seconds := time.monotonic() - start) < number / hosts * INTERVAL_SECONDS or not lines.free:
            time.sleep(0.002)
            lines.gather(0)
            if len(lines) < connections * min(seconds / (JOINING_ROUNDS - 1) / INTERVAL_SECONDS + 0.01, 1):
                lines.open(min(4, connections - len(lines)))
        if number % hosts % JOINING_ROUNDS <= number // hosts:
            lines.free.popleft().send(heartbeats.request(number))
        if seconds >= told_at:
            told_at, taken = seconds + 1, lines.statuses[b"202"]
            totals = {"taken": taken, "refused": lines.statuses.total() - taken, "connections": len(lines)}
            late_seconds = seconds - number / hosts * INTERVAL_SECONDS
            print(orjson.dumps(totals | {"round": number // hosts, "late_seconds": late_seconds}).decode(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokens", type=Path, help="a JSON object of hosts and their tokens")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--connections", type=int, required=True)
    parser.add_argument("--ca-file", default="")
    options = parser.parse_args()
    allow_many_files()
    heartbeats = Heartbeats(orjson.loads(options.tokens.read_bytes()))
    keep_pace(heartbeats, Lines(options.port, options.ca_file), options.connections)


if __name__ == "__main__":
    main()
