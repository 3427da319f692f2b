"""The SQL statements of the SQLite store. The `owner` column holds an entry's version.

Each sqlite3 call gives up the GIL and must win it back from a busy event loop, so these functions make few calls: a
batch is a few large statements, lists are passed as JSON, and triggers keep the tag index up to date. A long value is
read and written through a blob handle, which avoids copying it.
"""

import sqlite3
import time
from collections.abc import Sequence

import msgspec

from mcp_task_proxy.store.base import Changes, Entry
from mcp_task_proxy.store.formats import CHANGES_KEPT, KEYS_PER_PAGE

ROWS_PER_PURGE = 10_000
ROWS_PER_INSERT = 1_000
BLOB_BYTES = 32 * 1024

_LISTED = "(SELECT value FROM json_each(?))"
_UPSERT = """INSERT INTO entries (key, expires_at, owner, tags, value) VALUES {}
    ON CONFLICT (key) DO UPDATE SET (expires_at, owner, tags, value) =
        (excluded.expires_at, excluded.owner, excluded.tags, excluded.value)"""

_decode_rows = msgspec.json.Decoder(list[tuple[int, str, float, tuple[str, ...], str, str | None]]).decode


def write(db: sqlite3.Connection, entries: dict[str, Entry], writer: str) -> dict[str, Entry]:
    now = time.time()
    (rows,) = db.execute(
        f"""SELECT json_group_array(json_array(key, owner, tags != '[]')) FROM entries
        WHERE key IN {_LISTED} AND expires_at > ?""",
        (_json(list(entries)), now),
    ).fetchone()
    stored = msgspec.json.decode(rows, type=list[tuple[str, str, int]])
    refused = {key for key, version, _ in stored if entries[key].replaces not in (None, version)}
    was_tagged = {key for key, _, tagged in stored if tagged}
    in_the_way = {entry.key: entry for entry in read(db, list(refused), now)}
    accepted = [entry for key, entry in entries.items() if key not in refused and not entry.ttl_only]

    if retimed := [(now + entry.ttl, key, now) for key, entry in entries.items() if entry.ttl_only]:
        db.executemany("UPDATE entries SET expires_at = ? WHERE key = ? AND expires_at > ?", retimed)
    if deleted := [entry.key for entry in accepted if entry.ttl <= 0]:
        db.execute(f"DELETE FROM entries WHERE key IN {_LISTED}", (_json(deleted),))
    _insert(db, [entry for entry in accepted if entry.ttl > 0], now)
    if announced := [entry.key for entry in accepted if (entry.tags if entry.ttl > 0 else entry.key in was_tagged)]:
        log = db.execute(
            "INSERT INTO changes (writer, key) SELECT ?, value FROM json_each(?)", (writer, _json(announced))
        )
        db.execute("DELETE FROM changes WHERE position <= ? - ?", (log.lastrowid, CHANGES_KEPT))
    return in_the_way


def _insert(db: sqlite3.Connection, entries: list[Entry], now: float) -> None:
    def cells(entry: Entry) -> tuple[str, float, str, str]:
        return entry.key, now + entry.ttl, entry.version, _json(entry.tags)

    short = [entry for entry in entries if len(entry.value) < BLOB_BYTES]
    for start in range(0, len(short), ROWS_PER_INSERT):
        rows = short[start : start + ROWS_PER_INSERT]
        statement = _UPSERT.format(",".join(["(?,?,?,?,?)"] * len(rows)))
        db.execute(statement, [cell for entry in rows for cell in (*cells(entry), entry.value)])
    for entry in entries:
        if len(entry.value) >= BLOB_BYTES:
            db.execute("DELETE FROM entries WHERE key = ?", (entry.key,))
            row = db.execute(_UPSERT.format("(?,?,?,?,zeroblob(?))"), (*cells(entry), len(entry.value))).lastrowid
            with db.blobopen("entries", "value", row or 0) as blob:
                blob.write(entry.value)


def read(db: sqlite3.Connection, keys: Sequence[str], now: float) -> list[Entry]:
    found = {}
    for start in range(0, len(keys), KEYS_PER_PAGE):
        (rows,) = db.execute(
            f"""SELECT json_group_array(json_array(
                id, key, expires_at - ?, json(tags), owner, CASE WHEN length(value) < {BLOB_BYTES} THEN hex(value) END
            )) FROM entries WHERE key IN {_LISTED} AND expires_at > ?""",
            (now, _json(keys[start : start + KEYS_PER_PAGE]), now),
        ).fetchone()
        for row, key, ttl, tags, version, value in _decode_rows(rows):
            found[key] = Entry(key, _blob(db, row) if value is None else bytes.fromhex(value), ttl, tags, version)
    return [found[key] for key in keys if key in found]


def _blob(db: sqlite3.Connection, row: int) -> bytes:
    with db.blobopen("entries", "value", row, readonly=True) as blob:
        return blob.read()


def find(db: sqlite3.Connection, tag: str, skip: int) -> list[str]:
    (keys,) = db.execute(
        """SELECT json_group_array(key) FROM (
            SELECT key FROM tags CROSS JOIN entries ON id = entry WHERE tag = ? AND expires_at > ?
            ORDER BY expires_at DESC, key DESC LIMIT -1 OFFSET ?
        )""",
        (tag, time.time(), skip),
    ).fetchone()
    return msgspec.json.decode(keys, type=list[str])


def latest(db: sqlite3.Connection, tag: str, limit: int) -> list[str]:
    (keys,) = db.execute(
        """SELECT json_group_array(key) FROM (
            SELECT key FROM tags CROSS JOIN entries ON id = entry WHERE tag = ? AND expires_at > ?
            ORDER BY entry DESC LIMIT ?
        )""",
        (tag, time.time(), limit),
    ).fetchone()
    return msgspec.json.decode(keys, type=list[str])


def count(db: sqlite3.Connection, tag: str) -> int:
    """Return how many unexpired entries have this tag.

    It counts all that have the tag and subtracts the few expired ones, which is far cheaper than checking each expiry.
    """
    (total,) = db.execute(
        """SELECT (SELECT count(*) FROM tags WHERE tag = :tag)
            - (SELECT count(*) FROM entries CROSS JOIN tags ON tag = :tag AND entry = id WHERE expires_at <= :now)""",
        {"tag": tag, "now": time.time()},
    ).fetchone()
    return int(total)


def changes(db: sqlite3.Connection, position: int | None, reader: str) -> tuple[Changes, int]:
    """A page of the changes that others than `reader` made after `position`, and the position to read on from."""
    first, head = db.execute(
        "SELECT (SELECT ifnull(min(position), 1) FROM changes), (SELECT ifnull(max(position), 0) FROM changes)"
    ).fetchone()
    if position == head:
        return Changes([]), head
    if position is None or not first - 1 <= position < head:
        return Changes([], missed=True, lost=position is not None and position > head), head
    listed, count, last = db.execute(
        f"""SELECT json_group_array(DISTINCT key), count(*), max(position) FROM (
            SELECT * FROM changes WHERE position > ? AND writer != ? ORDER BY position LIMIT {KEYS_PER_PAGE}
        )""",
        (position, reader),
    ).fetchone()
    keys = msgspec.json.decode(listed, type=list[str])
    found = {entry.key: entry for entry in read(db, keys, time.time())}
    reached = last if count == KEYS_PER_PAGE else head
    return Changes([found.get(key) or Entry(key, b"", 0) for key in keys], more=reached < head), reached


def purge(db: sqlite3.Connection) -> None:
    expired = f"SELECT id FROM entries WHERE expires_at <= ? LIMIT {ROWS_PER_PURGE}"
    now = time.time()
    if db.execute(f"SELECT EXISTS ({expired})", (now,)).fetchone() == (1,):
        db.execute(f"DELETE FROM entries WHERE id IN ({expired})", (now,))
        shrink(db)


def shrink(db: sqlite3.Connection) -> None:
    """Give freed space back to the disk. In WAL mode, SQLite shrinks its files only at a checkpoint."""
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _json(strings: Sequence[str]) -> str:
    return msgspec.json.encode(list(strings)).decode()
