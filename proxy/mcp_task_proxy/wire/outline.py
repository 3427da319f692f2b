"""Finds the nesting depth and array items of JSON text of any size, a piece at a time to limit time and copying."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

PIECE_BYTES = 64 * 1024

_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_TOKENS = re.compile(rb'"[^"]*"?|[][{},]')
_DEPTH_CHANGE = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


class _Piece(NamedTuple):
    offset: int
    text: bytes
    """The piece, with `\\\\` and `\\"` blanked, so that every quote begins or ends a string."""
    quoted: bool
    """Whether the piece begins inside a string."""
    depth: int
    """How many objects and arrays are open where the piece begins."""
    brackets: bytes
    """The piece's brackets and braces that are outside strings, with each brace written as a square bracket."""


def _pieces(data: memoryview) -> Iterator[_Piece]:
    offset, quoted, depth = 0, False, 0
    while offset < len(data):
        text = bytes(data[offset : offset + PIECE_BYTES])
        if b"\\" in text:
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if text.endswith(b"\\"):
            # The piece ends in a backslash. Take in the byte that it escapes, as `_`, so that the next piece cannot
            # mistake an escaped quote for the end of a string.
            text += b"_"
        parts = text.translate(_SQUARE, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        brackets = b"".join(parts[quoted::2])
        yield _Piece(offset, text, quoted, depth, brackets)
        offset += len(text)
        quoted ^= len(parts) % 2 == 0
        depth += 2 * brackets.count(b"[") - len(brackets)


def _depths(start: int, brackets: bytes) -> Iterator[int]:
    return accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=start)


def nests_deeper(data: memoryview, limit: int) -> bool:
    # Removing each "][" (one container closing and its sibling opening) leaves the greatest depth unchanged, and leaves
    # fewer brackets to count.
    return any(limit + 1 in _depths(piece.depth, piece.brackets.replace(b"][", b"")) for piece in _pieces(data))


def runs(array: memoryview) -> Iterator[memoryview]:
    """Split a valid JSON array's contents into slices of about `PIECE_BYTES`, each of whole comma-separated items."""
    start = 1
    for piece in _pieces(array):
        if (comma := _first_outer_comma(piece)) is not None:
            yield array[start:comma]
            start = comma + 1
    yield array[start:-1]


def _first_outer_comma(piece: _Piece) -> int | None:
    if 1 not in _depths(piece.depth, piece.brackets):
        return None
    depth = piece.depth
    for token in _TOKENS.finditer(b'"' * piece.quoted + piece.text):
        if token[0] == b"," and depth == 1:
            return piece.offset + token.start() - piece.quoted
        depth += _DEPTH_CHANGE.get(token[0][0], 0)
    return None
