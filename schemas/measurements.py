"""The figures that a test gives, beside its outcome."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleethealth.schemas.reports import MAX_DETAIL_CHARS

MAX_MEASUREMENTS = 512  # of one burn-in
RESULT_PREFIX = "fleethealth-result: "  # starts the line on which a job prints its `BurnInReport` as JSON

# A high or low one of these is no fault by itself, so they are shown and never given a floor.
_ONLY_SHOWN = ("_watts", "_celsius", "_mhz")


class Measurement(Struct, frozen=True):
    """The name starts with the test and ends with the unit. Similar hosts' figures of one name are comparable."""

    name: Annotated[str, Meta(pattern=r"\A[a-z0-9_./-]{1,80}\Z")]  # such as `load/matmul_bf16_tflops`
    part: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9 _.>-]{0,24}\Z")]  # such as `GPU 3`; empty for the whole host
    value: Annotated[float, Meta(ge=0, le=1e18)]


Measurements = Annotated[tuple[Measurement, ...], Meta(max_length=MAX_MEASUREMENTS)]


class BurnInReport(Struct, frozen=True):
    outcome: Literal["passed", "failed", "no_test"]
    detail: Annotated[str, Meta(max_length=MAX_DETAIL_CHARS)]
    measurements: Measurements = ()


def has_floor(name: str) -> bool:
    """Whether higher is better."""
    return not name.endswith(_ONLY_SHOWN)
