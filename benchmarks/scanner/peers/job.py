"""The scanner's job, for the Python baselines. It imports nothing of the project's, so that Quix Streams can run it."""

import json
import math
import struct
import sys

JOB = json.loads(sys.argv[1])

_GPU_COUNT, _OVERHEAT_CELSIUS = JOB["gpu_count"], JOB["overheat_celsius"]
_SILENT_MS, _REPEAT_MS = JOB["silent_ms"], JOB["repeat_ms"]
_read_head = struct.Struct("<18xfdf4B").unpack_from
_UNOBSERVED, _BAD = 0, 4


class Partition:
    def __init__(self) -> None:
        self._hosts: dict[bytes, list[float]] = {}  # last heard, or infinity once called silent; the ECC count
        self._signalled_ms: dict[tuple[bytes, bytes], int] = {}
        self._sweep_at_ms = 0

    def scan(self, key: bytes | None, value: bytes, now_ms: int) -> list[bytes]:
        """Each finding is a host, a kind and a time."""
        found = self._sweep(now_ms) if now_ms >= self._sweep_at_ms else []
        if key is None:  # a tick
            return found
        hottest, ecc_errors, gpus_seen, nvlink, network, disk, cooling = _read_head(value)
        host = self._hosts.get(key)
        if host is None:
            host = self._hosts[key] = [now_ms, ecc_errors]
        host[0] = now_ms
        if ecc_errors != host[1] and not math.isnan(ecc_errors):
            if ecc_errors > host[1]:
                found.append(b"%s memory_ecc %d" % (key, now_ms))
            host[1] = ecc_errors
        is_hot = cooling == _BAD or (cooling == _UNOBSERVED and hottest >= _OVERHEAT_CELSIUS)
        if is_hot or gpus_seen < _GPU_COUNT or _BAD in (nvlink, network, disk):
            checks = (is_hot, gpus_seen < _GPU_COUNT, nvlink == _BAD, network == _BAD, disk == _BAD)
            for kind, is_bad in zip((b"thermal", b"off_bus", b"nvlink", b"network", b"disk"), checks, strict=True):
                if is_bad and now_ms - self._signalled_ms.get((key, kind), 0) >= _REPEAT_MS:
                    self._signalled_ms[key, kind] = now_ms
                    found.append(b"%s %s %d" % (key, kind, now_ms))
        return found

    def _sweep(self, now_ms: int) -> list[bytes]:
        self._sweep_at_ms, oldest_ms = now_ms + _SILENT_MS // 2, now_ms - _SILENT_MS
        silent = [(key, host[0]) for key, host in self._hosts.items() if host[0] <= oldest_ms]
        for key, _ in silent:
            self._hosts[key][0] = math.inf
        return [b"%s silent %d" % each for each in silent]
