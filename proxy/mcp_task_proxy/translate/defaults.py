"""An argument that is spelled out at its default is the same as one that is left out."""

from contextlib import suppress
from typing import NamedTuple, TypeAlias

from msgspec import Raw

from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.wire.values import Json, Object, detached, fingerprint, is_object, items, members, text

_DEEPEST = 4  # also ends a schema that refers to itself
_MOST_PROPERTIES = 1000


class Default(NamedTuple):
    name: str
    value: Raw | None
    within: "Defaults"
    """Those of its own properties, if it is an object."""


Defaults: TypeAlias = tuple[Default, ...]
NO_DEFAULTS: Defaults = ()


def defaults(schema: Json) -> Defaults:
    root, budget = members(schema), iter(range(_MOST_PROPERTIES))

    def of(node: Object, depth: int) -> Defaults:
        found = []
        for (name, child), _ in zip(members(node.get("properties")).items(), budget, strict=False):
            child = _resolved(child, root)
            within = of(child, depth + 1) if depth < _DEEPEST else ()
            if "default" in child or within:
                found.append(Default(name, detached(child["default"]) if "default" in child else None, within))
        return tuple(found)

    return of(_resolved(root, root), 1)


def _resolved(node: Json, root: Object) -> Object:
    """With what it refers to. Pydantic spells an optional object as `anyOf` a reference and null."""
    schema = members(node)
    for option in (schema, *map(members, items(schema.get("anyOf") or schema.get("allOf")))):
        match (text(option.get("$ref")) or "").split("/"):
            case ["#", section, name]:
                return members(members(root.get(section)).get(name)) | schema
    return schema


def without_defaults(arguments: Json, known: Defaults) -> Json:
    """`arguments` itself, if it spells none out."""
    with suppress(OverLimit):
        given, changed = members(arguments), False
        for name, default, within in known:
            if name not in given:
                continue
            value = without_defaults(given[name], within) if within and is_object(given[name]) else given[name]
            changed |= value is not given[name]
            given[name] = value
            if default is not None and fingerprint(value) == fingerprint(without_defaults(default, within)):
                del given[name]
                changed = True
        return given if changed else arguments
    return arguments
