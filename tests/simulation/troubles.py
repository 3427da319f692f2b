"""What goes wrong, and when. The store and the upstream look here, and so do the edges of the promises."""

from enum import Enum
from typing import NamedTuple


class Fault(Enum):
    KILLED = "is killed"
    TERMINATED = "gets SIGTERM"
    PAUSED = "is paused"
    CUT_OFF = "is cut off from the store"
    CLOCK_STEP = "has its wall clock stepped"

    STORE_DOWN = "the store is down"
    STORE_SLOW = "the store is slow"
    STORE_FULL = "the store is full"
    STORE_EMPTIED = "the store is emptied"
    STORE_UNSURE = "the store commits, and then reports failure"

    REFUSES = "the upstream refuses connections"
    UNAVAILABLE = "the upstream answers 503"
    THROTTLES = "the upstream answers 429"
    DROPS = "the upstream drops its answers"
    HANGS = "the upstream hangs"
    SLOW_POLLS = "the upstream takes 3 s over a poll"
    LAGS = "the upstream cannot find its tasks"

    __hash__ = object.__hash__  # far cheaper than an enum's own


OF_A_PROCESS = (Fault.KILLED, Fault.TERMINATED, Fault.PAUSED, Fault.CUT_OFF, Fault.CLOCK_STEP)
OF_THE_STORE = (Fault.STORE_DOWN, Fault.STORE_SLOW, Fault.STORE_FULL, Fault.STORE_EMPTIED, Fault.STORE_UNSURE)
OF_THE_UPSTREAM = tuple(each for each in Fault if each not in OF_A_PROCESS + OF_THE_STORE)


class Trouble(NamedTuple):
    fault: Fault
    start: float
    end: float
    process: object = None

    def __str__(self):
        return f"{self.process or ''} {self.fault.value} ({self.end - self.start:g} s)".lstrip()


class Troubles(list):
    def __init__(self, clock):
        super().__init__()
        self.current = []
        self._clock = clock

    def begin(self, fault, seconds, process=None):
        trouble = Trouble(fault, self._clock.now, self._clock.now + seconds, process)
        self.append(trouble)
        self.current.append(trouble)
        self._clock.later(seconds, self.current.remove, trouble)

    def now(self, process):
        return [each.fault for each in self.current if each.process in (None, process)]

    def between(self, since, until, faults=Fault, process=None):
        """Those of these kinds that overlap a period, in order, less those that are another process's own."""
        return [
            each
            for each in self
            if each.fault in faults
            and each.start <= until
            and since <= each.end
            and (process is None or each.process in (None, process))
        ]
