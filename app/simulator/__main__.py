"""Runs many seeds, or shows one."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from fleethealth.schemas.control import Event
from fleethealth.simulator.checkers import Violation
from fleethealth.simulator.trial import Trial
from fleethealth.timeline import Timeline


def attempt(seed: int) -> Counter[str] | str:
    try:
        return Trial(seed).run()
    except Exception as error:  # a crash of the code under test fails its seed like anything else
        return f"seed {seed}: {error!r}; replay it with: python -m fleethealth.simulator --seed {seed}"


def show(seed: int) -> int:
    timeline = Timeline()

    def print_event(event: Event) -> None:
        print(timeline.line(event) or timeline.say(event.at_ms, event.subject, event.type, f"{event.action or ''}"))

    try:
        Trial(seed, print_event).run()
    except Violation as violation:
        print(f"\nseed {seed}: {violation}")
        return 1
    print("\n" + timeline.summary())
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fleethealth.simulator", description=__doc__)
    parser.add_argument("--seed", type=int, help="play this one seed and print its timeline")
    parser.add_argument("--seeds", type=int, default=300, help="how many to run (default 300)")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    options = parser.parse_args()
    if options.seed is not None:
        return show(options.seed)
    happened: Counter[str] = Counter()
    failed = 0
    with ProcessPoolExecutor() as pool:
        for result in pool.map(attempt, range(options.first, options.first + options.seeds), chunksize=10):
            if isinstance(result, str):
                failed += 1
                print(result, flush=True)
            else:
                happened += result
    print(", ".join(f"{count:,} {what}" for what, count in happened.most_common()))
    print(f"{options.seeds - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
