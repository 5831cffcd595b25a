"""How low a figure may be, learnt from the same figure on similar hosts. Higher is better."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from fleethealth.schemas.quantities import Period
from fleethealth.schemas.wording import counted

_MAD_TO_SIGMA = 1.4826  # for a normal distribution
_FEW_PEERS = 5  # at this many the margin is doubled, since so few can look alike by chance
_CHANCE = 0.001  # that a sound host is blamed for any of the figures of one test
_HALF = 0.45  # with this share under the floor, nobody can say which group is the normal one


class Outliers(Struct, frozen=True):
    """These settings say how far under similar hosts, its peers, a host's measurement must be to count as an outlier.
    See measurements.md."""

    under_median: Annotated[float, Meta(gt=0, le=1)] = 0.15
    """An outlier must be at least this share under its peers' median. With 1, only a zero can be an outlier."""
    spreads: Annotated[float, Meta(ge=0, le=1000)] = 4
    """An outlier must also be this many spreads under the median. A spread is a robust estimate of the peers' standard
    deviation."""
    min_peers: Annotated[int, Meta(ge=2, le=5000)] = 5
    """A measurement with fewer peers than this is not judged."""
    max_peers: Annotated[int, Meta(ge=2, le=5000)] = 500
    """The peers come from this many of the latest burn-ins of each kind of host, and from as many idle tests. It must
    be more than `min_peers`."""
    max_age_seconds: Period = 30 * 86_400
    """Results that are older than this are not used."""

    def __post_init__(self) -> None:
        if self.max_peers <= self.min_peers:
            raise ValueError("max_peers must be more than min_peers")

    def highest_floor(self, median: float) -> float:
        """The small step up lets a figure that is exactly so far under count, in spite of rounding."""
        return median * (1 - self.under_median) + median * 1e-12


class Floor(NamedTuple):
    peers: int
    median: float | None = None
    value: float | None = None  # a figure at or under it is an outlier
    why_none: str | None = None

    def is_missed_by(self, figure: float) -> bool:
        return self.value is not None and figure <= self.value


def floor_of(column: Sequence[float], settings: Outliers, own: float | None = None) -> Floor:
    """`column` is sorted, with one figure for each host. `own` is one of them, and is left out.

    It reads only a logarithm's worth of the column, so every host of a large fleet can have a floor of its own.
    """
    peers = _Without(column, own)
    if (count := peers.count) < settings.min_peers:
        why = f"it has {counted(count, 'peer')}, and a floor needs {settings.min_peers}"
        return Floor(count, peers.median() if count else None, why_none=why)
    if (median := peers.median()) <= 0:
        return Floor(count, median, why_none="its median is not above zero")
    margin = settings.spreads * _MAD_TO_SIGMA * peers.median_distance_from(median)
    # The whole margin of a noisy figure reaches below zero, and would hide even a part that is dead.
    next_to_nothing = min(median / 10, median - margin * 3 / 4)
    value = min(settings.highest_floor(median), max(median - margin * (1 + _FEW_PEERS / count), next_to_nothing))
    if value < 0:
        return Floor(count, median, why_none="its figures are too widely spread")
    if bisect_left(column, value) > _HALF * len(column):
        return Floor(count, median, why_none="about half of the hosts are far under the rest, as if of another kind")
    return Floor(count, median, value)


def is_beyond_chance(column: Sequence[float], own: float | None, floor: Floor, figure: float, figures: int) -> bool:
    """Whether a figure that missed `floor` is too low to be the unluckiest of a sound host's `figures`.

    A few peers may happen to agree closely. Student's t allows for that, and Bonferroni's bound for the many figures.
    """
    if floor.median is None or floor.value is None:
        return False
    # Peers that are far out themselves would hide it. Leaving out nearer ones would make the rest look too alike.
    reach = max(floor.median - floor.value, (floor.median - figure) * 2 / 3)
    peers = list(column[bisect_left(column, floor.median - reach) : bisect_right(column, floor.median + reach)])
    if own in peers:
        peers.remove(own)
    if (freedom := len(peers) - 1) < 1:
        return False
    mean = math.fsum(peers) / len(peers)
    if not (variance := math.dist(peers, [mean] * len(peers)) ** 2 / freedom * (1 + 1 / len(peers))):
        return True
    # Wallace's approximation of the normal deviate that is as rare as this t.
    deviate = (
        (8 * freedom + 1)
        / (8 * freedom + 3)
        * math.sqrt(freedom * math.log1p((mean - figure) ** 2 / variance / freedom))
    )
    return NormalDist().cdf(-deviate) * figures <= _CHANCE


def quantile(column: Sequence[float], share: float) -> float:
    """Of a sorted column that is not empty."""
    index, between = divmod(share * (len(column) - 1), 1)
    low = column[int(index)]
    return low + (column[int(index) + 1] - low) * between if between else low


class _Without:
    """A sorted column less one figure, with no copy."""

    def __init__(self, column: Sequence[float], own: float | None) -> None:
        self._column, self._gap = column, len(column) if own is None else bisect_left(column, own)
        self.count = len(column) - (own is not None)

    def _at(self, index: int) -> float:
        return self._column[index + (index >= self._gap)]

    def median(self) -> float:
        return self._at((self.count - 1) // 2) / 2 + self._at(self.count // 2) / 2

    def median_distance_from(self, centre: float) -> float:
        return (self._reach(centre, (self.count + 1) // 2) + self._reach(centre, self.count // 2 + 1)) / 2

    def _reach(self, centre: float, size: int) -> float:
        """The distance to the farthest of the `size` nearest figures, which stand side by side."""
        at = self._at
        start = bisect_left(range(self.count - size), True, key=lambda n: centre - at(n) <= at(n + size) - centre)
        return max(centre - at(start), at(start + size - 1) - centre)
