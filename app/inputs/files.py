"""Signal and heartbeat files, and with them the reader of inventories."""

from pathlib import Path

from fleethealth.infra import progress
from fleethealth.infra.text_files import read_text
from fleethealth.inputs.inventories import read_inventory
from fleethealth.inputs.rows import (
    csv_rows,
    field_name,
    json_rows,
    looks_like_json,
    refuse_misspelt,
    renamed,
)
from fleethealth.schemas.errors import BadInput, Problems
from fleethealth.schemas.heartbeats import heartbeat_from
from fleethealth.schemas.reports import Heartbeat, Signal
from fleethealth.schemas.settings import ms
from fleethealth.schemas.signals import signal_field, signal_from
from fleethealth.schemas.times import parse_seconds

__all__ = ["read_heartbeats", "read_inventory", "read_signals"]

_SIGNAL_FIELDS = ("ts", "host", "kind", "id", "job", "owner", "gpu", "link", "code", "detail")


def read_signals(path: Path, *, need_ts: bool = True) -> list[Signal]:
    """In the order of the file."""
    text, problems = read_text(path), Problems(str(path))
    if looks_like_json(text, path):
        rows = json_rows(text, "signals", problems)
    else:
        rows = csv_rows(text, signal_field, {"host", "kind"}, problems)
    signals = []
    for place, row in progress.counted(rows, "Reading signals", "rows"):
        try:
            refuse_misspelt(tuple(map(signal_field, row)), _SIGNAL_FIELDS)
            fields = renamed(row, signal_field)
            fields.pop("age", None)  # an age says nothing once it is in a file
            if need_ts and "ts" not in fields:
                raise BadInput("ts: missing")
            signals.append(signal_from(fields))
        except BadInput as error:
            problems.add(place, error)
    problems.raise_any()
    return signals


def read_heartbeats(path: Path) -> list[tuple[int, Heartbeat]]:
    """Each with its time, oldest first."""
    problems, heartbeats = Problems(str(path)), []
    rows = json_rows(read_text(path), "heartbeats", problems)
    for place, row in progress.counted(rows, "Reading heartbeats", "rows"):
        try:
            fields = renamed(row, signal_field)
            if "ts" not in fields:
                raise BadInput("ts: missing")
            if isinstance(gpus := fields.get("gpu"), list):
                fields["gpu"] = [renamed(g, field_name) if isinstance(g, dict) else g for g in gpus]
            heartbeats.append((ms(parse_seconds(fields["ts"])), heartbeat_from(fields)))
        except BadInput as error:
            problems.add(place, error)
    problems.raise_any()
    if not heartbeats:
        raise BadInput(f"{path} holds no heartbeats")
    return sorted(heartbeats, key=lambda pair: pair[0])
