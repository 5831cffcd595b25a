"""Checks a heartbeat that its host has encoded, so that none is passed on which its JSON could not have given."""

import math
import struct
from collections.abc import Callable
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from fleethealth.schemas.avro_values import long
from fleethealth.schemas.errors import BadInput, UnknownFormat
from fleethealth.schemas.heartbeat_layout import PREFIX, SUMMARY_AT, encode_heartbeat
from fleethealth.schemas.heartbeat_values import COUNTERS, GAUGES, MARK, VERSION
from fleethealth.schemas.heartbeats import LARGEST_VALUE, MAX_GPUS
from fleethealth.schemas.plain_records import decode
from fleethealth.schemas.reports import Heartbeat, Profile
from fleethealth.schemas.times import LARGEST_SECONDS

_MAX_REMEMBERED_BYTES = 128 << 20
_ENTRY_BYTES = 250  # what Python needs to hold a summary, beyond its bytes
_read_start = struct.Struct(f"<{len(PREFIX)}sdf").unpack_from  # and the host's time, and the hottest GPU
# By its last byte, whether a float32 may be 2**53 or more, or NaN.
_IS_LARGE = bytes(byte & 0x7F >= (127 + 53) // 2 for byte in range(256))
_BLANK = Profile()


class _Shape(Struct, frozen=True):
    """Where the values of so many GPUs lie, counted from the end of the summary."""

    gpus: int
    size: int
    before_gauges: bytes
    before_counters: bytes
    gauges_end: int
    counters_at: int
    temperatures: Callable[[bytes, int], tuple[float, ...]]


_Entry = tuple[bytes, bytes, _Shape, str]  # a summary as it was sent and as it is passed on, and the name in it


@cache
def _shape(gpus: int) -> _Shape:
    gauge_bytes, counter_bytes = 4 * len(GAUGES) * gpus, 8 * len(COUNTERS) * gpus
    before_gauges, before_counters = long(len(MARK) + gauge_bytes) + MARK, long(counter_bytes)
    gauges_end = len(before_gauges) + gauge_bytes
    counters_at = gauges_end + len(before_counters)
    temperatures = struct.Struct(f"<{len(before_gauges)}x" + f"f{4 * len(GAUGES) - 4}x" * gpus).unpack_from
    size = counters_at + counter_bytes
    return _Shape(gpus, size, before_gauges, before_counters, gauges_end, counters_at, temperatures)


class HeartbeatChecker:
    """A host repeats its summary byte for byte, so that is decoded only when it changes. The rest is always checked."""

    def __init__(self, check_name: Callable[[str, str], None]) -> None:
        """`check_name` raises BadInput unless the name in a heartbeat is one of the host that sent it."""
        self._check_name = check_name
        self._summaries: dict[str, _Entry] = {}
        self._remembered_bytes = 0

    def checked(self, body: bytes, host: str) -> bytes:
        """The record to pass on, under the name `host`. Raises BadInput, or UnknownFormat for a later version."""
        if known := self._summaries.get(host):
            sent, passed_on, shape, name = known
            at = SUMMARY_AT + len(sent)
            if len(body) == at + shape.size and body.startswith(sent, SUMMARY_AT) and _is_plain(body, at, shape):
                if passed_on is sent:
                    return body
                self._check_name(name, host)  # an alias may have gone to another host since
                return body[:SUMMARY_AT] + passed_on + body[at:]
        return self._read_whole(body, host)

    def _read_whole(self, body: bytes, host: str) -> bytes:
        said = decode(body, Heartbeat)
        if (value := encode_heartbeat(said))[SUMMARY_AT:] != body[SUMMARY_AT:]:
            raise BadInput("the record has bytes to spare; write each array as one block, and nothing after the end")
        self._check_name(said.host, host)
        shape, heartbeat = _shape(_gpu_count(said)), _as_from_json(said, host)
        if heartbeat != said:
            value = encode_heartbeat(heartbeat)
        _check_values(value, len(value) - shape.size, shape, heartbeat.hottest_celsius)
        self._remember(host, body[SUMMARY_AT : -shape.size], value[SUMMARY_AT : -shape.size], shape, said.host)
        return value

    def _remember(self, host: str, sent: bytes, passed_on: bytes, shape: _Shape, name: str) -> None:
        entry = (sent, sent, shape, host) if passed_on == sent else (sent, passed_on, shape, name)
        before = self._summaries.get(host)
        self._remembered_bytes += _bytes_held(entry) - (_bytes_held(before) if before else 0)
        if self._remembered_bytes > _MAX_REMEMBERED_BYTES:
            self._summaries, self._remembered_bytes = {}, _bytes_held(entry)
        self._summaries[host] = entry


def _bytes_held(entry: _Entry) -> int:
    sent, passed_on, _, name = entry
    return _ENTRY_BYTES + len(name) + len(sent) + (0 if passed_on is sent else len(passed_on))


def _gpu_count(heartbeat: Heartbeat) -> int:
    gauges, seen = heartbeat.gauges, heartbeat.gpus_seen
    if len(gauges) % 4 == 3 and gauges[0] > VERSION:
        raise UnknownFormat(f"gauges: GPU values of version {gauges[0]} are newer than this gateway's {VERSION}")
    if not math.isnan(seen) and not (seen.is_integer() and 0 <= seen <= MAX_GPUS):
        raise BadInput(f"gpus_seen: expected a whole number up to {MAX_GPUS}, got {seen:g}")
    gpus = 0 if math.isnan(seen) else int(seen)
    if len(gauges) != len(MARK) + 4 * len(GAUGES) * gpus or not gauges.startswith(MARK):
        raise BadInput(f"gauges: {len(gauges)} bytes are not those of {gpus} GPUs")
    if len(heartbeat.counters) != 8 * len(COUNTERS) * gpus:
        raise BadInput(f"counters: {len(heartbeat.counters)} bytes are not those of {gpus} GPUs")
    return gpus


def _as_from_json(said: Heartbeat, host: str) -> Heartbeat:
    if abs(said.ecc_errors) > LARGEST_VALUE:
        raise BadInput(f"ecc_errors: expected a number, got {said.ecc_errors:g}")
    if not host.isprintable():
        decode(encode_heartbeat(replace(said, host=host)), Heartbeat)
    profile = said.profile and replace(said.profile, links=tuple(dict.fromkeys(said.profile.links)))
    # Nothing is decided by a host's clock, so a wrong one must not cost it its heartbeat.
    ts = said.ts if 0 <= said.ts < LARGEST_SECONDS else math.nan
    return replace(said, host=host, ts=ts, profile=None if profile == _BLANK else profile)


def _is_plain(body: bytes, at: int, shape: _Shape) -> bool:
    """Whether the schema, the time and the sizes are as they should be. Raises BadInput for a bad value."""
    prefix, ts, hottest = _read_start(body)
    if (
        prefix != PREFIX
        or ts < 0
        or ts >= LARGEST_SECONDS
        or not body.startswith(shape.before_gauges, at)
        or not body.startswith(shape.before_counters, at + shape.gauges_end)
    ):
        return False
    _check_values(body, at, shape, hottest)
    return True


def _check_values(body: bytes, at: int, shape: _Shape, hottest: float) -> None:
    """Most values are seen to be in range by their last bytes."""
    counters_at = at + shape.counters_at
    signs = body[counters_at + 7 :: 8]
    if (
        not shape.gpus
        or 1 in body[at + len(shape.before_gauges) + 3 : at + shape.gauges_end : 4].translate(_IS_LARGE)
        or signs != body[counters_at + 6 :: 8]
        or signs.strip(b"\x00\xff")
        or max(shape.temperatures(body, at)) != hottest
    ):
        _check_each_value(body, at, shape, hottest)


def _check_each_value(body: bytes, at: int, shape: _Shape, hottest: float) -> None:
    for names, code, start in ((GAUGES, "f", len(shape.before_gauges)), (COUNTERS, "q", shape.counters_at)):
        values = struct.unpack_from(f"<{shape.gpus * len(names)}{code}", body, at + start)
        # NaN is neither more nor less than anything, so it is passed over unless it comes first.
        if max(0, 0, *values) > LARGEST_VALUE or min(0, 0, *values) < -LARGEST_VALUE:
            index = next(index for index, value in enumerate(values) if abs(value) > LARGEST_VALUE)
            gpu, which = divmod(index, len(names))
            raise BadInput(f"gpu[{gpu}].{names[which]}: expected a number, got {values[index]:g}")
    highest = max((each for each in shape.temperatures(body, at) if not math.isnan(each)), default=math.nan)
    if highest != hottest and not (math.isnan(highest) and math.isnan(hottest)):
        raise BadInput(f"hottest_celsius: {hottest:g} is not the highest of the GPUs' temperatures, {highest:g}")
