"""Reads and writes JSON so that it passes through the proxy exactly as it was sent.

A value stays `Raw`, the sender's own bytes, until the proxy needs to look inside, and then only one level is decoded.
So unknown fields, `1e400` and 30-digit integers pass through untouched. Functions such as `text` and `members` take raw
and decoded values alike, and return None or an empty container for a value of another type.

A decoded value takes many times the memory of its text. So `members` and `items` have a limit, and are for the
protocol's own structures. Arguments and results, which may be any size, are read with `member`, `each_item` and
`fingerprint`.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import count, islice
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw

from mcp_task_proxy import limits
from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.spec import PARSE_ERROR
from mcp_task_proxy.wire import outline
from mcp_task_proxy.wire.outline import PIECE_BYTES

MOST_OPENED = PIECE_BYTES // 2
"""The most members or items that `members` and `items` return. A text of `PIECE_BYTES` cannot have more."""
_CANONICAL_BYTES = 256 * 1024

Json: TypeAlias = Any
Object: TypeAlias = dict[str, Json]

_encode = msgspec.json.Encoder().encode
_encode_into = msgspec.json.Encoder().encode_into
_sorted = msgspec.json.Encoder(order="sorted").encode
_validate = msgspec.json.Decoder(Raw).decode
_open_object = msgspec.json.Decoder(dict[str, Raw]).decode
_open_array = msgspec.json.Decoder(list[Raw]).decode
_open_text = msgspec.json.Decoder(str).decode
_open_number = msgspec.json.Decoder(int | float).decode
_OBJECT_START, _ARRAY_START, _NULL_START = memoryview(b"{"), memoryview(b"["), memoryview(b"n")
_BOOLEANS = {b"t": True, b"f": False}
_ESCAPES = {b"\\": rb"\\", b'"': rb"\"", b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t"}

# JavaScript writes half a surrogate pair when it cuts a string inside an emoji, and msgspec refuses that. So parsing
# replaces the `\u` of such an escape with this marker, and `encode` restores it. The marker is two noncharacters, which
# Unicode reserves for a program's internal use.
_MASK = "\ufdd0\ufdd1".encode()
_MASKED_HALF = re.compile(_MASK + rb"([dD][89a-fA-F][0-9a-fA-F]{2})")
# Python's `json` writes NaN and Infinity, which are not JSON, and the Python SDK reads them. So parsing turns each into
# a string that begins with `_MASK`, and `encode` restores it. `_NON_FINITE` also matches whole strings, so that a "NaN"
# inside one is skipped.
_NON_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')
_MASKED_NON_FINITE = re.compile(rb'(?<!\\)"%b(NaN|-?Infinity)"' % _MASK)
_SURROGATES = re.compile(rb"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u([dD][89a-fA-F][0-9a-fA-F]{2})")


def parse(data: bytes | bytearray) -> Raw:
    """Check that `data` is one JSON value in UTF-8, within the nesting limit."""
    if _nests_too_deep(data):
        raise OverLimit(f"the JSON is nested deeper than the limit of {limits.NESTING} levels")
    try:
        if not data.isascii():
            _check_utf8(data)
        try:
            return _validate(data)
        except msgspec.DecodeError:
            return _validate(_respell(data, _SURROGATES, _MASK + b"%b"))
    except ValueError as error:
        raise Malformed(f"the body is not JSON in UTF-8 ({error})", PARSE_ERROR) from error


def parse_tolerantly(data: bytes | bytearray) -> Raw:
    """Like `parse`, but also takes what an official SDK takes from a server.

    That is a byte order mark, bytes that are not UTF-8 (each becomes U+FFFD), and `NaN` and `Infinity`.
    """
    try:
        return parse(data)
    except OverLimit:
        raise
    except Malformed:
        in_utf8 = data.decode("utf-8-sig", "replace").encode()
        return parse(_respell(in_utf8, _NON_FINITE, b'"' + _MASK + b'%b"'))


def _nests_too_deep(data: bytes | bytearray) -> bool:
    if len(data) <= PIECE_BYTES and data.count(b"[") + data.count(b"{") <= limits.NESTING:
        return False
    return outline.nests_deeper(memoryview(data), limits.NESTING)


def _check_utf8(data: bytes | bytearray) -> None:
    """Raise `ValueError` unless `data` is UTF-8.

    It is decoded in pieces to save memory: one emoji makes a whole `str` take four bytes for each character.
    """
    at = 0
    while at < len(data):
        end = at + PIECE_BYTES
        at += codecs.utf_8_decode(data[at:end], "strict", end >= len(data))[1]


def _respell(data: bytes | bytearray, pattern: re.Pattern[bytes], template: bytes) -> bytearray:
    """Replace each match that has a first group with `template % group`.

    `re.sub` would keep an object for every match, which for a large message takes many times its memory.
    """
    view, respelled, at = memoryview(data), bytearray(), 0
    for found in pattern.finditer(data):
        if found.start(1) >= 0:
            respelled += view[at : found.start()]
            respelled += template % found[1]
            at = found.end()
    respelled += view[at:]
    return respelled


def encode(value: Json) -> bytes:
    data = _encode(value)
    if data.isascii() or _MASK not in data:
        return data
    return bytes(_respell(_respell(data, _MASKED_HALF, rb"\u%b"), _MASKED_NON_FINITE, b"%b"))


def size(value: Json) -> int:
    """About how many bytes `encode` would give, without copying any."""
    if type(value) is dict:
        total = 0
        for key, each in value.items():
            total += len(key) + (len(each) if type(each) is Raw else size(each))
        return total
    if type(value) is list:
        return sum(map(size, value))
    return len(value) if type(value) in (Raw, str) else 1


def detached(value: Json) -> Raw:
    """A copy of the value as raw JSON, for keeping. A `Raw` from `members` would keep its whole message in memory."""
    return Raw(_encode(value))


def canonical(value: Json) -> str:
    """A text that is equal for values that differ only in key order, spacing, escapes or the spelling of a fraction.

    The whole value is decoded, so this is for small values.
    """
    return _canonical(value).decode()


def _canonical(value: Json) -> bytes:
    return _sorted(_open_all(_encode(value).decode().lstrip())[0])


def _bare(numeral: str) -> Raw:
    """Drop a number's trailing zeros, so that `5.0` is `5` and `1.50` is `1.5`. No digit is lost to rounding."""
    plain_fraction = "." in numeral and "e" not in numeral.lower()
    return Raw(numeral.rstrip("0").rstrip(".") if plain_fraction else numeral)


_open_all = json.JSONDecoder(parse_int=_bare, parse_float=_bare).raw_decode


def fingerprint(value: Json) -> str:
    """A digest that is equal for equal bytes, and never for different values.

    A value of up to 256 KiB is digested in its `canonical` form. A larger object is digested member by member, so
    their order does not matter, and each small member is made canonical. Anything else is digested as its bytes.
    """
    raw = value if type(value) is Raw else detached(value)
    if len(raw) <= _CANONICAL_BYTES or not is_object(raw):
        return _digest(raw)
    try:
        parts = {key: _digest(each) for key, each in members(raw).items()}
    except OverLimit:
        return _digest(raw)
    return blake2b(_sorted(parts), digest_size=16, person=b"members").hexdigest()


def _digest(raw: Raw) -> str:
    return blake2b(_canonical(raw) if len(raw) <= _CANONICAL_BYTES else raw, digest_size=16).hexdigest()


def members(value: Json) -> Object:
    """An object's members, in a new dict that the caller may change. Raises `OverLimit` past `MOST_OPENED`."""
    if type(value) is not Raw:
        return dict(value) if type(value) is dict else {}
    try:
        return _open_object(value) if len(value) <= PIECE_BYTES else _open_large_object(value)
    except msgspec.ValidationError:
        return {}


class _Key(str):
    """A dict key of a type that msgspec does not know. It then calls `dec_hook` for each key, which can count them."""


def _open_large_object(raw: Raw) -> Object:
    opened = count(1)

    def counted(_: type, key: str) -> _Key:
        if next(opened) > MOST_OPENED:
            raise OverLimit(f"an object has more members than the limit of {MOST_OPENED}")
        return _Key(key)

    return {str(key): each for key, each in msgspec.json.decode(raw, type=dict[_Key, Raw], dec_hook=counted).items()}


def member(value: Json, key: str) -> Json:
    """One member of an object of any size, or None."""
    if type(value) is not Raw:
        return value.get(key) if type(value) is dict else None
    if len(value) <= PIECE_BYTES or not key.isprintable() or {'"', "\\"} & set(key):
        # A small object is simply decoded whole. So is a large one if the key needs escaping in JSON, since
        # `_member_reader` makes the key a field name of a msgspec struct, and msgspec refuses such names.
        return members(value).get(key)
    return _member_reader(key)(value).found or None if is_object(value) else None


@lru_cache(maxsize=256)
def _member_reader(key: str) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Member", [("found", Raw, Raw())], rename={"found": key})).decode


def items(value: Json) -> list[Json]:
    """An array's items. Raises `OverLimit` past `MOST_OPENED`."""
    if type(value) is not Raw:
        return value if type(value) is list else []
    if len(value) <= PIECE_BYTES:
        try:
            return _open_array(value)
        except msgspec.ValidationError:
            return []
    found = list(islice(each_item(value), MOST_OPENED + 1))
    if len(found) > MOST_OPENED:
        raise OverLimit(f"an array has more items than the limit of {MOST_OPENED}")
    return found


def each_item(value: Json) -> Iterator[Json]:
    """The items of an array of any size, decoded a few at a time."""
    if type(value) is not Raw or len(value) <= PIECE_BYTES:
        yield from items(value)
    elif is_array(value):
        for run in outline.runs(memoryview(value)):
            yield from _open_array(b"".join((b"[", run, b"]")))


def array(elements: Iterable[Json]) -> Raw:
    """Encode the elements as a JSON array, one at a time, so that they need not all be in memory as objects."""
    data = bytearray(b"[")
    for index, element in enumerate(elements):
        if index:
            data += b","
        _encode_into(element, data, -1)
    data += b"]"
    return Raw(data)


def quoted(value: Json) -> Raw:
    """A JSON string that holds the value's JSON. It is built as bytes, since a `str` may take four times the memory."""
    data, string = encode(value), bytearray(b'"')
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES]
        for plain, escaped in _ESCAPES.items():
            piece = piece.replace(plain, escaped)
        string += piece
    string += b'"'
    return Raw(string)


def text(value: Json) -> str | None:
    if type(value) is not Raw:
        return value if type(value) is str else None
    try:
        return _open_text(value)
    except msgspec.ValidationError:
        return None


def number(value: Json) -> float | None:
    try:
        found = _open_number(value) if type(value) is Raw else value
    except msgspec.ValidationError:
        return None
    return found if type(found) in (int, float) and -1e300 < found < 1e300 else None


def is_object(value: Json) -> bool:
    return memoryview(value)[:1] == _OBJECT_START if type(value) is Raw else type(value) is dict


def is_array(value: Json) -> bool:
    return memoryview(value)[:1] == _ARRAY_START if type(value) is Raw else type(value) is list


def is_null(value: Json) -> bool:
    return memoryview(value)[:1] == _NULL_START if type(value) is Raw else value is None


def boolean(value: Json) -> bool | None:
    if type(value) is Raw:
        return _BOOLEANS.get(bytes(memoryview(value)[:1]))
    return value if type(value) is bool else None


def without(fields: Object, *keys: str) -> Object:
    kept = fields.copy()
    for key in keys:
        kept.pop(key, None)
    return kept
