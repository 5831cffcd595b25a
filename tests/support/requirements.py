"""What pyproject.toml asks for, and what constraints.txt pins."""

import tomllib
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PLAIN = [*map(Requirement, _PYPROJECT["project"]["dependencies"])]
SERVER = [*map(Requirement, _PYPROJECT["project"]["optional-dependencies"]["server"])]
DEV = [each for each in map(Requirement, _PYPROJECT["dependency-groups"]["dev"]) if each.name != "fleethealth"]


def name_of(requirement):
    return canonicalize_name(requirement.name)


def applies(requirement, **environment):
    """On this machine, unless `environment` says otherwise."""
    return not requirement.marker or requirement.marker.evaluate(environment)


def constraint_lines():
    return [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def pins(**environment):
    """Versions by name."""
    found = [each for each in map(Requirement, constraint_lines()) if applies(each, **environment)]
    versions = {name_of(each): str(each.specifier).removeprefix("==") for each in found}
    assert len(versions) == len(found), "a package is pinned twice"
    return versions


def with_dependencies(requirements, follows=lambda name: True):
    """The requirements, and whatever the installed packages for which `follows` is true need in turn."""
    found, waiting = set(), [each for each in requirements if applies(each)]
    while waiting:
        if (wanted := waiting.pop()) in found:
            continue
        found.add(wanted)
        if follows(name_of(wanted)):
            needs = map(Requirement, requires(wanted.name) or ())
            waiting += [each for each in needs if any(applies(each, extra=extra) for extra in ("", *wanted.extras))]
    return found
