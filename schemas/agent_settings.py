"""The settings that only a host's agent reads."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleethealth.schemas.kinds import FROM_SCANNER, Kind
from fleethealth.schemas.quantities import AtLeastOne, Period, Seconds
from fleethealth.schemas.symptoms import CHECK_NAME, Remedy

Argv = tuple[str, ...]
AgentOrder = Literal["diagnostics", "reset_gpu", "reboot", "burn_in"]
BurnInTest = Literal["command", "dcgmi", "gpu-burn", "nccl-tests", "known-answer"]

MAX_CHECKS = 32


class SiteCheck(Struct, frozen=True):
    """Each of your own checks is either a command or a pattern for the kernel log. See site-checks.md."""

    command: Argv = ()
    """The agent runs this program with these arguments, and with no shell. The exit status 0 is a pass."""
    pattern: str = ""
    """The check fails when this Python regular expression is found in a kernel message."""
    weight: Literal["hard", "soft", "notice"] = "soft"
    """One `hard` failure has the host repaired. One `soft` failure makes it a suspect, and a second has it repaired. A
    `notice` is only recorded."""
    remedy: Remedy = "reboot"
    """The repair of a host that fails this check follows this advice. See lifecycle.md."""
    interval_seconds: Period = 60
    """The agent runs the command this often. For a pattern, further matches within this time count as one."""
    limit_seconds: Period = 30
    """A command that runs for longer than this is killed."""
    nagios: bool = False
    """If this is true, the exit status 1 is a warning and 3 is "unknown", as in Nagios, even if the output does not say
    so."""

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.pattern):
            raise ValueError("a check needs either a command or a pattern")
        try:
            if self.pattern and re.search(self.pattern, ""):
                raise ValueError(f"pattern: {self.pattern!r} would match every line")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"pattern: {self.pattern!r} is not a regular expression: {error}") from None

    @property
    def kind(self) -> Kind:
        return "failed_check" if self.weight == "hard" else "degraded" if self.weight == "soft" else "notice"


class Agent(Struct, frozen=True):
    """The agent on each host reads these settings. See agent.md."""

    host: str = ""
    """The agent reports under this name. If it is empty, the machine's own name is used."""
    state_dir: str = "/var/lib/fleethealth"
    """The agent keeps its unsent signals and other state in this folder."""
    kernel_log: str = "/dev/kmsg"
    """The agent reads the kernel's messages from this file."""
    host_root: str = "/"
    """In a container, the host's `proc`, `sys` and `var/log/pods` are mounted under this folder."""
    driver_root: str = ""
    """A GPU driver that runs in a container is installed under this folder. If it is empty, the agent looks for the
    folder."""
    cluster: str = ""
    """The host belongs to this cluster, if no inventory lists it."""
    rack: str = ""
    """The host stands in this rack, if no inventory lists it."""
    links: dict[str, str] = {}
    """Each entry names the link that a port is on, as in `{ "mlx5_0/1" = "rail-a" }`. It says which link a port's flap
    belongs to, and gives the links of a host that no inventory lists."""
    interval_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 10
    """The agent looks at the host and sends a heartbeat this often. Raise it only together with the times of
    `[rules.silence]`."""
    gpu_source: Literal["auto", "nvml", "nvidia-smi", "dcgm-exporter", "amdsmi", "amd-sysfs", "none"] = "auto"
    """The agent reads the GPUs through this interface. With `auto` it uses NVML, or else `nvidia-smi`, and on an AMD
    host it uses sysfs."""
    dcgm_url: str = "http://127.0.0.1:9400/metrics"
    """If `gpu_source` is `dcgm-exporter`, the agent reads the exporter at this address."""
    gpu_count: Annotated[int, Meta(ge=0, le=128)] = 0
    """The host should have this many GPUs. With 0, the agent expects as many as the host has had before, or has on its
    bus."""
    pcie_width: Annotated[int, Meta(ge=0, le=32)] = 0
    """Each GPU's PCIe link should have this many lanes. With 0, the agent expects as many as the slot has had before,
    or as the other GPUs have."""
    hung_seconds: Period = 30
    """A call to the GPU driver counts as hung after this long."""
    driver_grace_seconds: Seconds = 900
    """A host may have GPUs and no working driver for this long before that counts as a fault."""
    boot_seconds: Seconds = 180
    """For this long after a boot, links may come and go and parts may be missing without counting as faults."""
    ignored_interfaces: tuple[str, ...] = ()
    """The agent ignores the network interfaces that match these patterns, such as `"enp1s0f*"`."""
    ignored_parts: tuple[str, ...] = ()
    """The agent ignores the disks, mount points and PCI addresses that match these patterns. See host-checks.md."""
    monitors: tuple[str, ...] = ()
    """Processes with these names do not count as jobs, in addition to the monitoring programs that the agent already
    knows."""
    spool_signals: AtLeastOne = 10_000
    """The agent keeps at most this many unsent signals on disk. When there are more, it drops notices first and hard
    faults last."""
    signals_per_minute: AtLeastOne = 60
    """The agent sends at most this many signals a minute, except that hard faults are always sent."""
    fast_path: tuple[str, ...] = ()
    """On a hard fault the agent runs this command, to keep new work off the host without waiting for the control plane.
    In it, `{host}`, `{kind}` and `{reason}` are filled in. See repairs.md."""
    self_test: tuple[str, ...] = ()
    """The agent runs this command while the host is idle, and reports a fault if it fails."""
    self_test_seconds: Period = 300
    """The self-test may run for this long."""
    self_test_every_seconds: Period = 86_400
    """The self-test runs once after each boot, and then this often."""
    check_log_seconds: Seconds = 600
    """`fleethealth check` counts the hard faults that the kernel logged within this time."""
    xids: dict[str, Kind] = {}
    """Each entry replaces the kind of signal that an NVIDIA Xid code gives, as in `{ 109 = "gpu_hardware" }`. A kind
    that only the scanner gives, such as `dead`, is refused."""
    sxids: dict[str, Kind] = {}
    """Each entry replaces the kind of signal that an NVSwitch SXid code gives, in the same way as `xids`."""
    checks: dict[str, SiteCheck] = {}
    """These are your own checks. There may be 32, and each name may have up to 40 letters, digits, dots, dashes and
    underscores."""
    watch_stalls: bool = False
    """If this is true, the agent watches running jobs for collective calls that have stopped. See stalls.md."""
    stall_seconds: Period = 40
    """The agent reports a stall when a job has made no new collective call for this long."""
    stall_poll_seconds: Annotated[float, Meta(ge=0.1, le=120)] = 10
    """The agent asks each job for its progress this often."""
    orders: tuple[AgentOrder, ...] = ()
    """The agent carries out only these kinds of order from the controller. See repairs.md."""
    diagnostics_command: Argv = ("nvidia-bug-report.sh", "--output-file", "{folder}/nvidia-bug-report.log")
    """The agent runs this command to collect diagnostics. In it, `{folder}` stands for the folder in which they are
    kept."""
    reset_command: Argv = ("nvidia-smi", "--gpu-reset")
    """The agent runs this command to reset the GPUs."""
    reboot_command: Argv = ("systemctl", "reboot")
    """The agent runs this command to reboot the host."""
    gpu_services: tuple[str, ...] = (
        "dcgm-exporter", "nvidia-dcgm-exporter", "nvidia-dcgm", "nvidia-fabricmanager", "nvidia-persistenced",
    )  # fmt: skip
    """These services hold the GPUs open, so the agent stops them for a reset and starts them again afterwards."""

    def __post_init__(self) -> None:
        if len(self.checks) > MAX_CHECKS:
            raise ValueError(f"checks: there may be at most {MAX_CHECKS}")
        for name in self.checks:
            if not re.fullmatch(CHECK_NAME, name):
                raise ValueError(
                    f"checks: the name {name!r} must be 1 to 40 letters, digits, dots, dashes or underscores"
                )
        for code, kind in (self.xids | self.sxids).items():
            if not (code.isascii() and code.isdecimal() and len(code) < 10) or kind in FROM_SCANNER:
                raise ValueError(f"{code} = {kind!r} must give a code's number a kind that a host may report")


class BurnIn(Struct, frozen=True):
    """These settings choose the tests that a host must pass before it returns to service. Each host reads them from its
    own file. See burn-in.md."""

    tests: tuple[BurnInTest, ...] = ()
    """These tests run in this order, until one fails. If the list is empty, the agent uses your `command`, or else the
    test programs that are installed, or else the built-in `known-answer` load."""
    load_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 600
    """A test loads the GPUs for this long. In any of these commands, `{seconds}` stands for this value and `{gpus}` for
    the number of GPUs."""
    limit_seconds: Period = 2400
    """A test that runs for longer than this fails. The limit is for each test."""
    command: Argv = ()
    """The `command` test runs this program of your own, and passes if it exits with 0."""
    dcgmi: Argv = ("dcgmi", "diag", "-r", "3", "-j")
    """The `dcgmi` test runs this command, which must include `-j`."""
    gpu_burn: Argv = ("gpu_burn", "{seconds}")
    """The `gpu-burn` test runs this command."""
    nccl_tests: Argv = ("all_reduce_perf", "-b", "256M", "-e", "2G", "-f", "2", "-c", "1", "-g", "{gpus}")
    """The `nccl-tests` test runs this command."""
    python: str = "python3"
    """The `known-answer` test runs with this Python, which needs NumPy and either PyTorch or CuPy."""
    bandwidth_floors: dict[str, Annotated[float, Meta(gt=0)]] = {}
    """Each entry is the lowest bandwidth, in GB/s, at which a type of GPU passes `nccl-tests`, as in `{ H100 = 400
    }`."""
