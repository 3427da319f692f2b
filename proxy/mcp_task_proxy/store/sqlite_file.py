"""The SQLite file: its schema, and how it is checked, created and upgraded."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.store.formats import FORMAT, newer_format

APPLICATION_ID = int.from_bytes(b"MCPT")

_FORMAT_1 = (
    "CREATE TABLE meta (secret BLOB NOT NULL)",
    # The value comes last, so that reading the other columns never walks its overflow pages.
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        expires_at REAL NOT NULL,
        owner TEXT NOT NULL,
        tags TEXT NOT NULL,
        value BLOB NOT NULL
    )""",
    "CREATE INDEX entries_by_expiry ON entries (expires_at)",
    "CREATE TABLE tags (tag TEXT NOT NULL, entry INTEGER NOT NULL, PRIMARY KEY (tag, entry)) WITHOUT ROWID",
    """CREATE TRIGGER tag AFTER INSERT ON entries BEGIN
        INSERT INTO tags SELECT DISTINCT value, new.id FROM json_each(new.tags);
    END""",
    """CREATE TRIGGER retag AFTER UPDATE OF tags ON entries WHEN new.tags != old.tags BEGIN
        DELETE FROM tags WHERE entry = old.id AND tag IN (SELECT value FROM json_each(old.tags));
        INSERT INTO tags SELECT DISTINCT value, new.id FROM json_each(new.tags);
    END""",
    """CREATE TRIGGER untag AFTER DELETE ON entries BEGIN
        DELETE FROM tags WHERE entry = old.id AND tag IN (SELECT value FROM json_each(old.tags));
    END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
)

MIGRATIONS: dict[int, tuple[str, ...]] = {
    1: _FORMAT_1,
    2: ("CREATE TABLE changes (position INTEGER PRIMARY KEY, writer TEXT NOT NULL, key TEXT NOT NULL)",),
    3: (),
}
"""The statements that lead to each format from the one before. A new store is made by running them all."""

SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA journal_size_limit = 8388608;
    PRAGMA secure_delete = FAST;
    PRAGMA temp_store = MEMORY;
"""


def open_file(path: Path, secret: bytes, *, thorough: bool) -> tuple[sqlite3.Connection, bytes]:
    """Return a connection to the store, and its hashing key. A missing store is created with `secret` as its key."""
    if path.is_dir():
        raise StartupError(f"The store {path} is a folder: store_url must name a file")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)  # SQLite gives its -wal and -shm files the same mode.
    if not os.access(path, os.W_OK):  # SQLite would open it read-only, and not notice if it became writable.
        raise PermissionError("the file is read-only")
    stored = _inspect(path, thorough)
    db = _connect(path, "rw")
    try:
        stored = stored or _create(db, path, secret)
        db.executescript(SETTINGS)
    except BaseException:
        db.close()
        raise
    return db, stored


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection) -> None:
    """Bring the file up to this release's format. Call this in a transaction, so that a crash leaves no half step."""
    for step in range(format_of(db) + 1, FORMAT + 1):
        for statement in MIGRATIONS[step]:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {step}")


@contextmanager
def transaction(db: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    with db:
        db.execute(f"BEGIN {kind}")
        yield


def error_code(error: sqlite3.Error) -> int:
    """SQLite's primary result code, such as SQLITE_BUSY, which is the low byte of the extended code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_contention(error: sqlite3.Error) -> bool:
    """Whether a retry may work: another connection has the lock, or has just removed a WAL that this one tried to."""
    lost_race = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_IOERR_DELETE_NOENT
    return lost_race or error_code(error) == sqlite3.SQLITE_BUSY


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    # The statement cache is off, because a cached statement keeps its last values, which may be large, in memory.
    uri = f"{path.as_uri()}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, cached_statements=0)


def _inspect(path: Path, thorough: bool) -> bytes | None:
    """Returns the secret of a usable store, or None for an empty database. Raises for any other file."""

    def refusal(problem: str) -> StartupError:
        return StartupError(f"The store {path} {problem}. Move it away, or set store_url to another file.")

    # If the file turns out not to be a usable store, it must be left untouched. So it is opened read-only if it has a
    # write-ahead log, which a read-write connection would merge into it on closing. Otherwise it is opened read-write,
    # since a read-only connection would leave a new log behind.
    mode = "ro" if Path(f"{path}-wal").exists() else "rw"
    try:
        with closing(_connect(path, mode)) as db:
            db.execute("BEGIN")
            application, version, tables = db.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            # SQLite treats any one-byte file as an empty database, but such a file is not ours, and must not be
            # overwritten.
            if (application, version, tables) == (0, 0, 0) and path.stat().st_size != 1:
                return None
            if application != APPLICATION_ID:
                raise refusal("belongs to another program")
            if version > FORMAT:
                raise StartupError(newer_format(str(path), version))
            damaged = thorough and db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
            if damaged or not (secret := _secret(db)):
                raise refusal("is corrupt")
            return secret
    except sqlite3.Error as error:
        if error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise refusal(f"is corrupt ({error})") from error
        raise


def _create(db: sqlite3.Connection, path: Path, secret: bytes) -> bytes:
    db.execute("PRAGMA auto_vacuum = FULL")
    with transaction(db):
        if db.execute("PRAGMA application_id").fetchone() == (0,):  # Otherwise another process has just created it.
            # If an earlier store at this path was deleted, its -shm file (the index of its write-ahead log) may remain,
            # still in use by another process. The new store must not share it.
            Path(f"{path}-shm").unlink(missing_ok=True)
            upgrade(db)
            db.execute("INSERT INTO meta VALUES (?)", (secret,))
        return _secret(db)


def _secret(db: sqlite3.Connection) -> bytes:
    return b"".join(secret for (secret,) in db.execute("SELECT secret FROM meta"))
