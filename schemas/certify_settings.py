"""The settings of a certification."""

from typing import Annotated

from msgspec import Meta, Struct

from fleethealth.schemas.agent_settings import Argv
from fleethealth.schemas.quantities import Period, Seconds

MAX_ROUNDS = 60


class Search(Struct, frozen=True):
    """These settings say how a certification narrows its results down to the bad hosts."""

    passes: Annotated[int, Meta(ge=1, le=20)] = 2
    """A host must pass this many tests to be called good."""
    slow_share: Annotated[float, Meta(gt=0, lt=1)] = 0.2
    """A test counts as slow when its bandwidth is more than this share under that of similar tests. The margin
    widens if the results are noisy."""
    floor_gb_per_s: Annotated[float, Meta(ge=0)] = 0
    """A test under this many GB/s counts as slow, whatever similar tests achieve."""
    max_rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)] = 40
    """A certification ends after at most this many rounds of tests."""


class Certify(Struct, frozen=True):
    """These settings describe the all-reduce test that `fleethealth certify` runs on groups of hosts. See
    certify.md."""

    nccl_tests: Argv = ()
    """If you give a command here, such as `all_reduce_perf` with its arguments, it runs in place of the built-in
    test."""
    python: Annotated[Argv, Meta(min_length=1)] = ("python3",)
    """This command starts a Python that has PyTorch on the hosts."""
    use_gpus: bool = True
    """If this is false, the test runs on the CPUs, over gloo."""
    size_mib: Annotated[float, Meta(gt=0, le=16_384)] = 512
    """Each rank's buffer has this many mebibytes."""
    iterations: Annotated[int, Meta(ge=1, le=10_000)] = 20
    """One test times this many all-reduce calls."""
    limit_seconds: Period = 300
    """A test that runs for longer than this fails."""
    wait_seconds: Seconds = 900
    """When only busy hosts are left, a certification waits this long for them and then reports them as not tested."""
    search: Search = Search()
