"""Finds the files that people have saved from their hosts, and tells what each is by its content."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from fleethealth.infra import progress
from fleethealth.inputs.rows import has_header
from fleethealth.producers.agent.kernel.blocks import OnRead, cleaned, read_chunks, standard_input
from fleethealth.producers.agent.kernel.context import BUG_REPORT
from fleethealth.producers.agent.kernel.file_names import host_in, rotation
from fleethealth.producers.agent.kernel.incidents import Sighted
from fleethealth.producers.agent.kernel.lines import Calendar, split_line
from fleethealth.producers.agent.kernel.records import form_of
from fleethealth.producers.agent.kernel.saved import SavedLogs
from fleethealth.schemas.errors import BadInput
from fleethealth.schemas.settings import Agent
from fleethealth.schemas.signals import signal_field

Content = Literal["log", "bug_report", "nvidia_smi", "dcgm", "signals", "smi_summary", "scrap", "other", "pipe"]
LOGS: tuple[Content, ...] = ("log", "bug_report")

_ANY_CALENDAR = Calendar(2e9)
_HEAD_BYTES = 1 << 16
_HEAD_LINES = 200
_SCRAP_LINES = 4  # too few to tell a kernel's bare lines from any other text
_WHAT_IT_IS: dict[Content, str] = {
    "nvidia_smi": "is the output of nvidia-smi, not a kernel log; `fleethealth check` reads it",
    "dcgm": "is the output of `dcgmi diag`, not a kernel log; `fleethealth check` reads it",
    "signals": "is a file of signals, not a kernel log; `fleethealth replay` reads it when it is given by name",
    "smi_summary": "is a summary from nvidia-smi, not a kernel log; save `nvidia-smi -q` for `fleethealth check`",
    "scrap": "is not a kernel log, or is one with no times and no faults",
    "other": "is not a kernel log",
    "pipe": "is not a regular file; send it to standard input and give `-` instead",
}
_REPORTS: dict[Content, re.Pattern[str]] = {
    "nvidia_smi": re.compile(
        r"<nvidia_smi_log|^\s*(?:=+NVSMI LOG|Attached GPUs +:|Unable to determine the device h)", re.M
    ),
    "dcgm": re.compile(r'(?<!\\)"DCGM (?:GPU )?Diagnostic"|^\s*\| Diagnostic +\| Result', re.MULTILINE),
}
_SMI_SUMMARY = re.compile(
    r"\| NVIDIA-SMI \d|^.*(?:\bmemory\.(?:used|total) \[MiB\]|\btemperature\.gpu\b)", re.MULTILINE
)
_JOURNALS_OWN = re.compile(r'^-- (?:No entries|Logs begin|Journal begins|Boot |Reboot)|"MESSAGE" ?:|"dmesg":', re.M)
_PROGRAMS_OWN = re.compile(r"\S+ \S+ +(?:DEBUG|INFO|WARN|WARNING|ERROR)\b|\s*[{]")
_BARE_KERNEL = re.compile(
    r"^\s*(?:\w+ [0-9a-f]{4}:\w\w:\w\w\.\d|(?:ACPI|audit|IPv6|usb [\d.-]+|docker0|eth\d|veth\w+|EXT4-fs \(\S+|NVRM): "
    r"|Linux version \d)",
    re.MULTILINE,
)


class SavedFile(NamedTuple):
    path: Path
    content: Content
    host: str  # for what names no host of its own
    is_given: bool  # by its name, and not as part of a folder
    has_dates: bool = False

    @property
    def complaint(self) -> str:
        return f"{self.path} {_WHAT_IT_IS[self.content]}"


def saved_files(paths: Iterable[Path], settings: Agent, note: Callable[[str], None]) -> list[SavedFile]:
    """Each log's rotations come together, oldest first. What in a folder cannot be read is noted and left out."""
    logs: dict[Path, list[SavedFile]] = {}
    seen: set[Path] = set()
    trial = SavedLogs(settings, _ANY_CALENDAR)
    for given in paths:
        for path in progress.counted(walk(given, note), "Finding logs", "files") if given.is_dir() else [given]:
            if (real_path := Path(os.path.realpath(path))) in seen:
                continue
            seen.add(real_path)
            try:
                content, has_dates = _content(path, trial, note)
            except BadInput as error:
                if path == given:
                    raise
                note(str(error))
                continue
            host = host_in(path, is_given=path.parent == given or path == given)
            logs.setdefault(Path(rotation(path)[0]), []).append(
                SavedFile(path, content, host, path == given, has_dates)
            )
    # Of two copies of a fault the first counts, so logs with dates go before those with only uptimes.
    in_order = sorted(logs.values(), key=lambda files: not any(file.has_dates for file in files))
    return [file for files in in_order for file in sorted(files, key=lambda file: rotation(file.path)[1])]


def events_in(
    file: SavedFile, logs: SavedLogs, note: Callable[[str], None], on_read: OnRead = None
) -> Iterator[tuple[int, Sighted]]:
    """One damaged file does not cost the rest of its folder."""
    try:
        yield from logs.events(file.path, file.host, on_read)
    except BadInput as error:
        if file.is_given:
            raise
        note(str(error))
    for gap in logs.gaps:
        note(f"{file.path}: {gap}")


def walk(folder: Path, note: Callable[[str], None]) -> Iterator[Path]:
    walked: set[str] = set()
    steps = os.walk(
        folder, onerror=lambda error: note(f"cannot read {error.filename}: {error.strerror}"), followlinks=True
    )
    for parent, folders, names in steps:
        if (real_path := os.path.realpath(parent)) in walked:
            folders.clear()
            continue
        walked.add(real_path)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file():
                yield path
            else:
                note(f"{path} is not a regular file")


def _content(path: Path, trial: SavedLogs, note: Callable[[str], None]) -> tuple[Content, bool]:
    if str(path) == "-":  # which can be read only once, so what its start does not show is taken for a log
        content, has_dates = _content_of(standard_input().peek(_HEAD_BYTES))
        return "log" if content in ("scrap", "other") else content, has_dates
    if path.exists() and not path.is_file():
        return "pipe", False
    with closing(read_chunks(path)) as chunks:
        head = next(chunks)[:_HEAD_BYTES]
    content, has_dates = _content_of(head)
    if content == "other" and b"\0" in head.lstrip(b"\0"):  # a driver's own file holds every message that it can log
        return content, False
    # Lines with no prefix, or with one that is unknown here, show what they are only by their messages.
    if content in ("scrap", "other", "smi_summary") and _has_events(path, trial):
        if content == "other":
            note(f"{path} is in no known form, so its lines are taken for the kernel's and may be mere quotations")
        return "log", False
    return content, has_dates


def _has_events(path: Path, trial: SavedLogs) -> bool:
    with progress.reading([path], "Looking for kernel messages") as on_read:
        return any(trial.events(path, on_read=on_read))


def _content_of(head: bytes) -> tuple[Content, bool]:
    """With whether its lines have dates."""
    if BUG_REPORT.search(head):
        return "bug_report", True
    text = cleaned(head).decode(errors="replace")
    if form_of(head) or _JOURNALS_OWN.search(text):
        return "log", '"dmesg":' not in text and not re.search(r"^\[ *\d+\.\d+", text, re.MULTILINE)
    for content, pattern in _REPORTS.items():
        if pattern.search(text):
            return content, False
    texts = [each for each in text.splitlines()[:_HEAD_LINES] if each.strip()]
    lines = (split_line(each, _ANY_CALENDAR) for each in texts if not _PROGRAMS_OWN.match(each))
    # A line of syslog that is not the kernel's comes back as None.
    if prefixed := [line for line in lines if line is None or not line.is_bare]:
        return "log", any(line is None or line.ts is not None for line in prefixed)
    if "\0" not in text and (has_header(text, signal_field, {"host", "kind"}) or _is_json_signals(text)):
        return "signals", False
    if not texts or _BARE_KERNEL.search(text):
        return "log", False
    if _SMI_SUMMARY.search(text):
        return "smi_summary", False
    return "scrap" if len(texts) <= _SCRAP_LINES and "\0" not in text else "other", False


def _is_json_signals(text: str) -> bool:
    return all(re.search(rf'"(?:{names})" *:', text, re.IGNORECASE) for names in ("kind", "host|hostname|node"))
