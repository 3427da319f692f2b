"""Rewrites tool definitions for clients older than MCP 2026-07-28, and extracts what is needed to call each tool."""

import re
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from mcp_task_proxy.translate.defaults import NO_DEFAULTS, Defaults, defaults
from mcp_task_proxy.translate.revisions import Revision
from mcp_task_proxy.wire import headers
from mcp_task_proxy.wire.values import (
    Json,
    Object,
    boolean,
    canonical,
    is_array,
    is_null,
    is_object,
    items,
    member,
    members,
    text,
    without,
)

_ANNOTATION = "x-mcp-header"
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_TYPES = {"string", "integer", "boolean"}
# Under these JSON Schema keywords, the keys are the author's own names and each value is a schema.
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# These keywords hold plain data, which must not be searched or rewritten as a schema.
_DATA = {"const", "default", "enum", "examples"}


class TaskSupport(StrEnum):
    """In 2025-11-25, whether a tool may be called as a task."""

    FORBIDDEN = auto()
    OPTIONAL = auto()
    REQUIRED = auto()


class Traits(NamedTuple):
    """What the proxy needs from a tool's definition in order to call it, and to recognize a client's repeat."""

    header_params: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each `Mcp-Param-*` header, with the path of the argument that it mirrors."""
    wraps_output: bool = False
    """Whether the tool's output is not an object, so that a legacy client must be given it as `{"result": …}`."""
    invalid: str | None = None
    """If the definition breaks the specification, the reason. Such a tool is hidden from legacy clients."""
    defaults: Defaults = NO_DEFAULTS
    task_support: TaskSupport = TaskSupport.FORBIDDEN
    number_arguments: tuple[str, ...] = ()
    """The arguments whose type is a number.

    The proxy stores the id of a server's background job as text, and must send it to such an argument as a number.
    """
    required_arguments: tuple[str, ...] = ()

    def headers_for(self, arguments: Json) -> headers.Headers:
        mirrored = {}
        for name, path in self.header_params:
            value = arguments
            for key in path:
                value = member(value, key)
            if not (is_null(value) or is_object(value) or is_array(value)):
                string = text(value)
                mirrored[name] = headers.encode_value(canonical(value) if string is None else string)
        return mirrored


def traits(tool: Object) -> Traits:
    found: dict[str, tuple[str, ...]] = {}
    for schema, path in _annotated(tool.get("inputSchema"), ()):
        name = text(schema[_ANNOTATION]) or ""
        header = headers.PARAM_PREFIX + name.lower()
        types = {text(kind) for kind in items(schema.get("type")) or [schema.get("type")]} - {"null"}
        if not _TOKEN.fullmatch(name) or header in found:
            return Traits(invalid=f"its {_ANNOTATION} {name!r} is not a unique header name")
        if not path or not types or not types <= _HEADER_TYPES:
            return Traits(invalid=f"its {_ANNOTATION} {name!r} is not on a string, integer or boolean property")
        found[header] = path
    return Traits(
        header_params=tuple(found.items()),
        wraps_output=_needs_wrapping(tool.get("outputSchema")),
        defaults=defaults(tool.get("inputSchema")),
        number_arguments=number_arguments(tool.get("inputSchema")),
        required_arguments=required_arguments(tool.get("inputSchema")),
    )


def number_arguments(input_schema: Json) -> tuple[str, ...]:
    properties = members(member(input_schema, "properties"))
    return tuple(name for name, schema in properties.items() if text(member(schema, "type")) in ("integer", "number"))


def required_arguments(input_schema: Json) -> tuple[str, ...]:
    return tuple(text(name) or "" for name in items(member(input_schema, "required")))


def _annotated(node: Json, path: tuple[str, ...] | None) -> Iterator[tuple[Object, tuple[str, ...] | None]]:
    """Each schema under `node` that has an `x-mcp-header`, with the path of the argument that it describes.

    The path is None if the way there leads through anything but `properties`, such as an array's `items`.
    """
    for element in items(node):
        yield from _annotated(element, None)
    schema = members(node)
    if _ANNOTATION in schema:
        yield schema, path
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS:
            for name, child in members(value).items():
                yield from _annotated(child, (*path, name) if keyword == "properties" and path is not None else None)
        elif keyword not in _DATA:
            yield from _annotated(value, None)


def _needs_wrapping(output_schema: Json) -> bool:
    return not is_null(output_schema) and text(members(output_schema).get("type")) != "object"


def for_legacy(tool: Object, revision: Revision) -> Object:
    tool = tool | {"inputSchema": _object_schema(tool.get("inputSchema"))}
    # Remove `taskSupport`, since the TypeScript SDK refuses to make a plain call of a tool that requires a task.
    if execution := without(members(tool.pop("execution", None)), "taskSupport"):
        tool["execution"] = execution
    output = tool.get("outputSchema")
    if is_null(output) or not revision.structured_output:
        tool.pop("outputSchema", None)
    else:
        tool["outputSchema"] = _object_schema(_wrapped(output) if _needs_wrapping(output) else output)
    return tool


def _object_schema(value: Json) -> Object:
    """The schema in the form that legacy revisions require.

    Its root gets `type: object`, and a property whose schema is `true` or `false` gets the equivalent object.
    """
    schema = members(value) | {"type": "object"}
    if properties := members(schema.get("properties")):
        spelled_out: dict[bool | None, Object] = {True: {}, False: {"not": {}}}
        schema["properties"] = {name: spelled_out.get(boolean(each), each) for name, each in properties.items()}
    return schema


def _wrapped(output: Json) -> Object:
    dialect = {key: value for key, value in members(output).items() if key == "$schema"}
    return dialect | {"properties": {"result": _rerooted(output)}, "required": ["result"]}


def _rerooted(node: Json) -> Json:
    """The schema with its local `$ref`s corrected for its move to `#/properties/result`.

    A schema with an `$id` is left alone, because the references inside it are relative to that id.
    """
    if is_array(node):
        return list(map(_rerooted, items(node)))
    schema = members(node)
    if not schema or text(schema.get("$id")):
        return node
    for keyword, value in schema.items():
        if keyword == "$ref" and re.match(r"#(/|$)", reference := text(value) or ""):
            schema[keyword] = "#/properties/result" + reference[1:]
        elif keyword in _SCHEMA_MAPS:
            schema[keyword] = {name: _rerooted(child) for name, child in members(value).items()}
        elif keyword not in _DATA:
            schema[keyword] = _rerooted(value)
    return schema
