"""What the load and the upstream agree on."""

from functools import cache

from msgspec import Raw

LOOPBACK = "127.0.0.1"
LEGACY = "2025-11-25"
OLDEST = "2025-03-26"
"""Results must be translated for it, block by block."""
MODERN = "2026-07-28"
POLL_SECONDS = 5

QUICK_TOOL = "echo"
"""Answers with no task, at once or after `seconds`. Takes `key`.

Optional are `size` and `shape` for the result, and a `filler` that is ignored.
"""
TASK_TOOL = "work"
"""Makes a task. It takes the same arguments, and without `seconds` it works until `bench/finish`.

`statusMessage` and `hint`, in seconds, go into its reports.
With `polls` set to "hang" or "ping", no poll of the task is ever answered.
"""


class Wrong(Exception):
    """An answer was missing or mistaken, so the figures mean nothing."""


def expected_text(key: str, size: int = 0) -> str:
    """The right answer to a call: its key, or `size` characters in lines that repeat it."""
    if not size:
        return key
    line = key.ljust(255, ".") + "\n"
    return (line * (size // len(line) + 1))[:size]


@cache
def filler(shape: str, size: int) -> Raw:
    """About `size` bytes of JSON: one "text", or many small "numbers", "objects" or "keys"."""
    if shape == "text":
        return Raw(b'"%b"' % (b"x" * size))
    if shape == "keys":
        return Raw(b"{%b}" % b",".join(b'"k%07d":0' % number for number in range(size // 13)))
    item = {"numbers": b"7", "objects": b'{"at":[1,2],"ok":true}'}[shape]
    return Raw(b"[%b%b]" % ((item + b",") * (size // (len(item) + 1)), item))


def tool_result(arguments: dict) -> dict:
    """The bulk is one text, many "blocks" of content, or structured content in a shape of `filler`."""
    key, size, shape = arguments["key"], arguments.get("size", 0), arguments.get("shape", "text")
    content = [{"type": "text", "text": expected_text(key, size if shape == "text" else 0)}]
    if shape == "blocks":
        content *= size // len(f'{{"type":"text","text":"{key}"}},')
    elif shape != "text":
        return {"content": content, "structuredContent": {"data": filler(shape, size)}, "isError": False}
    return {"content": content, "isError": False}
