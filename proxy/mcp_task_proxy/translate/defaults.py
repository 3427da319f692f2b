"""Reads a tool's default arguments, so that a call that gives a default value equals one that leaves it out."""

from contextlib import suppress
from typing import NamedTuple, TypeAlias

from msgspec import Raw

from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.wire.values import Json, Object, detached, fingerprint, is_object, items, members, text

# How many levels of nested objects are searched for defaults. This also ends a schema that refers to itself.
_DEEPEST = 4
_MOST_PROPERTIES = 1000


class Default(NamedTuple):
    name: str
    value: Raw | None
    within: "Defaults"
    """If the argument is an object, the defaults of its own properties."""


Defaults: TypeAlias = tuple[Default, ...]
NO_DEFAULTS: Defaults = ()


def defaults(schema: Json) -> Defaults:
    root, budget = members(schema), iter(range(_MOST_PROPERTIES))

    def of(node: Object, depth: int) -> Defaults:
        found = []
        for (name, child), _ in zip(members(node.get("properties")).items(), budget, strict=False):
            child = resolved(child, root)
            within = of(child, depth + 1) if depth < _DEEPEST else ()
            if "default" in child or within:
                found.append(Default(name, detached(child["default"]) if "default" in child else None, within))
        return tuple(found)

    return of(resolved(root, root), 1)


def resolved(node: Json, root: Object) -> Object:
    """The schema `node`, merged with the schema in `root` that its `$ref` points to.

    The `$ref` is also looked for under `anyOf` and `allOf`, where Pydantic puts it for an optional object.
    """
    schema = members(node)
    for option in (schema, *map(members, items(schema.get("anyOf") or schema.get("allOf")))):
        match (text(option.get("$ref")) or "").split("/"):
            case ["#", section, name]:
                return members(members(root.get(section)).get(name)) | schema
    return schema


def without_defaults(arguments: Json, known: Defaults) -> Json:
    """The arguments less those that equal their defaults. If none does, this returns the very same object."""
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
