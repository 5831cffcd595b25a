"""Dates as dmesg, journalctl, syslog and `date` write them, in the language of the host."""

import re
import tomllib
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

_ENGLISH = {name: n for n, name in enumerate("jan feb mar apr may jun jul aug sep oct nov dec".split(), 1)}  # noqa: SIM905
_ZONE_HOURS = {
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "JST": 9,
    "KST": 9,
    "EDT": -4,
    "EST": -5,
    "CDT": -5,
    "MDT": -6,
    "MST": -7,
    "PDT": -7,
    "PST": -8,  # CST, BST and IST have namesakes
}
_CLOCK = re.compile(r"(?<!\d)(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d{1,9}))?)?(?: ([AP]M)\b)?")
_YEAR = re.compile(r"(?<!\d)\d{4}(?!\d)")
_NUMBERED_MONTH = re.compile(r"(\d\d?)\s*[月월]|Thg (\d\d?)")
_WORD = re.compile(r"[^\s\d,.][^\s\d,]*")


class Calendar(NamedTuple):
    """What a date may leave out. One with no year is the latest that is not well after `now`."""

    now: float
    zone: tzinfo | None = UTC  # None is this machine's


class Moment(NamedTuple):
    ts: float | None = None  # None where the date cannot be read
    lacks_zone: bool = False


def iso_date(text: str, calendar: Calendar, zone_name: str | None = None) -> Moment:
    try:
        moment = datetime.fromisoformat(text)
        zone = moment.tzinfo or _zone(zone_name or "")
        return Moment(moment.replace(tzinfo=zone or calendar.zone).timestamp(), zone is None)
    except (ValueError, OverflowError, OSError):
        return Moment()


def spelled_date(text: str, calendar: Calendar) -> Moment:
    """Such as `Mar  9 10:12:00`, `Mar11 07:55`, `Mi, 11. Mär 2026, 07:55:00` or `11月 03 02:15:07`."""
    clock = _CLOCK.search(text)
    if clock is None:
        return Moment()
    written_year = _YEAR.search(text)
    month, day = _month_and_day(_YEAR.sub(" ", text[: clock.start()]))
    hour = int(clock[1]) % 12 + 12 * (clock[5] == "PM") if clock[5] else int(clock[1])
    time_of_day = (hour, int(clock[2]), int(clock[3] or 0), int((clock[4] or "").ljust(6, "0")[:6]))
    this_year = datetime.fromtimestamp(calendar.now, UTC).year
    for year in [int(written_year[0])] if written_year else range(this_year + 1, this_year - 8, -1):
        try:
            ts = datetime(year, month, day, *time_of_day, calendar.zone).timestamp()
        except (ValueError, OverflowError, OSError):  # the 29th of February, or no date at all
            continue
        if written_year or ts <= calendar.now + 86_400:
            return Moment(ts, lacks_zone=True)
    return Moment()


def _zone(name: str) -> tzinfo | None:
    if offset := re.fullmatch(r"([+-])(\d\d)(\d\d)?", name):
        return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
    return timezone(timedelta(hours=_ZONE_HOURS[name])) if name in _ZONE_HOURS else None


@lru_cache(maxsize=1024)
def _month_and_day(text: str) -> tuple[int, int]:
    """Each is 0 where it cannot be read."""
    if numbered := _NUMBERED_MONTH.search(text):
        month, text = int(numbered[1] or numbered[2]), text[numbered.end() :] + " " + text[: numbered.start()]
    else:
        *before, name = [_plain(word) for word in _WORD.findall(text)] or [""]
        month = _ENGLISH.get(name) or _foreign_month(name, before[0] if before else "")
    day = re.search(r"(?<!\d)\d\d?(?!\d)", text)
    return month, int(day[0]) if day else 0


def _foreign_month(name: str, weekday: str) -> int:
    first_month = 0
    for months, weekdays in _languages():
        if month := months.get(name):
            if not weekday or any(each.startswith(weekday) for each in weekdays):
                return month
            first_month = first_month or month
    return first_month


@cache
def _languages() -> list[tuple[dict[str, int], set[str]]]:
    table = tomllib.loads((files("fleethealth.producers.agent.kernel") / "date_names.toml").read_text("utf-8"))
    return [(_months(names["months"]), set(map(_plain, names["weekdays"]))) for names in table.values()]


def _months(spellings: list[list[str]]) -> dict[str, int]:
    """Each spelling of each month. The C library often shortens a name otherwise than the table does."""
    months = {_plain(name): n for n, names in enumerate(spellings, 1) for name in names}
    shortened: dict[str, set[int]] = {}
    for name, n in months.items():
        for short in (name[:2] + name[-1], *(name[:length] for length in range(3, len(name)))):
            shortened.setdefault(short, set()).add(n)
    return {short: min(numbers) for short, numbers in shortened.items() if len(numbers) == 1} | months


def _plain(name: str) -> str:
    """Catalan puts `de` or its contraction before a month."""
    return re.split(r"[\s'\u2019]", name)[-1].replace(".", "").casefold()
