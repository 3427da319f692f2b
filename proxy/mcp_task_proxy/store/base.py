"""The one interface that every store implements."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    key: str
    value: bytes
    ttl: float
    """Seconds left to live, by the store's own clock. Writing 0 deletes."""
    tags: tuple[str, ...] = ()
    """What `find` finds it by."""
    version: str = ""
    """Chosen by the writer, and never used twice for a key."""
    replaces: str | None = None
    """Makes a write compare-and-set: it is refused if the key has an entry of another version."""
    ttl_only: bool = False
    """Makes a write change only the `ttl` of the key's entry, if it has one. That entry must have no tags."""


class Heartbeat(NamedTuple):
    peers: dict[str, int]
    """The other replicas that are alive, each with the last `beat` that it gave."""
    now: float
    """Unix time, by the store's clock."""


class Changes(NamedTuple):
    entries: list[Entry]
    """As they now stand. One that was deleted has a `ttl` of 0."""
    more: bool = False
    """There are further changes: ask again."""
    missed: bool = False
    """Some changes cannot be listed, as on the first call. Read again whatever matters."""
    lost: bool = False
    """The store has been emptied or set back since the last call. Implies `missed`."""
    partial: bool = False
    """The store may lack what other replicas know: it is full, or they are still writing back."""


class Health(NamedTuple):
    """What an operator must know before trusting what the store says."""

    lags: dict[str, float]
    """Each live replica, with the seconds for which its `beat` has failed to rise."""
    full: bool = False
    """The store is known to be refusing writes for lack of room."""
    emptied_at: float = 0
    """The Unix time at which the store was last found to have lost its entries, or 0."""


class Store(Protocol):
    """Expiring, tagged entries, shared by the replicas that open it.

    Every method but `close` raises `StoreUnavailable`, within a few seconds, when it cannot give a
    true answer. A write that raises may have been committed all the same. The next call tries again,
    so a store recovers by itself, even from a failed `open`.
    """

    replica: str
    """This process's name among its peers: random, and new at each start."""
    secret: bytes
    """The key of the digests in calls of format 1. Provisional until the store is open."""
    location: str
    """Where the store is, fit for a log: no password."""

    async def open(self) -> None:
        """Create or check the store. Raises `StartupError` if it is corrupt, foreign or of a newer format."""

    async def close(self) -> None:
        """Leave, so that peers see at once that this replica is gone."""

    async def exists(self) -> bool:
        """Whether any process has created the store. Unlike the other methods, this never does."""

    async def heartbeat(self, beat: int) -> Heartbeat:
        """Show that this replica is alive, see who else is, and purge what has expired.

        A server calls this several times a second, and no other traffic may delay it. A process that never
        does is nobody's peer. The first call upgrades a store of an older format, or raises `UpgradeBlocked`
        while an older release is running on it. Until then the store can be read, but not written.
        """

    async def alive(self) -> frozenset[str]:
        """The replicas that are alive, for an onlooker that does not want to be their peer."""

    async def health(self) -> Health:
        """Like `alive`, this does not make the caller a peer."""

    async def changes(self) -> Changes:
        """The tagged entries that other processes have written or deleted since the last call that returned.

        It covers every write that was committed before it was called. It raises `UpgradeBlocked` like a write.
        """

    async def write(self, entries: Sequence[Entry]) -> dict[str, Entry]:
        """Commit the entries durably and together, except those refused. For these, returns what is stored."""

    async def get(self, key: str) -> Entry | None:
        """None only if the entry is known to be absent: where `changes` would say `partial`, it raises."""

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        """The entries that the store has, in the order asked for."""

    async def find(self, tag: str, skip: int = 0) -> list[str]:
        """The key of each entry with this tag, latest expiry first, less the first `skip`."""

    async def latest(self, tag: str, limit: int) -> list[str]:
        """The keys of the newest `limit` entries with this tag, at a cost that does not grow with the rest.

        A store may judge an entry's age by its first write or by its expiry, whichever it has an index of.
        """

    async def count(self, tag: str) -> int:
        """How many entries have this tag."""
