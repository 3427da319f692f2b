"""Feeds. A feed is a stream of notifications from the upstream that outlasts the client's streams.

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
"""How long a feed waits for its client's next stream."""
_UNREAD_OVERHEAD_BYTES = 100


class Unread:
    """Notifications in order, without duplicates, since each only asks the client to look again.

    Past `BACKLOG_BYTES` the oldest are dropped.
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
        """It reads the upstream's stream."""
        self.key: Hashable | None = None
        self.expiry: asyncio.TimerHandle | None = None

    @abstractmethod
    def announce_tools_changed(self) -> None:
        """Add a `tools/list_changed` of the proxy's own to what the client has yet to read."""

    def serves_a_call(self) -> bool:
        """Whether a running call may still get something by this feed, even if the feed's client never returns."""
        return False

    def wake_reader(self) -> None:
        if self.reader:
            self.reader.waker.wake()

    def hang_up(self) -> None:
        if self.task:
            self.task.cancel()


class Feeds:
    """The open feeds of one route. A feed that is kept under a key waits for its client between two streams."""

    def __init__(self) -> None:
        self._open: set[Feed] = set()
        self._kept: dict[Hashable, Feed] = {}

    def kept(self, key: Hashable) -> Feed | None:
        return self._kept.get(key)

    def keep(self, key: Hashable, feed: Feed) -> None:
        """Make the feed outlast its stream, and close any other that has the key."""
        if (older := self._kept.get(key)) and older is not feed:
            self.close(older)
        if feed in self._open:
            feed.key, self._kept[key] = key, feed

    def let_go(self, feed: Feed) -> None:
        """Undo `keep`, so that the feed closes with its stream."""
        self._kept.pop(feed.key, None)
        feed.key = None

    @contextmanager
    def reading(self, feed: Feed, reply: Reply) -> Iterator[None]:
        """Make `reply` the feed's reader, in place of any other. Afterwards a kept feed lingers; others close."""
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
    """The old reader is woken, finds that it has been replaced, and ends its stream."""
    if feed.expiry:
        feed.expiry.cancel()
    feed.wake_reader()
    feed.reader = reply
