import pytest

from support.programs import output_of
from support.requirements import ROOT


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """One build at a time, and time enough for it."""
    config.option.numprocesses = 0
    config.option.timeout = 1800


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """The last commit, so that no file that was left out of git can help a build."""
    folder = tmp_path_factory.mktemp("clone")
    output_of("git", "clone", "--quiet", ROOT, folder)
    return folder
