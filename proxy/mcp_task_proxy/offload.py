"""Runs slow work on a large message, such as parsing it, on a thread, so that the event loop is not blocked."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from anyio import Lock, sleep, to_thread
from anyio.lowlevel import RunVar

from mcp_task_proxy.limits import SMALL_BYTES

_INLINE_BYTES = 64 * 1024
_LONG_JOB_BYTES = 1024 * 1024
_REST_SECONDS = 0.005
"""A pause before a function is run on the thread, in which the event loop has the GIL to itself and can catch up."""

_T = TypeVar("_T")
_Data = TypeVar("_Data", bound=bytes | bytearray)
_Args = TypeVarTuple("_Args")

# This lock makes offloaded functions run one at a time. Under the GIL, more threads would be no faster, would starve
# the event loop, and would each hold copies of a large message.
_turn: RunVar[Lock] = RunVar("offload")


async def offload(size: int, function: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """Call a pure function whose input has `size` bytes: on a thread if that is large, and otherwise at once."""
    if size <= _INLINE_BYTES:
        return function(*args)
    if (turn := _turn.get(None)) is None:
        _turn.set(turn := Lock())
    # Pause first, to let the event loop have the GIL, if another offloaded function is running or the input is very
    # large. A very large message is offloaded several times in a row, which would otherwise starve the loop.
    needs_rest = turn.locked() or size > _LONG_JOB_BYTES
    async with turn:
        await sleep(_REST_SECONDS if needs_rest else 0)
        return await to_thread.run_sync(function, *args)


async def decode_answer(data: _Data, decode: Callable[[_Data], _T]) -> _T:
    """Decode an upstream's answer: at once if it is small, which takes a few milliseconds, and otherwise on a thread.

    Small answers must not queue for the thread: the memory budget does not count them, so the queue would be unbounded.
    """
    return decode(data) if len(data) <= SMALL_BYTES else await offload(len(data), decode, data)
