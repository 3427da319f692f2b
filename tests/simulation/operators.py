"""An operator, who works on the store as the `locks` commands do, and walks over to see whether a board is busy."""

from contextlib import suppress
from dataclasses import dataclass
from math import inf
from types import SimpleNamespace

from mcp_task_proxy.admin.stored_locks import StoredLocks
from mcp_task_proxy.errors import Refused, StoreUnavailable
from tests.simulation.store import Connection

_RETRY_SECONDS = 1


@dataclass
class Hold:
    """The times between which a command took effect are all that an operator knows."""

    ordered_at: float
    confirmed_at: float = inf
    release_ordered_at: float = inf
    release_confirmed_at: float = inf


class Operator:
    name, gone, gone_at, started_at = "operator", False, inf, 0

    def __init__(self, world):
        self.world = world
        self.holds, self.releases = {}, {}
        """By board: its hold, and the periods in which a release of it was under way."""

    async def hold(self, board, seconds):
        if self.world.settings.lock:
            hold = self.holds[board] = Hold(self.world.clock.now)
            await self._insist(lambda locks: locks.hold([board], "its cable is being replaced"))
            hold.confirmed_at = self.world.clock.now
            await self.world.sleep(seconds)
            hold.release_ordered_at = self.world.clock.now
            await self._release(board)
            hold.release_confirmed_at = self.world.clock.now

    async def release_if_idle(self, board):
        is_idle = all(run.ended_at < inf for each in self.world.boards[board] for run in each.executions)
        if self.world.settings.lock and is_idle:
            await self._release(board)

    async def _release(self, board):
        self.releases.setdefault(board, []).append(period := SimpleNamespace(start=self.world.clock.now, end=inf))
        await self._insist(lambda locks: locks.release([board]))
        period.end = self.world.clock.now

    async def _insist(self, command):
        while True:
            with suppress(StoreUnavailable):
                store = Connection(self.world.database, self)
                with suppress(Refused):  # Nothing is locked.
                    await command(StoredLocks(store, self.world.settings, "locks"))
                return
            await self.world.sleep(_RETRY_SECONDS)
