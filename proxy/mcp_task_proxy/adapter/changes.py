"""Passes the server's change notifications, which arrive on the adapter's one session, to every listening client."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from mcp_task_proxy.adapter.failures import InDoubt, NotStarted
from mcp_task_proxy.adapter.supervisor import Supervisor
from mcp_task_proxy.translate import handshake
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import Object, boolean, items, member, members, text

_UPDATED = "notifications/resources/updated"
_LIST_CHANGES = {
    f"{kind}ListChanged": f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources")
}
_RESOURCES = "resourceSubscriptions"


class Listener:
    """One `subscriptions/listen` request."""

    def __init__(self, wanted: Object, description: Object) -> None:
        lists = [flag for flag in handshake.list_changes(description) if boolean(wanted.get(flag))]
        can_subscribe = boolean(member(member(description.get("capabilities"), "resources"), "subscribe"))
        self.uris = frozenset(filter(None, map(text, items(wanted.get(_RESOURCES))))) if can_subscribe else frozenset()
        self.honoured: Object = dict.fromkeys(lists, True) | ({_RESOURCES: sorted(self.uris)} if self.uris else {})
        self.topics = {(_LIST_CHANGES[flag], None) for flag in lists} | {(_UPDATED, uri) for uri in self.uris}
        self.unsent: dict[tuple[str, str | None], Object] = {}
        """The params of the newest unsent notification for each method and URI.

        Older ones are dropped, since a change notification only tells the client to fetch the thing again.
        """
        self.changed = asyncio.Event()

    def offer(self, method: str, params: Object) -> None:
        if (topic := (method, text(params.get("uri")) if method == _UPDATED else None)) in self.topics:
            self.unsent[topic] = params
            self.changed.set()

    def take(self, subscription: Object) -> Iterator[Object]:
        """Remove and yield the unsent notifications, adding `subscription` (the subscription's id) to each `_meta`."""
        unsent, self.unsent = self.unsent, {}
        for (method, _), params in unsent.items():
            yield jsonrpc.notification(method, params | {"_meta": members(params.get("_meta")) | subscription})


class Changes:
    def __init__(self, supervisor: Supervisor) -> None:
        self.in_step = asyncio.Event()
        """Cleared when the resources that clients listen to change, and set once the server has been asked for them."""
        self.stopped = False
        self._supervisor = supervisor
        self._listeners: set[Listener] = set()
        self._out_of_step = asyncio.Event()
        supervisor.on_change, supervisor.on_connect = self._pass_on, self._announce_everything

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._listeners.add(listener)
        if listener.uris:
            self._resubscribe()
        try:
            yield
        finally:
            self._listeners.remove(listener)
            if listener.uris:
                self._resubscribe()

    async def run(self) -> NoReturn:
        while True:
            await self._out_of_step.wait()
            server = await self._supervisor.connected(seconds=None)
            self._out_of_step.clear()
            with suppress(NotStarted, InDoubt):
                await server.watch_resources(frozenset(uri for each in self._listeners for uri in each.uris))
            if not self._out_of_step.is_set():
                self.in_step.set()

    def stop(self) -> None:
        self.stopped = True
        for listener in self._listeners:
            listener.changed.set()

    def _resubscribe(self) -> None:
        self.in_step.clear()
        self._out_of_step.set()

    def _pass_on(self, notification: jsonrpc.Request) -> None:
        for listener in self._listeners:
            listener.offer(notification.method, notification.params)

    def _announce_everything(self) -> None:
        """After the server has restarted, subscribe again, and send each listener every change that it listens for.

        The new server knows of no subscription, and anything in it may have changed.
        """
        self._resubscribe()
        for listener in self._listeners:
            for method, uri in listener.topics:
                listener.offer(method, {"uri": uri} if uri else {})
