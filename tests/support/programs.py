"""Other people's programs, which some tests run for real."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

# Where `.ci/run` puts those that come from conda-forge.
TOOLS = Path.home() / ".cache" / "fleethealth" / "tools" / "bin"
TORCH_PYTHON = TOOLS.parents[1] / "torch" / "bin" / "python"


def need_program(name):
    """Its path. Without it the test is skipped, or fails in CI."""
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(TOOLS)]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def output_of(program, *arguments, **options):
    """What it prints. It must succeed."""
    argv = [need_program(str(program)), *map(str, arguments)]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{program} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def need_torch():
    """The path of a Python that has PyTorch."""
    return need_program(str(TORCH_PYTHON))
