"""A heartbeat's JSON as the agent writes it, checked while it is parsed. Anything else takes the general way."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.heartbeats import LARGEST_VALUE, MAX_GPUS, PlainGpu, packed, remembered_profile
from fleethealth.schemas.reports import Heartbeat, Name, Names, Reading
from fleethealth.schemas.times import LARGEST_SECONDS

_READINGS: dict[bool | None, Reading] = {None: "unobserved", True: "ok", False: "bad"}


class _Body(Struct, forbid_unknown_fields=True, gc=False):
    ts: Annotated[float, Meta(ge=0, lt=LARGEST_SECONDS)] = math.nan
    gpu: Annotated[list[PlainGpu], Meta(max_length=MAX_GPUS)] | None = None
    ecc_errors: Annotated[int, Meta(ge=0, le=LARGEST_VALUE)] | None = None
    nvlink_ok: bool | None = None
    network_ok: bool | None = None
    disk_ok: bool | None = None
    cooling_ok: bool | None = None
    goodbye: bool = False
    boot_id: Name | None = None
    hardware_id: Name | None = None
    running_jobs: Names = ()
    orders: Names = ()
    serials: Names = ()
    cluster: str | None = None
    rack: str | None = None
    link: str | None = None
    model: str | None = None
    gpu_type: str | None = None
    gpu_count: int | None = None
    driver: str | None = None
    firmware: str | None = None


_decode = msgspec.json.Decoder(_Body).decode


def plain_heartbeat(data: bytes, host: str) -> Heartbeat | None:
    """What `heartbeat_from` would give, in half the time. None leaves the body to it, and so the words for an error."""
    try:
        b = _decode(data)
        said: tuple[Any, ...] = (b.cluster, b.rack, b.link, b.model, b.gpu_type, b.gpu_count, b.driver, b.firmware)
        profile = remembered_profile(said) if any(said) else None
    except (msgspec.DecodeError, UnicodeDecodeError, BadInput):
        return None
    if not host.isprintable():
        return None
    gauges, counters, hottest = packed(list(map(msgspec.structs.astuple, b.gpu or ())))
    return Heartbeat(
        ts=b.ts,
        hottest_celsius=hottest,
        ecc_errors=math.nan if b.ecc_errors is None else b.ecc_errors,
        gpus_seen=math.nan if b.gpu is None else len(b.gpu),
        nvlink=_READINGS[b.nvlink_ok],
        network=_READINGS[b.network_ok],
        disk=_READINGS[b.disk_ok],
        cooling=_READINGS[b.cooling_ok],
        goodbye=b.goodbye,
        host=host,
        boot_id=b.boot_id,
        hardware_id=b.hardware_id,
        running_jobs=b.running_jobs,
        profile=profile,
        orders=b.orders,
        serials=b.serials,
        gauges=gauges,
        counters=counters,
    )
