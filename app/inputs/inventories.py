"""Inventory files: sheets and lists that people keep, and the saved output of a scheduler."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fleethealth.infra import progress
from fleethealth.infra.text_files import parse_toml, read_text
from fleethealth.inputs import saved_nodes
from fleethealth.inputs.rows import (
    Row,
    csv_rows,
    document_rows,
    field_name,
    has_header,
    json_rows,
    looks_like_json,
    refuse_misspelt,
    renamed,
)
from fleethealth.schemas.errors import BadInput, Problems
from fleethealth.schemas.fields import PROFILE_FIELDS, as_names, as_text, checked, profile_from
from fleethealth.schemas.host_ranges import looks_like_a_range
from fleethealth.schemas.inventory import ListedHost
from fleethealth.schemas.inventory_plan import FIELDS, FileRow, Sources, Survey
from fleethealth.schemas.scheduled import pool_of
from fleethealth.schemas.settings import Settings

log = logging.getLogger(__name__)

_INVENTORY_FIELDS = ("host", "bmc", "aliases", *PROFILE_FIELDS)  # `pool` is apart, in `_with_pool`
_INVENTORY_ALIASES = {
    "hostname": "host",
    "host_name": "host",
    "node": "host",
    "alias": "aliases",
    "links": "link",
    "gpus": "gpu_count",
}

Doubts = dict[str, str]  # the first warning of each kind


@lru_cache(maxsize=256)
def _inventory_field(written: str) -> str:
    name = field_name(written)
    return _INVENTORY_ALIASES.get(name, name)


@lru_cache(maxsize=256)
def _spoken_of(columns: tuple[str, ...]) -> frozenset[str]:
    return FIELDS.intersection("links" if name == "link" else name for name in columns)


@lru_cache(maxsize=256)
def _like_pool(names: tuple[str, ...]) -> list[str]:
    return [] if "pool" in names else get_close_matches("pool", [name[:100] for name in names], n=1, cutoff=0.8)


def _with_pool(
    host: ListedHost, fields: dict[str, Any], names: tuple[str, ...], doubts: Doubts, place: str
) -> ListedHost:
    """Files from before pools may hold anything under this name or one like it, so nothing here refuses a file."""
    for name in _like_pool(names):
        doubts.setdefault(
            "name", f"{place}: the field {name!r} is ignored; if it gives the host's pool, name it 'pool'"
        )
    if "pool" not in fields:
        return host
    try:
        pool = checked({"host": host.host, "position": 0, "pool": as_text("pool", fields["pool"])}, ListedHost).pool
    except BadInput as error:
        doubts.setdefault("value", f"{place}: {error}; the pool of this host and any like it is ignored")
        return host
    return replace(host, pool=pool)


def _spelled_alike(host: ListedHost, spellings: dict[tuple[str, str], str]) -> ListedHost:
    """`East` and `east` are one cluster, under the spelling that came first. Likewise pools, racks and links."""

    def first(kind: str, name: str) -> str:
        return spellings.setdefault((kind, name.lower()), name)

    profile = host.profile
    profile = replace(
        profile,
        cluster=profile.cluster and first("cluster", profile.cluster),
        rack=profile.rack and first("rack", profile.rack),
        links=tuple(dict.fromkeys(first("link", link) for link in profile.links)),
    )
    return replace(host, profile=profile, pool=host.pool and first("pool", host.pool))


def read_inventory(path: Path, settings: Settings | None = None) -> list[ListedHost]:
    """The settings say how a scheduler's saved output is read."""
    settings = settings or Settings()
    rows, surveys = read_sources(path, settings, is_to_keep=False)
    if surveys:
        return listed_hosts(((f"node {row['host']}", row) for row in node_rows(settings, surveys)), Problems(str(path)))
    return [row.listing for row in rows]


def read_sources(path: Path, settings: Settings, *, is_to_keep: bool = True) -> Sources:
    text, problems = read_text(path), Problems(str(path))
    if not has_header(text, _inventory_field, {"host"}) and (kind := saved_nodes.kind_of(text)):
        try:
            return Sources(surveys=[saved_nodes.survey_of(text, kind, settings, is_to_keep=is_to_keep)])
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None
    rows: Iterable[Row]
    if path.suffix.lower() == ".toml":
        document = parse_toml(text, str(path))
        rows = document_rows(document, "host" if "host" in document else "hosts", problems)
    elif looks_like_json(text, path):
        rows = json_rows(text, "hosts", problems)
    else:
        rows = csv_rows(text, _inventory_field, {"host"}, problems)
    if not (found := _file_rows(rows, problems)):
        raise BadInput(f"{path} lists no hosts")
    return Sources(found)


def node_rows(settings: Settings, surveys: Iterable[Survey]) -> list[dict[str, Any]]:
    """The wanted nodes as a file's rows. Those of a cluster's own scheduler belong to that cluster."""
    rows = []
    for survey in surveys:
        for seen in (each for each in survey.nodes.values() if each.is_wanted):
            own = {"cluster": survey.scheduler, "pool": pool_of(settings, seen.row)}
            rows.append({"host": seen.node.name, **seen.row} | {name: value for name, value in own.items() if value})
    return rows


def listed_hosts(rows: Iterable[Row], problems: Problems) -> list[ListedHost]:
    return [row.listing for row in _file_rows(rows, problems)]


def _file_rows(rows: Iterable[Row], problems: Problems) -> list[FileRow]:
    hosts: list[FileRow] = []
    first_places: dict[str, str] = {}
    spellings: dict[tuple[str, str], str] = {}
    doubts: Doubts = {}
    for place, row in progress.counted(rows, "Reading the inventory", "hosts"):
        try:
            columns = tuple(map(_inventory_field, row))
            refuse_misspelt(columns, _INVENTORY_FIELDS)
            fields = renamed(row, _inventory_field)
            if "host" not in fields:
                raise BadInput("host: missing")
            names = {name: as_text(name, fields[name]) for name in ("host", "bmc") if name in fields}
            aliases = as_names("aliases", fields.get("aliases", []))
            profile = profile_from(fields)
            host = checked(names | {"position": len(hosts), "profile": profile, "aliases": aliases}, ListedHost)
            for name in (host.host, *host.aliases):
                if (first := first_places.setdefault(name.lower(), place)) != place:
                    why = "; two hosts cannot share or swap a name" if host.aliases else ""
                    raise BadInput(f"host: {name!r} is already listed at {first}{why}")
                if looks_like_a_range(name):
                    doubts.setdefault(
                        "range",
                        f"{place}: {name!r} looks like a range of hosts, but it and any like it are each taken as "
                        "one name; give each host a row of its own",
                    )
            host = _spelled_alike(_with_pool(host, fields, columns, doubts, place), spellings)
            ignored = {"pool"} if "pool" in fields and host.pool is None else None
            hosts.append(FileRow(host, _spoken_of(columns) - ignored if ignored else _spoken_of(columns)))
        except BadInput as error:
            problems.add(place, error)
    problems.raise_any()
    for doubt in doubts.values():
        log.warning("%s, %s", problems.source, doubt)
    return hosts
