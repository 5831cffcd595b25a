"""Other people's programs, which some tests run for real."""

import os
import shutil
from pathlib import Path

import pytest

# Where `.ci/run` puts those that come from conda-forge.
TOOLS = Path.home() / ".cache" / "fleethealth" / "tools" / "bin"


def need_program(name):
    """Its path. Without it the test is skipped, or fails in CI."""
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(TOOLS)]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found
