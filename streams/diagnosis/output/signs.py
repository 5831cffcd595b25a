"""The messages that tell of a job's trouble, and what each says of the rank that printed it."""

import re
from typing import Literal, NamedTuple

from fleethealth.schemas.kinds import Kind
from fleethealth.streams.diagnosis.result import Cause

# own: the fault is the speaker's. waited: it timed out waiting for others. cut_off: another rank or a link went away.
# bystander: culprits and victims print it alike. stopped: the job was ended from outside.
Role = Literal["own", "waited", "cut_off", "bystander", "stopped"]


class Sign(NamedTuple):
    role: Role
    words: tuple[str, ...]  # any one of them
    cause: Cause = "unknown"
    advice: str = ""
    kind: Kind | None = None  # only where no program can cause it
    needs: str = ""  # a pattern that must match too


_REPAIR = "Take the host out of service, and run `fleethealth check` on it."
_CHECK = "A program can cause this too. Run `fleethealth check` on the host, and look in its kernel log for an Xid."
_FIX = "Fix the program or its settings. Suspect the host only if other jobs fail there too."
_GPU_CALL = r"(?i)cuda|hip|nccl"

ECC = Sign(
    "own",
    ("uncorrectable ECC error", "ECCUncorrectable", "ECC_UNCORRECTABLE", "hipErrorECCNotCorrectable", "ECC failure"),
    "hardware",
    _REPAIR,
    "memory_ecc",
    r"(?:CUDA|HIP|[Cc]uda|NCCL) (?:\w+ )?(?:[Ee]rror|failure|WARN)|(?:cuda|hip)Error|CUDA_ERROR|Error: |by GPU node"
    r"|error encountered",
)
NVLINK = Sign(
    "own",
    ("uncorrectable NVLink error", "cudaErrorNvlinkUncorrectable", "CUDA_ERROR_NVLINK_UNCORRECTABLE"),
    "hardware",
    "Run `fleethealth check` on the host. Every GPU that used the link reports it, so look for the first Xid.",
    "nvlink",
)
NODE_FAILURE = Sign("own", ("Node failure on ",), "crash", "Slurm lost the node. Read its console and its BMC's log.")
GPU_LOST = Sign("own", ("GPU is lost", "GPU has fallen off the bus"), "hardware", _REPAIR, "gpu_hardware")
GPU_FAILED = Sign(
    "own",
    ("error: unknown error", "failure 'unknown error'", "999 'unknown error'", "CUDA unknown error"),
    "hardware",
    _CHECK,
    needs=_GPU_CALL,
)
GPU_MEMORY = Sign(
    "own",
    ("out of memory", "OutOfMemoryError", "Failed to CUDA calloc", "_STATUS_ALLOC_FAILED", "hipErrorOutOfMemory"),
    "out_of_memory",
    "Use a smaller batch or model. If the same job has run before, look for another process on that GPU.",
    needs=r"(?:CUDA|HIP|Cuda)\b.*out of memory|OutOfMemory|CUDA calloc|_ALLOC_FAILED",
)
HOST_MEMORY = Sign(
    "own",
    (
        *("oom-kill event", "oom_kill event", "OOMKilled", "ut of memory: Killed process", ": Out Of Memory"),
        *("MemoryError", "DefaultCPUAllocator: can't allocate", "std::bad_alloc", "Exceeded job memory limit"),
    ),
    "out_of_memory",
    "Ask for more of the host's memory, or use fewer data-loading workers.",
)
MISUSE = Sign(
    "own",
    (
        *("device-side assert triggered", "an illegal memory access was", "error: misaligned address"),
        *("Memory access fault by GPU", "Duplicate GPU detected", "ncclInvalidUsage", "invalid device ordinal"),
        *("Error while creating shared memory segment", "insufficient shared memory", "ncclInvalidArgument"),
    ),
    "program",
    _FIX,
)
EXCEPTION = Sign(
    "own",
    ("Error", "Exception", "StopIteration"),
    "program",
    _FIX,
    needs=r"^(?:[\w.]{0,200}(?:Error|Exception)|StopIteration)(?::|$)",
)
GPU_DOUBTFUL = Sign(
    "own",
    (
        *("busy or unavailable", "unspecified launch failure", "HW Exception by GPU", "the launch timed out"),
        *("no CUDA-capable device", "No CUDA GPUs are available", "No HIP GPUs are available", "hardware stack error"),
        "system not yet initialized",
    ),
    "crash",
    _CHECK,
)
SIGNAL = Sign(
    "own",
    ("Fatal Python error: Seg", "Fatal Python error: Bus", "Caught signal 11", "is killed by signal: "),
    "crash",
    "Read that rank's last lines, and its host's kernel log, which tells of an OOM kill or a fault.",
    needs=r"Fatal|Caught|signal: (?:Killed|Seg|Bus|Float|Illegal)",
)
PORT = Sign(
    "own",
    ("async event", "async fatal event"),
    "network",
    "Check that host's RDMA port and its cable with `fleethealth check`.",
    needs=r"NET/IB.*(?:port error|local catastrophic error)",
)
# A peer that dies or is killed brings this on the GPUs that were reading its memory.
PEER_MEMORY = Sign("cut_off", ("Invalid access of peer GPU memory",), advice=_CHECK)
RDMA = Sign("cut_off", ("Got completion from peer", "Got completion with error"), "network")
MISMATCH = Sign("bystander", ("Detected mismatch between collectives",), "mismatch")
TIMEOUT = Sign(
    "waited",
    (
        *("Watchdog caught", "Timed out waiting ", "monitoredBarrier", "clients joined", "wait timeout after"),
        *("Socket Timeout", "Application timeout caused", "Timeout at NCCL work", "Timed out initializing process"),
        *("client socket has timed out", "CPU recv timeout", "DeepEP timeout"),
    ),
    needs=r"Watchdog|\d+ ?ms|monitoredBarrier(?: in|,)|joined|Timeout|Application|initializing|client socket|DeepEP",
)
CUT_OFF = Sign(
    "cut_off",
    (
        *("Connection closed by", "Connection reset by peer", "Connection refused", "Broken pipe", "ncclRemoteError"),
        *("remote process exit", "Connection was likely closed", "communicator was aborted", "No route to host"),
        *("Software caused connection abort", "Connection timed out", "Socket closed"),
    ),
    needs=r"NCCL|nccl|[Gg]loo|TCPStore|c10d|^(?:Runtime|torch\.distributed\.\w+)Error",
)
STOPPED = Sign("stopped", (" CANCELLED AT ", " death signal", "SignalException: ", "KeyboardInterrupt"))
FALLOUT = Sign(
    "bystander",
    (
        *("dump signal", "failure detected by watchdog", "watchdog got stuck", "ChildFailedError", "Rendezvous"),
        *("DistBackendError", "DistNetworkError", "DistStoreError", "NCCL error", "NCCL Error", "ncclSystemError"),
        *("ncclInternalError", "ncclUnhandledCudaError", "ProcessRaisedException", "ProcessExitedException"),
        *("BrokenPipeError", "ConnectionResetError", "ConnectionRefusedError", "EOFError", "exited unexpectedly"),
        *("killed by signal: ", "terminate called ", "exits with return code", "(core dumped)", "gloo/transport"),
        *("CalledProcessError", "ActorDiedError", "RayActorError", "DUE TO NODE FAILURE", "CheckpointException"),
        *("Killed", "Segmentation fault", "Bus error", "Cuda failure"),
    ),
    needs=r"Error|Exception|signal|watchdog|terminate|return code|core dumped|NODE FAILURE|NCCL error|WARN Cuda failure"
    r"|(?:^|line \d+: +\d+ )(?:Killed|Segmentation fault|Bus error)(?:  |$)",  # as a shell tells of a death
)

# A line has the first of these that fits it.
SIGNS = (
    *(ECC, NVLINK, GPU_LOST, NODE_FAILURE, GPU_FAILED, GPU_MEMORY, HOST_MEMORY, MISUSE, GPU_DOUBTFUL, SIGNAL, PORT),
    *(PEER_MEMORY, RDMA, MISMATCH, TIMEOUT, CUT_OFF, FALLOUT, STOPPED, EXCEPTION),
)
# Of several ranks' own errors, an earlier one here can bring on a later one, and seldom the other way round.
BY_WEIGHT = (
    ECC, GPU_LOST, NVLINK, NODE_FAILURE, GPU_FAILED, GPU_MEMORY, HOST_MEMORY, MISUSE, EXCEPTION, GPU_DOUBTFUL, SIGNAL,
    PORT,
)  # fmt: skip

_PATTERNS = [(sign, re.compile("|".join(map(re.escape, sign.words))), re.compile(sign.needs)) for sign in SIGNS]
# Source code in a traceback, a shell's trace of a script, and a library's hint all quote errors that did not happen.
_QUOTED = re.compile(r"""(?:File "|raise |except |(?:el)?if |assert |return |print\(|\++ |#|Search for |["'])""")
_LISTED = re.compile(r"""[\[,] ?["'][^"']{0,80}(?i:uncorrectable|GPU is lost|off the bus)""")  # as in a job's settings
_HANDLED = re.compile(
    r"(?i)\b(?:retrying|will retry|skipping|falling back|recovered|reducing batch|ignored|ignoring)\b|\w+Warning: "
    r"|client socket has failed to connect"  # as ranks do until the first has started
)


def sign_of(message: str) -> Sign | None:
    if _QUOTED.match(message) or _LISTED.search(message):
        return None
    sign = next((sign for sign, words, needs in _PATTERNS if words.search(message) and needs.search(message)), None)
    if sign and not sign.kind and sign.role != "waited" and _HANDLED.search(message):
        return sign if is_raised(message) else None
    return sign


def is_raised(message: str) -> bool:
    return bool(re.match(EXCEPTION.needs, message))
