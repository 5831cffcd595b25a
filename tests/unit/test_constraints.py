"""When one of these fails, refresh constraints.txt with the command in docs/deployment.md."""

import re
from importlib.metadata import distributions

import pytest
from packaging.utils import canonicalize_name

from support.requirements import DEV, PLAIN, ROOT, SERVER, applies, constraint_lines, name_of, pins, with_dependencies


def unmet(requirements, pinned):
    return [
        str(each) for each in requirements if name_of(each) not in pinned or pinned[name_of(each)] not in each.specifier
    ]


def test_each_line_is_an_exact_version_and_none_has_an_address_or_a_path():
    assert [line for line in constraint_lines() if not re.fullmatch(r"[\w.-]+==[\w.]+( ; .+)?", line)] == []
    assert "/" not in (ROOT / "constraints.txt").read_text()


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_every_dependency_is_pinned_within_its_bounds(python, platform):
    environment = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": platform}
    wanted = [each for each in (*PLAIN, *SERVER, *DEV) if applies(each, **environment)]
    assert unmet(wanted, pins(**environment)) == []


def test_so_is_whatever_a_pinned_version_needs():
    """Only an installed version can say what it needs. In CI those are the pinned ones."""
    pinned = pins()
    known = {name for each in distributions() if pinned.get(name := canonicalize_name(each.name)) == each.version}
    assert unmet(with_dependencies([*PLAIN, *SERVER, *DEV], known.__contains__), pinned) == []
