import logging
import os
import uuid

import pytest

from fleethealth.infra.kafka.broker import LocalBroker, free_port
from fleethealth.schemas.settings import Settings
from support import class_archive
from support.live import Live

GIVEN_BOOTSTRAP = os.environ.get("FLEETHEALTH_BOOTSTRAP")
KAFKA_IMAGE = "confluentinc/cp-kafka:7.9.0"

collect_ignore = ["release", "vm"]  # they take minutes, so they run only when they are named


def pytest_configure():
    class_archive.use()


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="also run the tests that take minutes of real time")
    parser.addoption("--times", type=int, default=1, help="repeat the tests that kill roles at random moments")


def pytest_generate_tests(metafunc):
    if "run_number" in metafunc.fixturenames:
        metafunc.parametrize("run_number", range(metafunc.config.getoption("--times")))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FLEETHEALTH_")]:
        monkeypatch.delenv(name)


def docker_answers():
    import docker

    try:
        return docker.from_env(timeout=3).ping()
    except (docker.errors.DockerException, OSError):
        return False


@pytest.fixture(scope="session")
def bootstrap(tmp_path_factory):
    """Real Kafka: the one given, else one in Docker, else the local broker."""
    if GIVEN_BOOTSTRAP:
        yield GIVEN_BOOTSTRAP
    elif docker_answers():
        from testcontainers.community.kafka import KafkaContainer

        container = KafkaContainer(KAFKA_IMAGE).with_kraft().with_env("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false")
        with container.with_bind_ports(container.port, ("127.0.0.1", free_port())):
            yield container.get_bootstrap_server()
    else:
        broker = LocalBroker(tmp_path_factory.mktemp("kafka"), short_lived=True)
        broker.start()
        yield broker.bootstrap
        broker.stop()


@pytest.fixture
def live(bootstrap, tmp_path):
    """Topics of its own on the shared broker. Call `configure` first."""
    with Live(Settings(bootstrap=bootstrap, prefix=f"test-{uuid.uuid4().hex[:8]}."), tmp_path) as system:
        yield system


@pytest.fixture
def own_broker(tmp_path):
    """For tests that stop the broker."""
    broker = LocalBroker(tmp_path / "kafka", short_lived=True)
    broker.start()
    yield broker
    broker.process.kill()


@pytest.fixture
def live_alone(own_broker, tmp_path):
    with Live(Settings(bootstrap=own_broker.bootstrap), tmp_path) as system:
        yield system


@pytest.fixture(autouse=True)
def _log_level():
    """A command that is run in this process may set it, which would hide a later test's warnings."""
    logger = logging.getLogger("fleethealth")
    level = logger.level
    yield
    logger.setLevel(level)
