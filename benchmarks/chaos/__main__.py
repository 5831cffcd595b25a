"""Kills and pauses brokers and roles under load, then audits the topics. Exits 1 on any finding.

uv run python -m benchmarks.chaos [--minutes 30] [--hosts 2000] [--seed N] [--keep DIR]
"""

import argparse
import logging
import random
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from benchmarks.chaos.audit import Result
from benchmarks.chaos.faults import GaveUp
from benchmarks.chaos.run import Run
from fleethealth.cli.options import within
from fleethealth.infra.processes import stop_on_signal
from fleethealth.schemas.errors import Unavailable

_SHOWN_FINDINGS = 20


def report(run: Run, results: list[Result]) -> None:
    print("\nFaults, each proved and recovered from")
    done = Counter((fault.target, fault.kind) for fault in run.faults.done)
    for target in sorted({target for target, _ in done}):
        print(f"  {target:<12}" + ", ".join(f"{n} {kind}" for (at, kind), n in sorted(done.items()) if at == target))

    exits = run.supervisor.exits
    crashes = [each for each in exits if each.traceback or each.status < 0]
    print(f"\nExits that were not asked for: {len(exits)}, of which {len(crashes)} crashed")
    for (name, status, words), count in Counter(each[:3] for each in exits).items():
        print(f"  {count} of {name}, status {status}: {words}")
    for crash in crashes:
        print(f"\nCRASH of {crash.name}, status {crash.status}:\n{crash.traceback or crash.last_words}")

    print("\nAudit")
    show(results)


def show(results: list[Result]) -> None:
    for result in results:
        counts = "; ".join(f"{count:,} {what}" for what, count in (result.checked | result.seen).items())
        print(f"  {'FAILED' if result.findings else 'ok':<8}{result.check:<19}{counts}")
        for finding in result.findings[:_SHOWN_FINDINGS]:
            print(f"          - {finding}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=within(float, 0.5, 600), default=30, help="of faults; under 3, only kills")
    parser.add_argument("--hosts", type=within(int, 200, 100_000), default=2000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the faults and the load")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty folder for the logs, topics and journal")
    options = parser.parse_args()
    if options.keep and options.keep.exists() and (options.keep.is_file() or any(options.keep.iterdir())):
        parser.error(f"--keep: {options.keep} is not an empty folder")
    logging.getLogger("fleethealth").setLevel(logging.ERROR)  # its own clients warn at each broker's fault
    print(f"Seed {options.seed}", flush=True)
    with (
        nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder,
        Run(Path(folder).absolute(), options.minutes * 60, options.hosts, options.seed, stop_on_signal()) as run,
    ):
        try:
            results = run.play()
        except (Unavailable, GaveUp) as error:
            print(f"The run could not be audited: {error}", file=sys.stderr)
            return 1
        report(run, results)
    count = sum(len(result.findings) for result in results)
    print(f"\nFindings: {count:,}" if count else "\nClean.")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
