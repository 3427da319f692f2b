"""A call's result or error, taken apart for a person to read."""

import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.wire.values import Json, Object, detached, encode, items, members, text, without

_LONGEST_BASE64 = 16 * 1024
# On one line, or wrapped as in MIME and PEM. Inside JSON, a line break is an escape.
_BASE64 = re.compile(r"(?<![\w+/-])(?:[A-Za-z0-9+/_-]{60,}+=*+(?:\r?\n|(?:\\r)?\\n)?)++")


class Prose(msgspec.Struct, frozen=True, tag_field="kind", tag="prose"):
    form: Literal["text", "json"]
    text: str


class Binary(msgspec.Struct, frozen=True, rename="camel", tag_field="kind", tag="binary"):
    """An image, a sound, or an embedded file."""

    mime_type: str
    uri: str
    data: str
    """In base64."""

    @property
    def size(self) -> str:
        return _size(len(self.data.rstrip("=")) * 3 // 4)


def parts(payload: Object) -> list[Prose | Binary]:
    """Text as text, binary content as such, and all else as JSON."""
    try:
        return list(_parts(payload))
    except OverLimit:  # too many to take apart
        return [_json(payload)]


def _parts(payload: Object) -> Iterator[Prose | Binary]:
    if "error" in payload:
        yield _json(payload)
    result = members(payload.get("result"))
    for block in items(result.get("content")):
        fields = members(block)
        words = text(fields.get("text"))
        yield Prose("text", _without_base64(words)) if words else _binary(fields) or _json(block)
    if rest := without(result, "content", "resultType"):
        yield _json(rest)


def json_text(value: Json, indent: int = 0) -> str:
    """With numbers as their sender wrote them."""
    return encode(msgspec.Raw(msgspec.json.format(detached(value), indent=indent))).decode()


def _binary(block: Object) -> Binary | None:
    fields = members(block.get("resource")) or block
    data = text(fields.get("data", fields.get("blob")))
    return Binary(text(fields.get("mimeType")) or "", text(fields.get("uri")) or "", data) if data else None


def _json(value: Json) -> Prose:
    return Prose("json", _without_base64(json_text(value, indent=2)))


def _without_base64(words: str) -> str:
    def shortened(found: re.Match[str]) -> str:
        run = found[0]
        return f"{run[:32]}[... {_size(len(run))} of base64 left out]" if len(run) > _LONGEST_BASE64 else run

    return _BASE64.sub(shortened, words)


def _size(count: int) -> str:
    if count < 1024:
        return f"{count} bytes"
    return f"{count / 1024:.1f} KiB" if count < 1024**2 else f"{count / 1024**2:.1f} MiB"
