"""The one interface that every store implements."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    key: str
    value: bytes
    ttl: float
    """Seconds left to live, by the store's own clock. Writing 0 deletes."""
    tags: tuple[str, ...] = ()
    """Labels by which `Store.find` can list the entry."""
    version: str = ""
    """Identifies this value in a later compare-and-set. The writer chooses it, and never reuses one for a key."""
    replaces: str | None = None
    """Makes a write compare-and-set: it is refused if the key has an entry of another version."""
    ttl_only: bool = False
    """Makes a write change only the expiry of the stored entry, if there is one. It is not for entries with tags."""


class Heartbeat(NamedTuple):
    peers: dict[str, int]
    """The other live replicas, each with the counter (`beat`) that it last passed to `Store.heartbeat`."""
    now: float
    """Unix time, by the store's clock."""


class Changes(NamedTuple):
    entries: list[Entry]
    """The changed entries, with their current values. A deleted entry has a `ttl` of 0."""
    more: bool = False
    """There are more changes than fit this page, so the caller should ask again."""
    missed: bool = False
    """Some changes cannot be listed, as on the first read, so the caller must reread the entries that it needs."""
    lost: bool = False
    """The store has lost entries since changes were last read: it was emptied or rolled back. Implies `missed`."""
    partial: bool = False
    """The store may lack entries that other replicas have, because it is full or they are still restoring them."""


class Health(NamedTuple):
    """Signs that the store's contents may be incomplete or out of date, for showing to an operator."""

    lags: dict[str, float]
    """For each live replica, the seconds since its heartbeat count last rose. Failing writes stall that count."""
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
    """The hashing key of older releases (store format 1), which is needed to recognize repeats of their calls.

    It is kept in the store. Until the store has been opened, this attribute has a random value.
    """
    location: str
    """The store's path or URL, without a password, for logs and messages."""

    async def open(self) -> None:
        """Create or check the store. Raises `StartupError` if it is corrupt, foreign or of a newer format."""

    async def close(self) -> None:
        """Disconnect, and end this replica's presence, so that its peers need not wait to find it gone."""

    async def exists(self) -> bool:
        """Whether any process has created the store. Unlike the other methods, this does not create it."""

    async def heartbeat(self, beat: int) -> Heartbeat:
        """Show that this replica is alive, see who else is, and purge what has expired.

        `beat` is a counter that peers are shown, by which they tell that this replica's writes are getting through.
        A serving proxy calls this several times a second, and no other traffic may delay it. A process that never
        calls it is nobody's peer.

        The first call upgrades a store of an older format, or raises `UpgradeBlocked` while an older release is
        running on it. Until then the store can be read, but not written.
        """

    async def alive(self) -> frozenset[str]:
        """The names of the live replicas. Unlike `heartbeat`, this does not make the caller one of them."""

    async def health(self) -> Health:
        """Report how far the store's contents can be trusted. Like `alive`, this does not make the caller a replica."""

    async def data_loss_risk(self) -> str | None:
        """Return a warning and its remedy if the store's server is set up so that it may drop entries, or else None."""

    async def changes(self) -> Changes:
        """The tagged entries that other processes have written or deleted since this method last returned.

        The answer covers every write that was committed before the method was called. Raises `UpgradeBlocked` while the
        store still has an older format.
        """

    async def write(self, entries: Sequence[Entry]) -> dict[str, Entry]:
        """Commit the entries durably and together, except those whose `replaces` names the wrong version.

        Returns the stored entry of each key that was refused.
        """

    async def get(self, key: str) -> Entry | None:
        """Return the entry, or None if it is known to be absent.

        Raises `StoreUnavailable` if it is missing while the store may lack entries that replicas have
        (`Changes.partial`).
        """

    async def read(self, keys: Sequence[str]) -> list[Entry]:
        """The entries that the store has, in the order asked for."""

    async def find(self, tag: str, skip: int = 0) -> list[str]:
        """The keys of the entries with this tag, latest expiry first, leaving out the first `skip` of them."""

    async def latest(self, tag: str, limit: int) -> list[str]:
        """The keys of the newest `limit` entries with this tag. The cost does not grow with the number of the others.

        "Newest" may mean created last (SQLite) or expiring last (Redis), whichever the store has an index for.
        """

    async def count(self, tag: str) -> int:
        """How many entries have this tag."""
