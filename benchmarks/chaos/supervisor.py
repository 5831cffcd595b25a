"""Keeps brokers and roles running, notes each exit that no fault caused, and hears what the roles say of themselves."""

import itertools
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fleethealth.infra.kafka import clients
from fleethealth.infra.processes import Child
from fleethealth.schemas import codec
from fleethealth.schemas.roles import RoleStatus
from fleethealth.schemas.settings import Settings
from fleethealth.schemas.topics import Topics
from fleethealth.stack import role_process

_RESTART_SECONDS = 1
_CAUGHT_UP_SECONDS = 5
_LAST_LINES = 30


class Exit(NamedTuple):
    name: str
    status: int
    last_words: str
    traceback: str | None


def role_of(child: Child) -> str:
    return child.name.partition("-")[0]


class Supervisor:
    """For the main thread alone, since a child does not outlive the thread that started it."""

    def __init__(self, settings: Settings, folder: Path, tell: Callable[[str], None]) -> None:
        self.exits: list[Exit] = []
        self.children: list[Child] = []
        self.left_down: set[Child] = set()  # by a fault
        self._settings, self._folder, self._tell = settings, folder, tell
        self._numbers = itertools.count(1)
        self._log_starts: dict[Child, int] = {}
        self._restart_at: dict[Child, float] = {}
        self._statuses: dict[int, tuple[float, RoleStatus]] = {}
        self._reader: clients.Reader | None = None

    def add(self, child: Child) -> Child:
        self.children.append(child)
        self.start(child)
        return child

    def add_role(self, role: str, port: int | None = None) -> Child:
        settings = self._settings
        if port is not None:
            settings = replace(settings, http=replace(settings.http, port=port))
        self.listen()
        return self.add(role_process(role, settings, self._folder, f"{role}-{next(self._numbers)}"))

    def listen(self) -> None:
        self._reader = self._reader or clients.Reader.of(self._settings, Topics(self._settings).roles)

    def stop_listening(self) -> None:
        if self._reader:
            self._reader.consumer.close()
        self._reader = None

    def start(self, child: Child) -> None:
        self.left_down.discard(child)
        child.start()
        self._log_starts[child] = child.log.stat().st_size  # only now, since a start may rotate the log

    def of(self, role: str) -> list[Child]:
        return [child for child in self.children if role_of(child) == role]

    def status(self, child: Child, since: float = 0) -> RoleStatus | None:
        """What the running process last said, if it has caught up and said so after this time."""
        at, status = self._statuses.get(child.pid or 0, (0, None))
        has_caught_up = status and status.ready and status.lag_seconds < _CAUGHT_UP_SECONDS
        return status if child.running and has_caught_up and at >= since else None

    def is_working(self, role: str, since: float, without: Child | None = None) -> bool:
        """All of its workers are ready, and between them they have the work, once."""
        statuses = [self.status(child, since) for child in self.of(role) if child is not without]
        if not all(statuses):
            return False
        if role == "controller":
            return sum(status.active for status in statuses) == 1
        counts = {"scanner": self._settings.kafka.host_partitions, "triage": self._settings.kafka.cluster_partitions}
        if role not in counts:
            return True
        shares = [status.partitions for status in statuses]
        return all(shares) and sorted(itertools.chain(*shares)) == list(range(counts[role]))

    def poll(self) -> None:
        for message in self._reader.poll() if self._reader else ():
            status = codec.decode(message.value(), RoleStatus)
            self._statuses[int(status.name.rpartition(":")[2])] = clients.append_ms(message) / 1000, status
        for child in self.children:
            if child.running or child in self.left_down:
                continue
            if child not in self._restart_at:
                self._restart_at[child] = time.monotonic() + _RESTART_SECONDS
                self.note_exit(child)
            elif time.monotonic() >= self._restart_at[child]:
                del self._restart_at[child]
                self.start(child)

    def note_exit(self, child: Child) -> None:
        with child.log.open("rb") as log:
            log.seek(self._log_starts[child])
            lines = log.read().decode(errors="replace").strip().splitlines()
        # The frames of a traceback are indented, and a crash ends with one.
        has_crashed = any(line.startswith('  File "') for line in lines[-8:])
        traceback = "\n".join(lines[-_LAST_LINES:]) if has_crashed else None
        ended = Exit(child.name, child.exit_status or 0, next(reversed(lines), "")[:300], traceback)
        self.exits.append(ended)
        self._tell(f"{ended.name} exited with status {ended.status}: {ended.last_words}")

    def close(self) -> None:
        for child in self.children:
            child.send(signal.SIGKILL)
        for child in self.children:
            child.kill()
        self.stop_listening()
