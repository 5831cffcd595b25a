"""Upgrades 0.1.0 to the working tree under load, goes back again, and audits both. Exits 1 on any finding.

uv run python -m benchmarks.upgrade [--hosts 2000] [--order STEP ...] [--keep DIR]
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from benchmarks.chaos.__main__ import show
from benchmarks.chaos.faults import GaveUp
from benchmarks.upgrade.run import ORDER, Run
from fleethealth.cli.options import within
from fleethealth.infra.processes import stop_on_signal
from fleethealth.schemas.errors import Unavailable


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upgrade", description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=within(int, 1000, 20_000), default=2000)
    parser.add_argument("--order", nargs="+", choices=ORDER, default=ORDER, help="other steps than the manual's")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty folder for the logs and topics")
    options = parser.parse_args()
    if options.keep and options.keep.exists() and (options.keep.is_file() or any(options.keep.iterdir())):
        parser.error(f"--keep: {options.keep} is not an empty folder")
    logging.getLogger("fleethealth").setLevel(logging.ERROR)
    has_finished = False
    with (
        nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder,
        Run(_made(Path(folder)), options.hosts, options.order, stop_on_signal()) as run,
    ):
        try:
            run.play()
            has_finished = True
        except (Unavailable, GaveUp) as error:
            print(f"The run did not finish: {error}", file=sys.stderr)
        print("\nThe source that each process loaded")
        loaded = Counter((name.partition("-")[0], release) for name, _, release in run.releases.ran())
        for role in dict.fromkeys(role for role, _ in loaded):
            print(f"  {role:<12}" + ", ".join(f"{n} of {release}" for (of, release), n in loaded.items() if of == role))
    for title, results in run.results.items():
        print(f"\n{title}")
        show(results)
    count = sum(len(result.findings) for results in run.results.values() for result in results)
    print(f"\nFindings: {count:,}" if count or not has_finished else "\nClean.")
    return int(count > 0 or not has_finished)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


if __name__ == "__main__":
    sys.exit(main())
