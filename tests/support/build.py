"""Short ways to write settings, inventories and signals."""

import subprocess
import sys
from pathlib import Path

import msgspec

from fleethealth.demo import SCENARIO as EIGHT_HOSTS
from fleethealth.schemas.inventory import ListedHost
from fleethealth.schemas.reports import Profile, Signal
from fleethealth.schemas.settings import Settings

SCENARIOS = Path(__file__).parents[1] / "scenarios"
NO_LIMITS = dict.fromkeys(
    ("max_out_of_service", "max_cordoned", "fleet_drains_per_hour", "cluster_drains_per_hour"), "100%"
)


def scenario_file(scenario, name):
    """The demo ships the inputs of `eight-hosts`."""
    return (EIGHT_HOSTS if scenario == "eight-hosts" and name != "expect.json" else SCENARIOS / scenario) / name


def settings(base=None, **changes):
    def merged(tree, change):
        return tree | {k: merged(tree.get(k, {}), v) if isinstance(v, dict) else v for k, v in change.items()}

    return msgspec.convert(merged(msgspec.to_builtins(base or Settings(mode="simulate")), changes), Settings)


def hosts(count=128, **profile):
    """h0, h1 and so on, eight to a rack and 32 to a link."""
    usual = lambda n: {"rack": f"rack-{n // 8}", "links": (f"leaf-{n // 32}",), "driver": "580"}  # noqa: E731
    own = lambda n: {name: value(n) if callable(value) else value for name, value in profile.items()}  # noqa: E731
    return [ListedHost(f"h{n}", n, Profile(**usual(n) | own(n))) for n in range(count)]


def signal(ts, host, kind, job=None, **fields):
    return Signal(host, kind, ts=ts, job=job, **fields)


def fleethealth(*arguments, timeout=120, **options):
    argv = [sys.executable, "-m", "fleethealth", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=timeout, check=False, **options)
