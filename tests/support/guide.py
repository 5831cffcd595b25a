"""Follows a page of the manual as its reader does: saves its files, types its commands and compares their output."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from fleethealth.infra.kafka.broker import free_port
from fleethealth.infra.processes import Child
from support.live import wait_for

_PATIENCE_SECONDS = 120
_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ"
# These change nothing, so they may be typed again until the system has caught up.
_ONLY_LOOKS = re.compile(r"(fleethealth (hosts|explain|history|mode)|sinfo|squeue|kubectl get|ls)\b")


class File(NamedTuple):
    name: str
    text: str


class Command(NamedTuple):
    typed: str
    shown: str


def steps_by_heading(page: str) -> dict[str, list[File | Command]]:
    """Of the `console` blocks, and the `toml` blocks, whose first line names their file."""
    steps: dict[str, list[File | Command]] = {}
    heading = ""
    for title, language, body in re.findall(r"^#+ ([^\n]+)|^```(\w*)\n(.*?)^```$", page, re.M | re.S):
        heading = title or heading
        if language == "toml":
            steps.setdefault(heading, []).append(File(body.splitlines()[0].removeprefix("# "), body))
        elif language == "console":
            before, *commands = re.split(r"^\$ ", body, flags=re.M)
            assert not before, f"output with no command under {heading}"
            steps.setdefault(heading, []).extend(Command(*each.split("\n", 1)) for each in commands)
    return steps


def is_as_shown(shown: str, printed: str, *, any_times: bool = False) -> bool:
    """`...` stands for any lines where it is alone, and elsewhere for any part of one line."""
    if any_times:
        shown, printed = re.sub(_TIME, "TIME", shown), re.sub(_TIME, "TIME", printed)
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )
    return bool(re.fullmatch(pattern, "".join(f"{line.rstrip()}\n" for line in printed.splitlines())))


class Reader:
    """Has two terminals in `folder`, one for `up`. Variables point the commands at the test's own servers."""

    def __init__(self, steps: dict[str, list[File | Command]], folder: Path, bootstrap: str, prefix: str) -> None:
        self._steps, self._folder, port = steps, folder, free_port()
        self._addresses = {"127.0.0.1:19092": bootstrap, "127.0.0.1:8470": f"127.0.0.1:{port}"}
        self._exports: list[str] = []
        self._up: Child | None = None
        self.environ = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")} | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(folder),
            "LOGNAME": "alice",
            "FLEETHEALTH_BOOTSTRAP": bootstrap,
            "FLEETHEALTH_PREFIX": prefix,
            "FLEETHEALTH_HTTP_PORT": str(port),
            "FLEETHEALTH_URL": f"http://127.0.0.1:{port}",
            # These two only save time.
            "FLEETHEALTH_GATEWAY_WORKERS": "1",
            "FLEETHEALTH_SCHEDULER_POLL_SECONDS": "0.5",
        }

    def follow(self, heading: str) -> None:
        for step in self._steps[heading]:
            if isinstance(step, File):
                (self._folder / step.name).write_text(step.text)
            else:
                self._type(step)

    def press_ctrl_c(self) -> None:
        if up := self._up:
            self._up = None
            up.send(signal.SIGINT)
            up.wait_or_kill(_PATIENCE_SECONDS)
            print(up.log.read_text())
            assert up.exit_status == 0

    def _type(self, command: Command) -> None:
        shown, printed = re.sub(r"127\.0\.0\.1:\d+", lambda found: self._addresses[found[0]], command.shown), ""
        if is_up := command.typed.startswith("fleethealth up "):
            self._start_up(command.typed)

        def matches() -> bool:
            nonlocal printed
            succeeded, printed = self._first_terminal() if is_up else self._run(command.typed)
            return succeeded and is_as_shown(shown, printed, any_times=self._up is not None)

        try:
            if is_up or _ONLY_LOOKS.match(command.typed):
                wait_for(matches, "the output", _PATIENCE_SECONDS, pause_seconds=0.3)
            else:
                assert matches(), "it failed, or its output differs"
        except AssertionError as error:
            raise AssertionError(f"$ {command.typed}\n{error}\n--- shown\n{shown}--- printed\n{printed}") from None
        if command.typed.startswith("export "):
            self._exports.append(command.typed)

    def _run(self, typed: str) -> tuple[bool, str]:
        done = subprocess.run(
            ["bash", "-euc", "\n".join([*self._exports, typed])],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
            env=self.environ, cwd=self._folder, timeout=_PATIENCE_SECONDS,
        )  # fmt: skip
        return done.returncode == 0, done.stdout

    def _start_up(self, typed: str) -> None:
        self.press_ctrl_c()
        (log := self._folder / "first-terminal.log").unlink(missing_ok=True)
        self._up = Child("up", ["bash", "-euc", f"exec {typed}"], log, self.environ, self._folder)
        self._up.start()

    def _first_terminal(self) -> tuple[bool, str]:
        assert self._up
        assert self._up.running, f"it ended:\n{self._up.tail()}"
        return True, self._up.log.read_text()
