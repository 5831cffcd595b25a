"""Heartbeats from plain fields, and the layout that lets the scanner read only a heartbeat's head."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from fleethealth.schemas import codec
from fleethealth.schemas.errors import BadInput, shown
from fleethealth.schemas.fields import PROFILE_FIELDS, as_text, checked, profile_from
from fleethealth.schemas.reports import Heartbeat, Reading
from fleethealth.schemas.times import parse_seconds

# Packed GPU by GPU, little-endian. Gauges are float32 with NaN for unobserved; counters are int64 with -1.
GAUGES = (
    "temperature_c", "memory_temperature_c", "power_w", "utilization_pct",
    "memory_used_mib", "sm_clock_mhz", "memory_clock_mhz", "pcie_width",
)  # fmt: skip
COUNTERS = ("ecc_corrected", "ecc_uncorrected", "remapped_rows", "nvlink_errors", "pcie_replays")
MAX_GPUS = 128

HOTTEST = struct.Struct("<f")
HOTTEST_AT = codec.PREFIX_BYTES + 8
# From here to the packed values lies the summary: the part that a healthy host repeats byte for byte.
SUMMARY_AT = HOTTEST_AT + HOTTEST.size

_GPU_ALIASES = {"temperature_c": ("temperature", "temp_c", "temp"), "power_w": ("power",), "utilization_pct": ("util",)}
_LARGEST_VALUE = 2**53


def summary_of(heartbeat: Heartbeat, encoded: bytes) -> bytes:
    packed_bytes = sum(len(block) + _length_bytes(len(block)) for block in (heartbeat.gauges, heartbeat.counters))
    return encoded[SUMMARY_AT:-packed_bytes]


def _length_bytes(length: int) -> int:
    """The width of Avro's zigzag varint."""
    return max(-(-(length << 1).bit_length() // 7), 1)


def pack_gpus(gpus: Sequence[Mapping[str, Any]]) -> tuple[bytes, bytes, float]:
    """The gauges, the counters and the highest temperature."""
    if len(gpus) > MAX_GPUS:
        raise BadInput(f"gpu: {len(gpus)} GPUs are over the limit of {MAX_GPUS}")
    gauges: list[float] = []
    counters: list[int] = []
    for index, gpu in enumerate(gpus):
        if not isinstance(gpu, Mapping):
            raise BadInput(f"gpu[{index}]: expected an object of readings, got {shown(gpu)}")
        gauges += (_gpu_value(gpu, index, name) for name in GAUGES)
        counters += (-1 if math.isnan(value := _gpu_value(gpu, index, name)) else int(value) for name in COUNTERS)
    hottest = max((value for value in gauges[:: len(GAUGES)] if not math.isnan(value)), default=math.nan)
    return struct.pack(f"<{len(gauges)}f", *gauges), struct.pack(f"<{len(counters)}q", *counters), hottest


def _gpu_value(gpu: Mapping[str, Any], index: int, name: str) -> float:
    written = next((key for key in (name, *_GPU_ALIASES.get(name, ())) if key in gpu), name)
    return _number(f"gpu[{index}].{written}", gpu.get(written))


def _number(name: str, value: object) -> float:
    if value is None:
        return math.nan
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > _LARGEST_VALUE:
        raise BadInput(f"{name}: expected a number, got {shown(value)}")
    return value


def _reading(name: str, value: object) -> Reading:
    if value is None:
        return "unobserved"
    if not isinstance(value, bool):
        raise BadInput(f"{name}: expected true or false, got {shown(value)}")
    return "ok" if value else "bad"


def _list(name: str, value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple | None):
        raise BadInput(f"{name}: expected a list, got {shown(value)}")
    return value or ()


def _host_clock(value: object) -> float:
    try:
        return parse_seconds(value)
    except BadInput:
        return math.nan  # nothing is decided by a host's clock, so a wrong one must not cost it its heartbeat


def heartbeat_from(fields: Mapping[str, Any]) -> Heartbeat:
    """A reading that is left out is unobserved. Fields that a heartbeat does not have are ignored."""
    if fields.get("host") is None:
        raise BadInput("host: missing")
    gpus = fields.get("gpu")
    gauges, counters, hottest = pack_gpus(_list("gpu", gpus))
    known = {
        "host": as_text("host", fields["host"]),
        "ts": _host_clock(fields.get("ts")),
        "hottest_celsius": hottest,
        "ecc_errors": _number("ecc_errors", fields.get("ecc_errors")),
        "gpus_seen": math.nan if gpus is None else len(gpus),
        "goodbye": fields.get("goodbye") or False,
        "boot_id": fields.get("boot_id") or None,
        "hardware_id": fields.get("hardware_id") or None,
        "running_jobs": [as_text("running_jobs", job) for job in _list("running_jobs", fields.get("running_jobs"))],
        "profile": profile_from(fields) if any(name in fields for name in PROFILE_FIELDS) else None,
        "gauges": gauges,
        "counters": counters,
    }
    for part in ("nvlink", "network", "disk", "cooling"):
        known[part] = _reading(f"{part}_ok", fields.get(f"{part}_ok"))
    return checked(known, Heartbeat)
