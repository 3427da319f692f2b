"""The time that calls are measured by: it reads like Unix time, but never jumps while a call is being timed."""

from time import monotonic, time

_SLEW = 0.05
_CLOSE_ENOUGH_SECONDS = 0.05
"""Replicas must agree this closely, since a result waits only 0.75 s for the retry of a client that gives up at 5 s."""


class Clock:
    """This clock follows the store's clock, so that replicas agree on the times in a record."""

    __slots__ = ("_followed_at", "_offset")

    def __init__(self) -> None:
        self._offset = time() - monotonic()
        self._followed_at = monotonic()

    def now(self) -> float:
        return monotonic() + self._offset

    def follow(self, reference: float, *, may_step: bool) -> None:
        """Move towards the store's time: at once if `may_step`, and otherwise by running a little fast or slow."""
        error, most = reference - self.now(), _SLEW * min(monotonic() - self._followed_at, 1)
        self._followed_at = monotonic()
        if abs(error) > _CLOSE_ENOUGH_SECONDS:
            self._offset += error if may_step else max(-most, min(error, most))
