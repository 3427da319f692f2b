"""One run of the proxy, as `serve` and uvicorn would have it."""

import asyncio
from functools import partial
from math import inf

from mcp_task_proxy.app import Proxy
from tests.simulation.clock import Loop
from tests.simulation.store import Connection
from tests.simulation.upstream import Transport


class Process:
    def __init__(self, world, name, *, uptime, skew):
        self.name = name
        self.listening = self.gone = False
        self.started_at = world.clock.now
        self.stopping_at = self.gone_at = inf
        self.loop = Loop(world.clock, world.crashed, uptime, skew)
        self.world = world
        self._store = Connection(world.database, self)
        self._proxy = None
        self._sigterm = asyncio.Event()
        self._handlers = {}
        self._main = self.loop.create_task(self._run())
        self._main.add_done_callback(self._check)

    def __repr__(self):
        return self.name

    @property
    def is_steady(self):
        return self.listening and self.stopping_at == inf and self.loop.backlog is None

    def serve(self, exchange):
        handler = self.loop.create_task(self._proxy.app(exchange.scope, exchange.receive, exchange.send))
        self._handlers[exchange] = handler
        handler.add_done_callback(partial(self._served, exchange))

    def pause(self, seconds):
        self.loop.pause()
        self.world.clock.later(seconds, lambda: self.gone or self.loop.resume())

    def reload(self, settings):
        self.loop.create_task(self._proxy.reload(settings)).add_done_callback(self._check)

    def terminate(self):
        self.stopping_at = min(self.stopping_at, self.world.clock.now)
        self._sigterm.set()

    def kill(self):
        """It never runs again, so nothing is unwound until the world ends."""
        if not self.gone:
            self.listening, self.gone, self.gone_at = False, True, self.world.clock.now
            self.stopping_at = min(self.stopping_at, self.gone_at)
            self.loop.pause()
            self._store.sever()
            for exchange in list(self._handlers):
                exchange.handled_at = self.gone_at
                exchange.break_off()

    async def _run(self):
        self._proxy = Proxy(self.world.settings, Transport(self.world.upstream, self), self._store)
        async with self._proxy.running():
            self.listening = True
            await self._sigterm.wait()
            await self._proxy.drain()
            self.listening = False
            await asyncio.sleep(0.1)
            if self._handlers:
                await asyncio.wait(self._handlers.values(), timeout=1)
            for handler in self._handlers.values():
                handler.cancel()
        self.loop.call_later(0.001, self._exit)

    def _exit(self):
        if leaked := asyncio.all_tasks(self.loop):
            self.world.crashes.append(f"{self} left tasks behind: {leaked}")
        self.kill()

    def _served(self, exchange, handler):
        del self._handlers[exchange]
        exchange.handled_at = min(exchange.handled_at, self.world.clock.now)
        self._check(handler)
        exchange.break_off()

    def _check(self, task):
        if not task.cancelled() and task.exception():
            self.loop.on_error({"message": f"{self} raised", "exception": task.exception()})
