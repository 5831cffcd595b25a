"""Starts the built-in load on every GPU: `python3 known_answer_load.py SECONDS [LIMIT_SECONDS]`.

The user's own Python runs this, so it imports nothing of fleethealth's and keeps to Python 3.8.
"""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
import time
from importlib import import_module

_REQUIRED_SECONDS = 50  # for starting, fp32 and the memory check


def main(seconds: float, limit_seconds: float) -> bool:
    say = import_module("gpu_load.lines").say
    reasons = []
    for name in ("PyTorch", "CuPy"):
        try:
            framework = getattr(import_module(f"gpu_load.with_{name.lower()}"), name)()
            stages = import_module("gpu_load.stages")  # which needs NumPy
            break
        except Exception as error:  # a broken install raises more than ImportError
            reasons.append(f"{name}: {str(error)[:100]}")
    else:
        say("absent", ", ".join(reasons))
        return False
    say("using", framework.name)
    try:
        count = framework.count()
    except Exception as error:
        say("blind", error)
        return False
    say("gpus", count)
    try:
        return bool(count and stages.Load(framework, count, limit_seconds - seconds - _REQUIRED_SECONDS).run(seconds))
    except Exception as error:
        say("error", f"this host: {type(error).__name__}: {error}")
        return False


def end_with(parent: int) -> None:
    """A parent that is killed outright cannot stop the load, which would hold the GPUs against the next job."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as the driver numbers them
    # These would change a precision, or let similar GPUs choose different kernels.
    for variable in (
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
        "NVIDIA_TF32_OVERRIDE",
        "CUPY_TF32",
        "PYTORCH_TUNABLEOP_ENABLED",
    ):
        os.environ.pop(variable, None)
    for variable in ("CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION"):
        os.environ.pop(variable, None)  # cuBLAS does not promise the same bits from every run of an emulation
    if len(sys.argv) > 2:
        threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    has_passed = main(float(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else math.inf)
    os._exit(0 if has_passed else 1)  # an ordinary exit would wait for a stage that hangs
