"""Work on a large message, done where it does not stop the event loop."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from anyio import Lock, sleep, to_thread
from anyio.lowlevel import RunVar

_INLINE_BYTES = 64 * 1024
_LONG_JOB_BYTES = 1024 * 1024
_REST_SECONDS = 0.005  # between jobs, the loop has the GIL to itself

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")

# One job at a time: more would gain nothing under the GIL, crowd the loop out of it, and each hold their copies.
_turn: RunVar[Lock] = RunVar("offload")


async def offload(size: int, function: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """Call a pure function whose input has `size` bytes. For a small input this does not yield to the loop."""
    if size <= _INLINE_BYTES:
        return function(*args)
    if (turn := _turn.get(None)) is None:
        _turn.set(turn := Lock())
    needs_rest = turn.locked() or size > _LONG_JOB_BYTES  # a message's own jobs follow each other closely too
    async with turn:
        await sleep(_REST_SECONDS if needs_rest else 0)
        return await to_thread.run_sync(function, *args)
