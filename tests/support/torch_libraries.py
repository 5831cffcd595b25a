"""Installs the checkpoint store's dependencies for PyTorch's Python: uv run python -m tests.support.torch_libraries

That Python may be another version than this one, so it cannot share these. They get a folder of their own, at the
versions that are installed here, and PyTorch's environment stays as it is.
"""

import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

from .programs import TORCH_PYTHON

PINS = [f"{name}=={version(name)}" for name in ("msgspec", "obstore", "tenacity")]
LIBRARIES = TORCH_PYTHON.parents[1] / "fleethealth-libraries" / "_".join(PINS)

if __name__ == "__main__" and not LIBRARIES.exists():
    LIBRARIES.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=LIBRARIES.parent) as scratch:
        whole = Path(scratch, "libraries")
        subprocess.run(["uv", "pip", "install", "-q", "--python", TORCH_PYTHON, "--target", whole, *PINS], check=True)
        whole.rename(LIBRARIES)
