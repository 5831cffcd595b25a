"""CI runs few of the benchmarks, so a change could break one unseen."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_benchmark_can_be_imported():
    files = (path.relative_to(ROOT) for path in (ROOT / "benchmarks").rglob("*.py") if "peers" not in path.parts)
    modules = [".".join(path.with_suffix("").parts) for path in files]
    assert "benchmarks.sustained" in modules
    argv = [sys.executable, "-c", f"import {', '.join(modules)}"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
