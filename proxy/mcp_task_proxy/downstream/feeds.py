"""A feed is a stream of notifications from the upstream that outlasts the client's streams.

A gateway's limit makes the proxy end the client's stream now and then. The feed stays open meanwhile, and keeps what
arrives for the client's next stream.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager

from mcp_task_proxy import limits
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.downstream.reply import Reply

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
TOOLS_CHANGED = "notifications/tools/list_changed"

_LINGER_SECONDS = 30
"""How long the upstream's notification stream is kept open after the client's has ended, for the client to return."""
_UNREAD_OVERHEAD_BYTES = 100


class Unread:
    """A queue of the notifications that a client has yet to be sent.

    A duplicate is left out, since a change notification only asks the client to look again. Past `BACKLOG_BYTES` the
    oldest are dropped.
    """

    def __init__(self) -> None:
        self._messages: OrderedDict[bytes, None] = OrderedDict()
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, message: bytes) -> None:
        if message not in self._messages:
            self._messages[message] = None
            self._size += len(message) + _UNREAD_OVERHEAD_BYTES
        while self._size > limits.BACKLOG_BYTES and len(self._messages) > 1:
            self.take()

    def take(self) -> bytes:
        message, _ = self._messages.popitem(last=False)
        self._size -= len(message) + _UNREAD_OVERHEAD_BYTES
        return message


class Feed(ABC):
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.reader: Reply | None = None
        """The client's stream that is being served. A notification goes to one stream only."""
        self.task: asyncio.Task[None] | None = None
        """The background task that reads the upstream's stream."""
        self.key: Hashable | None = None
        self.expiry: asyncio.TimerHandle | None = None

    @abstractmethod
    def announce_tools_changed(self) -> None:
        """Queue a `tools/list_changed` notification for the client, on the proxy's own initiative."""

    def serves_a_call(self) -> bool:
        """Whether a running call may still get a message on this upstream stream, which must then be kept open."""
        return False

    def wake_reader(self) -> None:
        if self.reader:
            self.reader.waker.wake()

    def hang_up(self) -> None:
        if self.task:
            self.task.cancel()


class Feeds:
    """One route's feeds, which are its open notification streams from the upstream.

    A feed normally closes with the client's stream. One that is kept under a key stays open for the client's next.
    """

    def __init__(self) -> None:
        self._open: set[Feed] = set()
        self._kept: dict[Hashable, Feed] = {}

    def kept(self, key: Hashable) -> Feed | None:
        return self._kept.get(key)

    def keep(self, key: Hashable, feed: Feed) -> None:
        """Keep the feed (an upstream notification stream) open after the client's stream ends, to be found by `key`.

        Any other feed with that key is closed.
        """
        if (older := self._kept.get(key)) and older is not feed:
            self.close(older)
        if feed in self._open:
            feed.key, self._kept[key] = key, feed

    def let_go(self, feed: Feed) -> None:
        """Undo `keep`, so that the feed (the upstream's notification stream) closes when the client's stream does."""
        self._kept.pop(feed.key, None)
        feed.key = None

    @contextmanager
    def reading(self, feed: Feed, reply: Reply) -> Iterator[None]:
        """Within the block, send the notifications of `feed`, an upstream stream, to `reply` only.

        Afterwards the feed is closed, unless `keep` gave it a key: then it waits a while for the client to return.
        """
        self._open.add(feed)
        _replace_reader(feed, reply)
        try:
            yield
        finally:
            if feed.reader is reply:
                feed.reader = None
                if feed.key is None:
                    self.close(feed)
                else:
                    self._linger(feed)

    def _linger(self, feed: Feed) -> None:
        def expire() -> None:
            (self._linger if feed.serves_a_call() else self.close)(feed)

        feed.expiry = asyncio.get_running_loop().call_later(_LINGER_SECONDS, expire)

    def close(self, feed: Feed) -> None:
        self._open.discard(feed)
        self.let_go(feed)
        _replace_reader(feed, None)
        feed.hang_up()

    def close_all(self) -> None:
        for feed in list(self._open):
            self.close(feed)

    def announce_tools_changed(self, callers: Container[str]) -> None:
        """Tell the clients of these named callers to list the tools again."""
        for feed in self._open:
            if feed.caller.name in callers:
                feed.announce_tools_changed()
                feed.wake_reader()


def _replace_reader(feed: Feed, reply: Reply | None) -> None:
    """Send the notifications of `feed`, an upstream stream, to `reply` from now on, and stop the feed's expiry timer.

    The previous response is woken, so that it sees that it has been replaced and ends.
    """
    if feed.expiry:
        feed.expiry.cancel()
    feed.wake_reader()
    feed.reader = reply
