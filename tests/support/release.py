"""What every way of installing must give. `run` runs a program of the install, and returns what it prints."""

import json

from packaging.utils import canonicalize_name

from support.requirements import SERVER, name_of, pins


def assert_is_pinned(run):
    environment = json.loads(run("pip", "inspect"))["environment"]
    listed = json.loads(run("pip", "list", "--format=json"))
    installed = {canonicalize_name(each["name"]): each["version"] for each in listed}
    assert installed.keys() >= set(map(name_of, SERVER))
    unpinned = {name for name, _ in installed.items() - pins(**environment).items()}
    assert unpinned <= {"fleethealth", "pip", "setuptools"}  # the last two come with the environment


def assert_played_to_its_end(output):
    print(output)
    assert "quarantined" in output
    assert "At the end" in output
