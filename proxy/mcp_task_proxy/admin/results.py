"""A call's result or error, taken apart for a person to read."""

import re
from collections.abc import Iterator
from typing import Literal
from urllib.parse import unquote

import msgspec

from mcp_task_proxy.errors import OverLimit
from mcp_task_proxy.wire.values import Json, Object, detached, encode, items, members, text, without

_LONGEST_BASE64 = 16 * 1024
# Matches a run of base64, on one line or wrapped as in MIME and PEM. The line breaks may be JSON escapes.
_BASE64 = re.compile(r"(?<![\w+/-])(?:[A-Za-z0-9+/_-]{60,}+=*+(?:\r?\n|(?:\\r)?\\n)?)++")


class Prose(msgspec.Struct, frozen=True, tag_field="kind", tag="prose"):
    form: Literal["text", "json"]
    text: str
    uri: str = ""
    """The file's URI if the text is an embedded file, and otherwise empty."""

    @property
    def readable(self) -> str:
        """The text, with each long run of base64 replaced by its size."""
        return _BASE64.sub(_shortened, self.text)


class Binary(msgspec.Struct, frozen=True, rename="camel", tag_field="kind", tag="binary"):
    """An image, a sound, or an embedded file."""

    mime_type: str
    uri: str
    data: str
    """The content, in base64."""

    @property
    def size(self) -> str:
        return _size(len(self.data.rstrip("=")) * 3 // 4)


def parts(payload: Object) -> list[Prose | Binary]:
    """Take a result apart into its texts and its binary contents. Whatever is neither is given as JSON."""
    try:
        return list(_parts(payload))
    except OverLimit:  # The result has more blocks than the JSON reader will open.
        return [_json(payload)]


def _parts(payload: Object) -> Iterator[Prose | Binary]:
    if "error" in payload:
        yield _json(payload)
    result = members(payload.get("result"))
    for block in items(result.get("content")):
        fields = members(block)
        yield _content(members(fields.get("resource")) or fields) or _json(block)
    if rest := without(result, "content", "resultType"):
        yield _json(rest)


def json_text(value: Json, indent: int = 0) -> str:
    """Format JSON without decoding it, so that numbers stay as their sender wrote them."""
    return encode(msgspec.Raw(msgspec.json.format(detached(value), indent=indent))).decode()


def file_name(uri: str) -> str:
    """The last segment of an embedded file's URI."""
    return re.split(r"[/\\]", unquote(re.split("[?#]", uri)[0]))[-1]


def _content(fields: Object) -> Prose | Binary | None:
    uri = text(fields.get("uri")) or ""
    if words := text(fields.get("text")):
        return Prose("text", words, uri)
    data = text(fields.get("data", fields.get("blob")))
    return Binary(text(fields.get("mimeType")) or "", uri, data) if data else None


def _json(value: Json) -> Prose:
    return Prose("json", json_text(value, indent=2))


def _shortened(found: re.Match[str]) -> str:
    run = found[0]
    # Hex dumps, bit strings and lines of dashes also match `_BASE64`. Of these, only real base64 has both upper-case
    # and lower-case letters beyond F.
    is_base64 = len(run) > _LONGEST_BASE64 and re.search("[G-Z]", run) and re.search("[g-z]", run)
    return f"{run[:32]}[... {_size(len(run))} of base64 left out]" if is_base64 else run


def _size(count: int) -> str:
    if count < 1024:
        return f"{count} bytes"
    return f"{count / 1024:.1f} KiB" if count < 1024**2 else f"{count / 1024**2:.1f} MiB"
