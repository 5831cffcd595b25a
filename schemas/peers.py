"""Every host's latest results, and how each stands among hosts of its kind."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress, islice, takewhile
from math import inf
from operator import le
from typing import NamedTuple, get_args

from fleethealth.schemas.floors import Floor, Outliers, floor_of, is_beyond_chance
from fleethealth.schemas.measured_hosts import Key, MeasuredHost, Result, Source, sharing_text
from fleethealth.schemas.measurements import has_floor
from fleethealth.schemas.wording import counted

_LATEST_HOSTS = 5  # if most of these are slow too, the cause is probably not in any one of them


class Outlier(NamedTuple):
    name: str
    part: str
    value: float
    floor: Floor
    serial: str | None
    doubt: str | None  # why the host may not be to blame
    is_marginal: bool = False  # chance is the only doubt

    @property
    def share(self) -> float:
        return self.value / (self.floor.median or inf)

    def __str__(self) -> str:
        where = (f" of {self.part}" if self.part else "") + (f" (serial {self.serial})" if self.serial else "")
        return (
            f"{self.name}{where} is {self.value:.4g}, {1 - self.share:.0%} under the median of "
            f"{self.floor.median:.4g} among {counted(self.floor.peers, 'similar host')} (floor {self.floor.value:.4g})"
        )


class Sample:
    """The latest results of one kind of host. A part is compared with the same part of others, so each counts once."""

    def __init__(self, results: Sequence[tuple[str, Result]], settings: Outliers) -> None:
        """Newest first, with their hosts."""
        self._results, self._settings = results, settings
        self._counted: defaultdict[str, list[Result]] = defaultdict(list)
        by_layout: defaultdict[bytes, list[tuple[str, Result]]] = defaultdict(list)
        for host, result in results:
            if result.outcome != "outlier":
                by_layout[result.layout].append((host, result))
        self._columns: dict[Key, list[float]] = {}
        for tested in by_layout.values():
            # While slow results are the fewer, they would only widen the spread until they passed each other.
            passed = [each for each in tested if each[1].outcome == "passed"]
            alike = passed if len(passed) >= settings.min_peers and 2 * len(passed) > len(tested) else tested
            for host, result in alike:
                self._counted[host].append(result)
            for key, figures in zip(alike[0][1].figure_keys(), zip(*(each.numbers() for _, each in alike))):  # noqa: B905
                self._columns.setdefault(key, []).extend(figures)
        self._sorted: set[Key] = set()
        self._bounds: dict[bytes, list[float]] = {}
        self._by_software: dict[str, Sample] = {}

    def figure_keys(self) -> list[Key]:
        return sorted(self._columns)

    def column(self, key: Key) -> list[float]:
        """Sorted."""
        column = self._columns.get(key, [])
        if key not in self._sorted:
            self._sorted.add(key)
            column.sort()
        return column

    def counted_of(self, host: str) -> dict[Key, float]:
        """The host's own figures among these."""
        return {key: value for each in self._counted.get(host, ()) for key, value in each.figures().items()}

    def floor(self, key: Key, own: float | None = None) -> Floor:
        floor = floor_of(self.column(key), self._settings, own)
        return floor if has_floor(key[0]) else floor._replace(value=None, why_none="it is only shown")

    def outliers(self, host: str, result: Result) -> list[Outlier]:
        """The worst first."""
        keys, numbers = result.figure_keys(), result.numbers()
        if not (low := list(compress(range(len(keys)), map(le, numbers, self._bounds_of(result))))):
            return []
        same_software, found = self._with_software(result.software), []
        own, own_there = self.counted_of(host), same_software.counted_of(host)
        judged = sum(has_floor(name) for name, _ in keys)
        for key, value in ((keys[n], numbers[n]) for n in low):
            if (floor := self.floor(key, own.get(key))).is_missed_by(value):
                alike = same_software.floor(key, own_there.get(key))
                if alike.value is None or alike.is_missed_by(value):
                    doubt = self._doubt(host, result, key, floor, alike)
                    is_marginal = not (doubt or is_beyond_chance(self.column(key), own.get(key), floor, value, judged))
                    if is_marginal:
                        doubt = "its peers are too few or too varied to rule out chance"
                    found.append(Outlier(*key, value, floor, result.serial_of(key[1]), doubt, is_marginal))
        return sorted(found, key=lambda outlier: outlier.share)

    def _bounds_of(self, result: Result) -> list[float]:
        """No floor is above these, which spares nearly every figure a closer look."""
        if result.layout not in self._bounds:
            highest = self._settings.highest_floor
            self._bounds[result.layout] = [
                highest(max(self._columns.get(key, ()), default=-1)) if has_floor(key[0]) else -1
                for key in result.figure_keys()
            ]
        return self._bounds[result.layout]

    def _doubt(self, host: str, result: Result, key: Key, floor: Floor, alike: Floor) -> str | None:
        if alike.median is None:
            return f"no other host of its kind has been measured with {result.software}"
        if alike.value is None and floor.is_missed_by(alike.median):
            return f"others of its kind with {result.software} are as slow"
        others = (each[key] for other, each in self._latest if other != host and key in each)
        is_slow = (floor if alike.value is None else alike).is_missed_by
        if (slow := sum(map(is_slow, islice(others, _LATEST_HOSTS)))) > _LATEST_HOSTS / 2:
            return f"{slow} of the last {_LATEST_HOSTS} others of its kind to be tested are as slow"
        return None

    @cached_property
    def _latest(self) -> list[tuple[str, dict[Key, float]]]:
        return [(host, result.figures()) for host, result in self._results]

    def _with_software(self, software: str) -> "Sample":
        if software not in self._by_software:
            same = [each for each in self._results if each[1].software == software]
            self._by_software[software] = self if len(same) == len(self._results) else Sample(same, self._settings)
        return self._by_software[software]


class Peers:
    """Nothing is kept by a measurement's name, so a host that makes names up takes no room but its own record's."""

    def __init__(self, records: Iterable[MeasuredHost] = ()) -> None:
        self.hosts: dict[str, MeasuredHost] = {}
        # By source too, or frequent idle tests would crowd out the figures that only a burn-in gives. Oldest first.
        self._lines: dict[tuple[str, Source], dict[str, Result]] = {}
        self._out_of_order: set[tuple[str, Source]] = set()
        for record in records:
            self.put(record.host, record)

    def put(self, host: str, record: MeasuredHost | None) -> None:
        """None forgets the host."""
        old = {_line_of(each): each for each in _comparable(self.hosts.pop(host, None))}
        if record is not None:
            self.hosts[host] = record = sharing_text(record)
        for result in _comparable(record):
            line = self._lines.setdefault(name := _line_of(result), {})
            if (before := old.pop(name, None)) is None or before.at_ms != result.at_ms:
                line.pop(host, None)
                if line and next(reversed(line.values())).at_ms > result.at_ms:
                    self._out_of_order.add(name)
            line[host] = result
        for name in old:
            del self._lines[name][host]
            if not self._lines[name]:
                del self._lines[name]
                self._out_of_order.discard(name)

    def kinds(self) -> list[str]:
        return sorted({kind for kind, _ in self._lines})

    def sample(self, kind: str, now_ms: int, settings: Outliers) -> Sample:
        oldest_ms, results = now_ms - settings.max_age_seconds * 1000, list[tuple[str, Result]]()
        for source in get_args(Source):
            recent = takewhile(lambda each: each[1].at_ms >= oldest_ms, self._newest_first((kind, source)))
            results += islice(recent, settings.max_peers)
        return Sample(sorted(results, key=lambda each: -each[1].at_ms), settings)

    def _newest_first(self, name: tuple[str, Source]) -> Iterator[tuple[str, Result]]:
        if name in self._out_of_order:  # after a start, a rename or a step of the clock
            self._out_of_order.remove(name)
            self._lines[name] = dict(sorted(self._lines[name].items(), key=lambda each: each[1].at_ms))
        return reversed(self._lines.get(name, {}).items())


def _comparable(record: MeasuredHost | None) -> list[Result]:
    results = record.results if record else ()
    return list({_line_of(r): r for r in results if r.kind and r.outcome != "failed" and r.figure_keys()}.values())


def _line_of(result: Result) -> tuple[str, Source]:
    return result.kind, result.source
