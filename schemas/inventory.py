"""Which hosts exist and what they share.

Three writers feed the `inventory` topic, each under its own key so that none can overwrite another:
`setup` lists hosts, a scanner records what a host says of itself, and the controller retires hosts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from fleethealth.schemas.faults import Group, GroupKind
from fleethealth.schemas.reports import DEFAULT_CLUSTER, Name, Profile

_BLANK = Profile()
_UNLISTED_POSITION = 2**31


class ListedHost(Struct, frozen=True, gc=False):
    host: Name
    position: int
    profile: Profile = _BLANK
    bmc: Name | None = None


class ReportedHost(Struct, frozen=True, gc=False):
    host: Name
    profile: Profile = _BLANK
    hardware_id: str | None = None
    replaced_ms: int = 0  # when the hardware under this name last changed


class Retirement(Struct, frozen=True):
    host: Name
    retired: bool


InventoryRecord = ListedHost | ReportedHost | Retirement
INVENTORY_RECORDS: tuple[type[InventoryRecord], ...] = (ListedHost, ReportedHost, Retirement)
_KEY_SUFFIXES = {ListedHost: "", ReportedHost: "\treported", Retirement: "\tretired"}


def key_of(record: InventoryRecord) -> str:
    return record.host + _KEY_SUFFIXES[type(record)]


def memberships(profile: Profile) -> Iterator[tuple[GroupKind, str]]:
    yield "cluster", profile.cluster or DEFAULT_CLUSTER
    if profile.rack:
        yield "rack", profile.rack
    for link in profile.links:
        yield "link", link
    if profile.driver:
        yield "driver", profile.driver
    if profile.firmware:
        yield "firmware", profile.firmware


class Inventory:
    def __init__(self, records: Iterable[InventoryRecord] = ()) -> None:
        self.listed: dict[str, ListedHost] = {}
        self.reported: dict[str, ReportedHost] = {}
        self.retired: set[str] = set()
        self._by_lower_case: dict[str, str] = {}
        self._profiles: dict[Profile, Profile] = {}  # one copy for the hosts of a rack
        self._group_sizes: Counter[tuple[str, GroupKind, str]] = Counter()
        self._listed_in: Counter[str] = Counter()
        self._unlisted_in: Counter[str] = Counter()
        for record in records:
            self.apply(record)

    def __contains__(self, host: str) -> bool:
        return host in self.listed or host in self.reported

    def apply(self, record: InventoryRecord) -> None:
        host = record.host
        self._count(host, -1)
        if isinstance(record, Retirement):
            (self.retired.add if record.retired else self.retired.discard)(host)
        else:
            record = structs.replace(record, profile=self._profiles.setdefault(record.profile, record.profile))
            if isinstance(record, ReportedHost):
                self.reported[host] = record
            else:
                self.listed[host] = record
                if host != host.lower():
                    self._by_lower_case[host.lower()] = host
        self._count(host, +1)

    def resolve(self, name: str) -> str:
        """The listed spelling of a host's name, since host names ignore letter case."""
        if name in self.listed:
            return name
        lower = name.lower()
        return lower if lower in self.listed else self._by_lower_case.get(lower, name)

    def profile(self, host: str) -> Profile:
        """What is listed of a host, with blanks filled from what it says. A listed host cannot change cluster."""
        listed, reported = self.listed.get(host), self.reported.get(host)
        if listed is None:
            return reported.profile if reported else _BLANK
        if reported is None or reported.profile == _BLANK:
            return listed.profile
        known = {field: value for field, value in structs.asdict(listed.profile).items() if value not in (None, ())}
        return structs.replace(reported.profile, **known | {"cluster": listed.profile.cluster})

    def cluster(self, host: str) -> str:
        record = self.listed.get(host) or self.reported.get(host)
        return (record and record.profile.cluster) or DEFAULT_CLUSTER

    def position(self, host: str) -> int:
        return self.listed[host].position if host in self.listed else _UNLISTED_POSITION

    def group(self, cluster: str, kind: GroupKind, name: str) -> Group:
        return Group(kind, name, self._group_sizes[cluster, kind, name])

    def groups(self, host: str) -> tuple[Group, ...]:
        cluster = self.cluster(host)
        return tuple(self.group(cluster, kind, name) for kind, name in memberships(self.profile(host)))

    def group_names(self) -> set[tuple[str, GroupKind, str]]:
        """Every group that has a host, as (cluster, kind, name)."""
        return {key for key, size in self._group_sizes.items() if size}

    def budget_size(self, cluster: str | None = None) -> int:
        """The hosts that a percentage is of. Unlisted hosts count only where none is listed."""
        if cluster is None:
            return self._listed_in.total() or self._unlisted_in.total()
        return self._listed_in[cluster] or self._unlisted_in[cluster]

    def _count(self, host: str, step: int) -> None:
        if host not in self or host in self.retired:
            return
        cluster = self.cluster(host)
        (self._listed_in if host in self.listed else self._unlisted_in)[cluster] += step
        for kind, name in memberships(self.profile(host)):
            self._group_sizes[cluster, kind, name] += step
