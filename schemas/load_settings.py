"""The settings of tests that run as jobs: how a scheduler runs them, and when idle hosts get one."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fleethealth.schemas.agent_settings import Argv
from fleethealth.schemas.quantities import Period, Seconds

_KubernetesName = Annotated[str, Meta(pattern=r"\A[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?\Z")]


class _PodSpec(Struct):
    containers: list[dict[str, Any]] = []


class _Template(Struct, forbid_unknown_fields=True):
    """As far as it is read here. Kubernetes checks the rest."""

    metadata: dict[str, Any] = {}
    spec: _PodSpec = msgspec.field(default_factory=_PodSpec)


class LoadJobs(Struct, frozen=True):
    """These settings say how idle tests and certifications are run as jobs. See idle-tests.md."""

    environment: dict[str, str] = {}
    """Every task gets these environment variables, as in `{ NCCL_DEBUG = "WARN" }`."""
    queue_seconds: Annotated[int, Meta(ge=1, le=3600)] = 45
    """A test is given up if the scheduler has not placed it within this time."""
    partition: str = ""
    """On Slurm, tests run in this partition."""
    qos: str = ""
    """On Slurm, tests run with this QOS."""
    account: str = ""
    """On Slurm, tests are charged to this account."""
    reservation: str = ""
    """On Slurm, tests run in this reservation."""
    srun_options: Argv = ()
    """On Slurm, `srun` gets these extra options. Write each as one word, as in `["--mpi=pmix"]`."""
    image: str = ""
    """On Kubernetes, tests run in this container image."""
    namespace: _KubernetesName = "fleethealth-loads"
    """On Kubernetes, the tests' pods are created in this namespace."""
    priority_class: _KubernetesName = "fleethealth-load"
    """On Kubernetes, the tests' pods have this priority class."""
    pull_seconds: Period = 900
    """On Kubernetes, a pod that has been placed gets this long to pull its image and start."""
    pod_template: dict[str, Any] = {}
    """On Kubernetes, each test's pod is built on this template, which may have `metadata` and `spec`. Use it for such
    things as tolerations and RDMA devices."""
    launcher: Argv = ()
    """With no scheduler, this command starts a certification's tasks, as in `["ssh", "-tt", "{host}", "{command}"]`. It
    must contain either `{host}` or `{hosts}`."""

    def __post_init__(self) -> None:
        for name in self.environment:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"environment: {name!r} is not the name of a variable")
        for option in self.srun_options:
            if not option.startswith("--"):
                raise ValueError(f"srun_options: write {option!r} as one word, such as --mpi=pmix")
        try:
            msgspec.convert(self.pod_template, _Template)
        except msgspec.ValidationError as error:
            raise ValueError(f"pod_template: {error}") from None
        if self.launcher and sum(any(mark in part for part in self.launcher) for mark in ("{host}", "{hosts}")) != 1:
            raise ValueError("launcher: it must hold either {host} or {hosts}")


class HostIdleTests(Struct, frozen=True):
    """The keys that a pool or a cluster may set too."""

    enabled: bool = False
    """If this is true, idle hosts are tested with jobs that real work can preempt. It needs a scheduler, and `cordon`
    or `repair` mode."""
    interval_seconds: Period = 86_400
    """A host is due for a test this long after its last result."""
    idle_seconds: Seconds = 300
    """A host must have been idle for this long before it is tested."""
    retry_seconds: Period = 900
    """After a test that proved nothing, such as one that was preempted, the host waits this long for the next."""
    load_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 600
    """A test loads the GPUs for this long."""
    limit_seconds: Period = 3600
    """A test that runs for longer than this is stopped. It must be more than `load_seconds`."""
    command: Annotated[Argv, Meta(min_length=1)] = (
        *("fleethealth", "load", "--json", "--preemptible"),
        *("--seconds={seconds}", "--cluster={cluster}", "--pool={pool}"),
    )
    """The test's job runs this command. In it, `{seconds}` stands for `load_seconds`, and `{host}`, `{cluster}` and
    `{pool}` for those of the host."""


class IdleTests(HostIdleTests, frozen=True):
    """These settings say when idle hosts are tested. See idle-tests.md."""

    max_running: int | str | tuple[int | str, ...] = ("2%", 200)
    """At most this many tests run at once in the whole fleet. A percentage is of the fleet's hosts, and the smallest
    entry of a list applies."""
    failures_to_stop: Annotated[int, Meta(ge=1, le=10_000)] = 3
    """A cluster's tests stop, and the controller pages, when this many hosts fail among the latest results of a pool or
    a cluster."""
