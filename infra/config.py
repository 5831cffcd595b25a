"""Settings from `fleethealth.toml` and `FLEETHEALTH_*` variables."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.inspect import DictType, IntType, LiteralType, StrType, StructType, Type, UnionType, type_info

from fleethealth.infra.text_files import parse_json, parse_toml, read_text
from fleethealth.schemas.errors import BadInput, shown, suggestion
from fleethealth.schemas.settings import Settings

S = TypeVar("S")

VARIABLE_PREFIX = "FLEETHEALTH_"
CONFIG_VARIABLE = "FLEETHEALTH_CONFIG"
MAX_SETTINGS_BYTES = 4 << 20
# Kubernetes sets such variables in every pod, for each service whose name begins with fleethealth.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_")


def load_settings(path: Path | None, environ: Mapping[str, str], defaults: Mapping[str, Any] = {}) -> Settings:
    """Variables override the file, and the file overrides `defaults`."""
    if path is None and environ.get(CONFIG_VARIABLE):
        path = Path(environ[CONFIG_VARIABLE])
    tree = dict(defaults)
    if path is not None:
        text = read_text(path, MAX_SETTINGS_BYTES)
        written = (parse_json if path.suffix.lower() == ".json" else parse_toml)(text, str(path))
        tree |= _tidy(written, _settings_type(), str(path), "")
        _convert(tree, Settings, str(path))
    for variable, keys, value in _overrides(environ):
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[keys[-1]] = value
        tree = _tidy(tree, _settings_type(), variable, "")
    return _convert(tree, Settings, f"a {VARIABLE_PREFIX}* variable")


def setting_paths(info: Type | None = None) -> Iterator[tuple[tuple[str, ...], Type]]:
    """The keys that lead to each setting, and its type."""
    info = info or _settings_type()
    if not isinstance(info, StructType):
        yield (), info
        return
    for field in info.fields:
        for keys, leaf in setting_paths(field.type):
            yield (field.name, *keys), leaf


@cache  # it costs more than all the rest of a load
def _settings_type() -> Type:
    return type_info(Settings)


def _convert(tree: object, section: type[S], source: str, place: str = "") -> S:
    try:
        return msgspec.convert(tree, section, strict=False)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        if "matching regex" in problem and "https?://" in problem:
            problem = "it must begin with http:// or https://, and have no spaces"
        raise BadInput(f"{source}: {(place + inner.rstrip('`')).lstrip('.') or 'settings'}: {problem}") from None


def _tidy(value: Any, info: Type, source: str, place: str) -> Any:
    """Refuses unknown keys and words, and forgives their letter case."""
    if isinstance(info, UnionType) and isinstance(info.types[0], LiteralType | StructType) and value is not None:
        info = info.types[0]
    if isinstance(info, LiteralType) and value is not None:
        word = str(value).strip().lower()
        choices = {str(choice): choice for choice in info.values}
        if word not in choices:
            raise BadInput(f"{source}: {place}: {shown(value)} is not one of {', '.join(choices)}")
        return choices[word]
    if not isinstance(info, DictType | StructType):
        may_be_count = isinstance(info, UnionType) and any(isinstance(each, IntType) for each in info.types)
        is_count = may_be_count and isinstance(value, str) and value.isdecimal() and len(value) < 20
        return int(value) if is_count else value
    if not isinstance(value, dict):
        raise BadInput(f"{source}: {place or 'the file'} must be a table of settings, not {shown(value)}")
    if isinstance(info, DictType):
        entries = {key: _tidy(item, info.value_type, source, f"{place}.{key}") for key, item in value.items()}
        if isinstance(info.value_type, StructType):  # one by one, since msgspec would not say which is wrong
            for key, entry in entries.items():
                _convert(entry, info.value_type.cls, source, f"{place}.{key}")
        return entries
    fields = {field.name: field.type for field in info.fields}
    tidied = {}
    for written, item in value.items():
        key = written.strip().lower().replace("-", "_")
        path = f"{place}.{key}".lstrip(".")
        if key not in fields:
            raise BadInput(f"{source}: unknown setting {shown(path)}; {_hint(key, info, place)}")
        if key in tidied:
            raise BadInput(f"{source}: {path} is set twice")
        tidied[key] = _tidy(item, fields[key], source, path)
    return tidied


def _hint(key: str, table: StructType, place: str) -> str:
    """For a key that `table` lacks: the one place where it would fit, or else what the table has."""
    known = [field.name for field in table.fields]
    # Within the table first, since moving a cluster's setting to the top would change every cluster.
    if len(within := list(_places_of(key, table, place))) == 1:
        return f"did you mean {within[0]!r}?"
    if not within and len(elsewhere := list(_places_of(key, _settings_type(), ""))) == 1:
        return f"{suggestion(key, known)} (there is a setting {elsewhere[0]!r})"
    if not within and key in elsewhere:
        return f"{suggestion(key, known)} (there is a setting {key!r}, which goes above the file's first table)"
    return suggestion(key, known)


def _places_of(key: str, info: Type, place: str) -> Iterator[str]:
    info = info.types[0] if isinstance(info, UnionType) else info
    for field in info.fields if isinstance(info, StructType) else ():
        path = f"{place}.{field.name}".lstrip(".")
        yield from [path] if field.name == key else _places_of(key, field.type, path)


def _overrides(environ: Mapping[str, str]) -> Iterator[tuple[str, tuple[str, ...], object]]:
    known = {"_".join(keys).upper(): (keys, leaf) for keys, leaf in setting_paths() if keys != ("version",)}
    for variable, text in sorted(environ.items()):
        name = variable.removeprefix(VARIABLE_PREFIX).replace("__", "_")
        is_service_link = text.startswith("tcp://") or _SERVICE_LINK.search(variable)
        if not variable.startswith(VARIABLE_PREFIX) or not text or is_service_link:
            continue
        if name in known:
            keys, leaf = known[name]
            yield variable, keys, text if isinstance(leaf, StrType) else _toml_value(text)
        elif near := get_close_matches(name, known, n=1, cutoff=0.75):
            raise BadInput(f"unknown variable {variable}; did you mean {VARIABLE_PREFIX}{near[0]}?")


def _toml_value(text: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
