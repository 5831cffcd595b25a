"""The limits on how many hosts automation may take away."""

import re
from fractions import Fraction
from functools import lru_cache

from msgspec import Struct

from fleethealth.schemas.quantities import Seconds

Limit = int | str | tuple[int | str, ...]

_PERCENTAGE = re.compile(r"\s*(\d{1,3}(?:\.\d{1,6})?)\s*%\s*")
_SMALLEST_PERCENTAGE_LIMIT = 2


@lru_cache(maxsize=4096)
def resolve_limit(limit: Limit, host_count: int) -> int:
    """A budget limit as a number of hosts."""
    if isinstance(limit, tuple) and limit:
        return min(resolve_limit(part, host_count) for part in limit)
    if isinstance(limit, int) and limit >= 0:
        return limit
    if isinstance(limit, str) and (match := _PERCENTAGE.fullmatch(limit)) and (percent := Fraction(match[1])) <= 100:
        return max(int(percent * host_count / 100), _SMALLEST_PERCENTAGE_LIMIT) if percent else 0
    raise ValueError(f'{limit!r} is not a count, a percentage up to "100%", or a list of those')


class Budget(Struct, frozen=True):
    """The budget limits how many hosts automation may take away. Each limit is a count, a percentage such as `"10%"`,
    or a list of those, of which the smallest applies. A percentage above zero always allows at least 2 hosts. See
    lifecycle.md."""

    max_out_of_service: Limit = "10%"
    """At most this many of a cluster's hosts may be draining, in repair, in validation, quarantined or held in the
    scheduler."""
    fleet_drains_per_hour: Limit = "2%"
    """Automation may start at most this many drains in the whole fleet in any hour."""
    cluster_drains_per_hour: Limit = "10%"
    """Automation may start at most this many drains in one cluster in any hour."""
    max_cordoned: Limit = "25%"
    """Automation may keep at most this many of a cluster's hosts suspect or cordoned."""
    blocked_page_seconds: Seconds = 600
    """The controller pages when a host has been blocked for this long."""

    def __post_init__(self) -> None:
        _check_limits(self)


class OwnBudget(Struct, frozen=True):
    """These limits count only the hosts of one pool or cluster. They apply as well as the fleet's budget, so they can
    only tighten it. A key that you leave out adds no limit."""

    max_out_of_service: Limit | None = None
    """At most this many of these hosts may be out of service."""
    max_cordoned: Limit | None = None
    """Automation may keep at most this many of these hosts suspect or cordoned."""
    drains_per_hour: Limit | None = None
    """Automation may start at most this many drains of these hosts in any hour."""
    cluster_drains_per_hour: Limit | None = None
    """This means the same as `drains_per_hour` here."""
    fleet_drains_per_hour: Limit | None = None
    """This means the same as `drains_per_hour` here."""
    blocked_page_seconds: Seconds | None = None
    """This replaces the fleet's `budget.blocked_page_seconds` for these hosts."""

    def __post_init__(self) -> None:
        _check_limits(self)


def limits_of(budget: Budget | OwnBudget) -> dict[str, Limit]:
    """Those that are set, by name."""
    values = {name: getattr(budget, name) for name in budget.__struct_fields__ if name != "blocked_page_seconds"}
    return {name: limit for name, limit in values.items() if limit is not None}


def _check_limits(budget: Budget | OwnBudget) -> None:
    for name, limit in limits_of(budget).items():
        try:
            resolve_limit(limit, 0)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
