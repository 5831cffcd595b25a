import pytest

from fleethealth.cli.dispatch import build_parser
from fleethealth.cli.options import settings_from


@pytest.fixture
def settings_of(monkeypatch):
    """The settings that the real command line makes of these arguments and variables. The command is not run."""

    def parse(arguments, environ):
        with monkeypatch.context() as patch:
            for name, value in environ.items():
                patch.setenv(name, value)
            return settings_from(build_parser().parse_args(arguments))

    return parse
