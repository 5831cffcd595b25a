"""The reference of settings, from their types, their defaults and the text under each in the source."""

import ast
import inspect
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec import inspect as types

from fleethealth.infra.config import VARIABLE_PREFIX
from fleethealth.schemas import settings
from scripts.reference.markdown import either, item, paragraph

_ANY_NAME = "NAME"
_LIMIT = types.type_info(settings.Limit)
# These repeat the keys of another section, so each is one entry that points there.
_OVERRIDES = (settings.OwnRepair, settings.OwnBurnIn, settings.OwnIdleTests)


class Setting(NamedTuple):
    name: str
    description: str
    type: types.Type
    default: object


class Section(NamedTuple):
    path: tuple[str, ...]
    description: str
    settings: list[Setting]


@cache
def _texts_under_fields(cls: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(cls)).body
    texts = {}
    for statement in pairwise(definition.body if isinstance(definition, ast.ClassDef) else ()):
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                texts[name] = " ".join(text.split())
    return texts


def _description(cls: type, name: str) -> str:
    owner = next(each for each in cls.__mro__ if name in inspect.get_annotations(each))
    return _texts_under_fields(owner).get(name, "")


def sections() -> list[Section]:
    return list(_sections(types.type_info(settings.Settings), (), "", set()))


def _sections(info: types.Type, path: tuple[str, ...], description: str, named: set[type]) -> Iterator[Section]:
    """`named` has the tables under names of the user's choice that have been shown, since hooks occur three times."""
    assert isinstance(info, types.StructType)
    defaults = {
        each.name: each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory()
        for each in msgspec.structs.fields(info.cls)
    }
    own, below = [], list[Section]()
    for field in info.fields:
        kind, text = field.type, _description(info.cls, field.name)
        if isinstance(kind, types.StructType) and kind.cls not in _OVERRIDES:
            below += _sections(kind, (*path, field.name), text, named)
            continue
        own.append(Setting(field.name, text, kind, msgspec.to_builtins(defaults[field.name])))
        entry = kind.value_type if isinstance(kind, types.DictType) else None
        if isinstance(entry, types.StructType) and entry.cls not in named:
            named.add(entry.cls)
            below += _sections(entry, (*path, field.name, _ANY_NAME), "", named)
    yield Section(path, description or " ".join((info.cls.__doc__ or "").split()), own)
    yield from below


def _number(kind: types.IntType | types.FloatType) -> str:
    noun = "a whole number" if isinstance(kind, types.IntType) else "a number"
    if kind.ge is not None and kind.le is not None:
        return f"{noun} from {kind.ge:,} to {kind.le:,}"
    bounds = {"of at least": kind.ge, "above": kind.gt, "below": kind.lt, "at most": kind.le}
    return f"{noun} {' and '.join(f'{word} {at:,}' for word, at in bounds.items() if at is not None)}".strip()


def _takes(kind: types.Type) -> str:
    match kind:
        case _ if kind == _LIMIT or (isinstance(kind, types.UnionType) and kind.types[:-1] == _LIMIT.types):
            return "a count, a percentage or a list of those"
        case types.UnionType():
            return either([_takes(each) for each in kind.types if not isinstance(each, types.NoneType)])
        case types.BoolType():
            return "`true` or `false`"
        case types.IntType() | types.FloatType():
            return _number(kind)
        case types.StrType():
            return "text that is not empty" if kind.min_length else "text"
        case types.LiteralType():
            return either([f"`{_toml(value)}`" for value in kind.values])
        case types.VarTupleType():
            size = " that is not empty" * bool(kind.min_length)
            return f"a list{size}, in which each item is {_takes(kind.item_type)}"
        case types.DictType(value_type=types.AnyType()) | types.StructType():
            return "a table"
        case types.DictType():
            return f"a table, in which each value is {_takes(kind.value_type)}"
    raise NotImplementedError(f"there are no words for {kind}")


def _toml(value: object) -> str:
    """JSON is also TOML for every default, since those that are tables are empty."""
    return json.dumps(value)


def _entry(path: tuple[str, ...], setting: Setting) -> str:
    is_unset = setting.default is None or isinstance(setting.type, types.StructType)
    facts = [
        f"Takes {_takes(setting.type)}.",
        "Not set by default." if is_unset else f"Default: `{_toml(setting.default)}`.",
    ]
    if _ANY_NAME not in path and (path or setting.name != "version"):
        facts.append(f"Variable: `{VARIABLE_PREFIX}{'_'.join([*path, setting.name]).upper()}`.")
    return item(f"**`{setting.name}`**: {setting.description}") + "\\\n" + paragraph(" ".join(facts), "  ", "  ")


def _title(section: Section) -> str:
    return f"`[{'.'.join(section.path)}]`" if section.path else "Top level"


def _defaults(section: Section) -> str:
    heading = [f"[{'.'.join(section.path)}]"] if section.path else []
    return "\n".join([*heading, *(f"{each.name} = {_toml(each.default)}" for each in section.settings)])


def blocks() -> Iterator[str]:
    every = sections()
    names = dict.fromkeys(each.path[:2] if each.path[1:] == (_ANY_NAME,) else each.path[:1] for each in every[1:])
    yield "## Sections"
    links = (f"[`{path[0]}`](#{''.join(path).lower()})" for path in sorted(names) if any(path == s.path for s in every))
    yield paragraph(f"The file has [top-level settings](#top-level) and these sections: {', '.join(links)}.")
    for section in every:
        is_inner = len([key for key in section.path if key != _ANY_NAME]) > 1
        yield f"{'###' if is_inner else '##'} {_title(section)}"
        yield paragraph(section.description)
        yield "\n".join(_entry(section.path, each) for each in section.settings)
    yield "## Defaults"
    yield "This file sets every setting to its default."
    yield "```toml\n" + "\n\n".join(_defaults(each) for each in every if _ANY_NAME not in each.path) + "\n```"
