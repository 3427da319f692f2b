"""The proxy's clock. It gives Unix time, but never goes back while a call is being timed."""

from time import monotonic, time

_SLEW = 0.05
_CLOSE_ENOUGH_SECONDS = 0.05
"""A difference from the store's clock is corrected only if it is larger than this.

It must be small, since replicas have to agree on short delays, such as a result's 0.75 s wait for a client's retry.
"""
_FAR_BEHIND_SECONDS = 30


class Clock:
    """A monotonic clock that follows the store's clock, so that replicas agree on the times in a record."""

    __slots__ = ("_followed_at", "_offset")

    def __init__(self) -> None:
        self._offset = time() - monotonic()
        self._followed_at = monotonic()

    def now(self) -> float:
        return monotonic() + self._offset

    def follow(self, reference: float, *, may_step: bool) -> bool:
        """Move towards the store's time: at once if `may_step`, and otherwise by running a little fast or slow.

        A clock that is far behind, as after the machine has slept, jumps forward in any case. Otherwise it would date
        new records so early that the next process took them for expired. Returns whether it made such a jump.
        """
        error, most = reference - self.now(), _SLEW * min(monotonic() - self._followed_at, 1)
        self._followed_at = monotonic()
        is_far_behind = error > _FAR_BEHIND_SECONDS
        if abs(error) > _CLOSE_ENOUGH_SECONDS:
            self._offset += error if may_step or is_far_behind else max(-most, min(error, most))
        return is_far_behind
